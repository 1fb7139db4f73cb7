"""The LSTM's settings, and the layers that they choose between."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.base.settings import unrecorded_default
from mlc_lab.models.architecture import ModelConfig
from mlc_lab.models.attention import Attend

_ADDITIVE_WIDTH = 50


class LSTMConfig(ModelConfig):
    width: int = Field(default=128, ge=1)
    layers: int = Field(default=1, ge=1)
    dropout: float = Field(default=0.5, ge=0, lt=1)
    memory: bool = True
    decoder_attention: bool = True

    # Where the LSTM of Conklin et al. (2021) differs from Lake's.
    decoder_layers: int | None = unrecorded_default(None, ge=1)
    """None is as many as `layers`."""
    start_mark: bool = unrecorded_default(False)
    directions: Literal["summed", "concatenated"] = unrecorded_default("summed")
    decoder_start: Literal["last_context", "final_states"] = unrecorded_default("last_context")
    attention: Literal["dot_product", "additive"] = unrecorded_default("dot_product")
    input_feeding: bool = unrecorded_default(False)
    variational_dropout: bool = unrecorded_default(False)
    orthogonal_weights: bool = unrecorded_default(False)
    """With a forget bias of 1."""

    def model_post_init(self, context: object) -> None:
        if self.directions == "concatenated" and self.width % 2:
            raise ValueError(f"width {self.width} must be even, as each direction gets half")
        if not self.decoder_attention and (self.input_feeding or self.attention == "additive"):
            raise ValueError("input_feeding and additive attention need decoder_attention")


class Bucket(NamedTuple):
    """Sequences of similar length."""

    tokens: Int[Tensor, "sequence token"]
    lengths: Int[Tensor, " sequence"]


class SequenceDropout(nn.Dropout):
    """If variational, a sequence loses the same channels at every step."""

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__(config.dropout)
        self._is_variational = config.variational_dropout

    def forward(self, input: Tensor) -> Tensor:
        if self._is_variational and self.training:
            return input * functional.dropout(torch.ones_like(input[:, :1]), self.p)
        return super().forward(input)


class Reader(nn.Module):
    """A bidirectional LSTM.

    It reverses padded sequences itself, as `PackedSequence` bypasses the CPU's fast kernel.
    """

    def __init__(self, symbols: int, config: LSTMConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, config.width)
        self.dropout = SequenceDropout(config)
        self._sums = config.directions == "summed"
        own = config.width if self._sums else config.width // 2
        self.forwards, self.backwards = (
            nn.ModuleList(
                nn.LSTM(2 * own if layer else config.width, own, batch_first=True)
                for layer in range(config.layers)
            )
            for _ in range(2)
        )

    def forward(
        self, bucket: Bucket
    ) -> tuple[Float[Tensor, "sequence token width"], Float[Tensor, "sequence width"]]:
        """The state at each step, and the final state."""
        tokens, lengths = bucket
        sequence = torch.arange(len(tokens), device=tokens.device)
        position = torch.arange(tokens.shape[1], device=tokens.device)
        mirrored = (lengths[:, None] - 1 - position) % tokens.shape[1]

        def reverse(states: Tensor) -> Tensor:
            return states.gather(1, mirrored[:, :, None].expand_as(states))

        def join(one: Tensor, other: Tensor) -> Tensor:
            return one + other if self._sums else torch.cat([one, other], dim=-1)

        directions = [self.embedding(tokens)]
        for forwards, backwards in zip(self.forwards, self.backwards, strict=True):
            x = self.dropout(torch.cat(directions, dim=-1))
            directions = [forwards(x)[0], reverse(backwards(reverse(x))[0])]
        rightward, leftward = directions
        return join(rightward, leftward), join(rightward[sequence, lengths - 1], leftward[:, 0])

    def final_states(self, buckets: Sequence[Bucket]) -> Float[Tensor, "sequence width"]:
        return torch.cat([self(bucket)[1] for bucket in buckets])


class AdditiveAttend(Attend):
    """The attention of Bahdanau et al. (2015). Pass the keys through `key` first, and only once."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = (nn.Linear(width, _ADDITIVE_WIDTH) for _ in range(2))
        self.score = nn.Linear(_ADDITIVE_WIDTH, 1, bias=False)

    def forward(
        self,
        queries: Float[Tensor, "row head token dim"],
        keys: Float[Tensor, "row head seen key"],
        values: Float[Tensor, "row head seen dim"],
        mask: Float[Tensor, " row #head #token seen"],
    ) -> Float[Tensor, "row head token dim"]:
        hidden = (self.query(queries)[..., None, :] + keys[:, :, None]).tanh()
        pattern = self.pattern((self.score(hidden)[..., 0] + mask).softmax(-1))
        heads: Tensor = self.heads(pattern.to(values.dtype) @ values)
        return heads


@torch.no_grad()
def start_orthogonal(network: nn.Module) -> None:
    """Orthogonal matrices in every LSTM, and forget gates that start open."""
    for layer in network.modules():
        if isinstance(layer, nn.LSTM | nn.LSTMCell):
            for name, weight in layer.named_parameters():
                if weight.ndim == 2:
                    nn.init.orthogonal_(weight)
                else:
                    _, forget, _, _ = weight.zero_().chunk(4)
                    forget.fill_(name.startswith("bias_hh"))
