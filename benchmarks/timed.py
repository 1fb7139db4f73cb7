"""Timing the product's own trainer, less its start-up and its validations."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.loop import Run, RunFiles, prepared_batches
from mlc_lab.training.plan import make_plan
from mlc_lab.training.trainer import Cluster, tune_process

FULL_SIZE = {"curriculum_episodes": 0, "drill_share": 0}


class TimedRun:
    def __init__(self, model: str, recipe: str, changes: Mapping[str, Any], data_dir: Path) -> None:
        tune_process()
        plan = make_plan(model_name=model, train_config_file=recipe)
        train = TrainConfig(**{**plan.train.model_dump(), **changes})
        plan = replace(plan, train=train, dataset=DatasetConfig(data_dir=str(data_dir)))
        if changes.get("use_dropout"):
            plan = replace(plan, model=plan.architecture.Config())
        run = self.run = Run(plan, RunFiles(Path("unsaved.pt")), Cluster(torch.device("cpu")), None)
        steps = range(train.total_steps)
        self._batches = iter(prepared_batches(run.stream, run.objective, run.cluster, steps, 0))

    def train_until(self, seconds: float) -> None:
        """Or until the recipe ends."""
        history = self.run.history
        start = time.perf_counter() - history.seconds
        for prepared in self._batches:
            self.run.trainer.step(prepared)
            history.seconds = time.perf_counter() - start
            if history.seconds >= seconds:
                return

    def point(self) -> dict[str, float]:
        self.run.validate(may_be_best=False)
        return self.run.history.records[-1]

    def episodes_per_second(self, steps: int) -> float:
        """After one more step, which pays for first use."""
        self.train_until(0)
        before = self.run.history.seconds
        for _ in range(steps):
            self.train_until(0)
        return steps * self.run.plan.train.batch_size / (self.run.history.seconds - before)
