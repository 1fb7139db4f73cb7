"""Writing a sampled dataset to disk."""

import json
import signal
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tqdm import tqdm

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.data.conflicts import check_constraints
from mlc_lab.data.datasets_grammar import TRAINING_EPISODES, VALIDATION_EPISODES, Parameters
from mlc_lab.data.episode_text import format_episode
from mlc_lab.data.episodes import Episode
from mlc_lab.data.exclusion import Exclusion
from mlc_lab.data.fast_sampler import sample_episode
from mlc_lab.data.rejection import Drawn, share_redrawn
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

    def describe(self, redrawn: Mapping[str, int]) -> dict[str, Any]:
        splits = {
            "train": (self.training_episodes, self.training),
            "val": (self.validation_episodes, self.validation),
        }
        return {"format_version": FORMAT_VERSION, "sampler": self.sampler, "seed": self.seed} | {
            split: {
                "episodes": count,
                "share_redrawn": share_redrawn(redrawn[split], count),
                **parameters.model_dump(),
            }
            for split, (count, parameters) in splits.items()
        }


def generate_dataset(
    folder: Path, plan: DatasetPlan, *, workers: int = 1, overwrite: bool = False
) -> dict[str, Any]:
    """Write `train/`, `val/` and a description, all or nothing. Other files in `folder` stay."""
    check_constraints(plan.training)
    check_constraints(plan.validation)
    with atomic.sole_writer(folder / DESCRIPTION_FILE):
        for name in ("train", "val", DESCRIPTION_FILE):
            if (folder / name).exists() and not overwrite:
                raise UserError(
                    f"{folder / name} exists. Choose another --data_dir, or give --overwrite."
                )
        with atomic.new_folder(folder / "train") as train, atomic.new_folder(folder / "val") as val:
            description = plan.describe(write_splits(plan, train, val, workers))
        atomic.write_text(folder / DESCRIPTION_FILE, json.dumps(description, indent=2) + "\n")
    return description


def write_splits(
    plan: DatasetPlan, train: Path, val: Path | None, workers: int = 1
) -> Counter[str]:
    """Returns how many grammars were redrawn for each split."""
    total = plan.validation_episodes + plan.training_episodes
    redrawn = Counter[str]()
    with tqdm(total=total, desc="Sampling", unit=" episodes", disable=None) as bar:
        if plan.sampler == "original":
            pieces = _write_original(plan, train, val)
        else:
            pieces = _write_fast(plan, train, val, workers)
        for piece in pieces:
            bar.update(piece.episodes)
            redrawn[piece.split] += piece.redrawn
    return redrawn


def original_episodes(plan: DatasetPlan) -> Iterator[tuple[str, int, Drawn]]:
    """Split, index and episode, in the order in which the `original` sampler must draw them."""
    from mlc_lab.data.original_sampler import OriginalSampler  # Workers are spared numpy.

    sampler = OriginalSampler(plan.seed)
    indices = range(plan.validation_episodes)
    validation = [sampler.episode(plan.validation, is_first=not index) for index in indices]
    yield from (("val", index, drawn) for index, drawn in enumerate(validation))
    excluded = _grammars_of(validation)
    for index in range(plan.training_episodes):
        yield "train", index, sampler.episode(plan.training, excluded, is_first=not index)


class _Piece(NamedTuple):
    split: str
    episodes: int
    redrawn: int


def _grammars_of(split: Sequence[Drawn]) -> Exclusion:
    return Exclusion(drawn.episode.grammar for drawn in split if drawn.episode.grammar)


def _write_original(plan: DatasetPlan, train: Path, val: Path | None) -> Iterator[_Piece]:
    for split, index, drawn in original_episodes(plan):
        if folder := train if split == "train" else val:
            _write(folder, index, drawn.episode)
        yield _Piece(split, 1, drawn.redrawn)


def _write_fast(plan: DatasetPlan, train: Path, val: Path | None, workers: int) -> Iterator[_Piece]:
    validation = []
    for index in range(plan.validation_episodes):
        drawn = sample_episode(stream(plan.seed, "val", index), plan.validation, is_first=not index)
        validation.append(drawn)
        if val:
            _write(val, index, drawn.episode)
        yield _Piece("val", 1, drawn.redrawn)
    job = partial(_write_training_job, plan, train, _grammars_of(validation))
    everything = range(plan.training_episodes)
    # The first alone, so that constraints which nothing meets never reach the workers.
    yield job(everything[:1])
    jobs = [everything[i : i + _EPISODES_PER_JOB] for i in everything[1::_EPISODES_PER_JOB]]
    if workers == 1 or len(jobs) <= 1:
        yield from map(job, jobs)
        return
    # Ctrl-C reaches the workers too, and this process is the one to clear up.
    deaf = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(workers, get_context("spawn"), initializer=deaf)
    try:
        yield from pool.map(job, jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def _write_training_job(
    plan: DatasetPlan, folder: Path, excluded: Exclusion, indices: range
) -> _Piece:
    redrawn = 0
    for index in indices:
        rng = stream(plan.seed, "train", index)
        drawn = sample_episode(rng, plan.training, excluded, is_first=not index)
        _write(folder, index, drawn.episode)
        redrawn += drawn.redrawn
    return _Piece("train", len(indices), redrawn)


def _write(folder: Path, index: int, episode: Episode) -> None:
    (folder / f"{index + 1:06}.txt").write_bytes(format_episode(episode).encode())
