"""Right answers counted by episode, for one model or for the seeds of one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from mlc_lab.core.episodes import ORIGINAL
from mlc_lab.evaluation.intervals import accuracy_interval
from mlc_lab.evaluation.tables import Row

_SEED = re.compile(r"(.+)@[0-9]+")


class Score(NamedTuple):
    episodes: int
    queries: int
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Marks:
    right: Mapping[str, float]
    """By episode, as a mean over the seeds."""
    asked: Mapping[str, int]
    seeds: Sequence[float] = ()
    """The accuracy of each seed, if there are several."""

    @staticmethod
    def of(seeds: Sequence[Iterable[Row]], column: str = "correct") -> "Marks":
        """From each seed's rows. Variants of one episode count as that episode."""
        each = [_count(rows, column) for rows in seeds]
        if len(each) == 1:
            return each[0]
        shared = [episode for episode in each[0].asked if all(episode in m.asked for m in each)]
        asked = {episode: each[0].asked[episode] for episode in shared}
        right = {episode: fmean(m.right[episode] for m in each) for episode in shared}
        total = sum(asked.values()) or 1
        return Marks(right, asked, [sum(m.right[e] for e in shared) / total for m in each])

    def score(self) -> Score | None:
        if not self.asked:
            return None
        right, asked = list(self.right.values()), list(self.asked.values())
        low, high = (round(end, 4) for end in accuracy_interval(right, asked, self.seeds))
        return Score(len(asked), sum(asked), sum(right) / sum(asked), low, high)


def _count(rows: Iterable[Row], column: str) -> Marks:
    right: dict[str, float] = defaultdict(float)
    asked: dict[str, int] = defaultdict(int)
    for row in rows:
        episode = row.get(ORIGINAL) or row["episode"]
        right[episode] += int(row[column])
        asked[episode] += 1
    return Marks(dict(right), dict(asked))


def model_of(label: str) -> str:
    """
    >>> model_of("mine@1"), model_of("me@home")
    ('mine', 'me@home')
    """
    return match[1] if (match := _SEED.fullmatch(label)) else label


def seed_groups(labels: Iterable[str]) -> dict[str, list[str]]:
    """The labels of each model. A lone seed keeps its own label."""
    groups: dict[str, list[str]] = defaultdict(list)
    for label in dict.fromkeys(labels):
        groups[model_of(label)].append(label)
    return {model if len(own) > 1 else own[0]: own for model, own in groups.items()}


def by_model_and_condition(rows: Iterable[Row]) -> dict[str, dict[str, list[Row]]]:
    grouped: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        grouped.setdefault(row["model"], {}).setdefault(row["condition"], []).append(row)
    return grouped


def seeds_by_condition(rows: Iterable[Row]) -> dict[str, dict[str, list[list[Row]]]]:
    """For each model and condition, the rows of each seed that has it."""
    grouped = by_model_and_condition(rows)
    return {
        model: {
            condition: [
                grouped[label][condition] for label in labels if condition in grouped[label]
            ]
            for condition in dict.fromkeys(name for label in labels for name in grouped[label])
        }
        for model, labels in seed_groups(grouped).items()
    }


def where(seeds: Sequence[Iterable[Row]], column: str) -> list[list[Row]]:
    return [[row for row in rows if row.get(column) == "1"] for rows in seeds]
