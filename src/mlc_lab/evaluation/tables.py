"""Tables as CSV text that a spreadsheet opens safely."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from mlc_lab.base.text import MAX_FILE_BYTES, read_text, stored

if TYPE_CHECKING:
    from pandas import DataFrame

Row: TypeAlias = dict[str, str]
"""A line of a file, as it is written."""
Frame: TypeAlias = "DataFrame"

# What a spreadsheet would run as a formula, and what would read back as an escaped one.
_FORMULA = re.compile(r"'*[=+\-@\t]")


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    # A model's label can head a column.
    writer.writerow(map(_escaped, columns))
    writer.writerows([_escaped(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def as_csv(rows: Sequence[Mapping[str, object]]) -> bytes:
    """With every key of the rows as a column."""
    return format_csv(list({key: None for row in rows for key in row}), rows).encode()


def read_csv(path: Path) -> Iterator[Row]:
    return parse_csv(read_text(stored(path)))


def parse_csv(text: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_FILE_BYTES)  # A reply that reasons first passes the default.
    lines = csv.reader(io.StringIO(text))
    columns = list(map(unescaped, next(lines, ())))
    for cells in filter(None, lines):
        # Most cells repeat, and a large result would otherwise hold each many times.
        yield dict(zip(columns, (sys.intern(unescaped(cell)) for cell in cells), strict=False))


def parse_frame(text: str, types: Mapping[str, str], columns: Sequence[str] = ()) -> Frame:
    """Columns without a type are text. Those of `columns` that the file lacks are added, empty."""
    import pandas  # Here, since a refusal or a preview should not wait for it.

    table = pandas.read_csv(io.BytesIO(text.encode()), dtype=str, na_filter=False)
    table = table.rename(columns=unescaped)
    for name in table.columns:
        if "'" in text and any(cell[:1] == "'" for cell in table[name].unique()):
            table[name] = table[name].map(unescaped)
    table = table.assign(**{name: "" for name in columns if name not in table})
    for name in types.keys() & {*table.columns}:
        table[name] = table[name].mask(table[name] == "").astype(float)
    return table.astype({name: kind for name, kind in types.items() if name in table})


def _escaped(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    if not cell.isprintable():
        # Reading the file back turns every line end into `\n`, and pandas ends a cell at a NUL.
        cell = cell.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell
