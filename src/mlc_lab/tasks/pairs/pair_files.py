"""Files of input and output pairs: SCAN's lines, a table, or a file for each side."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.text import (
    MIB,
    PARQUET,
    Line,
    NumberedRow,
    lines_without_header,
    numbered_lines,
    read_table,
    read_text,
    suffix_of,
    tokens_text,
    under,
)
from mlc_lab.core.episodes import Example, make_example, split_tokens
from mlc_lab.tasks.episode_files import parse_pair

MAX_PAIR_FILE_BYTES = 256 * MIB
ADD_A_HEADER = "Add a header that names the columns input and output."

_COLUMNS = {
    "input": ("input", "in", "source", "src", "sentence", "command", "commands"),
    "output": ("output", "out", "target", "tgt", "logical form", "lf", "action", "actions"),
    "case": ("case", "category"),
}
# These often name a further column, so they count only if no column has a name from above.
_LOOSER_NAMES = {
    "input": ("question", "text", "utterance", "prompt", "nl"),
    "output": ("trg", "query", "answer", "completion", "response", "parse", "program", "sql", "mr"),
}
_NAME_ENDING = re.compile(r"( ?(text|sentence|sequence|seq|string|token))?s?$")
# As Python, numpy and R print a list of texts or of numbers.
_LIST_IN_A_CELL = re.compile(
    r"""(\[|c?\()(np\.str_\()?['"].*[])]|\[[-\d.,\s]*+(?<! )\]""", re.DOTALL
)

_MARKER = re.compile(r"\b(IN|OUT)\s*:", re.IGNORECASE)
_PAIR_LINE = re.compile(r'^[^\S\n]*"?IN\s*:.*OUT\s*:', re.IGNORECASE | re.MULTILINE)
# What a spreadsheet puts around the one or two cells that hold a line.
_CELL_MARKS = re.compile(r'^"(?=IN)|"?[,;]"?(?=OUT\s*:)|(?<![\s,;])"?[,;]+$', re.IGNORECASE)

_INPUT_FILES, _OUTPUT_FILES = ("src", "source", "encode"), ("tgt", "trg", "target", "decode")
_SIDE = re.compile(rf"(?<![a-z])({'|'.join(_INPUT_FILES + _OUTPUT_FILES)})(?![a-z])")
_LANGUAGE = re.compile(r"(?<=\.)(?!gz|xz|md|py|sh|pt)[a-z]{2}(?=(\.gz|\.xz)?$)")

_log = logging.getLogger(__name__)


class Item(NamedTuple):
    pair: Example
    case: str = ""


def items_by_line(path: Path) -> dict[int, Item]:
    text = "" if suffix_of(path) == PARQUET else read_text(path, MAX_PAIR_FILE_BYTES)
    marked = len(_PAIR_LINE.findall(text))
    if marked and (
        2 * marked >= sum(bool(own.strip(",;")) for _, own in numbered_lines(text))
        or not {"\t", ","} & {*text[:200]}
    ):
        items = _from_lines(text, path)
    elif _holds_one_side(text, path):
        files = _both_sides(path)
        items = _from_records(_parallel_records(*files), " and ".join(map(str, files)))
    else:
        records = read_table(path, lambda names: columns_of(tuple(names)), MAX_PAIR_FILE_BYTES)
        if records is None:
            records = _unnamed_records(path)
        items = _from_records(records, str(path))
    if not items:
        raise UserError(f"{path} holds no pairs. Write lines such as 'IN: jump OUT: I_JUMP'.")
    return items


# Tables


@lru_cache(maxsize=64)  # Each line of JSON brings the same names.
def columns_of(names: tuple[str, ...]) -> dict[str, str]:
    """Give the names of the input, the output and any case. Empty if a side has no column."""
    found = candidate_columns(names)
    if not (found["input"] and found["output"]):
        return {}
    for column in ("input", "output"):
        if found[column][1:]:
            rivals = " and ".join(map(repr, found[column]))
            raise UserError(f"{rivals} might each be the {column}. Name just one of them {column}.")
    return {column: own[0] for column, own in found.items() if own}


def candidate_columns(names: Sequence[str]) -> dict[str, list[str]]:
    """Give the names that could stand for the input, for the output and for the case."""
    plain = {name: re.sub(r"[\s_]+", " ", name).strip(" :#").casefold() for name in names}
    stems = {
        name: _NAME_ENDING.sub("", own.replace("-", " ")) or own for name, own in plain.items()
    }
    found = {}
    for column, known in _COLUMNS.items():
        wanted = (column,) if column in plain.values() else known
        found[column] = [name for name in names if plain[name] in wanted]
        if not found[column] and column in _LOOSER_NAMES:
            found[column] = [n for n in names if stems[n] in (*known, *_LOOSER_NAMES[column])]
    # Without a target, a source may say where the row came from.
    if [plain[name] for name in found["input"]] == ["source"] and "target" not in plain.values():
        found["input"] += [name for name in names if stems[name] in _LOOSER_NAMES["input"]]
    # A query is the output beside a question, and the input beside an answer.
    if not found["input"]:
        found["input"] = [name for name in names if stems[name] == "query"]
        found["output"] = [name for name in found["output"] if name not in found["input"]]
    return found


def _from_records(records: Sequence[NumberedRow], where: str) -> dict[int, Item]:
    items, may_be_lists = {}, {"input", "output"}
    for number, cells in records:
        with naming(f"{where}, line {number}"):
            own = _by_role(cells)
            words, output = (_side_text(own[side]) for side in ("input", "output"))
            case = "" if own.get("case") is None else tokens_text(own["case"])
            case = " ".join(split_tokens(case))
            if ")" in case and output.count("(") > output.count(")"):
                raise UserError(
                    "A bracket opens in the output and closes in the case. Put a cell that holds "
                    "the separator in quotation marks."
                )
            items[number] = Item(make_example(words, output), case)
        may_be_lists = {side for side in may_be_lists if _LIST_IN_A_CELL.fullmatch(str(own[side]))}
        may_be_lists = {side for side in may_be_lists if isinstance(own[side], str)}
    if items and may_be_lists and suffix_of(Path(where)) not in (".json", ".jsonl", PARQUET):
        raise UserError(
            f"Each {min(may_be_lists)} in {where} might be a list of tokens, or a text with "
            "brackets. Part the tokens by spaces alone, or save the table as JSON Lines or Parquet."
        )
    return items


def _side_text(cell: object) -> str:
    """Give a cell as text. A list of texts is a whole column or several answers, and is refused."""
    text = tokens_text(cell)
    if isinstance(cell, list) and 1 < len(cell) < len(text.split()):
        raise UserError(
            f"{cell!r:.80} is a list of several texts, and not of tokens. Give each pair a row of "
            "its own, with one text or one list of tokens for each side."
        )
    return text


def _by_role(cells: dict[str, Any]) -> dict[str, Any]:
    # Hugging Face keeps both sides in one object, under `translation`.
    inner = [own for own in cells.values() if isinstance(own, dict)]
    for own in (cells, *inner):
        if columns := columns_of(tuple(own)):
            return {role: own[name] for role, name in columns.items()}
    names = ", ".join(name for own in inner or [cells] for name in own)
    raise UserError(f"Nothing tells which of {names} are the sides. Name them input and output.")


def _unnamed_records(path: Path) -> list[NumberedRow]:
    """Read a table without a header as the input, the output and perhaps the case."""
    lines = lines_without_header(path, MAX_PAIR_FILE_BYTES)
    for number, cells in lines:
        with naming(f"{path}, line {number}"):
            split_tokens(" ".join(cells))  # Another encoding would be the truer cause.
        if len(cells) == 1:
            raise UserError(
                f"{path}, line {number} has one cell, and a pair needs two. Part them by a tab, "
                "or add a header that names the columns input and output. For a file of each "
                "side, name the two as train.src and train.tgt are."
            )
        if any(map(_PAIR_LINE.match, cells)):
            raise UserError(
                f"{path}, line {number} has a whole pair in one cell. Delete the other columns, or "
                "give each side a column, under the header input and output."
            )
    if lines[1:] and lines[0].cells in (["0", "1"], ["0", "1", "2"]):
        raise UserError(f"{path}, line 1 might be the header that pandas makes up. {ADD_A_HEADER}")
    if lines and all(len(cells) == 3 for _, cells in lines):
        if all(cells[0].isdecimal() for _, cells in lines):
            raise UserError(f"The first column of {path} might number its rows. {ADD_A_HEADER}")
        if _third_column_is_no_case(lines):
            raise UserError(
                f"The first or second column of {path} might hold labels, and the third the "
                f"outputs. {ADD_A_HEADER} Name a column of labels case."
            )
    _check_first_is_a_pair(lines, str(path))
    return under([*_COLUMNS][: max(2, len(lines[0].cells))], lines, path) if lines else []


def _check_first_is_a_pair(lines: Sequence[Line], where: str) -> None:
    """Refuse or warn of a first row that shares no token with the others, as a header would."""
    if not lines[1:]:
        return
    number, names = lines[0].number, lines[0].cells[:2]
    first = {token for name in names for token in name.split()}
    if first and all(first.isdisjoint(cell.split()) for _, cells in lines[1:] for cell in cells):
        if any(candidate_columns(names).values()):
            raise UserError(f"{where}, line {number} might be a header. {ADD_A_HEADER}")
        _log.warning(
            "%s, line %d is read as a pair. If it is a header, name its columns input and output.",
            *(where, number),
        )


def _third_column_is_no_case(lines: Sequence[Line]) -> bool:
    """Guess whether the columns are others than input, output and case.

    Cases are few and short, and an input seldom has several outputs.
    """
    first, second, third = map(set, zip(*(line.cells for line in lines), strict=True))
    if 2 * len(first) <= len(second) and len(first) < len(third):
        return True
    has_lone_tokens = any(all(" " not in cell for cell in cells) for cells in (first, second))
    return has_lone_tokens and sum(" " in cell for cell in third) > max(1, len(lines) / 2)


# Lines such as `IN: jump OUT: I_JUMP`


def _from_lines(text: str, path: Path) -> dict[int, Item]:
    lines = [(number, line) for number, line in numbered_lines(text) if line.strip(",;")]
    first = next((index for index, (_, line) in enumerate(lines) if _MARKER.search(line)), 0)
    for number, _ in lines[:first]:
        _log.warning("%s, line %d is taken as a title, and ignored.", path, number)
    lines = lines[first:]
    _check_no_further_column(lines, path)
    is_from_cells = _are_from_cells([line for _, line in lines])
    if is_from_cells and any(line[-1] in ",;" for _, line in lines):
        if suffix_of(path) != ".csv":
            raise UserError(
                f"{path}: the commas or semicolons that end its lines might be empty cells or "
                "belong to tokens. Name the file .csv for the one, or use JSON Lines for the other."
            )
        _log.warning("%s: commas and semicolons that end a line are taken as empty cells.", path)
    items = {}
    for number, line in lines:
        with naming(f"{path}, line {number}"):
            bare = _without_cell_marks(line) if is_from_cells or line[0] == '"' else line
            items[number] = Item(parse_pair(bare))
    return items


def _check_no_further_column(lines: Sequence[tuple[int, str]], path: Path) -> None:
    """Refuse a separator that every output has equally often, or that stands among spaces."""
    separator = r'\t|[,;](?=\w[^"]*$)' if suffix_of(path) == ".csv" else r"\t"
    outputs = {number: _MARKER.split(line)[-1].strip() for number, line in lines}
    counts = {len(re.findall(separator, output)) for output in outputs.values()}
    is_regular = len(lines) > 1 and len(counts) == 1
    for number, output in outputs.items():
        first, *further = re.split(separator, output)
        if further and (is_regular or first.split()[1:]):
            raise UserError(
                f"{path}, line {number}: what follows the tab or other separator might be output "
                "or a further column. Part tokens by spaces, or save a table with the header "
                "input and output."
            )


def _are_from_cells(lines: Sequence[str]) -> bool:
    """Tell whether a spreadsheet put its quotes and separators around every line.

    If a final comma belongs to a token, some line lacks it, or the token also stands mid-line.
    """
    if not all(map(_CELL_MARKS.search, lines)):
        return False
    outputs = [_MARKER.split(line)[-1].split() for line in lines]
    within = {token for output in outputs for token in output[:-1] if token[-1] in ",;"}
    return not any(output[-1] in within for output in outputs if output)


def _without_cell_marks(line: str) -> str:
    bare = _CELL_MARKS.sub(" ", line).strip()
    return bare.removesuffix('"') if re.search(r'(^|[,;])"(IN|OUT)', line, re.IGNORECASE) else bare


# A file for each side


def other_sides(path: Path) -> list[Path]:
    """Give the files that are named as `train.tgt` is to `train.src`, or `a.zh` to `a.en`."""
    name = path.name.lower()
    if not (side := _side(path)):
        return []
    if side[0] in _INPUT_FILES + _OUTPUT_FILES:
        middle = "|".join(_OUTPUT_FILES if side[0] in _INPUT_FILES else _INPUT_FILES)
    else:
        middle = _LANGUAGE.pattern
    wanted = f"{re.escape(name[: side.start()])}({middle}){re.escape(name[side.end() :])}"
    others = (other for other in path.parent.iterdir() if other.name != path.name)
    return sorted(other for other in others if re.fullmatch(wanted, other.name.lower()))


def is_named_by_language(path: Path) -> bool:
    """Tell whether a parallel file's name, such as `train.en`, leaves its side open."""
    side = _side(path)
    return side is not None and side[0] not in _INPUT_FILES + _OUTPUT_FILES


def _side(path: Path) -> re.Match[str] | None:
    """Find the last part of the name that tells a side, so `target_domain.src` holds inputs."""
    name = path.name.lower()
    if suffix_of(path)[1:] not in (*_INPUT_FILES, *_OUTPUT_FILES, "txt", ""):
        return _LANGUAGE.search(name)
    return next(reversed([*_SIDE.finditer(name)]), None)


def _holds_one_side(text: str, path: Path) -> bool:
    """Tell whether it is a parallel file. That takes two signs, as a table may be `source.txt`."""
    has_extension = suffix_of(path)[1:] in _INPUT_FILES + _OUTPUT_FILES
    return sum([has_extension, bool(other_sides(path)), "\t" not in text]) >= 2


def _both_sides(path: Path) -> tuple[Path, Path]:
    """Give the inputs' file and the outputs'. Of two languages, the one named is the input."""
    side, others = _side(path), other_sides(path)
    if not side or not others:
        raise UserError(
            f"{path} seems to hold one side of each pair. Put the other side beside it, named as "
            "train.tgt is to train.src."
        )
    if others[1:]:
        rivals = " and ".join(map(str, others))
        raise UserError(f"{rivals} might each be the other side of {path}. Keep just one there.")
    return (others[0], path) if side[0] in _OUTPUT_FILES else (path, others[0])


def _parallel_records(inputs: Path, outputs: Path) -> list[NumberedRow]:
    _log.info("%s is read as the inputs, and %s as their outputs.", inputs, outputs)
    lines = list(_side_by_side(inputs, outputs))
    for number, sides in lines:
        if all(side.split()[0] == "#" for side in sides):
            raise UserError(
                f"{inputs} and {outputs}, line {number} might be a comment or a pair. Delete a "
                "comment. For a pair that starts with the token #, save both as JSON Lines."
            )
    if lines and columns_of(tuple(lines[0].cells)):
        del lines[0]
    else:
        _check_first_is_a_pair(lines, f"{inputs} and {outputs}")
    return under(["input", "output"], lines, inputs)


def _side_by_side(*files: Path) -> Iterator[Line]:
    both = " and ".join(map(str, files))
    texts = [read_text(file, MAX_PAIR_FILE_BYTES).rstrip() for file in files]
    inputs, outputs = (text.split("\n") if text else [] for text in texts)
    if len(inputs) != len(outputs):
        raise UserError(
            f"{both} have {len(inputs)} and {len(outputs)} lines. Give each input its output on "
            "the same line, and put any blank line in both files or in neither."
        )
    for number, sides in enumerate(zip(inputs, outputs, strict=True), start=1):
        cells = [side.strip() for side in sides]
        if all(cells):
            yield Line(number, cells)
        elif any(cells):
            raise UserError(
                f"{files[cells.index('')]}, line {number} is blank, and the other file's is not. "
                f"Check that {both} are in step."
            )
