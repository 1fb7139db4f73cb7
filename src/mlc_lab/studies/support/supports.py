"""Where in the cube of latents the training points lie."""

import math

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from mlc_lab.base.randomness import stream
from mlc_lab.studies.support.config import Arm
from mlc_lab.studies.support.sprites import (
    BACK_ANCHOR,
    FRONT_ANCHORS,
    LATENTS,
    SLOTS,
    Composition,
    blend,
    occlude,
)

Latents = Float[Tensor, "point slot latent"]


def generator(seed: int, *names: str | int) -> Generator:
    return Generator().manual_seed(stream(seed, "support", *names).getrandbits(63))


def composition_of(arm: Arm) -> Composition:
    return occlude if arm.support == "occluded" else blend


def sample_cube(points: int, rng: Generator) -> Latents:
    return torch.rand(points, len(SLOTS), len(LATENTS), generator=rng)


def sample_support(arm: Arm, points: int, rng: Generator) -> Latents:
    if arm.support == "random":
        return sample_cube(points, rng)
    if arm.delta is not None:
        return _diagonal(points, arm.delta, rng)
    latents = sample_cube(points, rng)
    if arm.gap is not None:
        low, high = arm.gap
        x = latents[:, 0, 0] * (1 - (high - low))
        latents[:, 0, 0] = torch.where(x < low, x, x + (high - low))
    return _orthogonal(latents, FRONT_ANCHORS[: arm.front_anchors])


def _orthogonal(latents: Latents, front_anchors: tuple[tuple[float, ...], ...]) -> Latents:
    """Each back sprite is shown behind every front anchor, as sufficient support may need."""
    share = len(latents) // (len(front_anchors) + 1)
    backs = latents[:share, 1]
    blocks = [
        torch.stack([torch.tensor(anchor).expand_as(backs), backs], 1) for anchor in front_anchors
    ]
    fronts = latents[share * len(front_anchors) :, 0]
    blocks.append(torch.stack([fronts, torch.tensor(BACK_ANCHOR).expand_as(fronts)], 1))
    return torch.cat(blocks)


def _diagonal(points: int, delta: float, rng: Generator) -> Latents:
    """Uniform over the band, for each latent on its own."""
    reach, needed = min(1, math.sqrt(2) * delta), points * len(LATENTS)
    pairs = torch.empty(0, len(SLOTS))
    while len(pairs) < needed:
        front, offset = torch.rand(2, needed, generator=rng)
        back = front + reach * (2 * offset - 1)
        pairs = torch.cat([pairs, torch.stack([front, back], 1)[(back >= 0) & (back <= 1)]])
    return pairs[:needed].view(points, len(LATENTS), len(SLOTS)).mT.contiguous()
