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
from typing import Any, Literal

from tqdm import tqdm

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.data.conflicts import check_constraints
from mlc_lab.data.datasets_grammar import TRAINING_EPISODES, VALIDATION_EPISODES, Parameters
from mlc_lab.data.episode_text import DESIGNED, format_episode
from mlc_lab.data.exclusion import Exclusion
from mlc_lab.data.fast_sampler import sample_episode
from mlc_lab.data.rejection import Drawn, Excluded, share_redrawn
from mlc_lab.data.splits import DESCRIPTION_FILE
from mlc_lab.data.tally import Tally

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

    def check(self) -> None:
        check_constraints(self.training)
        check_constraints(self.validation)

    def draw(self, split: str, index: int, excluded: Excluded) -> tuple[str, Drawn]:
        """By the fast sampler, with the name of the mixture's item if there is one."""
        parameters = self.training if split == "train" else self.validation
        rng = stream(self.seed, split, index)
        return "", sample_episode(rng, parameters, excluded, is_first=not index)

    def describe(self, redrawn: Mapping[str, int]) -> dict[str, Any]:
        splits = {
            "train": (self.training_episodes, self.training),
            "val": (self.validation_episodes, self.validation),
        }
        return {"format_version": 1, "sampler": self.sampler, "seed": self.seed} | {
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
    plan.check()
    with atomic.sole_writer(folder / DESCRIPTION_FILE):
        for name in ("train", "val", DESCRIPTION_FILE):
            if (folder / name).exists() and not overwrite:
                raise UserError(
                    f"{folder / name} exists. Choose another --data_dir, or give --overwrite."
                )
        with atomic.new_folder(folder / "train") as train, atomic.new_folder(folder / "val") as val:
            redrawn, tally = write_splits(plan, train, val, workers)
        description = plan.describe(redrawn)
        description["train"]["came_out"] = tally.record()
        atomic.write_text(folder / DESCRIPTION_FILE, json.dumps(description, indent=2) + "\n")
    return description


def write_splits(
    plan: DatasetPlan, train: Path, val: Path | None, workers: int = 1
) -> tuple[Counter[str], Tally]:
    """Returns how many grammars were redrawn for each split, and what came out for training."""
    total = plan.validation_episodes + plan.training_episodes
    redrawn, tally = Counter[str](), Tally()
    with tqdm(total=total, desc="Sampling", unit=" episodes", disable=None) as bar:
        if plan.sampler == "original":
            pieces = _write_original(plan, train, val)
        else:
            pieces = _write_fast(plan, train, val, workers)
        for piece in pieces:
            bar.update(piece.tally.items.total())
            redrawn[piece.split] += piece.redrawn
            if piece.split == "train":
                tally.absorb(piece.tally)
    return redrawn, tally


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


@dataclass
class _Piece:
    split: str
    redrawn: int = 0
    tally: Tally = field(default_factory=Tally)

    def write(self, folder: Path | None, index: int, drawn: Drawn, item: str = "") -> "_Piece":
        episode = drawn.episode
        if folder:
            name = f"{index + 1:06}{DESIGNED * episode.designed}.txt"
            (folder / name).write_bytes(format_episode(episode).encode())
        self.redrawn += drawn.redrawn
        self.tally.count(episode, item)
        return self


def _grammars_of(split: Sequence[Drawn]) -> Exclusion:
    return Exclusion(drawn.episode.grammar for drawn in split if drawn.episode.grammar)


def _write_original(plan: DatasetPlan, train: Path, val: Path | None) -> Iterator[_Piece]:
    for split, index, drawn in original_episodes(plan):
        yield _Piece(split).write(train if split == "train" else val, index, drawn)


def _write_fast(plan: DatasetPlan, train: Path, val: Path | None, workers: int) -> Iterator[_Piece]:
    validation = []
    for index in range(plan.validation_episodes):
        _, drawn = plan.draw("val", index, ())
        validation.append(drawn)
        yield _Piece("val").write(val, index, drawn)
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
    piece = _Piece("train")
    for index in indices:
        item, drawn = plan.draw("train", index, excluded)
        piece.write(folder, index, drawn, item)
    return piece
