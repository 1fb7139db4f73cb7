"""The figure of each kind of experiment, from its summaries and its `run.json`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import isfinite
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mlc_lab.evaluation.episode_scores import model_of
from mlc_lab.evaluation.kinds import Kind, task_of
from mlc_lab.evaluation.model_spec import CONTROLS, is_shortcut
from mlc_lab.evaluation.summaries import Summary
from mlc_lab.report.plots.accuracy import (
    Point,
    draw_accuracies,
    draw_by_condition,
    draw_curves,
    mark_training_range,
)
from mlc_lab.report.plots.legends import add_legend_below
from mlc_lab.report.plots.palette import model_styles

_ACCURACY = "Queries answered exactly, with 95% interval"


def experiment_figure(run: Mapping[str, Any], summaries: Sequence[Summary]) -> Figure:
    pooled = {(s.model, s.condition) for s in summaries if s.seed_sd is not None}
    summaries = [
        s
        for s in summaries
        if s.model == model_of(s.model) or (model_of(s.model), s.condition) not in pooled
    ]
    summaries = sorted(summaries, key=lambda s: s.model in CONTROLS or is_shortcut(s.model))
    kind = Kind.of(run)
    if kind is Kind.SWEEP:
        return _sweep(run, summaries)
    if kind is Kind.CHANGES:
        measure = "Answers that stay the same, with 95% interval"
        return _by_condition(points(summaries, "consistency"), kind.title, measure)
    if kind not in (Kind.BENCHMARK, Kind.PEOPLE):
        probes = run["settings"].items() if kind is Kind.PROBES else ()
        familiar = [name for name, own in probes if own.get("rules_like_it_in_training")]
        title = f"{kind.title}: {_size(summaries)}"
        return _by_condition(points(summaries), title, _ACCURACY, familiar)
    figure = Figure(figsize=(6, 1.1 + 0.3 * len(summaries)), layout="constrained")
    axes = figure.subplots()
    draw_accuracies(axes, points(summaries))
    first, unit = summaries[0], "namings" if kind is Kind.PEOPLE else "episodes"
    axes.set(
        title=f"{kind.title}: {first.episodes:,} {unit}, {first.queries:,} queries",
        xlabel=_ACCURACY,
    )
    return figure


def points(summaries: Sequence[Summary], measure: str = "accuracy") -> list[Point]:
    prefix = measure.removesuffix("accuracy") if measure.endswith("accuracy") else f"{measure}_"
    keys = measure, f"{prefix}ci_low", f"{prefix}ci_high"
    return [
        Point(s.model, s.condition, *(getattr(s, key) for key in keys))
        for s in summaries
        if getattr(s, measure) is not None
    ]


def _by_condition(
    marks: Sequence[Point], title: str, measure: str, shaded: Sequence[str] = ()
) -> Figure:
    styles = model_styles(point.model for point in marks)
    learners = sum(not style.is_control for style in styles.values())
    rows = len({point.condition for point in marks})
    figure = Figure(figsize=(7, 1.6 + rows * max(0.24, 0.1 * learners)), layout="constrained")
    axes = figure.subplots()
    draw_by_condition(axes, marks, styles, shaded)
    axes.set(title=title, xlabel=measure)
    add_legend_below(figure, axes, columns=4)
    return figure


def _sweep(run: Mapping[str, Any], summaries: Sequence[Summary]) -> Figure:
    sweep, cells = run["design"]["sweep"], run["settings"]
    styles = model_styles(summary.model for summary in summaries)
    values = _numbers(list(cells))
    frequencies = {label: cell.get("rules_like_it_in_training") for label, cell in cells.items()}
    by_frequency = len(set(frequencies.values())) > 1 and None not in frequencies.values()
    by_seen_words = len({cell.get("support", {}).get("nsupport") for cell in cells.values()}) > 1
    panels = 2 if by_frequency or by_seen_words else 1
    figure = Figure(figsize=(3 + 3.2 * panels, 4), layout="constrained")
    first, *others = figure.subplots(1, panels, sharey=True, squeeze=False)[0]

    def draw(axes: Axes, measure: str) -> None:
        places = values or {label: float(index) for index, label in enumerate(cells)}
        draw_curves(axes, points(summaries, measure), styles, places)
        axes.set_xlabel(sweep["about"] or run["experiment"], parse_math=False)
        if not values:
            axes.set_xticks(list(places.values()), list(places), parse_math=False)
        elif sweep["training_range"]:
            low, high = sweep["training_range"]
            gap = min([1, *(b - a for a, b in pairwise(sorted({low, high, *values.values()})))])
            mark_training_range(axes, low, high, gap, "task" if task_of(run) else "benchmark")

    draw(first, "accuracy")
    first.set_ylabel(_ACCURACY.replace(", ", ",\n"))
    if by_frequency:
        _draw_against_frequency(others[0], summaries, frequencies)
    elif by_seen_words:
        draw(others[0], "seen_accuracy")
        first.set_title("All queries", fontsize="medium")
        others[0].set_title("Queries whose words are all in the support", fontsize="medium")
    figure.suptitle(f"{run['experiment']}: {_size(summaries)}", parse_math=False)
    add_legend_below(figure, first, columns=2 + panels)
    return figure


def _draw_against_frequency(
    axes: Axes, summaries: Sequence[Summary], frequencies: Mapping[str, int]
) -> None:
    for model, style in model_styles(summary.model for summary in summaries).items():
        for point in points([s for s in summaries if s.model == model and not style.is_control]):
            x = frequencies[point.condition]
            axes.vlines(x, point.low, point.high, color=style.colour, alpha=0.4, clip_on=False)
            axes.plot(x, point.value, style.marker, color=style.colour, ms=4, clip_on=False)
    for count in set(frequencies.values()):
        labels = ", ".join(label for label, own in frequencies.items() if own == count)
        axes.annotate(
            labels,
            (count, 1),
            (0, 7),
            textcoords="offset points",
            ha="center",
            fontsize="small",
            parse_math=False,
        )
    axes.set_xscale("symlog", linthresh=100, linscale=0.5)
    axes.set_xlim(-30, 2 * max(frequencies.values()))
    axes.set_xlabel("Rules of that shape in training")
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _numbers(labels: Sequence[str]) -> dict[str, float] | None:
    try:
        values = {label: float(label) for label in labels}
    except ValueError:
        return None
    return values if all(map(isfinite, values.values())) else None


def _size(summaries: Sequence[Summary]) -> str:
    counts = sorted({summary.episodes for summary in summaries})
    return f"{counts[0]}{f' to {counts[-1]}' if counts[1:] else ''} episodes each"
