"""An episode as a figure: its grammar, its support, and some queries beside their parse."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.report.images import showing_itself
from mlc_lab.report.plots import episodes as drawing
from mlc_lab.report.plots.palette import token_styles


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
            drawing.write(axes, x, row, str(rule))
        x += 1.2 + drawing.CHARACTER_WIDTH * max(14, *(len(str(rule)) for rule in rules))
    heading(axes, x, 0, "Support")
    x = 1.2 + max(x + 3, drawing.draw_pairs(axes, x, 1, episode.support, tokens))
    heading(axes, x, 0, "Queries, and how the grammar reads them" if grammar else "Queries")
    right, y = x + 14, 1.0
    for query in asked:
        if grammar:
            tree = grammar.parse(query.input)
            parts = {span: output for _, span, output in episode.parse_steps(query.input)}
            edge, y = drawing.draw_parse(axes, x, y, query.input, tree, parts, tokens)
        else:
            edge, y = drawing.draw_pairs(axes, x, y, [query], tokens), y + 1
        right, y = max(right, edge), y + 0.5
    if numbered := [
        name for name, own in tokens.items() if own.letter.isdigit() and own.letter != name
    ]:
        heading(axes, x, y, "Key")
        key = [Example((name,), (name,)) for name in numbered]
        right, y = max(right, drawing.draw_pairs(axes, x, y + 1, key, tokens)), y + len(key) + 1.5
    return right, max(y - 0.5, 1 + len(rules), 1 + len(episode.support))


def heading(axes: Axes, x: float, y: float, text: str) -> None:
    drawing.write(axes, x, y, text, family="sans-serif", weight="bold", fontsize=9)


def fit_to_lines(figure: Figure, axes: Axes, right: float, bottom: float) -> None:
    axes.set(xlim=(-0.5, right + 0.5), ylim=(bottom, -1))
    axes.axis("off")
    figure.set_size_inches(
        (right + 1) * drawing.INCHES_PER_LINE, (bottom + 1) * drawing.INCHES_PER_LINE
    )
