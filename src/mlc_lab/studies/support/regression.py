"""Fitting images to their latents, from wherever an earlier start stopped."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from tqdm import trange

from mlc_lab.base.errors import UserError
from mlc_lab.models import torch_files
from mlc_lab.studies.support.config import SupportConfig
from mlc_lab.studies.support.supports import Latents, generator
from mlc_lab.training.hardware import compute_dtype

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
            torch_files.write(state_file, {**state, "progress": list(done)})
    return done


def _rate_factor(step: int, steps: int) -> float:
    return min(1, (step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP))


def _restore(path: Path, network: nn.Module, optimiser: torch.optim.Optimizer) -> Progress:
    if not path.exists():
        return Progress()
    try:
        state: dict[str, Any] = torch_files.read(path)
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
    """Each image's squared error, over the variance of `reference` summed over the pixels."""
    variance = reference.var(0, correction=0).sum()
    return (predicted - true).square().flatten(1).sum(1) / variance


def r_squared(predicted: Scenes, true: Scenes) -> float:
    """The mean of the R² of every pixel and channel, weighted by its variance."""
    return 1 - float(relative_errors(predicted, true, true).mean())
