"""Right answers counted by episode, for one model or for the seeds of one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mlc_lab.core.episodes import ORIGINAL
from mlc_lab.evaluation.intervals import accuracy_interval
from mlc_lab.evaluation.tables import Frame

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
    def of(rows: Frame, column: str = "correct") -> "Marks":
        """Each label is a seed. Variants of one episode count as that episode."""
        units = rows[ORIGINAL].where(rows[ORIGINAL] != "", rows["episode"])
        (episode, names), (seed, labels) = units.factorize(), rows["model"].factorize()
        right, asked = np.zeros((2, len(labels), len(names)), dtype=int)
        np.add.at(right, (seed, episode), rows[column].to_numpy(int))
        np.add.at(asked, (seed, episode), 1)
        shared = np.flatnonzero(asked.all(0))
        return Marks.pooled(
            right[:, shared].tolist(), asked[:1, shared].flatten().tolist(), names[shared]
        )

    @staticmethod
    def pooled(
        seeds: Sequence[Sequence[int]], asked: Sequence[int], episodes: Iterable[str] | None = None
    ) -> "Marks":
        """From each seed's number of right answers in each episode.

        >>> Marks.pooled([[2, 0], [1, 0]], asked=[2, 2])
        Marks(right={'0': 1.5, '1': 0.0}, asked={'0': 2, '1': 2}, seeds=[0.5, 0.25])
        """
        names = list(map(str, range(len(asked))) if episodes is None else episodes)
        right = dict(zip(names, map(fmean, zip(*seeds, strict=True)), strict=True))
        accuracies = [sum(own) / (sum(asked) or 1) for own in seeds] if seeds[1:] else ()
        return Marks(right, dict(zip(names, asked, strict=True)), accuracies)

    def score(self) -> Score | None:
        if not self.asked:
            return None
        right, asked = list(self.right.values()), list(self.asked.values())
        low, high = (round(end, 4) for end in accuracy_interval(right, asked, self.seeds))
        return Score(len(asked), sum(asked), sum(right) / sum(asked), low, high)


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


def by_model_and_condition(rows: Frame, *, pool_seeds: bool = False) -> dict[str, dict[str, Frame]]:
    """In the order of the table. A model's seeds may stand together, under its name."""
    models = rows["model"]
    if pool_seeds:
        groups = seed_groups(models.unique()).items()
        models = models.map({label: model for model, labels in groups for label in labels})
    return {
        str(model): {str(name): part for name, part in own.groupby("condition", sort=False)}
        for model, own in rows.groupby(models, sort=False)
    }


def where(rows: Frame, column: str) -> Frame:
    """The rows for which it is known to be true."""
    return rows[rows[column].to_numpy(bool, na_value=False)]


def without_models(rows: Frame, labels: Iterable[str]) -> Frame:
    return rows[~rows["model"].isin([*labels])]
