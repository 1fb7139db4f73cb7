"""Tables as LaTeX, which needs the booktabs package."""

from collections.abc import Sequence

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


def latex_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    r"""
    >>> print(latex_table(["$x_"], [["50%"]]).splitlines()[2])
    \$x\_ \\
    """

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(_ESCAPES)) for cell in cells) + r" \\"

    columns = "l" * text_columns + "r" * (len(header) - text_columns)
    top = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(header), r"\midrule"]
    return "\n".join([*top, *map(line, rows), r"\bottomrule", r"\end{tabular}", ""])
