"""A mixture: weighted sources of episodes, streamed into training or written as a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlc_lab.base.errors import naming
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode
from mlc_lab.core.sources import Source
from mlc_lab.tasks.colours.designs.sampling import Sampling
from mlc_lab.tasks.mixtures.items import Item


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


def open_mixture(
    items: Sequence[Item], split: str, sampling: Sampling, stored: Callable[[str], Source]
) -> Mixture:
    """`stored` opens a dataset. Different values of `split` give different episodes."""

    def source(item: Item) -> Source:
        if item.design:
            return item.family.source(item.name, item.design, split, sampling)
        with naming(about_item(item.name)):
            return stored(str(item.data_dir))

    return Mixture([Part(item.name, item.share, source(item)) for item in items])


def about_item(name: str) -> str:
    return f"The mixture's item {name!r}"
