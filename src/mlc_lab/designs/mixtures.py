"""A mixture: weighted sources of episodes, streamed into training or written as a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from random import Random
from typing import NamedTuple

from mlc_lab.base.errors import naming
from mlc_lab.base.randomness import stream
from mlc_lab.data.episodes import Episode
from mlc_lab.data.sources import Longest, Source
from mlc_lab.designs.conditions import Condition, Design
from mlc_lab.designs.layers import resolve
from mlc_lab.designs.mixture_items import Item
from mlc_lab.designs.sampling import ConditionSampler, Sampling


class Part(NamedTuple):
    name: str
    share: float
    source: Source


@dataclass(frozen=True)
class Mixture:
    parts: Sequence[Part]

    @staticmethod
    def of(source: Source) -> "Mixture":
        return Mixture([Part("", 1.0, source)])

    def part_at(self, seed: int, position: int) -> Part:
        if len(self.parts) == 1:
            return self.parts[0]
        shares = [part.share for part in self.parts]
        return stream(seed, "item", position).choices(self.parts, shares)[0]

    def drawn(self, seed: int, episodes: int) -> set[str]:
        """The names of the parts that gave any of the first episodes."""
        names: set[str] = set()
        for position in range(episodes):
            names.add(self.part_at(seed, position).name)
            if len(names) == len(self.parts):
                break
        return names

    def at(self, seed: int, position: int) -> tuple[str, Episode]:
        """With the name of the item that gave it."""
        part = self.part_at(seed, position)
        return part.name, part.source.at(seed, position)


class Sampled:
    """New episodes of one design. No probe or sweep, whatever its seed, shares their streams."""

    def __init__(self, name: str, design: Design, split: str, sampling: Sampling) -> None:
        self._name, self._split = name, split
        self._sampler = ConditionSampler(
            Condition("mixture", name, design), sampling, about_item(name)
        )
        limits = design.query
        is_default = replace(design, prior=None) == resolve([], [])
        longest = Longest(limits.input_lengths[-1], limits.output_lengths[-1])
        self.longest = longest if is_default else None
        self.has_designed = not is_default
        # With a first episode's small budget, so that the impossible fails now, and soon.
        self._sampler.draw_from(repeat(stream(0, "trial")), is_first=True)

    def at(self, seed: int, position: int) -> Episode:
        episode = self.anywhere(stream(seed, "mixture", self._split, self._name, position))
        return replace(episode, id=f"{self._split}_{position + 1}")

    def anywhere(self, rng: Random) -> Episode:
        episode = self._sampler.draw_from(repeat(rng), is_first=False).episode
        return replace(episode, designed=self.has_designed)


def open_mixture(
    items: Sequence[Item], split: str, sampling: Sampling, stored: Callable[[str], Source]
) -> Mixture:
    """`stored` opens a dataset. Different values of `split` give different episodes."""

    def source(item: Item) -> Source:
        if item.design:
            return Sampled(item.name, item.design, split, sampling)
        with naming(about_item(item.name)):
            return stored(str(item.data_dir))

    return Mixture([Part(item.name, item.share, source(item)) for item in items])


def about_item(name: str) -> str:
    return f"The mixture's item {name!r}"
