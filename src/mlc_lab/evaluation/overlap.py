"""What the content of episodes tells: copies, a model's training data, and the benchmark's own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.provenance import lineage
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.tasks.files.datasets import BENCHMARK, KEYS_FILE, is_benchmark, load_split
from mlc_lab.tasks.files.splits import open_split


def overlap_warnings(
    episodes: Sequence[Episode], training: Mapping[str, Any], stored: Collection[int]
) -> Iterator[str]:
    """Say why a score on these counts for less than it seems. `stored` is `stored_episodes`."""
    keys = [episode.content_key() for episode in episodes]
    if (different := len({*keys})) < len(keys):
        yield (
            f"only {different} of the {len(keys)} episodes differ, but each copy counts as an "
            "episode, so its interval is too narrow"
        )
    is_seen = np.array([key in stored for key in keys])
    if any(is_benchmark(Path(name), "train") for name in _datasets_of(training)):
        is_seen |= np.isin(keys, np.load(_benchmark_folder() / KEYS_FILE))
    if seen := is_seen.sum():
        yield f"{seen} of the {len(keys)} episodes are from its training split"


def stored_episodes(training: Mapping[str, Any], recorded: Any) -> set[int]:
    """Give the keys of a network's own training episodes, which the benchmark's are not among.

    Checkpoints before release 1.2 lack them. Their datasets are read, if they are still there.
    """
    if recorded is not None:
        return set(recorded.tolist())
    keys = set[int]()
    for name in _datasets_of(training):
        if not is_benchmark(Path(name), "train"):
            with suppress(UserError):
                keys.update(episode.content_key() for episode in load_split(name, "train"))
    return keys


def are_the_benchmarks(episodes: Sequence[Episode]) -> bool:
    """Tell whether they are its first so many test episodes, under any names and in any order.

    Each has all its queries, or one as in the quick suite. Any other choice could favour a learner.
    """
    first = dict(_benchmark()[: len(episodes)])
    is_quick = all(len(episode.queries) == 1 for episode in episodes)
    for support, queries in map(_without_names, episodes):
        own = first.pop(support, None)
        if own is None or not (is_quick or len(queries) == len(own)) or not queries <= own:
            return False
    return True


@cache
def _benchmark() -> list[tuple[object, set[object]]]:
    return [*map(_without_names, open_split(_benchmark_folder(), "val"))]


def _benchmark_folder() -> Path:
    return paths.shipped_root() / "datasets" / BENCHMARK


def _without_names(episode: Episode) -> tuple[object, set[object]]:
    """Number the tokens as the support first shows them. All that it lacks get one number."""
    numbers = [
        {token: n for n, token in enumerate(dict.fromkeys(t for tokens in side for t in tokens))}
        for side in zip(*episode.support, strict=True)
    ]

    def numbered(pair: Example) -> object:
        return tuple(tuple(map(own.get, side)) for own, side in zip(numbers, pair, strict=False))

    return tuple(map(numbered, episode.support)), {*map(numbered, episode.queries)}


def _datasets_of(training: Mapping[str, Any]) -> set[str]:
    names = set[str]()
    for run in lineage(training):
        if (name := run.get("dataset_config", {}).get("data_dir", "mixture")) != "mixture":
            names.add(name)
        else:
            # A part of a mixture that is read from files goes by its dataset's name.
            names.update(part["name"].partition(": ")[0] for part in run.get("distribution", ()))
    return names
