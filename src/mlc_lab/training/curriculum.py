"""Growing episodes from three short pairs to their full size."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from mlc_lab.core.examples import MAX_OUTPUT_TOKENS, Example

_FIRST_SIZE = 3
_FIRST_REPEATS = 4


@dataclass(frozen=True, slots=True)
class Stage:
    """A point in the curriculum, from 0 at its start to 1 at its end.

    >>> [Stage(progress, longest=8).size(14) for progress in (0, 0.5, 1)]
    [3, 8, 14]
    """

    progress: float
    longest: int
    """The most tokens on either side of a pair in the data."""

    def size(self, full: int) -> int:
        return min(full, round(_FIRST_SIZE + (full - _FIRST_SIZE) * self.progress))

    def pick(self, pairs: Sequence[Example], count: int, rng: Random) -> list[Example]:
        """Pairs in random order: short enough for this stage, or else the shortest that remain."""
        limit = self.size(self.longest)
        shuffled = rng.sample(pairs, len(pairs))
        shuffled.sort(key=lambda pair: max(limit, len(pair.input), len(pair.output)))
        return rng.sample(shuffled[:count], count)

    def repeats(self, support: Sequence[Example], rng: Random) -> list[Example]:
        """Support pairs to ask as queries, as looking an answer up is the first thing to learn."""
        return rng.sample(support, round(min(len(support), _FIRST_REPEATS) * (1 - self.progress)))


FULL_SIZE = Stage(progress=1, longest=MAX_OUTPUT_TOKENS)
