"""Tables as LaTeX, which needs the booktabs package."""

from collections.abc import Sequence

from mlc_lab.report.tables import Table

_ESCAPES: dict[str, str | int | None] = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as part of the line break before it.
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
}


def latex_table(table: Table) -> str:
    r"""
    >>> print(latex_table(Table("name", "A caption", ["$x_"], [["50%"]])).splitlines()[2])
    \$x\_ \\
    """

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(_ESCAPES)) for cell in cells) + r" \\"

    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    top = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(table.header), r"\midrule"]
    return "\n".join([*top, *map(line, table.rows), r"\bottomrule", r"\end{tabular}", ""])
