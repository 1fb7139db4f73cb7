"""A fixed split as episodes, in the orders and the forms that the methods need."""

from collections.abc import Collection, Iterable, Sequence
from itertools import permutations
from random import Random

from mlc_lab.base.randomness import stream
from mlc_lab.data import scan
from mlc_lab.data.episodes import Episode
from mlc_lab.grammar.examples import Example

BARE_PRIMITIVES = tuple(Example((word,), (action,)) for word, action in scan.ACTIONS.items())

_FIRST_SHARE = 0.05
_SUPPORT_SIZE = _QUERY_COUNT = 20


def as_episodes(pairs: Iterable[Example], support: tuple[Example, ...] = ()) -> list[Episode]:
    return [Episode(support, (pair,), id=str(n), designed=True) for n, pair in enumerate(pairs, 1)]


class _Drawn:
    longest = None
    has_designed = True

    def anywhere(self, rng: Random) -> Episode:
        raise NotImplementedError

    def at(self, seed: int, position: int) -> Episode:
        return self.anywhere(stream(seed, "source", position))


class ShortToLong(_Drawn):
    """Draws from the shortest pairs, whose share grows evenly until `span` have been drawn."""

    def __init__(self, pairs: Sequence[Example], span: int) -> None:
        shuffled = stream(0, "ties").sample(pairs, len(pairs))
        self._episodes = as_episodes(sorted(shuffled, key=lambda p: len(p.input) + len(p.output)))
        self._span = span

    def anywhere(self, rng: Random) -> Episode:
        return rng.choice(self._episodes)

    def at(self, seed: int, position: int) -> Episode:
        share = min(1, _FIRST_SHARE + (1 - _FIRST_SHARE) * position / max(1, self._span))
        allowed = max(1, round(share * len(self._episodes)))
        return self._episodes[stream(seed, "source", position).randrange(allowed)]


class PermutedScan(_Drawn):
    """Lake's (2019) episodes: SCAN's four primitives with any meanings but their true ones.

    Commands come from all of SCAN, test inputs included.
    """

    def __init__(self, avoided: Collection[Example], bare_share: float) -> None:
        left_out = {*avoided, *BARE_PRIMITIVES}
        self._pairs = [c.pair for c in scan.commands().values() if c.pair not in left_out]
        self._bare_share = bare_share
        actions = tuple(scan.ACTIONS.values())
        orders = [order for order in permutations(actions) if order != actions]
        self._meanings = [dict(zip(actions, order, strict=True)) for order in orders]

    def anywhere(self, rng: Random) -> Episode:
        pairs = rng.sample(self._pairs, _SUPPORT_SIZE + _QUERY_COUNT)
        if rng.random() < self._bare_share:
            pairs[: len(BARE_PRIMITIVES)] = BARE_PRIMITIVES
        episode = Episode(tuple(pairs[:_SUPPORT_SIZE]), tuple(pairs[_SUPPORT_SIZE:]), designed=True)
        return episode.rename({}, rng.choice(self._meanings))
