"""Tables for people to read: on the page, in a terminal, or as LaTeX."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, product, zip_longest
from math import ceil
from operator import itemgetter
from textwrap import wrap
from typing import Any, NamedTuple, TypeAlias

# Tables for people to read, on the page, in LaTeX or in a terminal.


class Table(NamedTuple):
    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    judged_on: str = "all"
    """The queries that its numbers are on, or empty if they are no accuracies."""
    data: Sequence[Mapping[str, object]] | None = None
    """For its CSV file, where the cells hold several numbers each."""
    is_grouped: bool = False
    """Whether the first column heads groups of rows, each of which is its own table in LaTeX."""


def score_columns(score: Sequence[float] | None, prefix: str) -> dict[str, object]:
    names = ("episodes", "queries", "score", "ci_low", "ci_high")
    return {prefix + name: score and score[index] for index, name in enumerate(names)}


def percent(share: float | None, digits: int = 1) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None else f"{percent(low)} to {percent(high)}"


def with_interval(value: float | None, low: float | None, high: float | None) -> str:
    return (
        ""
        if value is None or low is None or high is None
        else f"{value:.1%} ({100 * low:.1f} to {100 * high:.1f})"
    )


def case_table(scores: Sequence[Mapping[str, Any]]) -> Table:
    """Lay out the rows of `cases.csv`, with a column for each model and kind of match."""
    is_exact = all(row["match"] == "exact" for row in scores)
    columns: dict[str, dict[str, str]] = {}
    for row in scores:
        name = row["model"] if is_exact else f"{row['model']}, {row['match']}"
        cell = with_interval(row["accuracy"], row["ci_low"], row["ci_high"])
        columns.setdefault(name, {})[row["case"]] = cell
    sizes = {row["case"]: str(row["queries"]) for row in scores}
    rows = [[case, sizes[case], *(own.get(case, "") for own in columns.values())] for case in sizes]
    caption = "Accuracy by case"
    if not is_exact:
        caption += (
            ". Every other score is by exact match. The semantic match, by which SLOG and ReCOGS "
            "are published, ignores the order of roles and the numbers of variables"
        )
    return Table("cases", caption, ["case", "items", *columns], rows, data=scores)


# Tables as LaTeX, which needs the booktabs package.

_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these would be read as part of the line break before it.
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
}
# In characters, on the 345 points of the class article, in its usual and in a small size.
_PAGE_WIDTH, _SMALL_PAGE_WIDTH = 68, 90
_NOTE_WIDTH, _CELL_WIDTH, _GAP = 76, 26, 2
_LINES_ON_A_PAGE = 38
# Without the package graphicx, a table is not shrunk, and still compiles.
_SMALL = r"\footnotesize\setlength{\tabcolsep}{3pt}\providecommand{\resizebox}[3]{#3}\noindent"
_SHRUNK_IF_TOO_WIDE = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
_Cells: TypeAlias = Sequence[Sequence[Sequence[str]]]
"""The lines of each cell in each row."""
_GREEK_NAME = re.compile(r"GREEK (?:SMALL|CAPITAL) LETTER (?:FINAL )?(\w+)")
# Mathematics has a command for each Greek letter that is unlike a Latin one.
_LIKE_LATIN = dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))  # noqa: RUF001
_ACUTE = "\N{COMBINING ACUTE ACCENT}"
# Of the Latin letters and signs up to U+017E, those that LaTeX's default fonts lack.
_NOT_IN_DEFAULT_FONTS = "«»ÐÞðþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų"
_OTHER_CHARACTERS = (
    r"% A character that the font lacks is shown as its code point. With XeLaTeX or LuaLaTeX, "
    "choose a font that has it.\n"
    r"\providecommand{\mlcchar}[2]{\ifnum0\ifdefined\Uchar\iffontchar\font"
    r'"#1 1\fi\fi=1 #2\else[U+#1]\fi}%'
)


def _spelt(character: str) -> str:
    """Spell a character so that pdfLaTeX takes it without further packages."""
    if character.isascii():
        return _ESCAPES.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    greek = _GREEK_NAME.fullmatch(unicodedata.name(letter, ""))
    if greek and "\u0391" <= letter <= "\u03c9" and marks in ([], [_ACUTE]):
        name = greek[1].replace("LAMDA", "LAMBDA")
        small = f"var{name.lower()}" if "FINAL" in greek[0] else name.lower()
        name = name.title() if letter.isupper() else small
        symbol = rf"\mathrm{{{_LIKE_LATIN[letter]}}}" if letter in _LIKE_LATIN else rf"\{name}"
        return rf"$\acute{{{symbol}}}$" if marks else f"${symbol}$"
    is_latin = "\xa0" <= character <= "\u017e" and character not in _NOT_IN_DEFAULT_FONTS
    if is_latin or character in "\N{EN DASH}\N{EM DASH}\N{HORIZONTAL ELLIPSIS}":
        return character
    return rf"\mlcchar{{{ord(character):04X}}}{{{character}}}"


def latex_table(table: Table, note: str = "") -> str:
    r"""
    >>> print(latex_table(Table("name", "A caption", ["$x_"], [["50%"]])).splitlines()[2])
    \$x\_ \\
    """

    parts = [part for title, group in _groups(table).items() for part in _parts(group, title)]
    is_wide = any(part.is_wide for part in parts)
    tabulars = [_tabular(part, note if part is parts[-1] else "") for part in parts]
    if is_wide:
        tabulars = [f"{_SHRUNK_IF_TOO_WIDE}{{{tabular}}}" for tabular in tabulars]
    text = "\\par\\medskip\\noindent\n".join(tabulars)
    text = f"{{{_SMALL}{text}}}\n" if is_wide else f"{text}\n"
    return f"{_OTHER_CHARACTERS}\n{text}" if r"\mlcchar{" in text else text


class _Part(NamedTuple):
    """As much of a table as fits a page, under its header."""

    title: str
    cells: _Cells
    alignment: str
    is_wide: bool


def _tabular(part: _Part, note: str) -> str:
    def spelt(text: str) -> str:
        text = "".join(map(_spelt, unicodedata.normalize("NFC", text)))
        return re.sub("-(?=-)", "-{}", text)  # LaTeX would join two hyphens into a dash.

    header, *rows = (
        "\n".join(" & ".join(map(spelt, line)) + r" \\" for line in zip_longest(*row, fillvalue=""))
        for row in part.cells
    )
    span = rf"\multicolumn{{{len(part.alignment)}}}{{l}}"
    title = [rf"{span}{{{spelt(part.title)}}} \\"] if part.title else []
    top = [rf"\begin{{tabular}}{{{part.alignment}}}", *title, r"\toprule", header, r"\midrule"]
    notes = (spelt(own) for said in note.splitlines() for own in wrap(said, _NOTE_WIDTH))
    below = [rf"{span}{{\footnotesize {own}}} \\" for own in notes]
    return "\n".join([*top, *rows, r"\bottomrule", *below, r"\end{tabular}"])


def _groups(table: Table) -> dict[str, Table]:
    """Give the table of each group under its name, or the whole table under none."""
    rest = table._replace(header=table.header[1:], text_columns=table.text_columns - 1)
    groups = groupby(table.rows if table.is_grouped else (), itemgetter(0))
    named = {name: rest._replace(rows=[row[1:] for row in rows]) for name, rows in groups}
    return named or {"": table}


def _parts(table: Table, title: str) -> Iterator[_Part]:
    header, *rows = cells = [[[cell] for cell in row] for row in (table.header, *table.rows)]
    if is_wide := _width(cells, range(len(header))) > _PAGE_WIDTH:
        for number, row in enumerate(cells):  # Only words are broken into lines, and no numbers.
            count = table.text_columns if number else len(row)
            row[:count] = [_broken(cell) for (cell,) in row[:count]]
    columns = _fitting_in_width(cells, _naming(table), table.text_columns)
    for own, places in product(_fitting_in_height(rows), columns):
        alignment = "".join("l" if place < table.text_columns else "r" for place in places)
        shown = [[row[at] for at in places] for row in (header, *own)]
        yield _Part(title, shown, alignment, is_wide)


def _naming(table: Table) -> int:
    """Count the first columns that tell the rows apart."""
    for count in range(1, table.text_columns):
        if len({tuple(row[:count]) for row in table.rows}) == len(table.rows):
            return count
    return table.text_columns


def _broken(cell: str) -> list[str]:
    return wrap(cell, _CELL_WIDTH, break_long_words=False, break_on_hyphens=False) or [""]


def _width(cells: _Cells, places: Iterable[int]) -> int:
    return sum(_GAP + max(len(text) for row in cells for text in row[at]) for at in places)


def _fitting_in_height(rows: _Cells) -> list[_Cells]:
    """Part the rows evenly into tables that fit an article's page."""
    count = ceil(sum(max(map(len, row)) for row in rows) / _LINES_ON_A_PAGE) or 1
    return [rows[at * len(rows) // count : (at + 1) * len(rows) // count] for at in range(count)]


def _fitting_in_width(cells: _Cells, repeated: int, texts: int) -> list[list[int]]:
    """Part the columns into tables that fit an article's page. Each repeats the first few."""

    def fit(*places: int) -> bool:
        return _width(cells, places) <= _SMALL_PAGE_WIDTH

    first, others = [*range(repeated)], range(repeated, len(cells[0]))
    if not all(fit(*first, place) for place in others):
        return [[*first, *others]]
    numbers = [*range(texts, len(cells[0]))]
    parts = [[*first]]
    for place in others:
        # A share stays beside its controls, if they fit one page.
        together = numbers if place == texts and fit(*first, *numbers) else [place]
        if not fit(*parts[-1], *together):
            parts.append([*first])
        parts[-1].append(place)
    return parts
