"""Draw pairs from a grammar, with combinations that its training pairs lack."""

from itertools import accumulate
from random import Random

import numpy as np

from mlc_lab.induction.chart import ROOT, ChartParser, write
from mlc_lab.induction.productions import GAP, Production, as_format
from mlc_lab.induction.weights import SEEN, Matrix

_FLATTENING = 0.5
_LEAST_OVERLAP = 0.6
_RECURSIVE_HEIGHT = 20


class PairSampler:
    """Expands slots from the root down, with counts that are flattened and filled in."""

    def __init__(
        self, parser: ChartParser, counts: Matrix, most_words: int, most_tokens: int
    ) -> None:
        self._parser, self._most_words, self._most_tokens = parser, most_words, most_tokens
        weights = _allowed(parser, counts) * counts.sum(0) ** _FLATTENING
        self._fillers = [(np.flatnonzero(w).tolist(), [*accumulate(w[w > 0])]) for w in weights]

    def draw(self, rng: Random) -> Production | None:
        """Give a pair, or None if this try grew too long or left a gap open."""
        pair = self._expand(ROOT, self._most_words, rng)
        return pair if pair and GAP not in pair.output else None

    def _expand(self, slot: int, room: int, rng: Random) -> Production | None:
        fillers, totals = self._fillers[slot]
        if not fillers:
            return None
        (number,) = rng.choices(fillers, cum_weights=totals)
        rule, parts = self._parser.rules[number], []
        room -= len(rule.input)
        for below in self._parser.slots(number):
            if room < 0 or not (part := self._expand(below, room + 1, rng)):
                return None
            room -= len(part.input) - 1
            parts.append(part)
        output = write(rule, [part.output for part in parts])
        if room < 0 or len(output) > self._most_tokens:
            return None
        return Production(as_format(rule.input).format(*(part.input for part in parts)), output)


def _allowed(parser: ChartParser, counts: Matrix) -> Matrix:
    """Mark the rules seen in each slot, and those that may stand in for one of them.

    A word may stand in for a word, and a phrase for a phrase, that was seen in most of its slots.
    No new recursion arises: `twice` may not repeat itself unless training shows that it does.
    """
    seen = counts >= SEEN
    places = seen.astype(float)
    # The root counts only for a rule that was seen nowhere else.
    places[ROOT] *= ~seen[ROOT + 1 :].any(0)
    is_phrase = np.array([bool(parser.slots(rule)) for rule in range(len(parser.rules))])
    kinds, kind_of = np.unique(np.vstack([is_phrase, seen]), axis=1, return_inverse=True)
    overlap = (kinds[1:].T @ places) / places.sum(0).clip(min=1)
    stands_in = (overlap >= _LEAST_OVERLAP) & (kinds[0][:, None] == is_phrase)
    allowed = kinds[1:].astype(float) @ stands_in > 0

    owners = [rule for rule in range(len(parser.rules)) for _ in parser.slots(rule)]
    heights = np.zeros(len(parser.rules))
    for _ in range(_RECURSIVE_HEIGHT):
        np.maximum.at(heights, owners, 1 + (seen[ROOT + 1 :] * heights).max(1, initial=0))
    allowed[ROOT + 1 :] &= (heights < heights[owners, None]) | (heights >= _RECURSIVE_HEIGHT)
    result: Matrix = (allowed | seen).astype(float)
    return result
