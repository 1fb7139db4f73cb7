"""Sinusoidal position vectors."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mlc_lab.models.devices import send


def frequencies(width: int) -> Float[Tensor, " pair"]:
    return 10_000 ** (-torch.arange(0, width, 2) / width)


def sinusoids(positions: Int[Tensor, "*axes"], width: int) -> Float[Tensor, "*axes width"]:
    """Sine on the even channels and cosine on the odd ones."""
    angles = positions[..., None] * send(frequencies(width), positions.device)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)
