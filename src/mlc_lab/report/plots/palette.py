"""Colours that colour-blind readers can tell apart (Okabe & Ito), and who gets which."""

from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import NamedTuple
from zlib import crc32

from matplotlib.colors import to_rgb

from mlc_lab.evaluation.episode_scores import model_of
from mlc_lab.evaluation.model_spec import is_shortcut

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
    # Five markers against six colours give thirty different pairs.
    styles = (Style(*pair) for pair in zip(cycle(COLOURS[:6]), cycle(_MARKERS[:5]), strict=False))
    greys = (Style("#777777", marker, ":", is_control=True) for marker in cycle("234"))
    return {
        model: _CONTROLS.get(model) or next(greys if is_shortcut(model) else styles)
        for model in dict.fromkeys(models)
    }


def mark_of(model: str) -> str:
    """What its parts of a figure and of the page are tagged with, so that they can be hidden."""
    return f"of-{crc32(model_of(model).encode()):08x}"


class Token(NamedTuple):
    fill: str
    ink: str
    letter: str


def token_styles(colours: Iterable[str]) -> Mapping[str, Token]:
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
        styles[name] = Token(fill, "#000000" if is_light else "#FFFFFF", letter)
    return styles
