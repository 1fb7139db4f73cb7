"""Datasets: reading their splits, and sampling and writing new ones."""

import hashlib
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

from tqdm import tqdm

from mlc_lab.base import atomic, paths
from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import read_object
from mlc_lab.base.store import check_format_version
from mlc_lab.base.text import PARQUET, read_text, stored, suffix_of
from mlc_lab.base.workers import worker_pool
from mlc_lab.core.episodes import Episode
from mlc_lab.tasks.colours.benchmark import BENCHMARK, OriginalSampler, TrainingSplit
from mlc_lab.tasks.colours.datasets_grammar import (
    TRAINING_EPISODES,
    VALIDATION_EPISODES,
    Parameters,
)
from mlc_lab.tasks.colours.sampler import (
    Drawn,
    Excluded,
    Exclusion,
    check_constraints,
    sample_episode,
    share_redrawn,
)
from mlc_lab.tasks.colours.structure import Tally
from mlc_lab.tasks.episode_files import (
    DESIGNED,
    as_read_back,
    format_episode,
    has_headings,
    read_episode,
    read_lines,
)
from mlc_lab.tasks.pairs.pair_files import MAX_PAIR_FILE_BYTES, items_by_line

# Opening a split of a dataset: a folder of episode files, one, `episodes.jsonl`, or pairs.

FORMAT_VERSION = 2
"""Version 2 adds designed episodes. A dataset without them is written as version 1."""
DESCRIPTION_FILE = "dataset.json"

_log = logging.getLogger(__name__)
_EPISODE_KEY = re.compile(r"""["']support["']\s*:|[{,]\s*support\s*:\s*\[""")
_CLUTTER = (".", "~$", "__macosx", "readme.", "thumbs.db", "desktop.ini")


class LazyEpisodes(Sequence[Episode]):
    """Gets an episode when it is asked for, so that a large split need not fit in memory."""

    def __init__(self, get: Callable[[Any], Episode], keys: Sequence[Any]) -> None:
        self._get, self.keys = get, keys

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._get, self.keys)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyEpisodes": ...
    def __getitem__(self, index: int | slice) -> "Episode | LazyEpisodes":
        if isinstance(index, slice):
            return LazyEpisodes(self._get, self.keys[index])
        return self._get(self.keys[index])


def locate_split(path: Path, split: str) -> Path:
    """Find the folder or the file that `open_split` reads."""
    if (path / split).is_dir():
        return path / split
    lines = stored(paths.as_saved(path / "episodes.jsonl"))
    return lines if lines.is_file() and not any(map(_is_episode_file, _names(path))) else path


def open_split(path: Path, split: str, *, by_condition: bool = False) -> Sequence[Episode]:
    """Open the episodes at `path`, or in its folder `split` if `path` is a whole dataset.

    With `by_condition`, episodes of different conditions may share an id.
    """
    path = locate_split(path, split)
    description = path.parent / DESCRIPTION_FILE
    if path.name in ("train", "val") and description.is_file():
        version = read_object(description).get("format_version", FORMAT_VERSION)
        check_format_version(version, FORMAT_VERSION, description)
    episodes: Sequence[Episode]
    if path.is_dir():
        episodes = LazyEpisodes(read_episode, [path / name for name in _episode_file_names(path)])
    elif holds_pairs(path):
        episodes = [
            Episode(
                (),
                (pair,),
                id=str(line),
                designed=True,
                source=f"{path}, line {line}",
                line=line,
                condition=case,
            )
            for line, (pair, case) in items_by_line(path).items()
        ]
    elif suffix_of(path) == ".jsonl":
        episodes = [episode for _, episode in read_lines(path)]
        _check_ids(episodes, path, by_condition)
    else:
        episodes = [read_episode(path)]
    if not episodes:
        raise UserError(
            f"{path} holds no episodes. Name a folder of .txt episode files, a dataset with a "
            f"{split}/ folder, or an episodes.jsonl; mlc-generate writes a dataset."
        )
    return episodes


def holds_pairs(path: Path) -> bool:
    """Tell whether it is a file of single pairs, such as SCAN's or COGS's, and not of episodes."""
    if not path.is_file():
        return False
    if suffix_of(path) == ".jsonl":
        return not _EPISODE_KEY.search(read_text(path))
    return suffix_of(path) == PARQUET or not has_headings(read_text(path, MAX_PAIR_FILE_BYTES))


def checked_list(given: Iterable[Episode], *, by_condition: bool = True) -> list[Episode]:
    """Check episodes from memory as a file's are. One without an id is named by its place."""
    episodes = []
    for place, episode in enumerate([given] if isinstance(given, Episode) else given, start=1):
        source = f"Item {place} of the episodes"
        if not isinstance(episode, Episode):
            raise UserError(f"{source} is {episode!r:.80}. Make each by Episode.from_pairs.")
        with naming(source):
            named = replace(episode, id=episode.id or f"{place:06}")
            episodes.append(as_read_back(named, source))
    if not episodes:
        raise UserError("The list of episodes is empty. Give one or more.")
    _check_ids(episodes, "The list", by_condition)
    return episodes


def _check_ids(episodes: Sequence[Episode], where: object, by_condition: bool) -> None:
    ids = defaultdict(list)
    for episode in episodes:
        ids[episode.condition if by_condition else ""].append(episode.id)
    for own in ids.values():
        _check_unique(own, where)


def _names(folder: Path) -> list[str]:
    names = (path.name for path in folder.iterdir())
    return sorted(name for name in names if not f"{name.lower()}.".startswith(_CLUTTER))


def _is_episode_file(name: str) -> bool:
    return name.lower().endswith(".txt")


def _episode_file_names(folder: Path) -> list[str]:
    names = _names(folder)
    episodes = list(filter(_is_episode_file, names))
    others = sorted(set(names).difference(episodes))
    if others and episodes:
        shown = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if others[5:] else "")
        _log.warning("Only .txt files in %s are episodes. Passing over %s.", folder, shown)
    _check_unique([name[: -len(".txt")] for name in episodes], folder)
    return episodes


def _check_unique(ids: Sequence[str], path: object) -> None:
    for name, count in Counter(ids).most_common(1):
        if count > 1:
            raise UserError(f"{path} has {count} episodes named {name!r}. Give each its own name.")


# Writing a sampled dataset to disk.

_EPISODES_PER_JOB = 500
_EPISODES_PER_LOG_LINE = 10_000

Draw: TypeAlias = Callable[[int], tuple[str, Drawn]]
"""From an index to the name of the mixture's item, or an empty one, and the episode."""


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
        if self._trains_on_the_benchmarks_test():
            raise UserError(
                "With these settings, the benchmark's test episodes would be among the training "
                f"episodes. Give another --seed, or --nsamp_val {VALIDATION_EPISODES}."
            )

    def _trains_on_the_benchmarks_test(self) -> bool:
        """Tell whether the first training episode has the grammar of a benchmark test episode.

        One random sequence gives both splits, and with seed 0 it opens with that test set.
        Many parameters leave the draws as they are, so only drawing tells where training starts.
        """
        is_short = self.validation_episodes < VALIDATION_EPISODES
        if (self.sampler, self.seed) != ("original", 0) or not is_short:
            return False
        *_, (_, _, first) = original_episodes(replace(self, training_episodes=1))
        tests = original_episodes(DatasetPlan("original", training_episodes=0))
        return any(test.episode.grammar == first.episode.grammar for _, _, test in tests)

    def drawing(self, split: str, excluded: Excluded) -> Draw:
        """Make the function that draws a split's episodes by the fast sampler."""
        parameters = self.training if split == "train" else self.validation

        def draw(index: int) -> tuple[str, Drawn]:
            rng = stream(self.seed, split, index)
            return "", sample_episode(rng, parameters, excluded, is_first=not index)

        return draw

    def describe(self, redrawn: Mapping[str, int], tally: Tally) -> dict[str, Any]:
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
            redrawn, tally = _write_splits(plan, train, val, workers)
            description = plan.describe(redrawn, tally)
            description["train"]["came_out"] = tally.record()
            # Before the splits take their places, which needs no space on the disk.
            atomic.write_text(folder / DESCRIPTION_FILE, json.dumps(description, indent=2) + "\n")
    return description


def _write_splits(
    plan: DatasetPlan, train: Path, val: Path, workers: int
) -> tuple[Counter[str], Tally]:
    """Write both splits. Give the redrawn grammars of each, and the tally of training."""
    total = plan.validation_episodes + plan.training_episodes
    redrawn, tally, done = Counter[str](), Tally(), 0
    with tqdm(total=total, desc="Sampling", unit=" episodes", disable=None) as bar:
        if plan.sampler == "original":
            pieces = _write_original(plan, train, val)
        else:
            pieces = _write_fast(plan, train, val, workers)
        for piece in pieces:
            bar.update(count := piece.tally.items.total())
            done += count
            # A scheduler's log shows no bar.
            if bar.disable and done % _EPISODES_PER_LOG_LINE < count:
                _log.info("Sampled %d of %d episodes.", done, total)
            redrawn[piece.split] += piece.redrawn
            if piece.split == "train":
                tally.absorb(piece.tally)
    return redrawn, tally


def original_episodes(
    plan: DatasetPlan, kind: type[OriginalSampler] = OriginalSampler
) -> Iterator[tuple[str, int, Drawn]]:
    """Yield split, index and episode, in the order that the `original` sampler must keep."""
    sampler = kind(plan.seed)
    grammars = []
    for index in range(plan.validation_episodes):
        drawn = sampler.episode(plan.validation, is_first=not index)
        grammars.append(drawn.episode.grammar)
        yield "val", index, drawn
    excluded = Exclusion(filter(None, grammars))
    for index in range(plan.training_episodes):
        yield "train", index, sampler.episode(plan.training, excluded, is_first=not index)


@dataclass
class _Piece:
    """The counts of some episodes that were written together."""

    split: str
    redrawn: int = 0
    tally: Tally = field(default_factory=Tally)

    def write(self, folder: Path, index: int, drawn: Drawn, item: str = "") -> "_Piece":
        episode = drawn.episode
        name = f"{index + 1:06}{DESIGNED if episode.designed else ''}.txt"
        (folder / name).write_bytes(format_episode(episode).encode())
        self.redrawn += drawn.redrawn
        self.tally.count(episode, item)
        return self


def _write_original(plan: DatasetPlan, train: Path, val: Path) -> Iterator[_Piece]:
    for split, index, drawn in original_episodes(plan):
        yield _Piece(split).write(train if split == "train" else val, index, drawn)


def _write_fast(plan: DatasetPlan, train: Path, val: Path, workers: int) -> Iterator[_Piece]:
    grammars = []
    if plan.validation_episodes:
        draw = plan.drawing("val", ())
        for index in range(plan.validation_episodes):
            _, drawn = draw(index)
            grammars.append(drawn.episode.grammar)
            yield _Piece("val").write(val, index, drawn)
    yield from _write_training(plan, train, Exclusion(filter(None, grammars)), workers)


def _write_training(
    plan: DatasetPlan, folder: Path, excluded: Exclusion, workers: int
) -> Iterator[_Piece]:
    write = _job_writer(plan, folder, excluded)
    everything = range(plan.training_episodes)
    # The first alone, so that constraints which nothing meets never reach the workers.
    yield write(everything[:1])
    jobs = [everything[i : i + _EPISODES_PER_JOB] for i in everything[1::_EPISODES_PER_JOB]]
    if workers == 1 or len(jobs) <= 1:
        yield from map(write, jobs)
        return
    with worker_pool(workers, partial(_start_worker, plan, folder, excluded), "--workers") as pool:
        yield from pool.map(_write_in_worker, jobs)


def _job_writer(plan: DatasetPlan, folder: Path, excluded: Exclusion) -> Callable[[range], _Piece]:
    draw = plan.drawing("train", excluded)

    def write(indices: range) -> _Piece:
        piece = _Piece("train")
        for index in indices:
            item, drawn = draw(index)
            piece.write(folder, index, drawn, item)
        return piece

    return write


# Made once for each worker and not for each job, since a large dataset is slow to open.
_worker_writer: Callable[[range], _Piece]


def _start_worker(plan: DatasetPlan, folder: Path, excluded: Exclusion) -> None:
    global _worker_writer
    _worker_writer = _job_writer(plan, folder, excluded)


def _write_in_worker(indices: range) -> _Piece:
    return _worker_writer(indices)


# Finding a dataset by name.


def load_split(dataset: str | Path, split: str, *, by_condition: bool = False) -> Sequence[Episode]:
    """Open the `train` or `val` episodes of a dataset, given as a path or a name in `datasets/`."""
    if is_drawn_on_demand(dataset, split):
        training = TrainingSplit()
        return LazyEpisodes(training.episode, range(training.size))
    return open_split(_existing(dataset, split), split, by_condition=by_condition)


def is_sampled_by_us(dataset: str | Path) -> bool:
    """Tell whether it is the benchmark, or one that `mlc-generate` wrote."""
    return is_benchmark(Path(dataset), "train") or bool(description_of(dataset))


def check_exists(dataset: str | Path) -> None:
    """Refuse training data that are missing, without reading any."""
    check_is_for_training(dataset)
    if not is_drawn_on_demand(dataset, "train"):
        _existing(dataset, "train")


def _existing(dataset: str | Path, split: str) -> Path:
    found = _find(dataset, split)
    if found is None:
        raise UserError(
            f"There is no dataset or folder {dataset}, here or under datasets/. "
            "Check the path, or write a dataset with mlc-generate."
        )
    return found


def check_is_for_training(dataset: str | Path) -> None:
    """Refuse to train on validation episodes, however the name leads to them."""
    found = _find(dataset, "train")
    place = locate_split(found, "train").resolve() if found else Path(dataset)
    if (place.parent if place.is_file() else place).name.casefold() == "val":
        raise UserError(
            f"{dataset} is a validation split, which cannot stand for training data. "
            "Name its dataset, or that one's train/."
        )


def description_of(dataset: str | Path) -> dict[str, Any]:
    """Read what `mlc-generate` recorded, if it wrote this dataset."""
    folder = _find(dataset, "train")
    if folder is None:
        return {}
    is_split = folder.name == "train" and not (folder / "train").is_dir()
    description = (folder.parent if is_split else folder) / DESCRIPTION_FILE
    return read_object(description) if description.is_file() else {}


def is_drawn_on_demand(dataset: str | Path, split: str) -> bool:
    """Tell whether this is the benchmark's training split, and its files are not here."""
    return split == "train" and is_benchmark(Path(dataset), split) and not _find(dataset, split)


def is_benchmark(name: Path, split: str) -> bool:
    homes = (Path(BENCHMARK), Path("datasets", BENCHMARK))
    return name in homes or name in (home / split for home in homes)


def _find(dataset: str | Path, split: str) -> Path | None:
    name = Path(dataset)
    # The two splits may lie apart: `val/` in the package, `train/` in the working directory.
    is_whole = is_benchmark(name, split) and name.name != split
    return paths.find(name / split if is_whole else name, "datasets")


def content_hash(episodes: Iterable[Episode]) -> str:
    """Hash what the episodes say, so that file names, spacing and line ends do not matter."""
    digest = hashlib.sha256()
    for episode in episodes:
        digest.update(format_episode(episode).encode())
    return digest.hexdigest()
