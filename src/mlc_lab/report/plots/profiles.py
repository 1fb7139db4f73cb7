"""Shares across the places of a network: its layers, or its heads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from mlc_lab.report.plots.palette import Style


class Share(NamedTuple):
    value: float
    low: float
    high: float


def draw_profile(
    axes: Axes,
    shares: Mapping[float, Share],
    style: Style,
    *,
    shift: float = 0,
    size: float = 4,
) -> None:
    """A mark at each place. Controls go without intervals."""
    if not shares:
        return
    xs = [place + shift for place in shares]
    if not style.is_control:
        lows, highs = [s.low for s in shares.values()], [s.high for s in shares.values()]
        axes.vlines(xs, lows, highs, color=style.colour, linewidth=size / 5, alpha=0.45)
    axes.plot(
        xs,
        [share.value for share in shares.values()],
        color=style.colour,
        marker=style.marker,
        linestyle=style.line,
        linewidth=0.9 if style.is_control else 1.3,
        markersize=size,
        markeredgewidth=0.7,
        markerfacecolor="none" if style.is_control else style.colour,
    )


def draw_level(axes: Axes, share: Share, style: Style) -> None:
    axes.axhline(share.value, color=style.colour, linestyle=style.line, linewidth=0.9)


def label_places(axes: Axes, places: Sequence[str]) -> None:
    """Neighbours with one name, such as the heads of a layer, share a label and a band."""
    starts = [i for i, name in enumerate(places) if not i or name != places[i - 1]]
    spans = list(zip(starts, [*starts[1:], len(places)], strict=True))
    is_crowded = len(spans) > 14
    axes.set_xticks(
        [(start + end - 1) / 2 for start, end in spans],
        [places[start] for start in starts],
        rotation=90 if is_crowded else 40,
        rotation_mode="anchor",
        ha="right",
        va="center" if is_crowded else "top",
        fontsize="x-small",
        parse_math=False,
    )
    for start, end in spans[1::2] if len(spans) < len(places) else ():
        axes.axvspan(start - 0.5, end - 0.5, color="#F2F2F2", linewidth=0, zorder=0)
    axes.set(xlim=(-0.5, len(places) - 0.5), ylim=(-0.04, 1.04), yticks=(0, 0.5, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(axis="y", labelsize="x-small")
    axes.spines[["top", "right"]].set_visible(False)
