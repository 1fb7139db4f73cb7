"""Finding a dataset by name, and building the benchmark's training split on first use."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import read_object
from mlc_lab.core.episodes import Episode
from mlc_lab.tasks.files.episode_text import format_episode
from mlc_lab.tasks.files.generation import DatasetPlan, write_splits
from mlc_lab.tasks.files.splits import DESCRIPTION_FILE, locate_split, open_split

BENCHMARK = "data_algebraic"
KEYS_FILE = "train_keys.npy"
"""Beside the benchmark's `val/`: the `content_key` of each of its training episodes."""
BENCHMARK_PLAN = DatasetPlan(sampler="original", seed=0)

_log = logging.getLogger(__name__)


def load_split(dataset: str | Path, split: str, *, by_condition: bool = False) -> Sequence[Episode]:
    """The `train` or `val` episodes of a dataset, given as a path or a name in `datasets/`."""
    if is_unbuilt(dataset, split):
        return open_split(_build_benchmark_training_split(), split)
    return open_split(_existing(dataset, split), split, by_condition=by_condition)


def is_sampled_by_us(dataset: str | Path) -> bool:
    """Tell whether it is the benchmark, or one that `mlc-generate` wrote."""
    return is_benchmark(Path(dataset), "train") or bool(description_of(dataset))


def check_exists(dataset: str | Path) -> None:
    """As training data, without reading any."""
    check_is_for_training(dataset)
    if not is_unbuilt(dataset, "train"):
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
    """By where the name leads, so that neither a link, nor `.`, nor one file of it gets by."""
    found = _find(dataset, "train")
    place = locate_split(found, "train").resolve() if found else Path(dataset)
    if (place.parent if place.is_file() else place).name.casefold() == "val":
        raise UserError(
            f"{dataset} is a validation split, which cannot stand for training data. "
            "Name its dataset, or that one's train/."
        )


def description_of(dataset: str | Path) -> dict[str, Any]:
    """What `mlc-generate` recorded, if it wrote this dataset."""
    folder = _find(dataset, "train")
    if folder is None:
        return {}
    is_split = folder.name == "train" and not (folder / "train").is_dir()
    description = (folder.parent if is_split else folder) / DESCRIPTION_FILE
    return read_object(description) if description.is_file() else {}


def is_unbuilt(dataset: str | Path, split: str) -> bool:
    """Whether this is the benchmark's training split, and nobody has built or copied it here."""
    return split == "train" and is_benchmark(Path(dataset), split) and not _find(dataset, split)


def is_benchmark(name: Path, split: str) -> bool:
    homes = (Path(BENCHMARK), Path("datasets", BENCHMARK))
    return name in homes or name in (home / split for home in homes)


def _find(dataset: str | Path, split: str) -> Path | None:
    name = Path(dataset)
    # The two splits may lie apart: `val/` in the package, `train/` where it was built.
    is_whole = is_benchmark(name, split) and name.name != split
    return paths.find(name / split if is_whole else name, "datasets")


def _build_benchmark_training_split() -> Path:
    # In the working directory, since an installed package may be read-only.
    train = Path("datasets", BENCHMARK, "train")
    train.parent.mkdir(parents=True, exist_ok=True)
    _log.info("Building %s, which takes a few minutes and happens once.", train)
    with FileLock(train.with_name(".train.lock")):
        if not train.exists():
            # A stop leaves the draft, which takes minutes to delete. The next try writes over it.
            draft = train.with_name(".train.partial")
            draft.mkdir(exist_ok=True)
            write_splits(BENCHMARK_PLAN, draft, val=None)
            draft.rename(train)
    return train


def content_hash(episodes: Iterable[Episode]) -> str:
    """Of what the episodes say, so that file names, spacing and line ends do not matter."""
    digest = hashlib.sha256()
    for episode in episodes:
        digest.update(format_episode(episode).encode())
    return digest.hexdigest()
