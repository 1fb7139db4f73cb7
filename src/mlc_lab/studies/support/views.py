"""What the figures show of one trained network, so that they can be drawn without its weights."""

import io
import zipfile
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt8
from torch import nn

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.studies.support.regression import Scenes, predict, relative_errors
from mlc_lab.studies.support.sprites import BACK_ANCHOR, FRONT_ANCHORS, Composition, draw_scenes
from mlc_lab.studies.support.supports import Latents

# In steps of 0.05, which meet the anchors.
_GRID = 21
_TRAINING_IMAGES, _CUBE_IMAGES = 3, 8


class Views(NamedTuple):
    true: UInt8[np.ndarray, "point row column channel"]
    predicted: UInt8[np.ndarray, "point row column channel"]
    is_in_distribution: Bool[np.ndarray, " point"]
    errors: Float[np.ndarray, "back_x front_x"]

    def write(self, path: Path) -> None:
        content = io.BytesIO()
        np.savez_compressed(content, **self._asdict())
        atomic.write_bytes(path, content.getvalue())

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return cls(**arrays)
        except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile):
            raise UserError(
                f"{path} is missing or damaged. Remove its folder, and that run starts anew."
            ) from None


def look_at(
    network: nn.Module, compose: Composition, held_out: Latents, cube: Latents, cube_images: Scenes
) -> Views:
    """The examples are taken by their place in the sets, never by how well they came out."""
    resolution = cube_images.shape[-1]
    spread = torch.linspace(0, len(held_out) - 1, _TRAINING_IMAGES).long()
    examples, plane = torch.cat([held_out[spread], cube[:_CUBE_IMAGES]]), _plane()
    true = draw_scenes(plane, compose, resolution)
    return Views(
        true=_as_pixels(draw_scenes(examples, compose, resolution)),
        predicted=_as_pixels(predict(network, examples)),
        is_in_distribution=np.arange(len(examples)) < _TRAINING_IMAGES,
        errors=relative_errors(predict(network, plane), true, cube_images).view(_GRID, -1).numpy(),
    )


def _plane() -> Latents:
    """Both sprites move from left to right, with their other latents at the first anchors."""
    latents = torch.tensor([FRONT_ANCHORS[0], BACK_ANCHOR]).repeat(_GRID, _GRID, 1, 1)
    xs = torch.linspace(0, 1, _GRID)
    latents[:, :, 0, 0], latents[:, :, 1, 0] = xs, xs[:, None]
    return latents.flatten(0, 1)


def _as_pixels(images: Scenes) -> UInt8[np.ndarray, "point row column channel"]:
    return (255 * images.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).numpy()
