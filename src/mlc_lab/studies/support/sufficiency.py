"""Sufficient support: no part stays hidden in all the training points that have its value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from torch import Tensor, nn
from tqdm import tqdm

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.randomness import stream
from mlc_lab.studies.support.arguments import as_latents, as_tolerance, search_tree, slot_values
from mlc_lab.studies.support.jacobians import Compose, jacobian
from mlc_lab.studies.support.verdicts import Hidden, Verdict

Part = Callable[[Tensor], Tensor | ArrayLike]


def check_sufficient_support(
    train: Tensor | ArrayLike,
    compose: Compose,
    parts: Part | Sequence[Part] | None = None,
    *,
    tolerance: float = 1e-6,
    radius: float = 0.0,
    max_values: int | None = None,
) -> Verdict[Hidden]:
    """Whether, for each value of a slot, its training points' Jacobians sum to full rank.

    `train` has the shape (points, slots, latents of a slot). `parts` turns one slot's latents, at
    one point, into its part: give one function, or one for each slot. Without it, the latents
    are the parts. `compose(part_0, part_1, ...)` gives that point's observation.

    A singular value counts if it is above `tolerance`, and above what rounding could cause.
    Points share a value if they are within `radius` of it in every latent of the slot.
    `max_values` examines only so many of each slot's values: those of randomly drawn points.

    >>> check_sufficient_support([[[0], [5]], [[2], [5]], [[0], [7]]], lambda a, b: a * b)
    Sufficient support fails (singular values over 1e-06 and rounding error; points at each value).
      Slot 0: 0 of 2 values fail.
      Slot 1: 1 of 2 values fail.
        (7) reaches rank 0 of 1 over 1 point(s)
    """
    latents = as_latents(train, "train")
    tolerance, radius = as_tolerance(tolerance, "tolerance"), as_tolerance(radius, "radius")
    if max_values is not None and not (isinstance(max_values, Integral) and max_values >= 1):
        raise UserError(f"`max_values` is {max_values!r}. Give a whole number from 1, or None.")
    if not callable(compose):
        raise UserError(f"`compose` is of type {type(compose).__name__}. Give a function.")
    process = _Process(latents, compose, _one_for_each(parts, latents.shape[1]))
    counts, examined, failures = [], [], []
    for slot in range(latents.shape[1]):
        values = slot_values(latents, slot)
        distinct = _distinct_in_random_order(values)
        counts.append(len(distinct))
        examined.append(len(distinct[:max_values]))
        failures += _failures(process, slot, distinct[:max_values], tolerance, radius)
    sharing = f"within {radius:g} of each value" if radius else "at each value"
    return Verdict(
        condition="Sufficient support",
        standard=f"singular values over {tolerance:g} and rounding error; points {sharing}",
        tolerance=tolerance,
        values=tuple(counts),
        examined=tuple(examined),
        failures=tuple(failures),
    )


@dataclass(frozen=True)
class _Process:
    """How the data come about."""

    latents: Shaped[Tensor, "point slot latent"]
    compose: Compose
    parts: Sequence[Part]

    def jacobian_at(self, point: int, slot: int) -> Float[Tensor, "output part"]:
        # The caller may well be in the middle of an evaluation.
        with naming(f"At point {point}"), torch.inference_mode(False), torch.enable_grad():
            parts = [self._part(point, index) for index in range(len(self.parts))]
            return jacobian(self.compose, parts, slot).cpu()

    def _part(self, point: int, slot: int) -> Tensor:
        try:
            part = torch.as_tensor(self.parts[slot](self.latents[point, slot].clone())).detach()
        except Exception as error:
            raise UserError(
                f"`parts` must turn the {self.latents.shape[2]} latent(s) of slot {slot} into a "
                f"tensor. That raised {type(error).__name__}: {error}"
            ) from error
        if part.numel() == 0 or part.is_complex() or not part.isfinite().all():
            raise UserError(
                f"the part of slot {slot} is empty, complex or not finite. Mend `parts`."
            )
        return part if part.is_floating_point() else part.float()


def _one_for_each(parts: Part | Sequence[Part] | None, slots: int) -> list[Part]:
    if parts is None:
        return [torch.clone] * slots
    # A ModuleList is callable too, but is meant as a list.
    functions: list[Any] = (
        list(parts) if isinstance(parts, Sequence | nn.ModuleList) else [parts] * slots
    )
    if len(functions) != slots or not all(map(callable, functions)):
        raise UserError(f"`parts` must be one function, or a list of {slots}: one for each slot.")
    return functions


def _distinct_in_random_order(
    values: Float[np.ndarray, "point latent"],
) -> Float[np.ndarray, "value latent"]:
    """Those that many points share, as anchors, tend to come first."""
    shuffled = np.random.default_rng(0).permutation(values)
    _, firsts = np.unique(shuffled, axis=0, return_index=True)
    return shuffled[np.sort(firsts)]


def _failures(
    process: _Process,
    slot: int,
    values: Float[np.ndarray, "value latent"],
    tolerance: float,
    radius: float,
) -> list[Hidden]:
    tree = search_tree(slot_values(process.latents, slot))
    failures = []
    for value in tqdm(values, f"Slot {slot}", unit="value", delay=5, leave=False, disable=None):
        points = tree.query_ball_point(value, radius, p=np.inf, return_sorted=True)
        rank, full_rank = _highest_rank(process, slot, points, tolerance)
        if rank < full_rank:
            failures.append(Hidden(slot, tuple(value.tolist()), rank, full_rank, len(points)))
    return sorted(failures, key=lambda failure: (failure.rank - failure.full_rank, failure.value))


def _highest_rank(
    process: _Process, slot: int, points: Sequence[int], tolerance: float
) -> tuple[int, int]:
    """Of the sum over the first 1, 2, 4, ... points, since any set that reaches it will do."""
    weights = stream(0, "weights")
    total, rounding, highest = None, 0.0, 0
    for count, point in enumerate(points, start=1):
        matrix = process.jacobian_at(point, slot)
        if total is not None and total.shape != matrix.shape:
            raise UserError(f"At point {point}: a part or the result changes its size. Pad it.")
        # Unequal weights, so that two points which both show a part cannot cancel out.
        term = matrix.double() * (1.0 if total is None else weights.uniform(1, 2))
        total = term if total is None else total + term
        rounding += 2 * torch.finfo(matrix.dtype).eps * float(term.norm())
        if count.bit_count() == 1 or count == len(points):
            rank = int((torch.linalg.svdvals(total) > max(tolerance, rounding)).sum())
            highest = max(highest, rank)
        if highest == total.shape[1]:
            break
    return highest, matrix.shape[1]
