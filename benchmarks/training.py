"""The default recipe against the published one on a stock Transformer: speed, memory, accuracy."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.machine import compare, in_fresh_process, save
from benchmarks.timed import FULL_SIZE, TimedRun
from mlc_lab.tasks.datasets import DatasetPlan, generate_dataset

_DEFAULT = ("mlc_transformer", "train_config.json")
_BASELINE = ("benchmarks.stock:StockTransformer", "train_config_published.json")
_POINTS = 4


def _throughput(data: Path, changes: dict[str, Any], steps: int) -> dict[str, Any]:
    run = TimedRun(*_DEFAULT, {**FULL_SIZE, **changes}, data)
    return {"episodes_per_second": run.episodes_per_second(steps)}


def _curve(data: Path, model: str, recipe: str, minutes: float, points: int) -> dict[str, Any]:
    run = TimedRun(model, recipe, {}, data)
    curve = [run.point()]
    for point in range(1, points + 1):
        run.train_until(60 * minutes * point / points)
        curve.append(run.point())
    return {"curve": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=2, help="for each accuracy curve")
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/training.json"))
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        data = Path(folder)
        generate_dataset(data, DatasetPlan(seed=1, training_episodes=10_000), workers=2)
        speeds = {
            "default": in_fresh_process(_throughput, data, {}, 48),
            "precision: float32": in_fresh_process(_throughput, data, {"precision": "float32"}, 16),
            "sort_by_length: false": in_fresh_process(
                _throughput, data, {"sort_by_length": False}, 16
            ),
            "share_support: false": in_fresh_process(
                _throughput, data, {"share_support": False}, 4
            ),
        }
        runs = {
            "default recipe": in_fresh_process(_curve, data, *_DEFAULT, args.minutes, _POINTS),
            "baseline": in_fresh_process(_curve, data, *_BASELINE, args.minutes, 1),
        }
    # The baseline has no curriculum, so its whole run measures its speed on full-size episodes.
    end = runs["baseline"]["curve"][-1]
    speeds["baseline"] = {
        "episodes_per_second": end["episodes"] / end["seconds"],
        "peak_megabytes": runs["baseline"]["peak_megabytes"],
    }
    compare(speeds, "episodes_per_second", "baseline")
    save(args.out, {"speeds": speeds, "runs": runs})


if __name__ == "__main__":
    main()
