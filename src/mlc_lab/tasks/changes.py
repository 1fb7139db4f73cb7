"""Changes to an episode that must not change its answers. These two apply to any task."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from random import Random
from typing import NamedTuple, TypeAlias

from mlc_lab.core.episodes import ORIGINAL, Episode, Vocabulary
from mlc_lab.core.examples import Example

QUERY, TOKENS_BACK, PART = "original_query", "colours_back", "part"
"""Tags: the index of the original query; how to map an answer back; which argument this is."""


class Original(NamedTuple):
    """An episode, and what a change may use."""

    episode: Episode
    vocabulary: Vocabulary
    rng: Random
    determined: Callable[[Episode], list[bool | None]]


Change: TypeAlias = Callable[[Original], Episode | None]
"""Gives a variant of the episode, or None where the change does not apply."""


def asking(
    changed: Episode,
    original: Episode,
    queries: Iterable[tuple[int, Example]],
    back: Mapping[str, str] | None = None,
) -> Episode | None:
    """Give `changed` these queries, each tagged with the index of the one that it stands for."""
    pairs = list(queries)
    shared = {ORIGINAL: original.id} | ({TOKENS_BACK: json.dumps(back)} if back else {})
    tags = tuple({**shared, QUERY: str(index)} for index, _ in pairs)
    return replace(changed, queries=tuple(q for _, q in pairs), tags=tags) if pairs else None


def with_support(original: Original, support: tuple[Example, ...]) -> Episode | None:
    """Swap the support, and keep the queries that both supports determine."""
    episode = original.episode
    changed = replace(episode, support=support)
    both = zip(original.determined(episode), original.determined(changed), strict=True)
    kept = [(i, episode.queries[i]) for i, verdicts in enumerate(both) if all(verdicts)]
    return asking(changed, episode, kept)


def reorder(original: Original) -> Episode | None:
    episode = original.episode
    support = tuple(original.rng.sample(episode.support, len(episode.support)))
    return asking(replace(episode, support=support), episode, enumerate(episode.queries))


def remove(original: Original) -> Episode | None:
    if not (support := original.episode.support):
        return None
    at = original.rng.randrange(len(support))
    return with_support(original, support[:at] + support[at + 1 :])
