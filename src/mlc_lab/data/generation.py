"""Writing a sampled dataset to disk."""

import json
import signal
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.data.datasets_grammar import TRAINING_EPISODES, VALIDATION_EPISODES, Parameters
from mlc_lab.data.episode_text import format_episode
from mlc_lab.data.episodes import Episode
from mlc_lab.data.fast_sampler import sample_episode
from mlc_lab.data.rejection import Excluded
from mlc_lab.data.splits import DESCRIPTION_FILE, FORMAT_VERSION

_EPISODES_PER_JOB = 500


@dataclass(frozen=True)
class DatasetPlan:
    """Everything that a dataset's bytes depend on."""

    sampler: Literal["fast", "original"] = "fast"
    seed: int = 0
    training_episodes: int = TRAINING_EPISODES
    validation_episodes: int = VALIDATION_EPISODES
    training: Parameters = field(default_factory=Parameters)
    validation: Parameters = field(default_factory=Parameters)

    def describe(self) -> Mapping[str, object]:
        return {
            "format_version": FORMAT_VERSION,
            "sampler": self.sampler,
            "seed": self.seed,
            "train": {"episodes": self.training_episodes, **self.training.model_dump()},
            "val": {"episodes": self.validation_episodes, **self.validation.model_dump()},
        }


def generate_dataset(
    folder: Path, plan: DatasetPlan, *, workers: int = 1, overwrite: bool = False
) -> None:
    """Write `train/`, `val/` and a description, all or nothing. Other files in `folder` stay."""
    with atomic.sole_writer(folder / DESCRIPTION_FILE):
        for name in ("train", "val", DESCRIPTION_FILE):
            if (folder / name).exists() and not overwrite:
                raise UserError(
                    f"{folder / name} exists. Choose another --data_dir, or give --overwrite."
                )
        with atomic.new_folder(folder / "train") as train, atomic.new_folder(folder / "val") as val:
            write_splits(plan, train, val, workers)
        atomic.write_text(folder / DESCRIPTION_FILE, json.dumps(plan.describe(), indent=2) + "\n")


def write_splits(plan: DatasetPlan, train: Path, val: Path | None, workers: int = 1) -> None:
    total = plan.validation_episodes + plan.training_episodes
    with tqdm(total=total, desc="Sampling", unit=" episodes", disable=None) as bar:
        if plan.sampler == "original":
            counts = _write_original(plan, train, val)
        else:
            counts = _write_fast(plan, train, val, workers)
        for count in counts:
            bar.update(count)


def original_episodes(plan: DatasetPlan) -> Iterator[tuple[str, int, Episode]]:
    """Split, index and episode, in the order in which the `original` sampler must draw them."""
    from mlc_lab.data.original_sampler import OriginalSampler  # Workers are spared numpy.

    sampler = OriginalSampler(plan.seed)
    validation = [sampler.episode(plan.validation) for _ in range(plan.validation_episodes)]
    yield from (("val", index, episode) for index, episode in enumerate(validation))
    excluded = {episode.grammar.exact_key() for episode in validation if episode.grammar}
    for index in range(plan.training_episodes):
        yield "train", index, sampler.episode(plan.training, excluded)


def _write_original(plan: DatasetPlan, train: Path, val: Path | None) -> Iterator[int]:
    for split, index, episode in original_episodes(plan):
        if folder := train if split == "train" else val:
            _write(folder, index, episode)
        yield 1


def _write_fast(plan: DatasetPlan, train: Path, val: Path | None, workers: int) -> Iterator[int]:
    excluded = set()
    for index in range(plan.validation_episodes):
        episode = sample_episode(stream(plan.seed, "val", index), plan.validation)
        assert episode.grammar is not None
        excluded.add(episode.grammar.exact_key())
        if val:
            _write(val, index, episode)
        yield 1
    job = partial(_write_training_job, plan, train, excluded)
    starts = range(0, plan.training_episodes, _EPISODES_PER_JOB)
    if workers == 1 or len(starts) <= 1:
        yield from map(job, starts)
        return
    # Ctrl-C reaches the workers too, and this process is the one to clear up.
    deaf = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(workers, get_context("spawn"), initializer=deaf)
    try:
        yield from pool.map(job, starts)
    finally:
        pool.shutdown(cancel_futures=True)


def _write_training_job(plan: DatasetPlan, folder: Path, excluded: Excluded, start: int) -> int:
    indices = range(start, min(start + _EPISODES_PER_JOB, plan.training_episodes))
    for index in indices:
        rng = stream(plan.seed, "train", index)
        _write(folder, index, sample_episode(rng, plan.training, excluded))
    return len(indices)


def _write(folder: Path, index: int, episode: Episode) -> None:
    (folder / f"{index + 1:06}.txt").write_bytes(format_episode(episode).encode())
