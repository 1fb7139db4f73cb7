"""Reading the text files that users write."""

import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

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
