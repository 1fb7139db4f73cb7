"""Accuracies with their intervals."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from mlc_lab.evidence.tables import Summary
from mlc_lab.plots.palette import COLOURS


def draw_accuracies(axes: Axes, summaries: Sequence[Summary]) -> None:
    """A row for each model, with its 95% interval."""
    for row, summary in enumerate(summaries):
        axes.hlines(row, summary.ci_low, summary.ci_high, color=COLOURS[0], clip_on=False)
        axes.plot(summary.accuracy, row, "o", color=COLOURS[0], markersize=4, clip_on=False)
        label = f"{summary.accuracy:.2%}"
        axes.annotate(
            label, (summary.ci_low, row), (-6, -3.5), textcoords="offset points", ha="right"
        )
    axes.set_yticks(range(len(summaries)), [s.model for s in summaries], parse_math=False)
    axes.set(xlim=(0, 1), ylim=(len(summaries) - 0.5, -0.5))
    axes.set_xlabel("Queries answered exactly, with 95% interval")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
