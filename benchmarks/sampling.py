"""Writing datasets with the `fast` sampler and with the `original` one."""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from benchmarks.machine import compare, in_fresh_process, save
from mlc_lab.tasks.datasets import DatasetPlan, generate_dataset


def _write(sampler: Literal["fast", "original"], episodes: int, workers: int) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        start = time.perf_counter()
        plan = DatasetPlan(sampler, training_episodes=episodes)
        generate_dataset(Path(folder), plan, workers=workers)
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "episodes_per_second": episodes / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/sampling.json"))
    args = parser.parse_args()
    cores = os.cpu_count() or 1
    jobs = [("original", 10_000, 1), ("fast", 10_000, 1), ("fast", 10_000, cores)]
    speeds = {
        f"{sampler}, {episodes} episodes, {workers} workers": in_fresh_process(
            _write, sampler, episodes, workers
        )
        for sampler, episodes, workers in [*jobs, ("fast", 100_000, cores)]
    }
    compare(speeds, "episodes_per_second", baseline=next(iter(speeds)))
    save(args.out, {"speeds": speeds})


if __name__ == "__main__":
    main()
