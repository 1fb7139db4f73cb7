"""Inputs in one file and outputs in another, line by line, as PCFG SET has them."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from mlc_lab.base.errors import UserError
from mlc_lab.base.text import read_text
from mlc_lab.tasks.pairs.pair_tables import check_first_is_a_pair, places_of

_INPUTS, _OUTPUTS = ("src", "source"), ("tgt", "trg", "target")
_SIDE = re.compile(rf"(?<![a-z])({'|'.join(_INPUTS + _OUTPUTS)})(?![a-z])")
_log = logging.getLogger(__name__)


def has_a_sides_extension(path: Path) -> bool:
    return _extension(path) in _INPUTS + _OUTPUTS


def other_sides(path: Path) -> list[Path]:
    """The files beside it that are named as `train.tgt` is to `train.src`, or the reverse."""
    name = path.name.lower()
    if not (side := _side(path)) or _extension(path) not in (*_INPUTS, *_OUTPUTS, "txt", ""):
        return []
    opposites = _OUTPUTS if side[0] in _INPUTS else _INPUTS
    wanted = {name[: side.start()] + word + name[side.end() :] for word in opposites}
    return sorted(other for other in path.parent.iterdir() if other.name.lower() in wanted)


def parallel_rows(
    files: tuple[Path, Path], most_bytes: int
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each line's number, and its text on both sides."""
    both = " and ".join(map(str, files))
    texts = [read_text(file, most_bytes).rstrip() for file in files]
    inputs, outputs = (text.split("\n") if text else [] for text in texts)
    if len(inputs) != len(outputs):
        raise UserError(
            f"{both} have {len(inputs)} and {len(outputs)} lines. Give each input its output on "
            "the same line, and put any comment or blank line in both files or in neither."
        )
    _log.info("%s are read as inputs and outputs, line by line.", both)
    rows, comments = [], []
    for number, lines in enumerate(zip(inputs, outputs, strict=True), start=1):
        cells = [line.strip() for line in lines]
        if all(cell.startswith("#") for cell in cells):
            comments.append(number)
        elif all(cells):
            rows.append((number, cells))
        elif any(cells):
            raise UserError(
                f"{files[cells.index('')]}, line {number} is blank, and the other file's is not. "
                f"Check that {both} are in step."
            )
    if comments:
        _log.warning(
            "%s: %d line(s) are taken as comments and ignored, first line %d.",
            *(both, len(comments), comments[0]),
        )
    if rows and places_of(rows[0][1]):
        del rows[0]
    else:
        check_first_is_a_pair(rows, both)
    return ((number, {"input": cells[0], "output": cells[1]}) for number, cells in rows)


def both_sides(path: Path) -> tuple[Path, Path]:
    """The inputs and the outputs, from either."""
    side, others = _side(path), other_sides(path)
    if not side or not others:
        raise UserError(
            f"{path} seems to hold one side of each pair. Put the other side beside it, named as "
            "train.tgt is to train.src."
        )
    if others[1:]:
        rivals = " and ".join(map(str, others))
        raise UserError(f"{rivals} might each be the other side of {path}. Keep just one there.")
    return (path, others[0]) if side[0] in _INPUTS else (others[0], path)


def _side(path: Path) -> re.Match[str] | None:
    """The last, so that `target_domain.src` holds inputs."""
    return next(reversed(list(_SIDE.finditer(path.name.lower()))), None)


def _extension(path: Path) -> str:
    return Path(re.sub(r"\.(gz|xz)$", "", path.name.lower())).suffix[1:]
