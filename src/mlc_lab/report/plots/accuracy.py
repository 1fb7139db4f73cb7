"""Scores with their intervals."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mlc_lab.report.plots.palette import COLOURS, TRAINING_SHADE, Style, mark_of


class Point(NamedTuple):
    model: str
    condition: str
    value: float
    low: float
    high: float


def draw_accuracies(axes: Axes, points: Sequence[Point]) -> None:
    """A row for each model."""
    for row, point in enumerate(points):
        look: dict[str, Any] = {"color": COLOURS[0], "clip_on": False, "gid": mark_of(point.model)}
        axes.hlines(row, point.low, point.high, **look)
        axes.plot(point.value, row, "o", markersize=4, **look)
        at, offset, side = (point.low, -6, "right") if point.low > 0.2 else (point.high, 6, "left")
        label = f"{point.value:.1%}"
        text = axes.annotate(label, (at, row), (offset, -3.5), textcoords="offset points", ha=side)
        text.set_gid(look["gid"])
    _label_rows(axes, [point.model for point in points])


def draw_grid(axes: Axes, points: Sequence[Point], cells: Sequence[str]) -> None:
    """A heat map of one model. The cell `8x2` lies in the row 8 and the column 2."""
    pairs = {cell: list(map(int, cell.split("x"))) for cell in cells}
    rows, columns = (sorted(set(side)) for side in zip(*pairs.values(), strict=True))
    for point in points:
        row, column = pairs[point.condition]
        x, y = columns.index(column), rows.index(row)
        shade = colormaps["Blues"](0.1 + 0.85 * point.value)
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=shade, edgecolor="white"))
        ink = "white" if point.value > 0.55 else "black"
        axes.text(x, y, f"{point.value:.0%}", ha="center", va="center", color=ink, size="small")
    axes.set_xticks(range(len(columns)), list(map(str, columns)))
    axes.set_yticks(range(len(rows)), list(map(str, rows)))
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5))
    axes.spines[:].set_visible(False)


def draw_by_condition(
    axes: Axes,
    points: Sequence[Point],
    styles: Mapping[str, Style],
    shaded: Collection[str] = (),
    order: Sequence[str] = (),
) -> None:
    """A row for each condition, with a mark for each model. Controls go without intervals."""
    conditions = list(dict.fromkeys([*order, *(point.condition for point in points)]))
    learners = [model for model, style in styles.items() if not style.is_control]
    for number, row in enumerate(i for i, c in enumerate(conditions) if c in shaded):
        label = None if number else "Within the networks' training"
        axes.axhspan(row - 0.5, row + 0.5, color=TRAINING_SHADE, linewidth=0, label=label)
    for model, style in styles.items():
        own = [point for point in points if point.model == model]
        shift = (
            0 if style.is_control else 0.7 * ((learners.index(model) + 0.5) / len(learners) - 0.5)
        )
        rows = [conditions.index(point.condition) + shift for point in own]
        if not style.is_control or not learners:
            lows, highs = [point.low for point in own], [point.high for point in own]
            axes.hlines(
                rows, lows, highs, color=style.colour, lw=1.2, clip_on=False, gid=mark_of(model)
            )
        _draw_marks(axes, [point.value for point in own], rows, model, style._replace(line=""))
    for row in range(1, len(conditions)):
        axes.axhline(row - 0.5, color="#DDDDDD", linewidth=0.5)
    _label_rows(axes, conditions)


def draw_curves(
    axes: Axes, points: Sequence[Point], styles: Mapping[str, Style], places: Mapping[str, float]
) -> None:
    """A line for each model, through the place of each condition."""
    has_learners = not all(style.is_control for style in styles.values())
    for model, style in styles.items():
        own = sorted((p for p in points if p.model == model), key=lambda p: places[p.condition])
        xs, lows, highs = (
            [places[p.condition] for p in own],
            [p.low for p in own],
            [p.high for p in own],
        )
        if not style.is_control or not has_learners:
            gid = mark_of(model)
            if len(own) > 1:
                axes.fill_between(xs, lows, highs, color=style.colour, alpha=0.15, lw=0, gid=gid)
            else:
                axes.vlines(xs, lows, highs, color=style.colour, gid=gid)
        _draw_marks(axes, xs, [point.value for point in own], model, style)
    if all(place == int(place) for place in places.values()):
        axes.xaxis.set_major_locator(MaxNLocator(13, integer=True, min_n_ticks=1))
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def mark_training_range(
    axes: Axes, low: float, high: float, gap: float = 1, whose: str = "benchmark"
) -> None:
    """`gap` is the least distance between two cells, so that no other seems to lie within."""
    (left, right), margin, label = axes.get_xlim(), 0.4 * gap, f"The {whose}'s training range"
    if low - margin < right and left < high + margin:
        axes.axvspan(low - margin, high + margin, color=TRAINING_SHADE, lw=0, zorder=0, label=label)
    axes.set_xlim(left, right)


def _draw_marks(
    axes: Axes, xs: Sequence[float], ys: Sequence[float], model: str, style: Style
) -> None:
    axes.plot(
        xs,
        ys,
        color=style.colour,
        marker=style.marker,
        linestyle=style.line,
        linewidth=0.9 if style.is_control else 1.5,
        markersize=5 if style.is_control else 4,
        label=model,
        gid=mark_of(model),
        clip_on=False,
    )


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlim=(0, 1), ylim=(max(len(labels), 1) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
