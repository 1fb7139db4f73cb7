"""What every architecture is built from: attention, positions, and named activations."""

from typing import Literal, NamedTuple, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.models.devices import send

# Attention for every architecture, with named points at which activations can be hooked.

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
            # CUDA's kernel broadcasts a mask along every axis but the last.
            mask = mask.to(queries.dtype).expand(-1, -1, -1, keys.shape[2]).contiguous()
            read = functional.scaled_dot_product_attention(queries, keys, values, mask, dropout)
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
    def __init__(
        self,
        width: int,
        heads: int,
        dropout: float,
        head_width: int | None = None,
        linear: type[nn.Linear] = nn.Linear,
    ) -> None:
        super().__init__()
        self.head_count = heads
        inner = heads * head_width if head_width else width
        self.query, self.key, self.value = (linear(width, inner) for _ in range(3))
        self.output = linear(inner, width)
        self.attend = Attend(dropout)
        for projection in (self.query, self.key, self.value, self.output):
            nn.init.zeros_(projection.bias)

    def project(self, seen: Float[Tensor, "row seen width"]) -> KeysValues:
        """Compute keys and values once, for the many steps that look at them."""
        return KeysValues(self._split(self.key(seen)), self._split(self.value(seen)))

    def forward(
        self,
        states: Float[Tensor, "row token width"],
        seen: KeysValues | Float[Tensor, "row seen width"],
        mask: Float[Tensor, " row #head #token #seen"],
    ) -> Float[Tensor, "row token width"]:
        """One token in each row may also look at states that were never projected."""
        queries = self._split(self.query(states))
        if isinstance(seen, KeysValues):
            heads = self.attend(queries, *seen, mask)
        else:
            heads = self._attend_unprojected(queries, seen[:, None], mask)
        mixed: Tensor = self.output(heads.transpose(1, 2).flatten(2))
        return mixed

    def _attend_unprojected(self, queries: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        """Project the one query and what it reads, in place of every key and value.

        The result is the same, since q · (W s) = (Wᵀ q) · s, and the key's bias moves all scores
        alike. The heads take the place of tokens, as they now look at the same states.
        """
        key, value = (
            p.weight.view(self.head_count, -1, p.in_features) for p in (self.key, self.value)
        )
        asking = torch.einsum("rhtd,hdw->rthw", queries, key) * (key.shape[2] / key.shape[1]) ** 0.5
        heads = torch.einsum("rthw,hdw->rhtd", self.attend(asking, seen, seen, mask), value)
        return heads + self.value.bias.view(self.head_count, 1, -1)

    def _split(self, states: Tensor) -> Tensor:
        return torch.unflatten(states, -1, (self.head_count, -1)).transpose(1, 2)


# Sinusoidal position vectors.


def frequencies(width: int) -> Float[Tensor, " pair"]:
    return 10_000 ** (-torch.arange(0, width, 2) / width)


def sinusoids(positions: Int[Tensor, "*axes"], width: int) -> Float[Tensor, "*axes width"]:
    """Sine on the even channels and cosine on the odd ones."""
    angles = positions[..., None] * send(frequencies(width), positions.device)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


# How a network names its activations, and says which token each position stands for.

Layout: TypeAlias = tuple[str, ...]
"""What lies along a token axis, from left to right, as names from `SEGMENTS`."""

SEGMENTS = {
    "query": "the query's words",
    "mark": "one token that is no word or colour",
    "support": "`input IO output SOS` for each pair, then `EOS`",
    "sorted_support": "the same, with the pairs in order of their input's length",
    "unmarked_support": "each pair's input and then its output",
    "pairs": "one vector for each pair",
    "answer": "the prefix: `SOS`, then the colours so far",
}


class Site(NamedTuple):
    """An activation, as it is when each task has one query: a row a task, padded on the right.

    `states` is (row, token, width), `heads` is (row, head, token, width), and `pattern` is
    (row, head, token, seen).
    """

    point: HookPoint
    layout: Layout
    kind: Literal["states", "heads", "pattern"] = "states"
    seen: Layout = ()
    """What a pattern, or its heads, attend to."""
    call: int | None = None
    """For a point that is passed more than once: which time this name stands for, from 0."""


def attention_sites(
    name: str, attend: Attend, layout: Layout, seen: Layout, call: int | None = None
) -> dict[str, Site]:
    return {
        f"{name}.pattern": Site(attend.pattern, layout, "pattern", seen, call),
        f"{name}.heads": Site(attend.heads, layout, "heads", seen, call),
    }
