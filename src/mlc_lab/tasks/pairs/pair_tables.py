"""The rows of a table of pairs, as a spreadsheet or a script saved it."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlc_lab.base.errors import UserError, naming

_COLUMNS = {
    "input": ("input", "in", "source", "src", "sentence", "command", "commands"),
    "output": ("output", "out", "target", "tgt", "logical form", "lf", "action", "actions"),
    "case": ("case", "category"),
}
# These often name a further column, so they count only where none of the above stands.
_LOOSER_NAMES = {
    "input": ("question", "text", "utterance", "prompt", "nl"),
    "output": ("trg", "query", "answer", "completion", "response", "parse", "program", "sql", "mr"),
}
_NAME_ENDING = re.compile(r"( ?(text|sentence|sequence|seq|string|token))?s?$")
_UNDER_NO_HEADER = {"input": 0, "output": 1, "case": 2}
ADD_A_HEADER = "Add a header that names the columns input and output."
_ROWS_ABOVE_A_HEADER = 20
_log = logging.getLogger(__name__)


class _Row(NamedTuple):
    number: int
    cells: list[str]
    """None at all, where quotation marks do not pair up."""

    @property
    def is_comment(self) -> bool:
        return bool(self.cells) and self.cells[0].startswith("#")


def places_of(names: Sequence[str]) -> dict[str, int] | None:
    """Where the input, the output and any case stand. None if these are no names of columns."""
    found = _candidates(names)
    if not (found["input"] and found["output"]):
        return None
    for column in ("input", "output"):
        if found[column][1:]:
            rivals = " and ".join(repr(names[i]) for i in found[column])
            raise UserError(f"{rivals} might each be the {column}. Name just one of them {column}.")
    return {column: places[0] for column, places in found.items() if places}


def _candidates(names: Sequence[str]) -> dict[str, list[int]]:
    plain = [re.sub(r"[\s_]+", " ", name).strip(" :#").casefold() for name in names]
    stems = [_NAME_ENDING.sub("", name.replace("-", " ")) or name for name in plain]
    found = {}
    for column, known in _COLUMNS.items():
        wanted = (column,) if column in plain else known
        found[column] = [i for i, name in enumerate(plain) if name in wanted]
        if not found[column] and column in _LOOSER_NAMES:
            wanted = (*known, *_LOOSER_NAMES[column])
            found[column] = [i for i, stem in enumerate(stems) if stem in wanted]
    # A query is the output beside a question, and the input beside an answer.
    if not found["input"] and "query" in stems:
        found["input"] = [stems.index("query")]
        found["output"] = [i for i in found["output"] if i not in found["input"]]
    return found


def table_rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by column."""
    text = re.sub(r"[^\S\t\n ]", " ", text)  # The csv module knows no other space.
    tables = {delimiter: _rows(text, delimiter) for delimiter in "\t;,"}
    for rows in tables.values():
        for index, header in enumerate(rows[:_ROWS_ABOVE_A_HEADER]):
            with naming(f"{path}, line {header.number}"):
                places = places_of(header.cells)
            if places:
                _warn_of(
                    [row for row in rows[:index] if not row.is_comment], "above the header", path
                )
                below = [row for row in rows[index + 1 :] if row.cells != header.cells]
                return _by_column(below, places, len(header.cells), path)
    rows = tables[_likeliest_delimiter(tables, path)]
    data = [row for row in rows if not row.is_comment]
    _check_needs_no_header(data, path)
    width = min(max(len(data[0].cells), 2), 3) if data else 2
    return _by_column(rows, _UNDER_NO_HEADER, width, path)


def _rows(text: str, delimiter: str) -> list[_Row]:
    # It allows spaces before a quoted cell, and none after it.
    text = re.sub(rf'(?<=[^"]")( +(?={delimiter})|[ \t]+$)', "", text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows, start = [], 1
    try:
        for cells in reader:
            rows.append((start, cells))
            start = reader.line_num + 1
    except csv.Error:
        if delimiter != "\t":
            return [*_trimmed(rows), _Row(start, [])]
        # Scripts write tabs without any quoting, so there a quotation mark may be a token.
        rows = [(n, line.split("\t")) for n, line in enumerate(text.split("\n"), start=1)]
    return _trimmed(rows)


def _trimmed(rows: Sequence[tuple[int, list[str]]]) -> list[_Row]:
    trimmed = [_Row(number, [cell.strip() for cell in cells]) for number, cells in rows]
    for _, cells in trimmed:
        while cells and not cells[-1]:
            cells.pop()
    return [row for row in trimmed if row.cells]


def _likeliest_delimiter(tables: dict[str, list[_Row]], path: Path) -> str:
    data = {key: [row for row in rows if not row.is_comment] for key, rows in tables.items()}
    fits = {key: sum(len(row.cells) in (2, 3) for row in rows) for key, rows in data.items()}
    # Tokens are often commas or semicolons, as in COGS, and never tabs.
    if 2 * sum(len(row.cells) > 1 for row in data["\t"]) > len(data["\t"]):
        return "\t"
    if fits[";"] == fits[","] > fits["\t"]:
        raise UserError(f"{path} might be parted by commas or by semicolons. {ADD_A_HEADER}")
    return max(fits, key=fits.__getitem__)


def _check_needs_no_header(rows: Sequence[_Row], path: Path) -> None:
    if rows and all(len(cells) == 3 and cells[0].isdecimal() for _, cells in rows):
        raise UserError(f"The first column of {path} might number its rows. {ADD_A_HEADER}")
    if rows and all(len(cells) == 3 for _, cells in rows) and _third_column_is_no_case(rows):
        raise UserError(
            f"The first or second column of {path} might hold labels, and the third the outputs. "
            f"{ADD_A_HEADER} Name a column of labels case."
        )
    check_first_is_a_pair(rows, str(path))


def check_first_is_a_pair(rows: Sequence[tuple[int, list[str]]], where: str) -> None:
    """A title or a header shares no token with the rows below it."""
    if not rows[1:]:
        return
    number, names = rows[0][0], rows[0][1][:2]
    first = {token for name in names for token in name.split()}
    if first and all(first.isdisjoint(cell.split()) for _, cells in rows[1:] for cell in cells):
        if any(_candidates(names).values()):
            raise UserError(f"{where}, line {number} might be a header. {ADD_A_HEADER}")
        _log.warning(
            "%s, line %d is read as a pair. If it is a header, name its columns input and output.",
            *(where, number),
        )


def _third_column_is_no_case(rows: Sequence[_Row]) -> bool:
    """Cases are few and short, and an input seldom has several outputs."""
    first, second, third = map(set, zip(*(row.cells for row in rows), strict=True))
    if 2 * len(first) <= len(second) and len(first) < len(third):
        return True
    has_lone_tokens = any(all(" " not in cell for cell in cells) for cells in (first, second))
    return has_lone_tokens and sum(" " in cell for cell in third) > max(1, len(rows) / 2)


def _by_column(
    rows: Sequence[_Row], places: dict[str, int], width: int, path: Path
) -> Iterator[tuple[int, dict[str, str]]]:
    sides = places["input"], places["output"]
    # In a column of ids, `#1` starts no comment.
    comments = {r.number: r for r in rows if r.is_comment and (0 in sides or not r.cells[1:])}
    _warn_of(list(comments.values()), "taken as a comment", path)
    for number, cells in rows:
        if number in comments:
            continue
        with naming(f"{path}, line {number}"):
            if not cells or any("\n" in cell for i, cell in enumerate(cells) if i in sides):
                raise UserError("Its quotation marks do not pair up within a cell. Mend them.")
            if not max(sides) < len(cells) <= width:
                raise UserError(
                    f"Expected {width} cells, with an input and an output, but found {len(cells)}. "
                    "Mend the line. A title or a further column needs the header input and output."
                )
        yield number, {column: cells[i] for column, i in places.items() if i < len(cells)}


def _warn_of(passed_over: Sequence[_Row], reason: str, path: Path) -> None:
    if numbers := [row.number for row in passed_over if row.cells[1:]]:
        _log.warning(
            "%s: %d row(s) of several cells are %s and ignored, first line %d.",
            *(path, len(numbers), reason, numbers[0]),
        )
