"""Reading the text files that users write, JSON among them."""

import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import json5

from mlc_lab.base.errors import UserError

MIB = 2**20
MAX_FILE_BYTES = 1024 * MIB

_OPENERS: Mapping[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES, held: bytes | None = None) -> str:
    """Read with `\\n` for every kind of line end. The limit is a whole number of MiB.

    `held` is the file's content, if that was read earlier.
    """
    unpack: Callable[[Any], Any] = _OPENERS.get(path.suffix.lower(), lambda file: file)
    try:
        if held is not None or path.stat().st_size <= most_bytes:
            raw = path.open("rb") if held is None else io.BytesIO(held)
            with raw, io.TextIOWrapper(unpack(raw), encoding="utf-8-sig") as file:
                # In pieces, since neither a packed file nor a pipe tells its size beforehand.
                pieces = list(islice(iter(lambda: file.read(MIB), ""), most_bytes // MIB))
                if not file.read(1):
                    return "".join(pieces)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, lzma.LZMAError, EOFError, zlib.error):
        raise UserError(f"{path} is cut off, or is no {path.suffix} file. Copy it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    raise UserError(
        f"{path} is larger than {most_bytes // MIB} MiB, the limit for its kind of file. "
        "Check the path, or split the file."
    )


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Without spaces at their ends, and less blank lines and comments.

    >>> numbered_lines("# mine\\n\\n dax \\n")
    [(3, 'dax')]
    """
    lines = enumerate(map(str.strip, text.split("\n")), start=1)
    return [(number, line) for number, line in lines if line and line[0] != "#"]


def suffix_of(path: Path) -> str:
    """Give the extension in lower case, before that of any compression.

    >>> suffix_of(Path("train.JSONL.xz"))
    '.jsonl'
    """
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


def compressed_names(name: str) -> list[str]:
    return [name + suffix for suffix in _OPENERS]


def stored(path: Path) -> Path:
    """The file itself, or else its compressed copy if there is one."""
    copies = map(path.with_name, compressed_names(path.name))
    return next((file for file in (path, *copies) if file.exists()), path)


# Reading JSON with comments: one value, or a value on each line.

MAX_JSON5_BYTES = MIB
"""The library takes many seconds for this much."""


def parse_json(text: str, path: Path) -> Any:
    """Parse a whole file as JSON5.

    >>> parse_json("{a: [true,],  // mine\\n}", Path())
    {'a': [True]}
    """
    return _parse(text, str(path))


def parse_json_lines(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Give each line's number and value. Numbers stay text, since `1.50` is a token like any."""
    if re.match(r"\s*+\[\s*+\{", text):
        raise UserError(f"{path} is one JSON array. Save it as JSON Lines, with an object a line.")
    options: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float"), lambda text, **_: text)
    for number, line in numbered_lines(text):
        if not line.startswith("//"):
            yield number, _parse(line, f"{path}, line {number}", **options)


def _parse(text: str, where: str, **options: Any) -> Any:
    try:
        try:
            # Hundreds of times quicker than JSON5, and programs write most such files.
            value = json.loads(text, strict=False, object_pairs_hook=_object, **options)
        except json.JSONDecodeError:
            if len(text) > MAX_JSON5_BYTES:
                raise
            value = json5.loads(text, object_pairs_hook=_object, **options)
        if "\\u" in text:  # An escape can give half of a character, which no file could hold.
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("<string>:", "at line ")
        raise UserError(f"{where} is not valid JSON: {cause}. Mend the file there.") from None
    return value


def _object(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in members:
        if key in values:
            raise ValueError(f"one object has the key {key!r} twice")
        values[key] = value
    return values
