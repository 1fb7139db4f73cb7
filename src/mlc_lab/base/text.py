"""Reading files as people save them: text, JSON and tables."""

import csv
import gzip
import io
import json
import logging
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import json5
import numpy as np

from mlc_lab.base.errors import UserError, naming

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
    """Give the stripped lines with their numbers, less blank lines and comments.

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
    """Give the file itself, or else its compressed copy if there is one."""
    copies = map(path.with_name, compressed_names(path.name))
    return next((file for file in (path, *copies) if file.exists()), path)


# Reading JSON with comments: one value, or a value on each line.

MAX_JSON5_BYTES = MIB
"""The json5 library takes many seconds to parse this much."""


def plain(value: Any) -> Any:
    """Turn numpy's values, tuples and ranges into those that JSON has.

    >>> plain({"seeds": (np.int64(1), range(2))})
    {'seeds': [1, [0, 1]]}
    """
    if isinstance(value, Mapping):
        return {plain(key): plain(own) for key, own in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    return [*map(plain, value)] if type(value) in (list, tuple, range) else value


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


# The one reader of users' tables: text with tabs, commas or semicolons, JSON Lines, or Parquet.
#
# It gives cells as they were written. Where a layout could be read in two ways, it refuses.

PARQUET = ".parquet"

_JSON_LINE = re.compile(r"""(\[\s*+)?\{\s*+["'][^"']*["']\s*:|\[$""")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_BYTES_ABOVE_A_HEADER = 2**16
_ROWS_ABOVE_A_HEADER = 20
_log = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int
    cells: list[str]


class NumberedRow(NamedTuple):
    number: int
    """Its line, or in Parquet its row."""
    cells: dict[str, Any]
    """By column. JSON and Parquet also have lists, objects, and None."""


def read_table(
    path: Path, is_header: Callable[[Sequence[str]], object], most_bytes: int = MAX_FILE_BYTES
) -> list[NumberedRow] | None:
    """Give the rows under their columns' names, or None for a text that has no header."""
    if suffix_of(path) == PARQUET:
        return _parquet_records(path)
    text = _text(path, most_bytes)
    if suffix_of(path) == ".jsonl" or any(
        _JSON_LINE.match(line) for _, line in numbered_lines(text[: 2**16])[:1]
    ):
        return list(_json_records(text, path))
    # Without quotation marks each line stands alone, so the first few tell of a header.
    top = text if '"' in text else text[: text.find("\n", _BYTES_ABOVE_A_HEADER) + 1 or None]
    for delimiter in "\t;,":
        lines = _split(top, delimiter)
        for index, header in enumerate(lines[:_ROWS_ABOVE_A_HEADER]):
            with naming(f"{path}, line {header.number}"):
                is_found = is_header(header.cells)
            if is_found and not _is_inside_a_cell(top, header.number):
                lines = lines if top is text else _split(text, delimiter)
                _check_is_a_title(lines[:index], header, delimiter, path)
                below = [line for line in lines[index + 1 :] if line.cells != header.cells]
                if len(below) < len(lines) - index - 1:
                    _log.warning("%s repeats its header. Those lines are ignored.", path)
                return under(header.cells, without_comments(below, path), path)
    return None


def lines_without_header(path: Path, most_bytes: int) -> list[Line]:
    """Split at tabs or `|||`. Tokens are often commas, so only a `.csv` file is split at those."""
    text = _text(path, most_bytes)
    delimiters = ",;" if suffix_of(path) == ".csv" and "\t" not in text else "\t"
    tables = [without_comments(_split(text, delimiter), path) for delimiter in delimiters]
    fitting = [lines for lines in tables if all(len(cells) in (2, 3) for _, cells in lines)]
    if len(fitting) > 1 and fitting[0]:
        raise UserError(f"{path} might be parted by commas or by semicolons. Add a header.")
    return fitting[0] if fitting else max(tables, key=lambda lines: len(lines[0].cells))


def under(names: Sequence[str], lines: Iterable[Line], path: Path) -> list[NumberedRow]:
    """Put each line's cells under these names. Cells that it lacks at its end are empty."""
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise UserError(f"{path} has {count} columns called {name!r}. Keep one.")
    records = []
    for number, cells in lines:
        if not cells:
            raise UserError(
                f"{path}, line {number}: Its quotation marks do not pair up. Mend them."
            )
        if len(cells) > len(names):
            raise UserError(
                f"{path}, line {number}: Expected {len(names)} cells, but found {len(cells)}. "
                "Put a cell that holds the separator in quotation marks, or name every column."
            )
        filled = cells + [""] * (len(names) - len(cells))
        records.append(NumberedRow(number, dict(zip(names, filled, strict=True))))
    return records


def without_comments(lines: Iterable[Line], path: Path) -> list[Line]:
    """Drop the lines whose only cell starts with `#`. Among several cells, `#love` is a token."""
    kept = []
    for number, cells in lines:
        has_mark = bool(cells) and cells[0].startswith("#") and "\n" not in cells[0]
        if has_mark and cells[1:] and cells[0].startswith("# "):
            raise UserError(
                f"{path}, line {number} might be a comment or a row. Delete a comment. For a row "
                "that starts with the token #, save the table as JSON Lines."
            )
        if cells[1:] or not has_mark:
            kept.append(Line(number, cells))
    return kept


def tokens_text(cell: object) -> str:
    """Give a cell's text, or its list of tokens as text."""
    tokens = cell if isinstance(cell, list) else [cell]
    if not all(isinstance(token, str | int) for token in tokens):
        raise UserError(f"Expected a text or a list of tokens, but found {cell!r:.80}.")
    if any(isinstance(token, bool) for token in tokens):
        raise UserError("A truth value could be spelled true, True or 1. Save it as a text.")
    return " ".join(map(str, tokens))


def _text(path: Path, most_bytes: int) -> str:
    text = read_text(path, most_bytes)
    has_bars = "\t" not in text and all("|||" in line for _, line in numbered_lines(text))
    return text.replace("|||", "\t") if has_bars and text.lstrip()[:1] != "{" else text


def _is_inside_a_cell(text: str, number: int) -> bool:
    """Tell whether a quoted cell of a CSV file, such as a long reply, goes on past this line."""
    return any(
        before.number < number < line.number
        for rows in (_split(f"{text}\nend", delimiter) for delimiter in ";," if number > 1)
        for before, line in pairwise(rows)
        if any("\n" in cell for cell in before.cells)
    )


def _check_is_a_title(above: Sequence[Line], header: Line, delimiter: str, path: Path) -> None:
    """Refuse lines above the header that may be data: one with a tab, or several with commas."""
    rows = [n for n, cells in above if cells[1:] and not cells[0].startswith(("#", "sep="))]
    if rows[1:] or (rows and delimiter == "\t"):
        raise UserError(
            f"{path}, line {header.number} might be a header, or a row like line {rows[0]}. Put "
            "a header on the first line."
        )
    if rows:
        _log.warning("%s, line %d is above the header, and ignored.", path, rows[0])


def _split(text: str, delimiter: str) -> list[Line]:
    """Give the lines that hold anything. One whose quotation marks do not pair up has no cells."""
    # The csv module knows no other space, and allows none after a quoted cell.
    text = re.sub(r"[^\S\t\n ]", " ", text)
    unpadded = re.sub(rf'(?<=[^"]")( +(?={delimiter})|[ \t]+$)', "", text, flags=re.MULTILINE)
    csv.field_size_limit(MAX_FILE_BYTES)  # A reply that reasons first passes the default.
    reader = csv.reader(
        io.StringIO(unpadded), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    rows, start, broken = [], 1, []
    try:
        for cells in reader:
            rows.append(Line(start, cells))
            start = reader.line_num + 1
    except csv.Error:
        broken = [Line(start, [])]
    if delimiter == "\t" and '"' in text:
        unquoted = _trimmed(Line(n, line.split("\t")) for n, line in enumerate(text.split("\n"), 1))
        widths = {line.count("\t") for line in text.split("\n") if line.strip()}
        # Only cells that go on over several lines make even rows of uneven lines.
        is_evened = len({len(cells) for _, cells in rows if cells}) == 1 < len(widths)
        if broken or (not is_evened and _has_quotation_marks_as_tokens(unquoted)):
            return unquoted
    if '""' in text and not any(cells[1:] for _, cells in rows):
        # So pandas writes the empty cell of a lone column. Without it, later rows would shift.
        written = unpadded.split("\n")
        empty = [line for line in rows if written[line.number - 1] == '""']
        return sorted(_trimmed(rows) + empty) + broken
    return _trimmed(rows) + broken


def _has_quotation_marks_as_tokens(unquoted: Sequence[Line]) -> bool:
    """Tell whether the quotation marks in a file with tabs are tokens, and not quoting.

    Scripts write tabs without quoting. A spreadsheet quotes a whole column, or only where it must.
    """
    if not all(cells[1:] or cells[0].startswith("#") for _, cells in unquoted[1:]):
        return False  # A cell goes on over several lines.
    columns = zip_longest(*(cells for _, cells in unquoted if cells[1:]), fillvalue="")
    for column in columns:
        quoted = [cell for cell in column if cell[:1] == '"']
        if not all(map(_QUOTED.fullmatch, quoted)):
            return True
        is_needless = not all(re.search('[",;]', cell[1:-1]) for cell in quoted)
        # The first cell may be a header, which a script writes apart from the rows.
        if is_needless and any(cell and cell[0] != '"' for cell in column[1:]):
            return True
    return False


def _trimmed(lines: Iterable[Line]) -> list[Line]:
    trimmed = [Line(number, [cell.strip() for cell in cells]) for number, cells in lines]
    for _, cells in trimmed:
        while cells and not cells[-1]:
            cells.pop()
    return [line for line in trimmed if line.cells]


def _json_records(text: str, path: Path) -> Iterator[NumberedRow]:
    for number, cells in parse_json_lines(text, path):
        if not isinstance(cells, dict):
            raise UserError(f'{path}, line {number}: Expected an object, as in {{"input": "a"}}.')
        yield NumberedRow(number, _with_missing_as_none(cells))


def _parquet_records(path: Path) -> list[NumberedRow]:
    import pandas

    try:
        rows = pandas.read_parquet(path).to_dict("records")
    except (ValueError, OSError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from None
    return [
        NumberedRow(n, _with_missing_as_none(plain(row))) for n, row in enumerate(rows, start=1)
    ]


def _with_missing_as_none(cells: dict[str, Any]) -> dict[str, Any]:
    """Turn pandas' NaN, the only value that differs from itself, into None."""
    return {str(name): cell if cell == cell else None for name, cell in cells.items()}
