"""Files of input and output pairs: SCAN's lines, a table, JSON Lines, or a file for each side."""

import logging
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.json_text import parse_json_lines
from mlc_lab.base.text import MIB, numbered_lines, read_text
from mlc_lab.core.examples import Example, make_example, split_tokens
from mlc_lab.tasks.files.episode_text import parse_pair
from mlc_lab.tasks.pairs.pair_tables import places_of, table_rows
from mlc_lab.tasks.pairs.parallel_files import (
    both_sides,
    has_a_sides_extension,
    other_sides,
    parallel_rows,
)

MAX_PAIR_FILE_BYTES = 256 * MIB

_JSON_LINE = re.compile(r"""(\[\s*+)?\{\s*+["'][^"']*["']\s*:|\[$""")
_MARKER = re.compile(r"\b(IN|OUT)\s*:", re.IGNORECASE)
_PAIR_LINE = re.compile(r'^[^\S\n]*"?IN\s*:.*OUT\s*:', re.IGNORECASE | re.MULTILINE)
# What a spreadsheet puts around the one or two cells that hold a line.
_CELL_MARKS = re.compile(r'^"(?=IN)|"?[,;]"?(?=OUT\s*:)|(?<![\s,;])"?[,;]+$', re.IGNORECASE)
_log = logging.getLogger(__name__)

_Lines = Sequence[tuple[int, str]]


class Item(NamedTuple):
    pair: Example
    case: str = ""


def read_items(path: Path) -> list[Item]:
    return list(items_by_line(path).values())


def items_by_line(path: Path) -> dict[int, Item]:
    text = read_text(path, MAX_PAIR_FILE_BYTES)
    lines = [(number, line) for number, line in numbered_lines(text) if line.strip(",;")]
    if _PAIR_LINE.search(text):
        items = _from_lines(lines, path)
    elif ".jsonl" in path.name.lower() or any(_JSON_LINE.match(line) for _, line in lines[:2]):
        items = _from_cells(_json_rows(text, path), path)
    elif _holds_one_side(text, path):
        files = both_sides(path)
        items = _from_cells(parallel_rows(files, MAX_PAIR_FILE_BYTES), *files)
    else:
        items = _from_cells(table_rows(text, path), path)
    if not items:
        raise UserError(f"{path} holds no pairs. Write lines such as 'IN: jump OUT: I_JUMP'.")
    return items


def _holds_one_side(text: str, path: Path) -> bool:
    """A table may be called `source.txt`, so one sign alone is not enough."""
    signs = has_a_sides_extension(path), bool(other_sides(path)), "\t" not in text
    return sum(signs) >= 2


def _from_lines(lines: _Lines, path: Path) -> dict[int, Item]:
    first = next((index for index, (_, line) in enumerate(lines) if _MARKER.search(line)), 0)
    for number, _ in lines[:first]:
        _log.warning("%s, line %d is taken as a title, and ignored.", path, number)
    lines = lines[first:]
    if lines[1:] and all(_MARKER.split(line)[-1].strip().count("\t") == 1 for _, line in lines):
        raise UserError(
            f"{path}, line {lines[0][0]}: what follows the tab might be output or a further "
            "column. Part tokens by spaces, or save a table with the header input and output."
        )
    is_from_cells = _are_from_cells([line for _, line in lines])
    if is_from_cells and any(line[-1] in ",;" for _, line in lines):
        _log.warning("%s: commas and semicolons that end a line are taken as empty cells.", path)
    items = {}
    for number, line in lines:
        with naming(f"{path}, line {number}"):
            bare = _without_cell_marks(line) if is_from_cells or line[0] == '"' else line
            items[number] = Item(parse_pair(bare))
    return items


def _are_from_cells(lines: Sequence[str]) -> bool:
    """A token may end in a comma too. Then some line lacks one, or it stands within a line."""
    if not all(map(_CELL_MARKS.search, lines)):
        return False
    outputs = [_MARKER.split(line)[-1].split() for line in lines]
    within = {token for output in outputs for token in output[:-1] if token[-1] in ",;"}
    return not any(output[-1] in within for output in outputs if output)


def _without_cell_marks(line: str) -> str:
    bare = _CELL_MARKS.sub(" ", line).strip()
    return bare.removesuffix('"') if re.search(r'(^|[,;])"(IN|OUT)', line, re.IGNORECASE) else bare


def _json_rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    for number, record in parse_json_lines(text, path):
        with naming(f"{path}, line {number}"):
            if not isinstance(record, dict) or not (places := places_of(list(record))):
                raise UserError('Expected an object such as {"input": "jump", "output": "I_JUMP"}.')
            values = list(record.values())
            cells = {column: _as_text(values[index]) for column, index in places.items()}
        yield number, cells


def _as_text(value: object) -> str:
    tokens = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(token, str | bool) for token in tokens):
        raise UserError(f"Expected a text or a list of tokens, but found {reprlib.repr(value)}.")
    return " ".join(map(str, tokens))


def _from_cells(rows: Iterable[tuple[int, Mapping[str, str]]], *files: Path) -> dict[int, Item]:
    items, where = {}, " and ".join(map(str, files))
    for number, cells in rows:
        with naming(f"{where}, line {number}"):
            case = " ".join(split_tokens(cells.get("case", "")))
            items[number] = Item(make_example(cells["input"], cells["output"]), case)
    return items
