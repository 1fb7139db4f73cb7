"""The Jacobian of a user's composition, or an error where autograd's answer cannot be trusted."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mlc_lab.base.errors import UserError

MAX_ENTRIES = 2**26
_CANNOT_FOLLOW = "Autograd cannot follow `compose`"
_REMEDY = "Write it in torch operations, without detach(), item(), NumPy or torch.no_grad()."
_SLACK = 0.01

Compose = Callable[..., Tensor]


def jacobian(compose: Compose, parts: Sequence[Tensor], slot: int) -> Float[Tensor, "output part"]:
    """In the coarser of the dtypes of the part and the output, so that it tells its precision."""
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
    """Against finite differences, since one detached term gives a wrong Jacobian in silence."""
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
