"""Sinusoidal position vectors."""

import torch
from jaxtyping import Float
from torch import Tensor


def frequencies(width: int) -> Float[Tensor, " pair"]:
    return 10_000 ** (-torch.arange(0, width, 2) / width)


def sinusoids(length: int, width: int) -> Float[Tensor, "position width"]:
    """Sine on the even channels and cosine on the odd ones."""
    angles = torch.arange(length)[:, None] * frequencies(width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
