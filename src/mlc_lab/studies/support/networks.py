"""The support study's parts: images of sprites, where they are sampled, and networks that fit
them.
"""

import math
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from jaxtyping import Float
from pydantic import Field, model_validator
from torch import Generator, Tensor, nn
from tqdm import trange

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings
from mlc_lab.models import checkpoints
from mlc_lab.studies.study import StudyConfig
from mlc_lab.training.trainer import compute_dtype

# Images of two sprites: each is drawn from five latents, and the two drawings are composed.

SLOTS = ("front", "back")
LATENTS = ("x", "y", "shape", "size", "hue")
# The front anchors share no pixel, so what one hides, the other shows.
FRONT_ANCHORS = ((0.25, 0.25, 0.5, 0.5, 0.0), (0.75, 0.75, 0.5, 0.5, 1 / 3))
BACK_ANCHOR = (0.75, 0.25, 0.5, 0.5, 2 / 3)

Images = Float[Tensor, "*point channel row column"]
Composition = Callable[[Tensor, Tensor], Tensor]


def draw_sprites(
    latents: Float[Tensor, "*point latent"], resolution: int
) -> Float[Tensor, "*point channel row column"]:
    """Draw one sprite on black for each row of latents, which run from 0 to 1.

    The shape runs from a diamond through a circle to a square. The theory is about continuous
    parts, so no latent is discrete, and edges fade over one pixel.
    """
    x, y, shape, size, hue = latents[..., None, None].unbind(-3)
    pixels = (torch.arange(resolution) + 0.5) / resolution
    across = (pixels - (0.2 + 0.6 * x)).abs()
    down = (pixels[:, None] - (0.2 + 0.6 * y)).abs()
    power = 8**shape
    distance = (across**power + down**power) ** (1 / power)
    coverage = ((0.12 + 0.12 * size - distance) * resolution + 0.5).clamp(0, 1)
    # The channels of every hue sum to 1.5, so that all hues hide the back sprite alike.
    phases = torch.arange(3)[:, None, None] / 3
    colour = 0.5 + 0.5 * torch.cos(2 * math.pi * (hue.unsqueeze(-3) - phases))
    return colour * coverage.unsqueeze(-3)


def blend(front: Images, back: Images) -> Images:
    """Compose two sprites as the paper does. The back sprite always shows through a little."""
    return torch.lerp(back, front, front.sum(-3, keepdim=True).sigmoid())


def occlude(front: Images, back: Images) -> Images:
    """Lay one sprite over another, which is hidden where the front one's channels sum to 1."""
    # A ramp at the edge, since a step would give a network no gradient for the outline.
    return front + back * (1 - front.sum(-3, keepdim=True)).relu()


def draw_scenes(
    latents: Float[Tensor, "point slot latent"], compose: Composition, resolution: int
) -> Float[Tensor, "point channel row column"]:
    scenes = torch.empty(len(latents), 3, resolution, resolution)
    # In pieces, so that the peak of memory is little more than the result.
    for scene, piece in zip(scenes.split(512), latents.split(512), strict=True):
        scene.copy_(compose(*draw_sprites(piece, resolution).unbind(1)))
    return scenes


# The config of the support study. docs/reference/support-conditions.md explains each key.

_MAX_GIB = 8


class SupportArm(Settings):
    model: Literal["compositional", "monolithic"]
    support: Literal["random", "orthogonal", "diagonal", "gap", "occluded"]
    delta: float | None = Field(default=None, ge=0.001)
    gap: tuple[float, float] | None = None
    front_anchors: Literal[1, 2] | None = None

    @model_validator(mode="after")
    def _has_the_keys_of_its_support(self) -> Self:
        for key, support in (("delta", "diagonal"), ("gap", "gap"), ("front_anchors", "occluded")):
            if getattr(self, key) is None and self.support == support:
                raise ValueError(f"The support {support!r} needs the key {key!r}")
            if getattr(self, key) is not None and self.support != support:
                raise ValueError(f"The key {key!r} is only for the support {support!r}")
        if self.gap and not 0 <= self.gap[0] < self.gap[1] <= 1:
            raise ValueError("'gap' must be a part of the range from 0 to 1, as [0.3, 0.7]")
        for x, *_ in FRONT_ANCHORS:
            if self.gap and self.gap[0] < x < self.gap[1]:
                raise ValueError(f"'gap' holds the front anchor at x = {x}. Move it off that")
        return self


class Checks(Settings):
    distance: float = Field(default=0.175, ge=0)
    singular_value: float = Field(default=1e-6, ge=0)
    values: int = Field(default=32, ge=1)
    resolution: int = Field(default=16, ge=4, le=48)


class SupportConfig(StudyConfig):
    arms: dict[str, SupportArm] = Field(min_length=1)
    resolution: int = Field(default=16, ge=4, le=128)
    training_points: int = Field(default=100_000, ge=10)
    test_points: int = Field(default=20_000, ge=10)
    width: int = Field(default=128, ge=1, le=4096)
    layers: int = Field(default=3, ge=1, le=32)
    steps: int = Field(default=6000, ge=1)
    batch_size: int = Field(default=128, ge=1, le=8192)
    learning_rate: float = Field(default=0.01, gt=0)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    checks: Checks = Checks()

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        gib = (self.training_points + self.test_points) * 3 * self.resolution**2 * 4 / 2**30
        if gib > _MAX_GIB:
            raise ValueError(
                f"The images would take {gib:.1f} GiB, and the limit is {_MAX_GIB}. "
                "Lower 'resolution', 'training_points' or 'test_points'"
            )
        return self


# Where in the cube of latents the training points lie.

Latents = Float[Tensor, "point slot latent"]


def generator(seed: int, *names: str | int) -> Generator:
    return Generator().manual_seed(stream(seed, "support", *names).getrandbits(63))


def composition_of(arm: SupportArm) -> Composition:
    return occlude if arm.support == "occluded" else blend


def sample_cube(points: int, rng: Generator) -> Latents:
    return torch.rand(points, len(SLOTS), len(LATENTS), generator=rng)


def sample_support(arm: SupportArm, points: int, rng: Generator) -> Latents:
    if arm.support == "random":
        return sample_cube(points, rng)
    if arm.delta is not None:
        return _diagonal(points, arm.delta, rng)
    latents = sample_cube(points, rng)
    if arm.gap is not None:
        low, high = arm.gap
        x = latents[:, 0, 0] * (1 - (high - low))
        latents[:, 0, 0] = torch.where(x < low, x, x + (high - low))
    return _orthogonal(latents, FRONT_ANCHORS[: arm.front_anchors])


def _orthogonal(latents: Latents, front_anchors: tuple[tuple[float, ...], ...]) -> Latents:
    """Fix one sprite of each point at an anchor. Each back sprite meets every front anchor."""
    share = len(latents) // (len(front_anchors) + 1)
    backs = latents[:share, 1]
    blocks = [
        torch.stack([torch.tensor(anchor).expand_as(backs), backs], 1) for anchor in front_anchors
    ]
    fronts = latents[share * len(front_anchors) :, 0]
    blocks.append(torch.stack([fronts, torch.tensor(BACK_ANCHOR).expand_as(fronts)], 1))
    return torch.cat(blocks)


def _diagonal(points: int, delta: float, rng: Generator) -> Latents:
    """Sample each latent of the two sprites uniformly from a band around the diagonal."""
    reach, needed = min(1, math.sqrt(2) * delta), points * len(LATENTS)
    pairs = torch.empty(0, len(SLOTS))
    while len(pairs) < needed:
        front, offset = torch.rand(2, needed, generator=rng)
        back = front + reach * (2 * offset - 1)
        pairs = torch.cat([pairs, torch.stack([front, back], 1)[(back >= 0) & (back <= 1)]])
    return pairs[:needed].view(points, len(LATENTS), len(SLOTS)).mT.contiguous()


# Two ways from latents to an image: a network for each slot, or one for the whole.

# Most pixels are black, so the images start dark.
_INITIAL_LOGIT = -2.5


class ImageNetwork(nn.Module):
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
    """A network that is given the true composition, and learns the parts from whole images."""

    def __init__(self, compose: Composition, width: int, layers: int, resolution: int) -> None:
        super().__init__()
        self.compose = compose
        self.front, self.back = (
            ImageNetwork(len(LATENTS), width, layers, resolution) for _ in SLOTS
        )

    def forward(
        self, latents: Float[Tensor, "point slot latent"]
    ) -> Float[Tensor, "point channel row column"]:
        return self.compose(self.front(latents[:, 0]), self.back(latents[:, 1]))


def build_network(arm: SupportArm, config: SupportConfig) -> nn.Module:
    if arm.model == "compositional":
        return Compositional(composition_of(arm), config.width, config.layers, config.resolution)
    sizes = (_monolithic_width(config), config.layers, config.resolution)
    return nn.Sequential(nn.Flatten(), ImageNetwork(len(SLOTS) * len(LATENTS), *sizes))


def count_parameters(arm: SupportArm, config: SupportConfig) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in build_network(arm, config).parameters())


def _monolithic_width(config: SupportConfig) -> int:
    """Find the least width that gives at least as many parameters as the compositional model."""

    def parameters(inputs: int, width: int) -> int:
        sizes = [inputs, *[width] * config.layers, 3 * config.resolution**2]
        return sum((before + 1) * after for before, after in pairwise(sizes))

    wanted, width = len(SLOTS) * parameters(len(LATENTS), config.width), config.width
    while parameters(len(SLOTS) * len(LATENTS), width) < wanted:
        width += 1
    return width


# Fitting images to their latents, from wherever an earlier start stopped.

SECONDS_BETWEEN_SAVES = 60.0
_WARM_UP = 0.05
_BETAS = (0.9, 0.99)

Scenes = Float[Tensor, "point channel row column"]


class Progress(NamedTuple):
    steps: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0


def fit(
    network: nn.Module,
    latents: Latents,
    images: Scenes,
    config: SupportConfig,
    seed: int,
    state_file: Path,
) -> Progress:
    device = next(network.parameters()).device
    is_half = compute_dtype(config.precision, device) == torch.bfloat16
    optimiser = torch.optim.Adam(network.parameters(), betas=_BETAS, fused=True)
    done = _restore(state_file, network, optimiser)
    clock, cpu_clock = time.monotonic(), time.process_time()
    for step in trange(done.steps, config.steps, unit="step", leave=False, disable=None):
        # A batch depends on the seed and the step alone, which is all that resuming needs.
        rng = generator(seed, "batch", step)
        batch = torch.randint(len(latents), (config.batch_size,), generator=rng)
        with torch.autocast(device.type, torch.bfloat16, enabled=is_half):
            predicted = network(latents[batch].to(device))
        loss = nn.functional.mse_loss(predicted, images[batch].to(device), reduction="sum")
        if not loss.isfinite():
            raise UserError(f"The loss is not finite at step {step + 1}. Lower 'learning_rate'.")
        optimiser.zero_grad()
        (loss / config.batch_size).backward()
        optimiser.param_groups[0]["lr"] = config.learning_rate * _rate_factor(step, config.steps)
        optimiser.step()
        if step + 1 == config.steps or time.monotonic() - clock >= SECONDS_BETWEEN_SAVES:
            seconds, cpu_seconds = time.monotonic() - clock, time.process_time() - cpu_clock
            clock, cpu_clock = clock + seconds, cpu_clock + cpu_seconds
            done = Progress(step + 1, done.seconds + seconds, done.cpu_seconds + cpu_seconds)
            state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
            checkpoints.write(state_file, {**state, "progress": list(done)})
    return done


def _rate_factor(step: int, steps: int) -> float:
    return min(1, (step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP))


def _restore(path: Path, network: nn.Module, optimiser: torch.optim.Optimizer) -> Progress:
    if not path.exists():
        return Progress()
    try:
        state: dict[str, Any] = checkpoints.read(path)
        network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
    except (UserError, KeyError, RuntimeError):
        raise UserError(f"{path} is damaged. Remove it, and this run starts anew.") from None
    return Progress(*state["progress"])


@torch.no_grad()
def predict(network: nn.Module, latents: Latents) -> Scenes:
    device = next(network.parameters()).device
    return torch.cat([network(piece.to(device)).cpu() for piece in latents.split(1024)])


def relative_errors(predicted: Scenes, true: Scenes, reference: Scenes) -> Float[Tensor, " point"]:
    """Give each image's squared error, over the variance of `reference` summed over the pixels."""
    variance = reference.var(0, correction=0).sum()
    return (predicted - true).square().flatten(1).sum(1) / variance


def r_squared(predicted: Scenes, true: Scenes) -> float:
    """Give the mean of the R² of every pixel and channel, weighted by its variance."""
    return 1 - float(relative_errors(predicted, true, true).mean())
