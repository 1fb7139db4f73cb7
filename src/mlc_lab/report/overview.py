"""The picture that opens the README: an episode, and a score that does not tell the whole story."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from mlc_lab.core.episodes import Episode
from mlc_lab.evaluation.results import Result
from mlc_lab.report.episode_figures import draw_episode
from mlc_lab.report.figures import points, within_training
from mlc_lab.report.plots.accuracy import Point, draw_by_condition, draw_curves, mark_training_range
from mlc_lab.report.plots.episodes import INCHES_PER_LINE
from mlc_lab.report.plots.legends import add_legend_below
from mlc_lab.report.plots.palette import model_styles

_PROBES = ("swap_span", "keep_right", "prefix_repeat", "rotate_three", "prim_w3")
_LEFT_OUT = ("oracle", "ideal", "nearest", "word_by_word")
_WIDTH, _PLOTS_HEIGHT = 10.5, 3.3


def overview_figure(validation: Result, length: Result, battery: Result) -> Figure:
    def marks(result: Result) -> list[Point]:
        return [point for point in points(result.summaries) if point.model not in _LEFT_OUT]

    episode = _small_example(validation.episodes()["validation"])
    lines = len(episode.support) + 2
    figure = Figure(figsize=(_WIDTH, lines * INCHES_PER_LINE + _PLOTS_HEIGHT), layout="constrained")
    top, bottom = figure.subfigures(
        2, 1, height_ratios=(lines * INCHES_PER_LINE, _PLOTS_HEIGHT), squeeze=False
    )[:, 0]
    axes = top.add_axes((0, 0, 1, 1))
    right, _ = draw_episode(axes, episode, queries=2)
    margin = (_WIDTH / INCHES_PER_LINE - right) / 2
    axes.set(xlim=(-margin, right + margin), ylim=(lines - 1, -1))
    axes.axis("off")

    benchmark, longer, odd = bottom.subplots(1, 3, width_ratios=(3, 4, 4))
    styles = model_styles(point.model for point in marks(length))
    draw_by_condition(benchmark, [p._replace(condition=p.model) for p in marks(validation)], styles)
    benchmark.set(title="Many pass the benchmark,", xlabel="Exact answers")
    draw_curves(
        longer, marks(length), styles, {cell: float(cell) for cell in length.run["settings"]}
    )
    mark_training_range(longer, *length.run["design"]["sweep"]["training_range"])
    longer.set(title="but few on longer inputs", xlabel="Tokens in the query")
    chosen = sorted(
        (p for p in marks(battery) if p.condition in _PROBES),
        key=lambda p: _PROBES.index(p.condition),
    )
    draw_by_condition(odd, chosen, styles, within_training(battery.summaries))
    odd.set(title="or on rules of another shape", xlabel="Exact answers")
    add_legend_below(figure, longer, columns=4)
    return figure


def _small_example(episodes: Sequence[Episode]) -> Episode:
    """The first whose rules are short, with two queries of middling length."""
    for episode in episodes:
        assert episode.grammar is not None
        nested = [q for q in episode.queries if len(q.input) in (4, 5) and len(q.output) <= 6]
        is_short = max(len(rule.slots) for rule in episode.grammar.rules) <= 3
        if is_short and len(nested) >= 2 and max(len(p.input) for p in episode.support) <= 5:
            return Episode(episode.support, tuple(nested[:2]), episode.grammar)
    return episodes[0]
