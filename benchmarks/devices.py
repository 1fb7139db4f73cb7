"""What each device of the recipe buys: accuracy after equal episodes, with that one left out."""

import argparse
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.machine import save
from benchmarks.timed import TimedRun
from mlc_lab.evaluation.intervals import accuracy_interval
from mlc_lab.evaluation.scoring import score
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.tasks.datasets import DatasetPlan, generate_dataset

_SHORT = {"epochs": 1, "batch_size": 16}
_TRANSFORMER = _SHORT | {"episodes_per_epoch": 6400, "curriculum_episodes": 4000, "drill_share": 0}
# Drills pay only once all else is learnt, which the relational network reaches soonest.
_RELATIONAL = _SHORT | {"episodes_per_epoch": 16_000, "drill_episodes": (1000, 15_000)}
_RUNS: dict[str, tuple[str, dict[str, Any], dict[str, dict[str, Any]]]] = {
    "mlc_transformer": (
        "train_config.json",
        _TRANSFORMER,
        {
            "nothing": {},
            "planted heads": {"plant_heads": False, "lookups": False},
            "carried tokens": {"carry_tokens": False},
            "curriculum": {"curriculum_episodes": 0},
            "Muon": {"optimizer": "adamw", "learning_rate": 1e-3},
            "no dropout": {"use_dropout": True},
            "renaming and recutting": {"rename": False, "recut": False},
        },
    ),
    "mlc_relational": (
        "train_config_relational.json",
        _RELATIONAL | {"extra_queries": 0},
        {"nothing": {}, "drills": {"drill_share": 0}},
    ),
}


def _accuracy(timed: TimedRun) -> dict[str, float]:
    timed.train_until(math.inf)
    run = timed.run
    episodes = score(NetworkLearner(run.trainer.averaged), run.corpus.held_out, cap=10)
    right = [sum(prediction.correct for prediction in episode) for episode in episodes]
    asked = list(map(len, episodes))
    low, high = accuracy_interval(right, asked)
    return {"accuracy": sum(right) / sum(asked), "ci_low": low, "ci_high": high}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/devices.json"))
    args = parser.parse_args()
    results = {}
    with TemporaryDirectory() as folder:
        # Few enough that episodes recur, as they do in a long run on the benchmark.
        generate_dataset(Path(folder), DatasetPlan(seed=1, training_episodes=2000))
        for model, (recipe, size, arms) in _RUNS.items():
            for left_out, changes in arms.items():
                name = f"{model} without {left_out}"
                results[name] = _accuracy(TimedRun(model, recipe, size | changes, Path(folder)))
                print(f"{name}: {results[name]['accuracy']:.1%}", flush=True)
    save(args.out, {"runs": results})


if __name__ == "__main__":
    main()
