"""An episode as a figure: its grammar, its pairs as coloured circles, and its parses."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example, Words
from mlc_lab.core.trees import Node
from mlc_lab.reporting.style import TokenLook, showing_itself, token_styles

# Episodes as coloured circles, and parses as trees. Both count in lines of text.

INCHES_PER_LINE = 0.22
CHARACTER_WIDTH = 0.31
"""Of the monospaced text, in lines."""
_FONT_SIZE = 8


def write(axes: Axes, x: float, y: float, text: str, **style: object) -> None:
    options = {"family": "monospace", "fontsize": _FONT_SIZE, "va": "center", "parse_math": False}
    axes.text(x, y, text, None, **(options | style))


def draw_colours(
    axes: Axes, x: float, y: float, output: Words, tokens: Mapping[str, TokenLook]
) -> None:
    for index, colour in enumerate(output):
        fill, ink, letter = tokens[colour]
        centre = x + 0.45 + 0.9 * index, y
        axes.add_patch(Circle(centre, 0.41, facecolor=fill, edgecolor="#444444", linewidth=0.4))
        write(
            axes, centre[0], y + 0.03, letter, ha="center", color=ink, fontsize=6.5, weight="bold"
        )


def draw_pairs(
    axes: Axes, x: float, y: float, pairs: Sequence[Example], tokens: Mapping[str, TokenLook]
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
    tokens: Mapping[str, TokenLook],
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


# An episode as a figure: its grammar, its support, and some queries beside their parse.


def episode_figure(episode: Episode, queries: int = 2) -> Figure:
    """The episode as coloured circles, with that many of its queries beside their parse."""
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    right, bottom = draw_episode(axes, episode, queries)
    fit_to_lines(figure, axes, right, bottom)
    return showing_itself(figure)


def draw_episode(axes: Axes, episode: Episode, queries: int) -> tuple[float, float]:
    grammar, asked = episode.grammar, episode.queries[:queries]
    rules = grammar.rules if grammar else ()
    _, colours = episode.tokens()
    tokens = token_styles(colours)
    x = 0.0
    if rules:
        heading(axes, x, 0, "Hidden grammar")
        for row, rule in enumerate(rules, start=1):
            write(axes, x, row, str(rule))
        x += 1.2 + CHARACTER_WIDTH * max(14, *(len(str(rule)) for rule in rules))
    heading(axes, x, 0, "Support")
    x = 1.2 + max(x + 3, draw_pairs(axes, x, 1, episode.support, tokens))
    heading(axes, x, 0, "Queries, and how the grammar reads them" if grammar else "Queries")
    right, y = x + 14, 1.0
    for query in asked:
        if grammar:
            tree = grammar.parse(query.input)
            parts = {span: output for _, span, output in episode.parse_steps(query.input)}
            edge, y = draw_parse(axes, x, y, query.input, tree, parts, tokens)
        else:
            edge, y = draw_pairs(axes, x, y, [query], tokens), y + 1
        right, y = max(right, edge), y + 0.5
    if numbered := [
        name for name, own in tokens.items() if own.letter.isdigit() and own.letter != name
    ]:
        heading(axes, x, y, "Key")
        key = [Example((name,), (name,)) for name in numbered]
        right, y = max(right, draw_pairs(axes, x, y + 1, key, tokens)), y + len(key) + 1.5
    return right, max(y - 0.5, 1 + len(rules), 1 + len(episode.support))


def heading(axes: Axes, x: float, y: float, text: str) -> None:
    write(axes, x, y, text, family="sans-serif", weight="bold", fontsize=9)


def fit_to_lines(figure: Figure, axes: Axes, right: float, bottom: float) -> None:
    axes.set(xlim=(-0.5, right + 0.5), ylim=(bottom, -1))
    axes.axis("off")
    figure.set_size_inches((right + 1) * INCHES_PER_LINE, (bottom + 1) * INCHES_PER_LINE)
