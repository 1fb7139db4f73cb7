"""The network that a checkpoint started from, as a control for what training added."""

from collections.abc import Mapping
from typing import Any

import torch

from mlc_lab.base.provenance import lineage
from mlc_lab.models.architecture import Architecture
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.plan import Plan


def first_run(training: Mapping[str, Any]) -> Mapping[str, Any]:
    """The record of the run that began with random weights, behind any `--init-from`."""
    return lineage(training)[-1]


def untrained_twin(network: Architecture, training: Mapping[str, Any], seed: int) -> Architecture:
    """With the first run's seed and planting. `seed` serves where no seed is on record."""
    run = first_run(training)
    recipe = TrainConfig(
        plant_heads=bool(run.get("planted_heads")),
        carry_tokens=bool(run.get("train_config", {}).get("carry_tokens")),
    )
    kind = type(network)
    plan = Plan(kind.__name__, kind, network.config, recipe, DatasetConfig(), run.get("seed", seed))
    with torch.random.fork_rng(devices=[]):
        twin, _ = plan.initial_network(network.vocabulary)
    return twin.to(network.device).eval()
