"""Episodes from files that count for less than they seem: copies, and a model's training data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.provenance import lineage
from mlc_lab.core.episodes import Episode
from mlc_lab.tasks.files.datasets import content_hash, is_unbuilt
from mlc_lab.tasks.files.episode_text import read_episode
from mlc_lab.tasks.files.splits import locate_split


def overlap_warnings(
    scored: Sequence[Episode], split: Sequence[Episode], trainings: Sequence[Mapping[str, Any]]
) -> Iterator[list[str]]:
    """For each record of a training run, which may be empty. `scored` are the first of `split`."""
    different, whole = len(set(map(_content, scored))), cache(lambda: content_hash(split))
    for training in trainings:
        warnings = []
        if different < len(scored):
            warnings.append(
                f"only {different} of the {len(scored)} episodes differ, but each copy counts as "
                "an episode, so its interval is too narrow"
            )
        if seen := max(_seen(run, scored, len(split), whole) for run in lineage(training)):
            warnings.append(f"{seen} of the {len(scored)} episodes are from its training split")
        yield warnings


def _content(episode: Episode) -> object:
    return frozenset(episode.support), frozenset(episode.queries)


def _seen(
    run: Mapping[str, Any], scored: Sequence[Episode], size: int, whole: Callable[[], str]
) -> int:
    """By file names if the run's datasets are where they were, or else by the split's hash."""
    # A part of a mixture that is read from files goes by its dataset's name.
    names = {part["name"].partition(": ")[0] for part in run.get("distribution", ())}
    names |= {name} if (name := run.get("dataset_config", {}).get("data_dir")) else set()
    folders = [locate_split(found, "train") for name in names if (found := _find(name))]
    if seen := sum(any(_holds(folder, episode) for folder in folders) for episode in scored):
        return seen
    # The size first, which spares reading a large split.
    may_be_it = run.get("came_out", {}).get("episodes", size) == size and "data_sha256" in run
    return len(scored) if may_be_it and whole() == run["data_sha256"] else 0


def _find(dataset: str) -> Path | None:
    return None if is_unbuilt(dataset, "train") else paths.find(dataset, "datasets")


def _holds(folder: Path, episode: Episode) -> bool:
    with suppress(UserError):
        return _content(read_episode(folder / f"{episode.id}.txt")) == _content(episode)
    return False
