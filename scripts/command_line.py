"""What every command shares: flags in both spellings, and errors without a traceback."""

import argparse
import gc
import io
import json
import logging
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mlc_lab.base import paths
from mlc_lab.base.errors import IncompleteError, UserError
from mlc_lab.base.workers import end_without_collecting, keep_freed_memory

SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
"""For a flag that takes a list, and adds to it when given again."""
_CLOSED_PIPE = 141
"""The status of a program that SIGPIPE ends."""


class Parser(argparse.ArgumentParser):
    """Takes each flag in both --dash-case and --snake_case, and lists it once."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags = {flag.replace("_", "-"): flag for flag in self._option_string_actions}

        def respell(match: re.Match[str]) -> str:
            return flags.get(match[0].replace("_", "-"), match[0])

        given = sys.argv[1:] if args is None else args
        if sys.getfilesystemencoding() == "ascii" and not all(map(str.isascii, given)):
            self.error("this locale reads only ASCII arguments. Set PYTHONUTF8=1.")
        return super().parse_known_args(
            [re.sub(r"^--[\w-]+", respell, a) for a in given], namespace
        )

    def print_help(self, file: Any = None) -> None:
        with _printing():
            super().print_help(file)

    def as_recorded(self, argv: Sequence[str] | None) -> list[str]:
        """Give the command as a result records it, without the user's own folders."""
        given = sys.argv[1:] if argv is None else argv
        return [*self.prog.split(), *map(_portable_argument, given)]


def _portable_argument(argument: str) -> str:
    parts = re.split("(=|(?:^|(?<==))(?:hf|answers):)", argument, maxsplit=2)
    return "".join(paths.portable(part) if Path(part).is_absolute() else part for part in parts)


def assignment(text: str) -> tuple[str, object]:
    """Parse `KEY=VALUE`, where the value is JSON or else plain text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, as in epochs=2, not {text!r}")
    with suppress(ValueError):
        return key, json.loads(value)
    return key, value


def whole_number(least: int, most: int = sys.maxsize) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            limit = f"from {least} to {most}" if most < sys.maxsize else f"of {least} or more"
            raise argparse.ArgumentTypeError(f"expected a whole number {limit}, not {text!r}")
        return int(text)

    return parse


def number_or_range(text: str) -> int | list[int]:
    """Parse `2`, or a range as `1-3`, `1,3` or `[1, 3]`."""
    if match := re.fullmatch(r"\[?\s*(\d+)\s*[-,]\s*(\d+)\s*\]?", text):
        return [int(match[1]), int(match[2])]
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a whole number or a range such as 1-3, not {text!r}"
        ) from None


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def add_task(parser: Parser, default: str = "colours") -> None:
    parser.add_argument(
        "--task",
        metavar="TASK",
        help="colours; edits; the splits add_jump, length, around_right, mcd1, mcd2, mcd3, cogs, "
        "cogs_varfree and slog; a folder with train.* and test.*; or your own class, as "
        f"file.py:Class or module:Class (default: {default})",
    )


def add_seed(parser: Parser) -> None:
    parser.add_argument(
        "--seed", type=whole_number(0, 2**32 - 1), default=0, help="random seed (default: 0)"
    )


def add_device(parser: Parser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        help="auto, cpu, cuda, cuda:N or mps (default: auto, which takes CUDA when present)",
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(cells).rstrip())


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)


@contextmanager
def _printing() -> Iterator[None]:
    """Print safely to a terminal that lacks some characters, or to a pipe that closes early."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more at exit.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise SystemExit(_CLOSED_PIPE) from None


@contextmanager
def reporting(program: str) -> Iterator[None]:
    """Show the library's messages, and end on a user's mistake with one line and status 2."""
    logger, handler = logging.getLogger("mlc_lab"), _AboveProgressBars()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    # So that a scheduler's stop clears away drafts and workers, as Ctrl-C does.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Parses and searches make many small objects, and collecting that often can double the time.
    threshold = gc.get_threshold()
    gc.set_threshold(100_000)
    keep_freed_memory()
    end_without_collecting()
    try:
        with _printing():
            yield
    except UnicodeEncodeError as error:
        text = error.object[max(0, error.start - 20) : error.end + 20]
        print(
            f"{program}: error: {text!a} cannot be written as {error.encoding}. Rename it, or set "
            "PYTHONUTF8=1.",
            file=sys.stderr,
        )
        raise SystemExit(2) from None
    except (UserError, OSError) as error:
        if os.environ.get("MLC_LAB_TRACEBACK"):
            raise
        remedy = ". Check the path, its permissions and the free space."
        said = f"{error}{remedy}" if isinstance(error, OSError) else error
        print(f"{program}: error: {said}", file=sys.stderr)
        raise SystemExit(2) from None
    except IncompleteError as error:
        print(f"{program}: incomplete: {error} Run the same command again.", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print(f"{program}: interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        gc.set_threshold(*threshold)
        signal.signal(signal.SIGTERM, on_terminate)
        logger.removeHandler(handler)
