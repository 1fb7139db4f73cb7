"""How every figure looks, and its bytes as an image file."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any, Literal, NamedTuple
from zlib import crc32

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text
from matplotlib.ticker import PercentFormatter

from mlc_lab.base import atomic
from mlc_lab.evaluation.scoring import is_shortcut
from mlc_lab.evaluation.summaries import model_of

# Colours that colour-blind readers can tell apart (Okabe & Ito), and who gets which.

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
TRAINING_SHADE = "#ECECEC"

_MARKERS = "osD^vP"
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


def model_styles(models: Iterable[str]) -> dict[str, Style]:
    """Markers differ too, so that no line depends on its colour."""
    # Five markers against eight colours give forty different pairs.
    colours = cycle((*COLOURS[:6], "#6A3D9A", "#8C510A"))
    styles = (Style(*pair) for pair in zip(colours, cycle(_MARKERS[:5]), strict=False))
    greys = (Style("#777777", marker, ":", is_control=True) for marker in cycle("234"))
    return {
        model: _CONTROLS.get(model) or next(greys if is_shortcut(model) else styles)
        for model in dict.fromkeys(models)
    }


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


def add_legend(owner: Figure | Axes, artists: Sequence[Artist], **options: Any) -> None:
    # The labels go in afterwards, since matplotlib leaves out one that starts with an underscore.
    legend = owner.legend(artists, [" "] * len(artists), frameon=False, **options)
    for text, artist in zip(legend.get_texts(), artists, strict=True):
        text.set(text=artist.get_label(), parse_math=False, fontsize="small")
        text.set_gid(artist.get_gid() or "")
    for handle, artist in zip(legend.legend_handles, artists, strict=True):
        if handle:
            handle.set_gid(artist.get_gid() or "")


def add_legend_below(figure: Figure, axes: Axes, columns: int) -> None:
    artists = labelled_artists(axes)
    add_legend(figure, artists, loc="outside lower center", ncols=columns, fontsize="small")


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
    for kind in kinds:
        images[kind] = render(figure, kind)
        figure.set_layout_engine(None)
    figure.set_layout_engine(engine)
    return images


@contextmanager
def _legible(figure: Figure) -> Iterator[None]:
    """A character is drawn in any installed font that has it, or else as its code point."""
    with ExitStack() as restore:
        for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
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
