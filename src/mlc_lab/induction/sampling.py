"""Draw pairs from a grammar, with combinations that its training pairs lack."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from random import Random

import numpy as np
from numpy.typing import NDArray

from mlc_lab.core.episodes import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS
from mlc_lab.induction.chart import ROOT, ChartParser, write
from mlc_lab.induction.productions import GAP, GAP_RULE, Production, as_format
from mlc_lab.induction.weights import SEEN, Matrix, shares

_FLATTENING = 0.3
_LEAST_OVERLAP = 0.6
_RECURSIVE_HEIGHT = 20
_FEW_WORDS = 6
_RARE_USES = 5
_COMMON_USES = 200


class Outline:
    """How long the training pairs get, and which common words keep to or from an input's ends."""

    def __init__(self, pairs: Sequence[Production]) -> None:
        self.most_words = min(max(len(pair.input) for pair in pairs) * 3 // 2, MAX_INPUT_TOKENS)
        self.most_tokens = min(max(len(pair.output) for pair in pairs) * 3, MAX_OUTPUT_TOKENS)
        uses = Counter(word for pair in pairs for word in pair.input)
        seen = {place for pair in pairs for place in _places(pair.input)}
        common = [word for word, count in uses.items() if count >= _COMMON_USES]
        self._barred = set(product(common, ("first", "last"), (True, False))) - seen

    def admits(self, words: str) -> bool:
        """Tell whether no word is out of place, as a capital or a full stop may be."""
        return self._barred.isdisjoint(_places(words))


def _places(words: str) -> Iterator[tuple[str, str, bool]]:
    for index, word in enumerate(words):
        yield word, "first", index == 0
        yield word, "last", index == len(words) - 1


class PairSampler:
    """Expands slots from the root down, with counts that are flattened and filled in."""

    def __init__(self, parser: ChartParser, counts: Matrix, outline: Outline) -> None:
        self._parser, self._outline = parser, outline
        weights = _flattened(parser, counts)
        self._fillers = [(np.flatnonzero(w).tolist(), [*accumulate(w[w > 0])]) for w in weights]

    def draw(self, rng: Random) -> Production | None:
        """Give a pair, or None if this try left a gap open or strayed from the outline."""
        pair = self._expand(ROOT, self._outline.most_words, rng)
        return (
            pair if pair and GAP not in pair.output and self._outline.admits(pair.input) else None
        )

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
        if room < 0 or len(output) > self._outline.most_tokens:
            return None
        return Production(as_format(rule.input).format(*(part.input for part in parts)), output)


def _flattened(parser: ChartParser, counts: Matrix) -> Matrix:
    """Weigh each slot's words evenly and its phrases nearly so, and keep the share of each."""
    is_phrase = np.array([rule.arity > 0 or rule == GAP_RULE for rule in parser.rules], dtype=bool)
    allowed = _allowed(parser, counts, is_phrase)
    phrases = shares(allowed * is_phrase * counts.sum(0) ** _FLATTENING)
    words = shares(allowed * ~is_phrase)
    weights: Matrix = (
        phrases * (counts @ is_phrase)[:, None] + words * (counts @ ~is_phrase)[:, None]
    )
    # Flattened, the root would give mostly the short pairs that are rare in training.
    weights[ROOT] = counts[ROOT]
    return weights


def _allowed(parser: ChartParser, counts: Matrix, is_phrase: NDArray[np.bool_]) -> Matrix:
    """Mark the rules seen in each slot, and those that may stand in for one of them.

    A word may stand in for a word, and a phrase for a phrase, that was seen in most of its slots.
    No new recursion arises: a rule goes only above lower ones, or above one that recurs already.
    """
    seen = counts >= SEEN
    places = np.vstack([np.zeros(len(is_phrase)), seen[ROOT + 1 :]])
    kinds = np.unique(np.vstack([is_phrase, places]), axis=1)
    overlap = (kinds[1:].T @ places) / places.sum(0).clip(min=1)
    allowed = kinds[1:] @ ((overlap >= _LEAST_OVERLAP) & (kinds[0][:, None] == is_phrase)) > 0
    # A slot that shows many words, but not this common one, probably refuses it.
    is_open = (seen & ~is_phrase).sum(1, keepdims=True) > _FEW_WORDS
    allowed &= is_phrase | ~is_open | (counts.sum(0) < _RARE_USES)
    # A word seen only alone goes wherever another word goes that also stands alone.
    is_alone, is_placed = seen[ROOT] & ~is_phrase, places.any(0)
    allowed[:, is_alone & ~is_placed] = seen[:, is_alone & is_placed].any(1, keepdims=True)

    owners = np.array([n for n in range(len(parser.rules)) for _ in parser.slots(n)], dtype=int)
    heights = np.zeros(len(parser.rules))
    for _ in range(_RECURSIVE_HEIGHT):
        np.maximum.at(heights, owners, 1 + (seen[ROOT + 1 :] * heights).max(1, initial=0))
    allowed[ROOT + 1 :] &= (heights < heights[owners, None]) | (heights >= _RECURSIVE_HEIGHT)
    return np.asarray(allowed | seen, dtype=float)
