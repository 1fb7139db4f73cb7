"""Files of input and output pairs: SCAN's lines, a table such as COGS's, or JSON Lines."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.text import read_text
from mlc_lab.data.episode_text import make_example, parse_pair
from mlc_lab.grammar.examples import Example

_COLUMNS = {
    "input": ("input", "in", "source", "src", "sentence", "command", "commands"),
    "output": ("output", "out", "target", "tgt", "logical form", "lf", "action", "actions"),
    "case": ("case", "category"),
}
_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas"}
_MARKER = re.compile(r"\b(IN|OUT)\s*:", re.IGNORECASE)
_PAIR_LINE = re.compile(r"^\s*IN\s*:.*OUT\s*:", re.IGNORECASE | re.MULTILINE)
_log = logging.getLogger(__name__)

_Row = tuple[int, list[str]]


class Item(NamedTuple):
    pair: Example
    case: str = ""


def read_items(path: Path) -> list[Item]:
    text = read_text(path)
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), start=1)]
    lines = [(n, line) for n, line in lines if line and line[0] != "#"]
    if _PAIR_LINE.search(text):
        items = list(_from_lines(lines, path))
    elif ".jsonl" in path.name.lower() or (lines and lines[0][1].startswith('{"')):
        items = list(_from_json(lines, path))
    else:
        items = list(_from_table(text, path))
    if not items:
        raise UserError(f"{path} holds no pairs. Write lines such as 'IN: jump OUT: I_JUMP'.")
    return items


def _from_lines(lines: Sequence[tuple[int, str]], path: Path) -> Iterator[Item]:
    is_above = True
    for number, line in lines:
        if is_above := is_above and not _MARKER.search(line):
            _log.warning("%s, line %d is taken as a title, and passed over.", path, number)
            continue
        with naming(f"{path}, line {number}"):
            yield Item(parse_pair(line))


def _from_json(lines: Sequence[tuple[int, str]], path: Path) -> Iterator[Item]:
    for number, line in lines:
        with naming(f"{path}, line {number}"):
            try:
                record = dict(json.loads(line).items())
            except (ValueError, AttributeError, RecursionError):
                record = {}
            if not (places := _places(list(record))):
                raise UserError('Expected an object such as {"input": "jump", "output": "I_JUMP"}.')
            yield _item(list(map(_as_text, record.values())), places)


def _as_text(value: object) -> str:
    tokens = value if isinstance(value, list) else [value]
    return " ".join(str(token) for token in tokens if token is not None)


def _from_table(text: str, path: Path) -> Iterator[Item]:
    tables = {delimiter: _rows(text, delimiter) for delimiter in _DELIMITERS}
    for rows in tables.values():
        for index, (_, cells) in enumerate(rows[:20]):
            if places := _places(cells):
                if above := [number for number, other in rows[:index] if len(other) > 1]:
                    _log.warning("%s, line %d is above the header; passed over.", path, above[0])
                yield from _items(rows[index + 1 :], places, len(cells), path)
                return
    fits = {d: sum(len(cells) in (2, 3) for _, cells in rows) for d, rows in tables.items()}
    # Tokens are often commas or semicolons, as in COGS, and never tabs.
    delimiter = "\t" if 2 * fits["\t"] > len(tables["\t"]) else max(fits, key=fits.__getitem__)
    if delimiter != "\t" and fits[";"] == fits[","]:
        raise UserError(
            f"{path} might be parted by commas or by semicolons. Add the header input and output."
        )
    rows = tables[delimiter]
    width = len(rows[0][1]) if rows else 0
    _warn_of_an_unknown_header(rows, path)
    yield from _items(rows, {"input": 0, "output": 1, "case": 2}, min(max(width, 2), 3), path)


def _rows(text: str, delimiter: str) -> list[_Row]:
    """Line by line, so that a stray quotation mark cannot swallow the rows below it."""
    rows = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            cells = next(csv.reader(io.StringIO(line), delimiter=delimiter, strict=True), [])
        except csv.Error:
            cells = line.split(delimiter)
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith("#"):
            rows.append((number, cells))
    return rows


def _places(names: Sequence[str]) -> dict[str, int] | None:
    plain = [re.sub(r"[\s_]+", " ", name).strip(" :").casefold() for name in names]
    places = {
        column: plain.index(found[0])
        for column, known in _COLUMNS.items()
        if (found := [name for name in known if name in plain])
    }
    return places if places.keys() >= {"input", "output"} else None


def _items(rows: Sequence[_Row], places: dict[str, int], width: int, path: Path) -> Iterator[Item]:
    for number, cells in rows:
        with naming(f"{path}, line {number}"):
            if not max(places["input"], places["output"]) < len(cells) <= width:
                raise UserError(
                    f"Expected {width} cells, with an input and an output, but found {len(cells)}. "
                    "Mend the line. A title needs the header input and output below it."
                )
            yield _item(cells, places)


def _item(cells: Sequence[str], places: dict[str, int]) -> Item:
    case = cells[places["case"]] if places.get("case", len(cells)) < len(cells) else ""
    return Item(make_example(cells[places["input"]], cells[places["output"]]), case)


def _warn_of_an_unknown_header(rows: Sequence[_Row], path: Path) -> None:
    first = {token for cell in rows[0][1][:2] for token in cell.split()} if rows[1:] else None
    if first and all(first.isdisjoint(cell.split()) for _, cells in rows[1:] for cell in cells):
        _log.warning(
            "%s, line %d is read as a pair. If it is a header, name its columns input and output.",
            *(path, rows[0][0]),
        )
