"""The figure of a benchmark analysis, from the rows of its tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mlc_lab.report.plots.accuracy import Point, draw_by_condition
from mlc_lab.report.plots.legends import add_legend, labelled_artists
from mlc_lab.report.plots.palette import COLOURS, model_styles

Rows = Sequence[Mapping[str, Any]]

TABLES = ("overlap", "distributions", "accuracy_by_group")
"""The files, without `.csv`, whose rows `structure_figure` takes."""

_OVERLAPS = {
    "exact": "Grammar, exactly",
    "structure_ordered": "Structure, with order",
    "structure_unordered": "Structure, in any order",
    "query_parse_shape": "A query's parse shape",
}
_FEATURES = {"input_length": "Input tokens", "output_length": "Output tokens", "nesting": "Nesting"}


def structure_figure(overlap: Rows, distributions: Rows, accuracies: Rows) -> Figure:
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(3, 2), squeeze=False)[:, 0]
    left, right = top.subplots(1, 2)
    _draw_overlap(left, overlap)
    marks = [
        Point(
            row["model"],
            f"{row['by'].replace('_', ' ')} {row['group']}",
            *(float(row[k]) for k in ("accuracy", "ci_low", "ci_high")),
        )
        for row in accuracies
    ]
    if marks:
        draw_by_condition(right, marks, model_styles(point.model for point in marks))
        right.set(title="Validation accuracy", xlabel="Queries answered exactly, with 95% interval")
        add_legend(right, labelled_artists(right), fontsize="small", loc="upper left")
    panels = bottom.subplots(1, len(_FEATURES))
    for axes, (feature, label) in zip(panels, _FEATURES.items(), strict=True):
        _draw_distribution(axes, [row for row in distributions if row["feature"] == feature])
        axes.set_xlabel(label)
    panels[0].set_ylabel("Share of pairs")
    panels[0].legend(frameon=False, fontsize="small")
    return figure


def _draw_overlap(axes: Axes, overlap: Rows) -> None:
    rows = [row for row in overlap if int(row["of"])]
    shares = [int(row["seen"]) / int(row["of"]) for row in rows]
    bars = axes.barh([_OVERLAPS[row["by"]] for row in rows], shares, height=0.5, color=COLOURS[0])
    axes.bar_label(
        bars,
        [f"{int(row['seen']):,} of {int(row['of']):,}" for row in rows],
        padding=3,
        fontsize="small",
    )
    axes.set(title="How new is validation?", xlabel="Also found in training", xlim=(0, 1.3))
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)


def _draw_distribution(axes: Axes, rows: Rows) -> None:
    splits = list(dict.fromkeys((row["dataset"], row["split"]) for row in rows))
    for index, (dataset, split) in enumerate(splits):
        own = [row for row in rows if (row["dataset"], row["split"]) == (dataset, split)]
        width = 0.8 / len(splits)
        xs = [int(row["value"]) - 0.4 + width * (index + 0.5) for row in own]
        label = split if dataset == splits[0][0] else f"{split}, --against"
        axes.bar(xs, [float(row["share"]) for row in own], width, color=COLOURS[index], label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
