"""Images of two sprites: each is drawn from five latents, and the two drawings are composed."""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

SLOTS = ("front", "back")
LATENTS = ("x", "y", "shape", "size", "hue")
# The front anchors share no pixel, so what one hides, the other shows.
FRONT_ANCHORS = ((0.25, 0.25, 0.5, 0.5, 0.0), (0.75, 0.75, 0.5, 0.5, 1 / 3))
BACK_ANCHOR = (0.75, 0.25, 0.5, 0.5, 2 / 3)

Images = Float[Tensor, "*point channel row column"]
Composition = Callable[[Tensor, Tensor], Tensor]


def draw_sprites(
    latents: Float[Tensor, "*point latent"], resolution: int
) -> Float[Tensor, "*point channel row column"]:
    """One sprite on black for each row of latents, which run from 0 to 1.

    The shape runs from a diamond through a circle to a square. The theory is about continuous
    parts, so no latent is discrete, and edges fade over one pixel.
    """
    x, y, shape, size, hue = latents[..., None, None].unbind(-3)
    pixels = (torch.arange(resolution) + 0.5) / resolution
    across = (pixels - (0.2 + 0.6 * x)).abs()
    down = (pixels[:, None] - (0.2 + 0.6 * y)).abs()
    power = 8**shape
    distance = (across**power + down**power) ** (1 / power)
    coverage = ((0.12 + 0.12 * size - distance) * resolution + 0.5).clamp(0, 1)
    # The channels of every hue sum to 1.5, so that all hues hide the back sprite alike.
    phases = torch.arange(3)[:, None, None] / 3
    colour = 0.5 + 0.5 * torch.cos(2 * math.pi * (hue.unsqueeze(-3) - phases))
    return colour * coverage.unsqueeze(-3)


def blend(front: Images, back: Images) -> Images:
    """The paper's composition. The back sprite always shows through a little."""
    return torch.lerp(back, front, front.sum(-3, keepdim=True).sigmoid())


def occlude(front: Images, back: Images) -> Images:
    """Nothing of the back sprite shows where the front one's channels sum to 1 or more."""
    # A ramp at the edge, since a step would give a network no gradient for the outline.
    return front + back * (1 - front.sum(-3, keepdim=True)).relu()


def draw_scenes(
    latents: Float[Tensor, "point slot latent"], compose: Composition, resolution: int
) -> Float[Tensor, "point channel row column"]:
    scenes = torch.empty(len(latents), 3, resolution, resolution)
    # In pieces, so that the peak of memory is little more than the result.
    for scene, piece in zip(scenes.split(512), latents.split(512), strict=True):
        scene.copy_(compose(*draw_sprites(piece, resolution).unbind(1)))
    return scenes
