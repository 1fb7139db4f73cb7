"""Drawing scores, shares across a network's layers, and the course of a training run."""

from collections.abc import Collection, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator, PercentFormatter

from mlc_lab.reporting.style import COLOURS, TRAINING_SHADE, Style, mark_of, save, tidy

# Scores with their intervals.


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
    tidy(axes, "y")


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
    tidy(axes, "x")


# Shares across the places of a network: its layers, or its heads.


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


# How a training run went.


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


# The picture that stands beside a checkpoint.


def save_training_curve(records: Sequence[Mapping[str, float]], path: Path, title: str) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2, sharex=True)
    draw_loss(loss_axes, records)
    draw_held_out_accuracy(accuracy_axes, records)
    figure.suptitle(title, parse_math=False)
    save(figure, path)
