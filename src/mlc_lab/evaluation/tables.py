"""Tables as CSV text that a spreadsheet opens safely, and checks of those that it saved."""

import csv
import hashlib
import io
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from math import inf, nan
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from mlc_lab.base.errors import UserError
from mlc_lab.base.text import MAX_FILE_BYTES, read_text, stored

if TYPE_CHECKING:
    from pandas import DataFrame

Record: TypeAlias = Mapping[str, Any]
"""A line of a table, or an object of a JSON file."""
Frame: TypeAlias = "DataFrame"

# What a spreadsheet would run as a formula, and what would read back as an escaped one.
_FORMULA = re.compile(r"'*[=+\-@\t]")
_TEXT_COLUMNS = {
    *("experiment", "model", "condition", "trained_on", "episode", "input", "task", "bias"),
    *("analysis", "evidence", "question", "series", "site", "part", "half", "where", "control"),
    *("rests_on", "ideal_needs", "by", "group", "dataset", "split", "feature", "between"),
    *("likelihood_from", "case", "match", "probe", "model_a", "model_b", "target"),
    *("original_prediction", "prediction_mapped_back"),
}
_IS_COUNT = re.compile(r"episodes|\w*queries|seeds|count|correct|seen|shown|of")


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    # A model's label can head a column.
    return format_rows(columns, [dict(zip(columns, columns, strict=True)), *rows])


def format_rows(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Write the lines below the header."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [_escaped(c) if isinstance(c, str) and c else c for c in map(row.get, columns)]
        for row in rows
    )
    return text.getvalue()


def as_csv(table: "Frame | Iterable[Record | NamedTuple]") -> bytes:
    """Write a frame, in which true is 1, or rows with a column for each key that any has."""
    rows: Any = table
    if hasattr(rows, "columns"):
        flags = dict.fromkeys(rows.select_dtypes(["bool", "boolean"]), "Int64")
        return format_csv([*rows], records(rows.astype(flags))).encode()
    rows = [row._asdict() if hasattr(row, "_asdict") else row for row in rows]
    return format_csv(list({key: None for row in rows for key in row}), rows).encode()


def records(table: Frame) -> list[Any]:
    """Give a frame's rows as dicts, with None for a missing value."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def read_csv(path: Path) -> Iterator[dict[str, str]]:
    return parse_csv(read_text(stored(path)))


def parse_csv(text: str) -> Iterator[dict[str, str]]:
    csv.field_size_limit(MAX_FILE_BYTES)  # A reply that reasons first passes the default.
    lines = csv.reader(io.StringIO(text))
    columns = list(map(unescaped, next(lines, ())))
    for cells in filter(None, lines):
        # Most cells repeat, and a large result would otherwise hold each many times.
        yield dict(zip(columns, (sys.intern(unescaped(cell)) for cell in cells), strict=False))


def parse_frame(text: str, types: Mapping[str, str], columns: Sequence[str] = ()) -> Frame:
    """Parse CSV. A column is text unless it has a type, and missing `columns` are added empty."""
    import pandas  # Here, since a refusal or a preview should not wait for it.

    header = next(csv.reader([text.partition("\n")[0]]), [])
    numbers = {name: [""] for name in header if unescaped(name) in types}
    table = pandas.read_csv(
        io.BytesIO(text.encode()),
        dtype=defaultdict(lambda: "str", dict.fromkeys(numbers, "float")),
        na_values=numbers,
        keep_default_na=False,
    ).rename(columns=unescaped)
    for name in {*table.columns} - types.keys() if "'" in text else ():
        if any(cell[:1] == "'" for cell in table[name].unique()):
            table[name] = table[name].map(unescaped)
    lacking = [name for name in columns if name not in table]
    table = table.assign(**{name: nan if name in types else "" for name in lacking})
    return table.astype({name: kind for name, kind in types.items() if name in table})


def parse_table(text: str) -> Frame:
    """Read any table of a result but its predictions, whose columns a task may add to."""
    header = text.partition("\n")[0].split(",")
    # A feature's value may be a rule.
    names = {*header} - _TEXT_COLUMNS - ({"value"} if "feature" in header else set())
    return parse_frame(text, {n: "Int64" if _IS_COUNT.fullmatch(n) else "Float64" for n in names})


@lru_cache(maxsize=2**12)  # Most cells repeat.
def _escaped(cell: str) -> str:
    if not cell.isprintable():
        # Reading the file back turns every line end into `\n`, and pandas ends a cell at a NUL.
        cell = cell.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


# Reading back a result's tables, which a spreadsheet may have saved in the meantime.
#
# A spreadsheet turns the id 000001 into 1, and may sort rows, round numbers, or take 0.807 for 807.

_SHARE, _COUNT = (0.0, 1.0), (0.0, inf)
_SCORE = dict.fromkeys(("accuracy", "ci_low", "ci_high"), _SHARE)
# Of the tables that are read back and have no hash on record: what their numbers can be.
_RANGES: dict[str, dict[str, tuple[float, float]]] = {
    "summary.csv": _SCORE,
    "accuracy_by_group.csv": _SCORE,
    "overlap.csv": {"seen": _COUNT, "of": _COUNT},
    "distributions.csv": {"share": _SHARE},
    "biases.csv": {"shown": _COUNT, "of": _COUNT},
    "people.csv": {
        **dict.fromkeys(("accuracy", "sampled_accuracy", "lapse"), _SHARE),
        "correlation": (-1, 1),
        "log_likelihood": (-inf, 0),
    },
}
_ROUNDING = 1e-9
_REMEDY = "Restore it, or run its command again with --overwrite."


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def unedited(path: Path, text: str, sha256: str | None) -> str:
    """Give back the text of a table that must have this hash. Other line ends are no edit."""
    if text_hash(text) != sha256:
        raise UserError(
            f"{stored(path)} has been edited, or saved again by a spreadsheet. {_REMEDY}"
        )
    return text


def plausible(path: Path, text: str) -> str:
    """Give back the text of a table whose numbers must lie where those of its kind can."""
    if path.name not in _RANGES:
        return text
    for number, row in enumerate(parse_csv(text), start=2):
        for column, (low, high) in _RANGES[path.name].items():
            if not _is_empty_or_within(row.get(column), low, high):
                fault = f"{column} is {row[column]!r}" if column in row else f"{column} is missing"
                raise UserError(
                    f"{stored(path)}, row {number}: {fault}. A spreadsheet may have saved the "
                    f"file with other separators. {_REMEDY}"
                )
    return text


def _is_empty_or_within(cell: str | None, low: float, high: float) -> bool:
    try:
        return cell is not None and (not cell or low - _ROUNDING <= float(cell) <= high + _ROUNDING)
    except ValueError:
        return False
