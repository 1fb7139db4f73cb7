"""A study's training run, by the one loop."""

from pathlib import Path

import torch

from mlc_lab.models.architecture import Architecture
from mlc_lab.models.checkpoints import load_weights, read_checkpoint
from mlc_lab.models.sizes import build_within_limits
from mlc_lab.training import loop
from mlc_lab.training.plan import Plan
from mlc_lab.training.run_files import RunFiles

CHECKPOINT = "net.pt"


def train_to_the_end(plan: Plan, folder: Path, device: torch.device) -> loop.Outcome:
    """From where it stopped, if it did."""
    outcome = loop.train(plan, RunFiles(folder / CHECKPOINT), device, resume=True)
    if outcome.signal_number:
        raise KeyboardInterrupt
    return outcome


def trained_network(plan: Plan, path: Path, device: torch.device) -> Architecture:
    checkpoint = read_checkpoint(path)
    network = build_within_limits(plan.architecture, plan.model, checkpoint.vocabulary)
    load_weights(network, checkpoint.weights, path)
    return network.to(device).eval()
