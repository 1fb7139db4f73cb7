"""Drawing: the style of every figure, the marks that figures share, and their image files."""

import io
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import cycle
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple
from zlib import crc32

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.legend import Legend
from matplotlib.patches import Rectangle
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator, PercentFormatter

from mlc_lab.base import atomic
from mlc_lab.evaluation.scoring import is_shortcut
from mlc_lab.evaluation.summaries import model_of

# Colours that colour-blind readers can tell apart (Okabe & Ito), and who gets which.

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
TRAINING_SHADE = "#ECECEC"

_MARKERS = "osD^v"
_TOKENS = {
    "RED": ("#D55E00", "R"),
    "YELLOW": ("#F0E442", "Y"),
    "GREEN": ("#009E73", "G"),
    "BLUE": ("#0072B2", "B"),
    "PURPLE": ("#6A3D9A", "P"),
    "PINK": ("#F2A7CE", "K"),
}


class Style(NamedTuple):
    colour: str
    marker: str
    line: str = "-"
    is_control: bool = False


_CONTROLS = {
    "oracle": Style("#000000", "|", "-.", is_control=True),
    "ideal": Style("#000000", "1", "-.", is_control=True),
    "ideal_open": Style("#000000", "*", "--", is_control=True),
    "word_by_word": Style("#777777", "x", ":", is_control=True),
    "nearest": Style("#777777", "+", ":", is_control=True),
}


_SHIPPED = (
    *("transformer", "lstm", "relational", "transformer_plain"),
    *("recursive", "recursive_wide", "decoder", "decoder_wide"),
)
# Five markers against eight colours give forty different pairs.
_STYLES = [*map(Style, (*COLOURS[:6], "#6A3D9A", "#8C510A") * 5, _MARKERS * 8)]


def model_styles(models: Iterable[str]) -> dict[str, Style]:
    """Give each a colour and a marker. A shipped network has the same in every figure."""
    names = list(dict.fromkeys(models))
    known = _CONTROLS | dict(zip(_SHIPPED, _STYLES, strict=False))
    taken = [known[name] for name in names if name in known]
    free = cycle(style for style in _STYLES if style not in taken)
    greys = (Style("#777777", marker, ":", is_control=True) for marker in cycle("234"))
    return {name: known.get(name) or next(greys if is_shortcut(name) else free) for name in names}


def mark_of(model: str) -> str:
    """What its parts of a figure and of the page are tagged with, so that they can be hidden."""
    return f"of-{crc32(model_of(model).encode()):08x}"


class TokenLook(NamedTuple):
    fill: str
    ink: str
    letter: str


def token_styles(colours: Iterable[str]) -> Mapping[str, TokenLook]:
    """A fill and a letter for each output token. Those that fit no circle get numbers."""
    styles, others, names = {}, 0, sorted(set(colours))
    are_short = all(len(name) <= 2 for name in names)
    for name in names:
        if name.upper() in _TOKENS:
            fill, letter = _TOKENS[name.upper()]
        else:
            fill, letter, others = COLOURS[others % len(COLOURS)], str(others + 1), others + 1
            letter = name if are_short else letter
        red, green, blue = to_rgb(fill)
        is_light = 0.3 * red + 0.59 * green + 0.11 * blue > 0.55
        styles[name] = TokenLook(fill, "#000000" if is_light else "#FFFFFF", letter)
    return styles


def tidy(axes: Axes, measured: Literal["x", "y"], *, in_percent: bool = True) -> None:
    """Give the axis that holds the scores its grid, and drop the frame's top and right."""
    if in_percent:
        getattr(axes, f"{measured}axis").set_major_formatter(PercentFormatter(1))
    axes.grid(axis=measured, alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


# Legends that show each label as it was typed.

_UNLABELLED = re.compile(r"(_child\d+)?")


def labelled_artists(axes: Axes) -> list[Artist]:
    artists: list[Artist] = [*axes.lines, *axes.patches]
    return [a for a in artists if not _UNLABELLED.fullmatch(str(a.get_label() or ""))]


def add_legend(owner: Figure | Axes, artists: Sequence[Artist], **options: Any) -> Legend:
    # The labels go in afterwards, since matplotlib leaves out one that starts with an underscore.
    legend = owner.legend(artists, [" "] * len(artists), frameon=False, **options)
    for text, artist in zip(legend.get_texts(), artists, strict=True):
        text.set(text=artist.get_label(), parse_math=False, fontsize="small")
        text.set_gid(artist.get_gid() or "")
    for handle, artist in zip(legend.legend_handles, artists, strict=True):
        if handle:
            handle.set_gid(artist.get_gid() or "")
    return legend


def add_legend_below(figure: Figure, axes: Axes, columns: int) -> None:
    """Add a legend of that many columns, or of fewer if the figure is too narrow for them."""
    artists = labelled_artists(axes)
    legend = add_legend(
        figure, artists, loc="outside lower center", ncols=columns, fontsize="small"
    )
    if columns > 1 and legend.get_window_extent().width > figure.bbox.width:
        legend.remove()
        add_legend_below(figure, axes, columns - 1)


# Figures as the bytes of image files.

# Without dates and random ids, redrawing changes a file only if the figure changed. Journals
# refuse Type 3 fonts.
_METADATA: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def render(figure: Figure, kind: str) -> bytes:
    image = io.BytesIO()
    with ExitStack() as stack:
        stack.enter_context(
            rc_context({"svg.hashsalt": "mlc-lab", "svg.fonttype": "none", "pdf.fonttype": 42})
        )
        if kind == "svg":
            # Its labels stay text, and the viewer finds fonts for them.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        else:
            stack.enter_context(_legible(figure))
        figure.savefig(image, format=kind, dpi=150, metadata=_METADATA.get(kind))
    return image.getvalue()


def render_all(figure: Figure, kinds: Sequence[str]) -> dict[str, bytes]:
    """The first kind's layout serves the others, since laying out costs more than drawing."""
    images, engine = {}, figure.get_layout_engine()
    for axis in _each_axis(figure):
        if not axis.get_label_text():  # Or each drawing measures every tick to place the label.
            axis.set_label_coords(0.5, 0.5)
    for kind in kinds:
        images[kind] = render(figure, kind)
        figure.set_layout_engine(None)
    figure.set_layout_engine(engine)
    return images


def _each_axis(figure: Figure) -> list[Axis]:
    return [axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)]


@contextmanager
def _legible(figure: Figure) -> Iterator[None]:
    """A character is drawn in any installed font that has it, or else as its code point."""
    with ExitStack() as restore:
        for axis in _each_axis(figure):
            # Tick labels are set from their formatter at each drawing.
            ticks = dict(zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=False))
            spelt = {place: _spelt(label.get_text()) for place, label in ticks.items()}
            if any(spelt[place] != label.get_text() for place, label in ticks.items()):
                restore.callback(axis.set_major_formatter, axis.get_major_formatter())
                axis.set_major_formatter(partial(_label_at, spelt))
        for text in figure.findobj(Text):
            words, families = text.get_text(), text.get_fontfamily()
            if not words.isascii():
                restore.callback(text.set, text=words, fontfamily=families)
                further = sorted({family for c in words if (family := _font_with(c))})
                text.set(text=_spelt(words), fontfamily=[*families, *further])
        yield


def _label_at(labels: Mapping[float, str], place: float, _: object) -> str:
    return labels.get(place, "")


def _spelt(words: str) -> str:
    return "".join(f"[U+{ord(c):04X}]" if _font_with(c) is None else c for c in words)


@cache
def _font_with(character: str) -> str | None:
    """The family to add for it, which is empty if the usual font has it."""
    if character.isascii() or get_font(findfont(FontProperties())).get_char_index(ord(character)):
        return ""
    # Matplotlib's own last resort has a box for every character.
    plain = (font for font in fontManager.ttflist if (font.style, font.weight) == ("normal", 400))
    for name, file in sorted((font.name, font.fname) for font in plain):
        if not name.startswith("Last Resort") and get_font(file).get_char_index(ord(character)):
            return name
    return None


def showing_itself(figure: Figure) -> Figure:
    """A notebook shows only pyplot's figures unasked."""
    vars(figure)["_repr_png_"] = partial(render, figure, "png")
    return figure


def image_files(figure: Figure, name: str) -> dict[str, bytes]:
    return {f"{name}.{kind}": image for kind, image in render_all(figure, ("png", "pdf")).items()}


def save(figure: Figure, *paths: Path) -> None:
    atomic.write_together({path: render(figure, path.suffix[1:]) for path in paths})


# Scores with their intervals.


class Point(NamedTuple):
    model: str
    condition: str
    value: float
    low: float
    high: float
    sign: str = ""
    """Written in the margin, where nobody takes it for a score."""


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
    for point, name in zip(points, axes.get_yticklabels(), strict=True):
        name.set_gid(mark_of(point.model))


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
        for height, point in zip(rows, own, strict=True):
            if point.sign:
                look = {"va": "center", "color": style.colour, "size": "small", "weight": "bold"}
                axes.text(1.02, height, point.sign, look, gid=mark_of(model))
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
        xs = [places[p.condition] for p in own]
        lows, highs = [p.low for p in own], [p.high for p in own]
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


# A study's arms, with a dot for each seed.

Seeds = Mapping[str, Sequence[float]]
"""Each arm's value with each of its seeds."""

_MOST_COLUMNS = 4
_NOTE_HEIGHT = 0.17


def draw_arms(
    axes: Axes, arms: Sequence[str], seeds: Seeds, quoted: Mapping[str, float], is_share: bool
) -> None:
    """Draw a row for each arm: a dot for each seed, their mean, and any figure from elsewhere."""
    for arm, values in seeds.items():
        row = arms.index(arm)
        if is_share:
            axes.barh(row, fmean(values), color=COLOURS[5])
        else:
            axes.vlines(fmean(values), row - 0.4, row + 0.4, color=COLOURS[5], lw=3)
        # Apart, or equal scores would show as one seed.
        offsets = np.linspace(-0.5, 0.5, len(values) + 2)[1:-1]
        axes.plot(values, row + offsets, "k.", clip_on=False)
        if arm in quoted:
            axes.plot(quoted[arm], row, "x", color=COLOURS[1], clip_on=False)
    axes.set_yticks(range(len(arms)), arms, parse_math=False)
    axes.set_ylim(max(1, len(arms)) - 0.5, -0.5)
    if is_share:
        axes.set(xlim=(0, 1), xticks=(0, 0.5, 1))
    else:
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.locator_params(axis="x", nbins=4)
    tidy(axes, "x", in_percent=is_share)


def arms_figure(
    panels: Mapping[str, Seeds],
    notes: Sequence[str],
    quoted: Mapping[str, Mapping[str, float]] | None = None,
    shares: Sequence[str] | None = None,
) -> Figure:
    """Draw a panel for each title. Those in `shares`, by default all, run from 0 to 100%."""
    arms = list(dict.fromkeys(arm for seeds in panels.values() for arm in seeds))
    size = 3 + 1.9 * max(2, len(panels)), 1.2 + 0.3 * len(arms) + _NOTE_HEIGHT * len(notes)
    figure = Figure(figsize=size, layout="constrained")
    row = figure.subplots(1, max(1, len(panels)), sharey=True, squeeze=False)[0]
    for axes, (title, seeds) in zip(row, panels.items(), strict=False):
        draw_arms(
            axes, arms, seeds, (quoted or {}).get(title, {}), shares is None or title in shares
        )
        axes.set_title(title, fontsize=10, parse_math=False)
    figure.supxlabel("\n".join(notes), size=10, parse_math=False)
    return figure


def series_figure(
    panels: Mapping[str, Mapping[str, Seeds]],
    x_label: str,
    y_label: str,
    notes: Sequence[str],
    order: Callable[[str], int] | None = None,
) -> Figure:
    """Draw in each panel a line for each name, through the seeds at each place on the x axis."""
    columns = max(1, min(len(panels), _MOST_COLUMNS))
    rows = max(1, ceil(len(panels) / columns))
    height = 1.2 + 2.2 * rows + _NOTE_HEIGHT * len(notes)
    figure = Figure(figsize=(1 + 2.6 * max(2, columns), height), layout="constrained")
    styles = model_styles(name for lines in panels.values() for name in lines)
    drawn: dict[str, Artist] = {}
    for number, (title, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, number)
        places = list(dict.fromkeys(place for line in lines.values() for place in line))
        places = sorted(places, key=order) if order else places
        for name in lines:
            colour, marker, *_ = styles[name]
            seeds = sorted((places.index(place), own) for place, own in lines[name].items())
            xs, means = [x for x, _ in seeds], [fmean(own) for _, own in seeds]
            look: dict[str, Any] = {"color": colour, "clip_on": False}
            (drawn[name],) = axes.plot(xs, means, marker=marker, label=name, **look)
            for x, own in seeds:
                axes.plot([x] * len(own), own, ".", alpha=0.5, **look)
        axes.set_xticks(range(len(places)), places, parse_math=False)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set_ylim(0, 1)
        tidy(axes, "y")
    if drawn:
        add_legend(figure, [*drawn.values()], loc="outside upper center", ncols=len(drawn))
    figure.supxlabel("\n".join([x_label, *notes]), size=10, parse_math=False)
    figure.supylabel(y_label, size=10)
    return figure


# How a training run went.


def draw_loss(axes: Axes, records: Sequence[Mapping[str, float]]) -> None:
    """Draw the loss, or under GRPO the reward, as its loss stays near 0 however well it goes."""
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
