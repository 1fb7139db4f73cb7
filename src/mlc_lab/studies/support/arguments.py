"""The latents and tolerances that a user hands to a check."""

import math
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from torch import Tensor

from mlc_lab.base.errors import UserError

_SHAPE = "(points, slots, latents of a slot)"


def as_latents(given: Tensor | ArrayLike, name: str) -> Shaped[Tensor, "point slot latent"]:
    """In their own dtype and on their own device, since the user's functions expect those."""
    try:
        latents = given.detach() if isinstance(given, Tensor) else torch.tensor(np.array(given))
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"`{name}` is not an array of numbers with the shape {_SHAPE}. Give one tensor or "
            "array, number any categories, and pad the shorter slots with zeros."
        ) from None
    shape = tuple(latents.shape)
    if latents.numel() == 0:
        raise UserError(f"`{name}` is empty: its shape is {shape}. Give at least one point.")
    if latents.ndim != 3:
        hint = f" If each slot is one number, give {name}[..., None]." * (latents.ndim == 2)
        raise UserError(f"`{name}` has the shape {shape}, but needs {_SHAPE}.{hint}")
    if latents.is_complex():
        raise UserError(f"`{name}` is complex. Give real and imaginary parts as two latents.")
    if len(faults := (~latents.isfinite()).nonzero()):
        point, slot, latent = faults[0].tolist()
        raise UserError(
            f"`{name}` is not finite: latent {latent} of slot {slot} is "
            f"{latents[point, slot, latent].item()} at point {point}. Mend or drop such points."
        )
    return latents


def slot_values(
    latents: Shaped[Tensor, "point slot latent"], slot: int
) -> Float[np.ndarray, "point latent"]:
    return latents[:, slot].cpu().double().numpy()


def search_tree(values: Float[np.ndarray, "point latent"]) -> KDTree:
    # Balancing splits just above a repeated 0, and crashes the process if denormals are flushed.
    return KDTree(values, balanced_tree=False)


def as_tolerance(given: object, name: str) -> float:
    if not isinstance(given, Real) or not 0 <= float(given) < math.inf:
        raise UserError(f"`{name}` is {given!r}. Give one finite number, 0 or more.")
    return float(given)
