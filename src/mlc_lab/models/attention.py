"""Attention for every architecture, with named points at which activations can be hooked."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional

# Finite, so that a padded position with nothing to look at yields numbers and not NaN.
_BLOCKED = -1e9


class HookPoint(nn.Module):
    """Names an activation. A forward hook on it reads that, or returns its replacement."""

    def forward(self, activation: Tensor) -> Tensor:
        return activation

    @property
    def is_hooked(self) -> bool:
        return bool(self._forward_hooks or self._forward_pre_hooks or self._backward_hooks)


def additive_mask(allowed: Bool[Tensor, "*axes"]) -> Float[Tensor, "*axes"]:
    """Made once a batch, or every layer would convert the booleans again."""
    return torch.where(allowed, 0.0, _BLOCKED)


class Attend(nn.Module):
    """Scaled dot-product attention, by the fused kernel unless its pattern is hooked."""

    def __init__(self, dropout: float = 0.0, *, is_unfused_in_bfloat16: bool = False) -> None:
        """On a CPU, plain products in bfloat16 are quicker where each token sees a hundred."""
        super().__init__()
        self._is_unfused_in_bfloat16 = is_unfused_in_bfloat16
        self.dropout = nn.Dropout(dropout)
        self.pattern = HookPoint()
        self.heads = HookPoint()

    def forward(
        self,
        queries: Float[Tensor, "row head token dim"],
        keys: Float[Tensor, "row head seen dim"],
        values: Float[Tensor, "row head seen dim"],
        mask: Float[Tensor, " row #head #token #seen"],
    ) -> Float[Tensor, "row head token dim"]:
        dropout = self.dropout.p if self.training else 0.0
        is_cpu_bfloat16 = queries.is_cpu and queries.dtype == torch.bfloat16
        if self.pattern.is_hooked or (is_cpu_bfloat16 and self._is_unfused_in_bfloat16):
            scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT + mask
            read = self.dropout(self.pattern(scores.softmax(-1))) @ values
        elif is_cpu_bfloat16:
            # The CPU kernel's backward pass is several times slower in bfloat16 than in float32.
            with torch.autocast("cpu", enabled=False):
                read = functional.scaled_dot_product_attention(
                    queries.float(), keys.float(), values.float(), mask, dropout
                ).bfloat16()
        else:
            read = functional.scaled_dot_product_attention(
                queries, keys, values, mask.to(queries.dtype), dropout
            )
        heads: Tensor = self.heads(read)
        return heads


class KeysValues(NamedTuple):
    keys: Float[Tensor, "row head seen dim"]
    values: Float[Tensor, "row head seen dim"]

    def of(self, rows: Tensor) -> "KeysValues":
        return KeysValues(self.keys[rows], self.values[rows])

    def followed_by(self, later: "KeysValues") -> "KeysValues":
        return KeysValues(*(torch.cat(both, dim=2) for both in zip(self, later, strict=True)))


class MultiHeadAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, head_width: int | None = None):
        super().__init__()
        self.head_count = heads
        inner = heads * head_width if head_width else width
        self.query, self.key, self.value = (nn.Linear(width, inner) for _ in range(3))
        self.output = nn.Linear(inner, width)
        self.attend = Attend(dropout)
        for projection in (self.query, self.key, self.value, self.output):
            nn.init.zeros_(projection.bias)

    def project(self, seen: Float[Tensor, "row seen width"]) -> KeysValues:
        """Apart from `forward`, so that what many steps look at is projected once."""
        return KeysValues(self._split(self.key(seen)), self._split(self.value(seen)))

    def forward(
        self,
        states: Float[Tensor, "row token width"],
        seen: KeysValues,
        mask: Float[Tensor, " row #head #token #seen"],
    ) -> Float[Tensor, "row token width"]:
        heads = self.attend(self._split(self.query(states)), *seen, mask)
        mixed: Tensor = self.output(heads.transpose(1, 2).flatten(2))
        return mixed

    def _split(self, states: Tensor) -> Tensor:
        return torch.unflatten(states, -1, (self.head_count, -1)).transpose(1, 2)
