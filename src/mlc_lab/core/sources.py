"""Endless supplies of episodes, in which each depends on the seed and its position alone."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple, Protocol

from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode


class Longest(NamedTuple):
    """The most tokens on each side of a pair."""

    input: int
    output: int


class Source(Protocol):
    @property
    def longest(self) -> Longest | None:
        """Limits the pairs that training adds to an episode. None if all are designed."""

    @property
    def has_designed(self) -> bool: ...

    def at(self, seed: int, position: int) -> Episode: ...

    def anywhere(self, rng: Random) -> Episode: ...


class Stored:
    """Lap after lap through some episodes, each time in a new order."""

    def __init__(
        self, episodes: Sequence[Episode], longest: Longest | None = None, has_designed: bool = True
    ) -> None:
        self.episodes, self.longest, self.has_designed = episodes, longest, has_designed
        # Only the latest, since positions are asked for in order.
        self._orders: dict[tuple[int, int], list[int]] = {}

    def at(self, seed: int, position: int) -> Episode:
        count = len(self.episodes)
        lap, index = divmod(position, count)
        if (seed, lap) not in self._orders:
            self._orders = {(seed, lap): stream(seed, "lap", lap).sample(range(count), count)}
        return self.episodes[self._orders[seed, lap][index]]

    def anywhere(self, rng: Random) -> Episode:
        return self.episodes[rng.randrange(len(self.episodes))]
