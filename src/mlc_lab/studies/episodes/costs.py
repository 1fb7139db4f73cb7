"""What a recipe costs, and how it is cut to a given length."""

import time
from dataclasses import replace
from typing import NamedTuple

import torch

from mlc_lab.models.architecture import Architecture
from mlc_lab.models.devices import keep_recurrent_layers_unmixed
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.hardware import Cluster
from mlc_lab.training.objectives import Turn
from mlc_lab.training.plan import Plan
from mlc_lab.training.stream import EpisodeStream
from mlc_lab.training.trainer import Trainer

_FEWEST_STEPS_IN_AN_EPOCH = 100
_MOST_FOR_WARM_UP, _MOST_FOR_CURRICULUM = 1 / 10, 1 / 3
_PLACES_TIMED, _STEPS_AT_A_PLACE = 4, 16


class Cost(NamedTuple):
    """Of one episode."""

    seconds: float
    cpu_seconds: float


def of_length(plan: Plan, episodes: int) -> Plan:
    """To within half a batch in each epoch. The drills keep their place in the run."""
    train = plan.train
    steps = max(1, round(episodes / train.batch_size))
    epochs = max(1, min(train.epochs, steps // _FEWEST_STEPS_IN_AN_EPOCH))
    scale = steps / train.total_steps
    shorter = {
        "epochs": epochs,
        "episodes_per_epoch": round(steps / epochs) * train.batch_size,
        "warmup_episodes": min(train.warmup_episodes, int(_MOST_FOR_WARM_UP * episodes)),
        "curriculum_episodes": min(train.curriculum_episodes, int(_MOST_FOR_CURRICULUM * episodes)),
        "drill_episodes": tuple(round(scale * count) for count in train.drill_episodes),
    }
    return replace(plan, train=train.model_copy(update=shorter))


def episodes_within(cpu_seconds: float, plan: Plan, corpus: Corpus, device: torch.device) -> int:
    """A rough timing gives the run's shape, and a longer one, spread over that run, its length."""
    draft = of_length(plan, round(cpu_seconds / rough_cost(plan, corpus, device).cpu_seconds))
    middles = [(place + 0.5) / _PLACES_TIMED for place in range(_PLACES_TIMED)]
    firsts = [int(share * draft.train.total_steps) // _STEPS_AT_A_PLACE for share in middles]
    steps = [first * _STEPS_AT_A_PLACE + i for first in firsts for i in range(_STEPS_AT_A_PLACE)]
    return max(1, round(cpu_seconds / _timed(draft, corpus, device, steps).cpu_seconds))


def rough_cost(plan: Plan, corpus: Corpus, device: torch.device) -> Cost:
    # Sorting would draw many batches for these few.
    unsorted = replace(plan, train=plan.train.model_copy(update={"sort_by_length": False}))
    middle = plan.train.total_steps // 2
    return _timed(unsorted, corpus, device, [middle, middle + 1])


def _timed(plan: Plan, corpus: Corpus, device: torch.device, steps: list[int]) -> Cost:
    network: Architecture = plan.initial_network(corpus.vocabulary)[0]
    keep_recurrent_layers_unmixed(network)
    stream = EpisodeStream(corpus, plan.train, plan.dataset.condition, plan.seed)
    objective = plan.objective(network, corpus)
    trainer = Trainer(network, objective, plan.train, Cluster(device), plan.seed)

    def take(step: int) -> None:
        trainer.step(objective.prepare(stream.batch(step), Turn(step))).item()

    take(steps[-1] + 1)  # The first step pays for what later ones reuse.
    start = time.perf_counter(), time.process_time()
    for step in steps:
        take(step)
    count = len(steps) * plan.train.batch_size
    # Windows counts CPU time in ticks, and may count none.
    cpu_seconds = max(time.process_time() - start[1], 1e-3)
    return Cost((time.perf_counter() - start[0]) / count, cpu_seconds / count)
