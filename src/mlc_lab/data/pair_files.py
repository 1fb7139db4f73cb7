"""Files of input and output pairs: SCAN's lines, a table such as COGS's, or JSON Lines."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.text import read_text
from mlc_lab.data.episode_text import make_example, parse_pair
from mlc_lab.data.pair_tables import places_of, table_rows
from mlc_lab.grammar.examples import Example

_MARKER = re.compile(r"\b(IN|OUT)\s*:", re.IGNORECASE)
_PAIR_LINE = re.compile(r'^[^\S\n]*"?IN\s*:.*OUT\s*:', re.IGNORECASE | re.MULTILINE)
# What a spreadsheet puts around the one or two cells that hold a line.
_CELL_MARKS = re.compile(r'^"(?=IN)|"?[,;]"?(?=OUT\s*:)|(?<![\s,;])"?[,;]+$', re.IGNORECASE)
_ONE_TAB_IN_THE_OUTPUT = re.compile(r"OUT\s*:\s*[^\t\s][^\t]*\t[^\t]+$", re.IGNORECASE)
_log = logging.getLogger(__name__)

_Lines = Sequence[tuple[int, str]]


class Item(NamedTuple):
    pair: Example
    case: str = ""


def read_items(path: Path) -> list[Item]:
    text = read_text(path)
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), start=1)]
    lines = [(n, line) for n, line in lines if line.strip(",;") and line[0] != "#"]
    if re.match(r"\s*\[\s*\{", text):
        raise UserError(f"{path} is one JSON array. Save it as JSON Lines, with an object a line.")
    if _PAIR_LINE.search(text):
        items = list(_from_lines(lines, path))
    elif ".jsonl" in path.name.lower() or (lines and re.match(r'\{\s*"', lines[0][1])):
        items = [_item(number, _record(number, line, path), path) for number, line in lines]
    else:
        items = [_item(number, cells, path) for number, cells in table_rows(text, path)]
    if not items:
        raise UserError(f"{path} holds no pairs. Write lines such as 'IN: jump OUT: I_JUMP'.")
    return items


def _from_lines(lines: _Lines, path: Path) -> Iterator[Item]:
    first = next((index for index, (_, line) in enumerate(lines) if _MARKER.search(line)), 0)
    for number, _ in lines[:first]:
        _log.warning("%s, line %d is taken as a title, and passed over.", path, number)
    lines = lines[first:]
    if lines[1:] and all(_ONE_TAB_IN_THE_OUTPUT.search(line) for _, line in lines):
        raise UserError(
            f"{path}, line {lines[0][0]}: what follows the tab might be output or a further "
            "column. Part tokens by spaces, or save a table with the header input and output."
        )
    # Only where every line has them, since a token may end in a comma too.
    bare = [_without_cell_marks(line) for _, line in lines]
    is_from_cells = all(_CELL_MARKS.search(line) for _, line in lines)
    for (number, line), unmarked in zip(lines, bare, strict=True):
        with naming(f"{path}, line {number}"):
            yield Item(parse_pair(unmarked if is_from_cells or line[0] == '"' else line))


def _without_cell_marks(line: str) -> str:
    bare = _CELL_MARKS.sub(" ", line).strip()
    return bare.removesuffix('"') if re.search(r'(^|[,;])"(IN|OUT)', line, re.IGNORECASE) else bare


def _record(number: int, line: str, path: Path) -> dict[str, str]:
    try:
        record = dict(json.loads(line).items())
    except (ValueError, AttributeError, RecursionError):
        record = {}
    with naming(f"{path}, line {number}"):
        if not (places := places_of(list(record))):
            raise UserError('Expected an object such as {"input": "jump", "output": "I_JUMP"}.')
    values = list(record.values())
    return {column: _as_text(values[index]) for column, index in places.items()}


def _as_text(value: object) -> str:
    tokens = value if isinstance(value, list) else [value]
    return " ".join(str(token) for token in tokens if token is not None)


def _item(number: int, cells: Mapping[str, str], path: Path) -> Item:
    with naming(f"{path}, line {number}"):
        return Item(make_example(cells["input"], cells["output"]), cells.get("case", ""))
