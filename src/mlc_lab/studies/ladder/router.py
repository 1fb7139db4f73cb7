"""The decoder with the parts of the Neural Data Router (Csordás et al., 2022), in causal form."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.models.decoder import Cache, Decoder, DecoderBlock, DecoderConfig, Frame, normalise
from mlc_lab.models.layers import Attend


class RouterConfig(DecoderConfig):
    copy_gate: bool = True


class GeometricAttend(Attend):
    """Reads the nearest token that matches: each takes its share of what the nearer ones leave."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        # So that at the start the heads reach from a few tokens back to a few hundred.
        self.bias = nn.Parameter(torch.linspace(-2, -6, heads)[:, None, None])

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT + (mask + self.bias)
        log_left = functional.logsigmoid(-scores).flip(-1).cumsum(-1).flip(-1)
        heads: Tensor = self.heads(self.pattern((scores + log_left).exp()) @ values)
        return heads


class RouterBlock(DecoderBlock):
    """A block whose copy gate lets a token keep its state until what it depends on is ready."""

    def __init__(self, config: RouterConfig) -> None:
        super().__init__(config)
        self.attend = GeometricAttend(config.heads)
        self.gate = nn.Linear(config.width, config.width) if config.copy_gate else None

    def updated(self, x: Tensor, frame: Frame, cache: Cache | None) -> Tensor:
        updated = super().updated(x, frame, cache)
        if self.gate is None:
            return updated
        opening: Tensor = (self.gate(normalise(updated)) - 1).sigmoid()
        return x + opening * (updated - x)


class Router(Decoder):
    Config = RouterConfig
    Block = RouterBlock
