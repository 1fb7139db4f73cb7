"""Episodes as coloured circles, and parses as trees. Both count in lines of text."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Circle

from mlc_lab.core.examples import Example, Words
from mlc_lab.core.trees import Node
from mlc_lab.report.plots.palette import Token

INCHES_PER_LINE = 0.22
CHARACTER_WIDTH = 0.31
"""Of the monospaced text, in lines."""
_FONT_SIZE = 8


def write(axes: Axes, x: float, y: float, text: str, **style: object) -> None:
    options = {"family": "monospace", "fontsize": _FONT_SIZE, "va": "center", "parse_math": False}
    axes.text(x, y, text, None, **(options | style))


def draw_colours(
    axes: Axes, x: float, y: float, output: Words, tokens: Mapping[str, Token]
) -> None:
    for index, colour in enumerate(output):
        fill, ink, letter = tokens[colour]
        centre = x + 0.45 + 0.9 * index, y
        axes.add_patch(Circle(centre, 0.41, facecolor=fill, edgecolor="#444444", linewidth=0.4))
        write(
            axes, centre[0], y + 0.03, letter, ha="center", color=ink, fontsize=6.5, weight="bold"
        )


def draw_pairs(
    axes: Axes, x: float, y: float, pairs: Sequence[Example], tokens: Mapping[str, Token]
) -> float:
    """One under another, from the top left. Returns the right edge."""
    circles = x + 0.4 + CHARACTER_WIDTH * max((len(" ".join(p.input)) for p in pairs), default=0)
    for row, pair in enumerate(pairs):
        write(axes, circles - 0.3, y + row, " ".join(pair.input), ha="right")
        draw_colours(axes, circles, y + row, pair.output, tokens)
    return circles + 0.9 * max((len(pair.output) for pair in pairs), default=0)


def draw_parse(
    axes: Axes,
    x: float,
    y: float,
    words: Words,
    tree: Node,
    outputs: Mapping[Words, Words],
    tokens: Mapping[str, Token],
) -> tuple[float, float]:
    """A line for each node, indented under its parent. Returns the right and the lower edge."""
    lines: list[tuple[int, Words]] = []

    def visit(node: Node, depth: int) -> None:
        row = len(lines)
        lines.append((depth, words[slice(*node.input_span)]))
        for child in node.children:
            left, bottom = x + 0.8 * depth + 0.15, y + len(lines)
            corner = [left, left, left + 0.5], [y + row + 0.35, bottom, bottom]
            axes.plot(*corner, color="#888888", linewidth=0.7)
            visit(child, depth + 1)

    visit(tree, 0)
    circles = x + 0.4 + max(0.8 * d + CHARACTER_WIDTH * len(" ".join(span)) for d, span in lines)
    for row, (depth, span) in enumerate(lines):
        write(axes, x + 0.8 * depth, y + row, " ".join(span))
        draw_colours(axes, circles, y + row, outputs[span], tokens)
    return circles + 0.9 * max(len(outputs[span]) for _, span in lines), y + len(lines)
