"""A fixed split as episodes, in the orders and the forms that the methods need."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from random import Random

from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.core.sources import Stored
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.tasks.pairs import scan

BARE_PRIMITIVES = tuple(Example((word,), (action,)) for word, action in scan.ACTIONS.items())

_FIRST_SHARE = 0.05
_SUPPORT_SIZE = _QUERY_COUNT = 20
_STUDY_EXAMPLES = 10
_PERMUTED_SHARE = 0.95


def as_episodes(pairs: Iterable[Example], support: tuple[Example, ...] = ()) -> list[Episode]:
    return [Episode(support, (pair,), id=str(n), designed=True) for n, pair in enumerate(pairs, 1)]


class ShortToLong:
    """Draws from the shortest pairs, whose share grows evenly until `span` have been drawn."""

    longest, has_designed = None, True

    def __init__(self, pairs: Sequence[Example], span: int) -> None:
        shuffled = stream(0, "ties").sample(pairs, len(pairs))
        self._episodes = as_episodes(sorted(shuffled, key=lambda p: len(p.input) + len(p.output)))
        self._span = span

    def at(self, seed: int, position: int) -> Episode:
        share = min(1, _FIRST_SHARE + (1 - _FIRST_SHARE) * position / max(1, self._span))
        allowed = max(1, round(share * len(self._episodes)))
        return self._episodes[stream(seed, "source", position).randrange(allowed)]

    def anywhere(self, rng: Random) -> Episode:
        return rng.choice(self._episodes)


class Swapped(Stored):
    """Laps through the pairs, of which a share is changed anew each time."""

    def __init__(
        self, pairs: Sequence[Example], swap: Callable[[Example, Random], Example], share: float
    ) -> None:
        super().__init__(as_episodes(pairs))
        self._swap, self._share = swap, share

    def at(self, seed: int, position: int) -> Episode:
        episode, rng = super().at(seed, position), stream(seed, "swaps", position)
        if rng.random() >= self._share:
            return episode
        return replace(episode, queries=(self._swap(episode.queries[0], rng),))


def study_examples(train: Sequence[Example], lexicon: Mapping[str, str]) -> tuple[Example, ...]:
    """The support at test: each aligned word's shortest pair, and others drawn once."""
    source = PermutedTraining(train, lexicon)
    return source.unpermuted(stream(0, "study examples"), grown=1).support


class _GrowingSupports(ABC):
    """Episodes whose supports grow to their full size over the first `_span`."""

    longest, has_designed = None, True
    _span: int

    def at(self, seed: int, position: int) -> Episode:
        grown = min(1, position / self._span) if self._span else 1
        return self._draw(stream(seed, "source", position), grown)

    def anywhere(self, rng: Random) -> Episode:
        return self._draw(rng, grown=1)

    @abstractmethod
    def _draw(self, rng: Random, grown: float) -> Episode: ...


class PermutedTraining(_GrowingSupports):
    """Lake & Baroni's (2023) episodes: training pairs, with the aligned words and tokens permuted.

    Every support holds the shortest pair of each aligned word, and grows from those alone to its
    full size over `span` episodes.
    """

    def __init__(self, train: Sequence[Example], lexicon: Mapping[str, str], span: int = 0) -> None:
        pairs = sorted({*train}, key=lambda pair: (len(pair.input), len(pair.output), pair))
        shortest = (next(pair for pair in pairs if word in pair.input) for word in lexicon)
        self._shortest = tuple(dict.fromkeys(shortest))
        self._others = [pair for pair in pairs if pair not in self._shortest]
        self._permuted = Vocabulary(tuple(lexicon), tuple(sorted({*lexicon.values()})))
        self._span = span

    def unpermuted(self, rng: Random, grown: float) -> Episode:
        more = round(grown**3 * max(0, _STUDY_EXAMPLES - len(self._shortest)))
        pairs = rng.sample(self._others, min(len(self._others), _QUERY_COUNT + more))
        queries, shown = tuple(pairs[:_QUERY_COUNT]), pairs[_QUERY_COUNT:]
        return Episode((*self._shortest, *shown), queries or self._shortest, designed=True)

    def _draw(self, rng: Random, grown: float) -> Episode:
        episode = self.unpermuted(rng, grown)
        is_permuted = rng.random() < _PERMUTED_SHARE
        return episode.rename(*self._permuted.permutation(rng)) if is_permuted else episode


class PermutedScan(_GrowingSupports):
    """Lake's (2019) episodes: SCAN's four primitives with any meanings but their true ones.

    Commands come from all of SCAN, test inputs included. With a `span`, every support holds the
    bare primitives, and grows from those alone to its full size over that many episodes.
    """

    def __init__(self, avoided: Collection[Example], span: int = 0) -> None:
        self._bare, self._span = BARE_PRIMITIVES if span else (), span
        left_out = {*avoided, *self._bare}
        self._pairs = [c.pair for c in scan.commands().values() if c.pair not in left_out]
        actions = tuple(scan.ACTIONS.values())
        orders = [order for order in permutations(actions) if order != actions]
        self._meanings = [dict(zip(actions, order, strict=True)) for order in orders]

    def _draw(self, rng: Random, grown: float) -> Episode:
        # Slowly at first: the network must find the memory while little else is in it.
        others = round(grown**3 * (_SUPPORT_SIZE - len(self._bare)))
        pairs = rng.sample(self._pairs, _QUERY_COUNT + others)
        support, queries = (*self._bare, *pairs[:others]), tuple(pairs[others:])
        return Episode(support, queries, designed=True).rename({}, rng.choice(self._meanings))
