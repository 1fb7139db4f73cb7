"""Figures as the bytes of image files."""

import io
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from mlc_lab.base import atomic

# Without dates and random ids, redrawing changes a file only if the figure changed. Journals
# refuse Type 3 fonts.
_METADATA: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def render(figure: Figure, kind: str) -> bytes:
    image = io.BytesIO()
    with rc_context({"svg.hashsalt": "mlc-lab", "svg.fonttype": "none", "pdf.fonttype": 42}):
        figure.savefig(image, format=kind, dpi=150, metadata=_METADATA.get(kind))
    return image.getvalue()


def image_files(figure: Figure, name: str) -> dict[str, bytes]:
    return {f"{name}.{kind}": render(figure, kind) for kind in ("png", "pdf")}


def save(figure: Figure, *paths: Path) -> None:
    for path in paths:
        atomic.write_bytes(path, render(figure, path.suffix[1:]))
