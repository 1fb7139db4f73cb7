"""Whether a test is new to a model, by its episodes' content and by how they were sampled."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.store import lineage
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.core.task import IN_RANGE, NO, PARTLY, UNKNOWN, YES
from mlc_lab.evaluation.summaries import Summary, seed_groups
from mlc_lab.tasks.colours.coverage import covered
from mlc_lab.tasks.files.datasets import BENCHMARK, KEYS_FILE, is_benchmark, load_split
from mlc_lab.tasks.files.splits import open_split
from mlc_lab.tasks.mixtures.streams import Component, whole_distribution

# What the content of episodes tells: copies, a model's training data, and the benchmark's own.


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


# Whether a condition lies inside what a model was trained on.


def trained_on(
    models: Mapping[str, Any],
    settings: Mapping[str, Any],
    episodes: Mapping[str, Sequence[Episode]],
) -> dict[str, dict[str, str]]:
    """A mark for each checkpoint and condition, from those two parts of a `run.json`."""
    marks = {}
    for label, model in models.items():
        if "training" in model:
            components = whole_distribution(model["training"])
            marks[label] = {
                condition: mark(components, settings[condition], group)
                for condition, group in episodes.items()
            }
    for model, seeds in seed_groups(models).items():
        if seeds[1:] and marks.keys() >= {*seeds}:
            found = {c: {marks[seed][c] for seed in seeds} for c in episodes}
            marks[model] = {c: own.pop() if len(own) == 1 else PARTLY for c, own in found.items()}
    return marks


def with_training(
    summaries: Sequence[Summary], marks: Mapping[str, Mapping[str, str]]
) -> list[Summary]:
    return [s._replace(trained_on=marks.get(s.model, {}).get(s.condition)) for s in summaries]


def mark(
    components: Sequence[Component], design: Mapping[str, Any], episodes: Sequence[Episode]
) -> str:
    """`design` is a `Design.record`, unless the episodes came from files."""
    if "task" not in design:
        return covered(components, design, episodes)
    # Only the same code draws the same episodes, and an object in memory has no hash.
    own = [c["parameters"] for c in components if c.get("task") == design["task"]]
    asked, ranges = design["parameters"], design["training_ranges"]
    if "object" in design["task"] or not own:
        return UNKNOWN
    if asked in own:
        return YES
    if any(own) or not all(key in ranges and type(v) in (int, float) for key, v in asked.items()):
        return UNKNOWN
    if all(ranges[key][0] <= value <= ranges[key][1] for key, value in asked.items()):
        return IN_RANGE
    return NO if len(own) == len(components) else UNKNOWN
