"""Figures as the bytes of image files."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

from mlc_lab.base import atomic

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
