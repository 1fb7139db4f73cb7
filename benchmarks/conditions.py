"""Sampling every built-in condition, the tightest also by plain rejection; the ideal learners."""

import argparse
import time
from pathlib import Path
from typing import Any

from benchmarks.machine import save
from mlc_lab.core.task import Condition
from mlc_lab.tasks.colours import sampler
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.colours.conditions import (
    probe_conditions,
    read_probes,
    read_sweep,
    sweep_conditions,
)
from mlc_lab.tasks.colours.drawing import ConditionSampler, Sampling, common_population
from mlc_lab.tasks.colours.family import Ideal, IdealOpen
from mlc_lab.tasks.datasets import load_split
from scripts.eval.battery import PROBES
from scripts.eval.sweep import SWEEPS

_EPISODES = 100
_TIGHTEST = {"concat_count 7": 2, "func_count 5": 3, "length_x 12": 10, "nesting 4": 5}


def _conditions() -> dict[str, Condition]:
    probes = read_probes(PROBES)
    conditions = probe_conditions(probes, list(probes))
    for name in SWEEPS:
        conditions += sweep_conditions(name, read_sweep(SWEEPS, name))
    return {f"{condition.experiment} {condition.label}": condition for condition in conditions}


def _seconds(condition: Condition, sampling: Sampling, episodes: int) -> float:
    start = time.perf_counter()
    sampler = ConditionSampler(condition, sampling)
    for index in range(episodes):
        sampler.draw(index)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/conditions.json"))
    args = parser.parse_args()
    conditions, seconds = _conditions(), {}
    for name, condition in conditions.items():
        # A sweep finds its population once. Here each cell pays for it, as if it ran alone.
        common_population.cache_clear()
        seconds[name] = round(_seconds(condition, Sampling(), _EPISODES), 2)
    print("Slowest, in seconds:", sorted(seconds.items(), key=lambda item: -item[1])[:5])

    sampler.PLAIN_DRAWS_FOR_A_PAIR_KNOWN_TO_EXIST = 10**12
    tightest: dict[str, Any] = {}
    for name, few in _TIGHTEST.items():
        _seconds(conditions[name], Sampling(), few)
        aimed, plain = (
            _seconds(conditions[name], Sampling(sampler=s), few) for s in ("fast", "original")
        )
        tightest[name] = {
            "episodes": few,
            "fast": aimed,
            "rejection": plain,
            "ratio": plain / aimed,
        }
        print(name, tightest[name])

    episodes, ideal = list(load_split(BENCHMARK, "val")), {}
    for learner in (Ideal(), IdealOpen()):
        start = time.perf_counter()
        for episode in episodes:
            learner.answer(*episode.task)
        ideal[type(learner).__name__] = 1000 * (time.perf_counter() - start) / len(episodes)
    print("Milliseconds an episode:", ideal)
    save(args.out, {"seconds_for_100": seconds, "tightest": tightest, "milliseconds": ideal})


if __name__ == "__main__":
    main()
