"""The two conditions on a training set's support, as checks that a user can call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from torch import Tensor, nn
from tqdm import tqdm

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.randomness import stream

# What a check answers: which values of which slots fail, and by what standard.

_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Failure:
    slot: int
    value: tuple[float, ...]

    def __str__(self) -> str:
        return f"({', '.join(f'{latent:.6g}' for latent in self.value)})"


@dataclass(frozen=True, slots=True)
class Unseen(Failure):
    distance: float
    """The distance to the nearest training value of the slot, in the latent that differs most."""

    def __str__(self) -> str:
        return f"{Failure.__str__(self)} is {self.distance:.3g} from the nearest training value"


@dataclass(frozen=True, slots=True)
class Hidden(Failure):
    rank: int
    full_rank: int
    points: int
    """The number of training points with this value."""

    def __str__(self) -> str:
        rank = f"rank {self.rank} of {self.full_rank}"
        return f"{Failure.__str__(self)} reaches {rank} over {self.points:,} point(s)"


FailureT = TypeVar("FailureT", bound=Failure)


@dataclass(frozen=True, repr=False)
class SupportVerdict(Generic[FailureT]):
    condition: str
    standard: str
    """How it was judged, in words."""
    tolerance: float
    values: tuple[int, ...]
    """For each slot, how many different values it takes."""
    examined: tuple[int, ...]
    """How many of those were judged."""
    failures: tuple[FailureT, ...]
    """The values that fail, by slot and with the worst first."""

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        # Or `assert check(...)` could never fail.
        return self.passed

    def __repr__(self) -> str:
        outcome = "holds" if self.examined == self.values else "holds on a sample of the values"
        lines = [f"{self.condition} {outcome if self.passed else 'fails'} ({self.standard})."]
        for slot, (examined, values) in enumerate(zip(self.examined, self.values, strict=True)):
            own = [failure for failure in self.failures if failure.slot == slot]
            rest = f" ({values - examined:,} more were not examined)" if examined < values else ""
            lines.append(f"  Slot {slot}: {len(own):,} of {examined:,} values fail{rest}.")
            lines += [f"    {failure}" for failure in own[:_SHOWN]]
            if len(own) > _SHOWN:
                lines.append(f"    and {len(own) - _SHOWN:,} more")
        return "\n".join(lines)


# The latents and tolerances that a user hands to a check.

_SHAPE = "(points, slots, latents of a slot)"


def as_latents(given: Tensor | ArrayLike, name: str) -> Shaped[Tensor, "point slot latent"]:
    """Check latents, and keep their dtype and device, which the user's functions expect."""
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
        hint = f" If each slot is one number, give {name}[..., None]." if latents.ndim == 2 else ""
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


# Compositional support: training shows each slot with every value that the test gives it.


def check_compositional_support(
    train: Tensor | ArrayLike, test: Tensor | ArrayLike, *, tolerance: float = 1e-6
) -> SupportVerdict[Unseen]:
    """Whether every value that a slot takes in `test` is one that it takes in `train`.

    Both have the shape (points, slots, latents of a slot). A value counts as seen if one training
    point is within `tolerance` of it in every latent of that slot. Samples of continuous latents
    never coincide, so for those, give the distance over which you trust a model to interpolate.

    >>> check_compositional_support([[[0], [1]], [[1], [0]]], [[[1], [1]], [[0], [3]]])
    Compositional support fails (a value is seen if training comes within 1e-06 in every latent).
      Slot 0: 0 of 2 values fail.
      Slot 1: 1 of 2 values fail.
        (3) is 2 from the nearest training value
    """
    seen, asked = as_latents(train, "train"), as_latents(test, "test")
    tolerance = as_tolerance(tolerance, "tolerance")
    if seen.shape[1:] != asked.shape[1:]:
        raise UserError(
            f"`train` has the shape {tuple(seen.shape)} and `test` {tuple(asked.shape)}. "
            "Give both the same slots and latents; only the number of points may differ."
        )
    counts, failures = [], []
    for slot in range(seen.shape[1]):
        known, values = (np.unique(slot_values(z, slot), axis=0) for z in (seen, asked))
        distances, _ = search_tree(known).query(values, p=np.inf)
        counts.append(len(values))
        failures += [
            Unseen(slot, tuple(values[index].tolist()), float(distances[index]))
            for index in np.argsort(-distances, kind="stable")
            if distances[index] > tolerance
        ]
    return SupportVerdict(
        condition="Compositional support",
        standard=f"a value is seen if training comes within {tolerance:g} in every latent",
        tolerance=tolerance,
        values=tuple(counts),
        examined=tuple(counts),
        failures=tuple(failures),
    )


# The Jacobian of a user's composition, or an error where autograd's answer cannot be trusted.

MAX_ENTRIES = 2**26
_CANNOT_FOLLOW = "Autograd cannot follow `compose`"
_REMEDY = "Write it in torch operations, without detach(), item(), NumPy or torch.no_grad()."
_SLACK = 0.01

Compose = Callable[..., Tensor]


def jacobian(compose: Compose, parts: Sequence[Tensor], slot: int) -> Float[Tensor, "output part"]:
    """Differentiate the output by a part, in their coarser dtype, which shows its precision."""
    leaves = [part.clone().requires_grad_() for part in parts]
    output = _call(compose, leaves)
    if not output.requires_grad:
        raise UserError(f"{_CANNOT_FOLLOW}: its result has no gradient. {_REMEDY}")
    if not output.isfinite().all():
        raise UserError("`compose` gives a result that is not finite. Mend it, or the parts.")
    if min(output.itemsize, parts[slot].itemsize) < 4:
        raise UserError("half precision is too coarse to judge a rank. Use float32 or float64.")
    if len(output) * max(len(output), parts[slot].numel()) > MAX_ENTRIES:
        raise UserError(
            f"with {len(output):,} outputs and a part of {parts[slot].numel():,} numbers, the "
            f"Jacobian passes the limit of {MAX_ENTRIES:,} entries. Check at a lower resolution."
        )
    try:
        matrix = _differentiate(output, leaves[slot])
    except RuntimeError as error:
        raise UserError(f"{_CANNOT_FOLLOW}: {error}") from error
    if not matrix.isfinite().all():
        raise UserError(
            f"{_CANNOT_FOLLOW}: its derivative by slot {slot} is not finite, as that of a square "
            "root at 0. Smooth it there."
        )
    matrix = matrix.to(max(output.dtype, matrix.dtype, key=lambda dtype: torch.finfo(dtype).eps))
    _verify(compose, parts, slot, output.detach(), matrix)
    return matrix


def _call(compose: Compose, parts: Sequence[Tensor]) -> Float[Tensor, " output"]:
    try:
        # Copies, since it may work in place.
        output: object = compose(*(part.clone() for part in parts))
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        if "grad" in str(error):
            raise UserError(f"{_CANNOT_FOLLOW}. {_REMEDY} It raised {reason}") from error
        shapes = ", ".join(str(tuple(part.shape)) for part in parts)
        raise UserError(
            f"`compose` must take one point's parts, here {len(parts)} tensors of the shapes "
            f"{shapes}. It raised {reason}"
        ) from error
    if not isinstance(output, Tensor) or not output.is_floating_point():
        kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise UserError(f"{_CANNOT_FOLLOW}: it returns {kind}, not a tensor of floats. {_REMEDY}")
    if output.numel() == 0:
        raise UserError("`compose` returns an empty tensor. Return the observation.")
    return output.flatten()


def _differentiate(output: Float[Tensor, " output"], part: Tensor) -> Float[Tensor, "output part"]:
    def pull_back(rows: Tensor, *, batched: bool) -> Tensor:
        (gradient,) = torch.autograd.grad(
            output, part, rows, retain_graph=True, allow_unused=True, is_grads_batched=batched
        )
        if gradient is None:
            return part.new_zeros(*rows.shape[:-1], part.numel())
        return gradient.reshape(*rows.shape[:-1], part.numel())

    basis = torch.eye(len(output), dtype=output.dtype, device=output.device)
    try:
        return pull_back(basis, batched=True)
    except RuntimeError:  # Not every backward pass can be batched.
        return torch.stack([pull_back(row, batched=False) for row in basis])


@torch.no_grad()
def _verify(
    compose: Compose,
    parts: Sequence[Tensor],
    slot: int,
    output: Float[Tensor, " output"],
    matrix: Float[Tensor, "output part"],
) -> None:
    """Compare a Jacobian with finite differences, as a detached term makes it wrong in silence."""
    eps, part = torch.finfo(matrix.dtype).eps, parts[slot]
    rounding = 8 * eps * float(output.abs().max())
    if (_call(compose, parts) - output).abs().max() > 100 * rounding:
        raise UserError("`compose` gives two results for the same parts. Turn its randomness off.")
    direction = torch.randn(part.shape, generator=torch.Generator().manual_seed(0)).to(part)
    claimed = matrix.double() @ direction.flatten().double()
    size = float(part.abs().max()) or 1.0
    for step in (eps ** (1 / 3) * scale for scale in (size, size / 16, 1.0)):
        try:
            ahead, behind = (
                _call(compose, [*parts[:slot], part + move * direction, *parts[slot + 1 :]])
                for move in (step, -step)
            )
        except UserError:  # The part is at the edge of what `compose` accepts.
            return
        # At a kink or a jump, any slope between those of the two sides is a fair answer.
        low, high = torch.stack([ahead - output, output - behind]).div(step).aminmax(dim=0)
        slack = _SLACK * claimed.abs().max() + rounding / step
        if not ((claimed < low - slack) | (claimed > high + slack)).any():
            return
    raise UserError(
        f"{_CANNOT_FOLLOW}: its gradient by slot {slot} is not how its result changes with that "
        f"part. {_REMEDY} If it is so written, use float64."
    )


# Sufficient support: no part stays hidden in all the training points that have its value.

Part = Callable[[Tensor], Tensor | ArrayLike]


def check_sufficient_support(
    train: Tensor | ArrayLike,
    compose: Compose,
    parts: Part | Sequence[Part] | None = None,
    *,
    tolerance: float = 1e-6,
    radius: float = 0.0,
    max_values: int | None = None,
) -> SupportVerdict[Hidden]:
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
    return SupportVerdict(
        condition="Sufficient support",
        standard=f"singular values over {tolerance:g} and rounding error; points {sharing}",
        tolerance=tolerance,
        values=tuple(counts),
        examined=tuple(examined),
        failures=tuple(failures),
    )


@dataclass(frozen=True)
class _Process:
    """The training latents, and the functions that turn them into observations."""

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
    """Shuffle the distinct values. Those that many points share tend to come first."""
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
    """Find the highest rank of the sum over the first 1, 2, 4, ... points, as any set will do."""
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
