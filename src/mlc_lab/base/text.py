"""Reading the text files that users write."""

import gzip
import zlib
from pathlib import Path

from mlc_lab.base.errors import UserError

MAX_FILE_BYTES = 2**30


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than the limit of 1 GiB. Split it.")
        if path.suffix != ".gz":
            return path.read_text(encoding="utf-8-sig")
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{path} is cut off, or is no gzip file. Copy it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def stored(path: Path) -> Path:
    """The file itself, or else its gzipped copy if there is one."""
    zipped = path.with_name(f"{path.name}.gz")
    return zipped if not path.exists() and zipped.exists() else path
