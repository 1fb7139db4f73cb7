"""How a training run went."""

from collections.abc import Mapping, Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogFormatter, PercentFormatter

from mlc_lab.report.plots.palette import COLOURS


def draw_loss(axes: Axes, records: Sequence[Mapping[str, float]]) -> None:
    """Or the reward, under GRPO, whose loss stays near 0 however well it goes."""
    key = "reward" if any("reward" in record for record in records) else "loss"
    _draw(axes, records, key, marker="" if len(records) > 20 else "o")
    if key == "reward":
        axes.set_ylabel("Mean reward")
        return
    axes.set(ylabel="Training loss (nats a token)", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(_PlainLogFormatter(minor_thresholds=(2, 0.5)))


def draw_held_out_accuracy(axes: Axes, records: Sequence[Mapping[str, float]]) -> None:
    _draw(axes, records, "held_out_accuracy", marker="o")
    axes.set(ylabel="Accuracy on the dev set", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def draw_accuracy_against_time(
    axes: Axes, runs: Mapping[str, Sequence[Mapping[str, float]]]
) -> None:
    for (name, points), colour, marker in zip(runs.items(), cycle(COLOURS), cycle("os^Dv")):
        minutes = [point["seconds"] / 60 for point in points]
        accuracies = [point["held_out_accuracy"] for point in points]
        axes.plot(minutes, accuracies, color=colour, marker=marker, label=name, clip_on=False)
    axes.set(xlabel="Minutes of training", ylabel="Accuracy on the dev set", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="upper left")
    _tidy(axes)


class _PlainLogFormatter(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def _draw(axes: Axes, records: Sequence[Mapping[str, float]], key: str, marker: str) -> None:
    points = [record for record in records if key in record]
    episodes, values = ([point[name] for point in points] for name in ("episodes", key))
    axes.plot(episodes, values, color=COLOURS[0], marker=marker, markersize=4, linewidth=1.2)
    axes.set_xlabel("Episodes seen")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _tidy(axes)


def _tidy(axes: Axes) -> None:
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
