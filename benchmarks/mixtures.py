"""The time that sampling a mixture takes, as a share of the time of training on it."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mlc_lab.base.settings import find_config, read_object
from mlc_lab.training.config import DatasetConfig
from mlc_lab.training.loop import Run, RunFiles, prepared_batches
from mlc_lab.training.plan import make_plan
from mlc_lab.training.trainer import Cluster, tune_process

_STEPS = 32


def _share(model: str, mixture: list[Any]) -> float:
    plan = make_plan(init_from=model, train_config_file="train_config_finetune.json")
    size = _STEPS * plan.train.batch_size
    short = plan.train.model_copy(update={"epochs": 1, "episodes_per_epoch": size})
    plan = replace(plan, train=short, dataset=DatasetConfig(mixture=mixture))
    run = Run(plan, RunFiles(Path("unsaved.pt")), Cluster(torch.device("cpu")), None)
    start = time.process_time()
    for position in range(size):
        run.corpus.mixture.at(1, position)
    sampled = time.process_time()
    for prepared in prepared_batches(run.stream, run.objective, run.cluster, range(_STEPS), 0):
        run.trainer.step(prepared)
    return (sampled - start) / (time.process_time() - sampled)


def main() -> None:
    tune_process()
    torch.set_num_threads(1)
    example = read_object(find_config("dataset_config_mixture.json"))["mixture"]
    deeper = read_object(find_config("studies/transfer.json"))["arms"]["deeper"]
    for model, name, mixture in (
        ("transformer", "the example", example),
        ("transformer", "the arm deeper", deeper),
        ("lstm", "the example", example),
    ):
        print(f"{model}, {name}: {_share(model, mixture):.1%}", flush=True)


if __name__ == "__main__":
    main()
