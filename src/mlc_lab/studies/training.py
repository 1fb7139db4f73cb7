"""A study's training run, by the one loop."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mlc_lab.base.provenance import file_hash
from mlc_lab.core.conditions import VALIDATION, Condition
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import DEFAULT_BATCH_SIZE
from mlc_lab.evaluation.results import STUDY_RESULT, Result
from mlc_lab.evaluation.runner import Experiment, evaluate
from mlc_lab.loading.model_items import load_network
from mlc_lab.models.architecture import Architecture
from mlc_lab.models.checkpoints import read_checkpoint, with_weights
from mlc_lab.studies.study import DIVERGED, Outcome
from mlc_lab.training import loop
from mlc_lab.training.plan import Plan
from mlc_lab.training.run_files import RunFiles
from mlc_lab.training.trainer import DivergedError

CHECKPOINT = "net.pt"

_log = logging.getLogger(__name__)


def train_to_the_end(plan: Plan, folder: Path, device: torch.device) -> loop.Outcome:
    """From where it stopped, if it did."""
    outcome = loop.train(plan, RunFiles(folder / CHECKPOINT), device, resume=True)
    if outcome.signal_number:
        raise KeyboardInterrupt
    return outcome


def unless_diverged(name: str, run: Callable[[], Outcome]) -> Outcome:
    try:
        return run()
    except DivergedError as error:
        _log.warning("%s diverged at step %d.", name, error.step)
        return Outcome([DIVERGED], error.step, 0.0, 0.0)


def trained_network(plan: Plan, path: Path, device: torch.device) -> Architecture:
    return (
        with_weights(plan.architecture, plan.model, read_checkpoint(path), path).to(device).eval()
    )


def write_result(
    folder: Path,
    plan: Plan,
    label: str,
    tests: Mapping[Condition, Sequence[Episode]],
    device: torch.device,
    checkpoint: Path | None = None,
    also_scored: Mapping[str, Mapping[str, Any]] | None = None,
) -> Result:
    """A run's answers, as an ordinary result folder. `also_scored` changes the model config."""
    path, changes = checkpoint or folder / CHECKPOINT, {label: {}, **(also_scored or {})}
    identity = {"sha256": file_hash(path)}
    specs = [
        load_network(
            f"{name}@{plan.seed}",
            path,
            identity | ({"answer_with": own} if own else {}),
            str(device),
            DEFAULT_BATCH_SIZE,
            plan.model_name,
        )
        for name, own in changes.items()
    ]
    groups = {replace(test, experiment=VALIDATION): episodes for test, episodes in tests.items()}
    records = {test: test.design.record() for test in groups if test.design}
    experiment = Experiment(groups, records=records, family=plan.family)
    return evaluate(specs, experiment, folder / STUDY_RESULT, overwrite=True)
