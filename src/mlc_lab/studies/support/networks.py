"""Two ways from latents to an image: a network for each slot, or one for the whole."""

import math
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mlc_lab.studies.support.config import Arm, SupportConfig
from mlc_lab.studies.support.sprites import LATENTS, SLOTS, Composition
from mlc_lab.studies.support.supports import composition_of

# Most pixels are black, so the images start dark.
_INITIAL_LOGIT = -2.5


class Decoder(nn.Module):
    def __init__(self, inputs: int, width: int, layers: int, resolution: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for sizes in pairwise([inputs] + [width] * layers):
            self.hidden.extend([nn.Linear(*sizes), nn.SiLU()])
        self.readout = nn.Linear(width, 3 * resolution**2)
        nn.init.constant_(self.readout.bias, _INITIAL_LOGIT)
        self.shape = (3, resolution, resolution)

    def forward(
        self, latents: Float[Tensor, "point latent"]
    ) -> Float[Tensor, "point channel row column"]:
        standardised = (latents - 0.5) * math.sqrt(12)
        logits: Tensor = self.readout(self.hidden(standardised))
        # No part can be negative, so a black pixel ties both learned parts to the true ones.
        return logits.float().sigmoid().view(-1, *self.shape)


class Compositional(nn.Module):
    """It is given the true composition, and learns the parts from whole images alone."""

    def __init__(self, compose: Composition, width: int, layers: int, resolution: int) -> None:
        super().__init__()
        self.compose = compose
        self.front, self.back = (Decoder(len(LATENTS), width, layers, resolution) for _ in SLOTS)

    def forward(
        self, latents: Float[Tensor, "point slot latent"]
    ) -> Float[Tensor, "point channel row column"]:
        return self.compose(self.front(latents[:, 0]), self.back(latents[:, 1]))


def build_network(arm: Arm, config: SupportConfig) -> nn.Module:
    if arm.model == "compositional":
        return Compositional(composition_of(arm), config.width, config.layers, config.resolution)
    sizes = (_monolithic_width(config), config.layers, config.resolution)
    return nn.Sequential(nn.Flatten(), Decoder(len(SLOTS) * len(LATENTS), *sizes))


def count_parameters(arm: Arm, config: SupportConfig) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in build_network(arm, config).parameters())


def _monolithic_width(config: SupportConfig) -> int:
    """The narrowest with at least as many parameters as the compositional model."""

    def parameters(inputs: int, width: int) -> int:
        sizes = [inputs, *[width] * config.layers, 3 * config.resolution**2]
        return sum((before + 1) * after for before, after in pairwise(sizes))

    wanted, width = len(SLOTS) * parameters(len(LATENTS), config.width), config.width
    while parameters(len(SLOTS) * len(LATENTS), width) < wanted:
        width += 1
    return width
