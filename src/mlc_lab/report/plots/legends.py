"""Legends that show each label as it was typed."""

import re
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
