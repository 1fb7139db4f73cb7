"""CPU time and memory of scoring, answering and datasets, at one size and at ten times that."""

import argparse
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from benchmarks.machine import in_fresh_process, peak_megabytes, save
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import MAX_GENERATED_EPISODES
from mlc_lab.tasks.colours.datasets_grammar import (
    TRAINING_EPISODES,
    VALIDATION_EPISODES,
    Parameters,
)
from mlc_lab.tasks.colours.sampler import sample_episode
from mlc_lab.tasks.datasets import DatasetPlan, generate_dataset

Job: TypeAlias = Callable[..., dict[str, Any]]

_FACTOR = 10
_CAP = 10
# Enough for a network to fill a batch, and for the ideal learner's time to be measured.
_EPISODES_ANSWERED = {"transformer": 10, "lstm": 10, "relational": 10, "ideal": 100}


def _measured(work: Callable[[], object]) -> dict[str, Any]:
    megabytes, start = peak_megabytes(), time.process_time()
    work()
    return {
        "cpu_seconds": round(time.process_time() - start, 2),
        "megabytes_above_start": peak_megabytes() - megabytes,
    }


def _use_one_thread() -> None:
    """Threads that wait for each other would count as CPU time."""
    import torch

    torch.set_num_threads(1)


def _score(episodes: int, folder: Path) -> dict[str, Any]:
    from mlc_lab.experiments import validation

    _use_one_thread()
    data = folder / f"scored_{episodes}"
    generate_dataset(data, DatasetPlan(training_episodes=0, validation_episodes=episodes))
    validation(["lstm"], data / "first_use", limit=1, device="cpu")
    return _measured(lambda: validation(["lstm"], data / "result", data=data, device="cpu"))


def _answer(nsupport: int, model: str) -> dict[str, Any]:
    from mlc_lab.evaluation.scoring import score
    from mlc_lab.loading import load_specs

    if model != "ideal":
        _use_one_thread()
    learner = load_specs([model], device="cpu")[0].learner
    first_use = sample_episode(stream(1), Parameters(nquery=1)).episode
    score(learner, [first_use], _CAP)
    episodes = [
        sample_episode(stream(0, index), Parameters(nsupport=nsupport)).episode
        for index in range(_EPISODES_ANSWERED[model])
    ]
    tokens = sum(len(pair.input) + len(pair.output) for e in episodes for pair in e.support)
    measured = _measured(lambda: score(learner, episodes, _CAP))
    return {**measured, "support_tokens": round(tokens / len(episodes))}


def _generate(episodes: int, folder: Path) -> dict[str, Any]:
    plan = DatasetPlan(training_episodes=episodes)
    return _measured(lambda: generate_dataset(folder / f"dataset_{episodes}", plan))


def _read(episodes: int, folder: Path) -> dict[str, Any]:
    """All of what `_generate` wrote, as training does before its first step."""
    from mlc_lab.training.config import DatasetConfig, TrainConfig
    from mlc_lab.training.corpus import load_corpus

    config = DatasetConfig(data_dir=str(folder / f"dataset_{episodes}"))
    return _measured(lambda: load_corpus(config, TrainConfig()).mixture.at(0, 0))


def _at_both_sizes(job: Job, size: int, argument: object) -> dict[str, Any]:
    sizes = size, min(_FACTOR * size, MAX_GENERATED_EPISODES)
    small, large = ({"size": n, **in_fresh_process(job, n, argument)} for n in sizes)
    ratios = {
        key: round(large[key] / small[key], 1) if small[key] else None
        for key in ("cpu_seconds", "megabytes_above_start")
    }
    return {"small": small, "large": large, "ratios": ratios}


def _line(row: Mapping[str, Any]) -> str:
    small, large = row["small"], row["large"]
    changes = (f"{k} {small[k]} to {large[k]} (ratio {r})" for k, r in row["ratios"].items())
    return f"size {small['size']} to {large['size']}, {', '.join(changes)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/scaling.json"))
    parser.add_argument(
        "--full-size", action="store_true", help="start at the usual dataset, not a tenth of it"
    )
    args = parser.parse_args()
    dataset = TRAINING_EPISODES // (1 if args.full_size else _FACTOR)
    rows = {}
    with TemporaryDirectory() as folder:
        jobs: dict[str, tuple[Job, int, object]] = {
            "episodes scored": (_score, VALIDATION_EPISODES, Path(folder)),
            **{f"support, {m}": (_answer, Parameters().nsupport, m) for m in _EPISODES_ANSWERED},
            "dataset generated": (_generate, dataset, Path(folder)),
            "dataset read": (_read, dataset, Path(folder)),
        }
        for name, job in jobs.items():
            rows[name] = _at_both_sizes(*job)
            print(f"{name}: {_line(rows[name])}", flush=True)
    save(args.out, {"scaling": rows})


if __name__ == "__main__":
    main()
