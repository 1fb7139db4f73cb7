"""Learn which rules fill which slots, and weigh derivations by that."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from math import exp, log, log1p
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from mlc_lab.core.trees import Node
from mlc_lab.induction.chart import (
    EDGE,
    ROOT,
    ChartParser,
    Phrase,
    Production,
    Steps,
    StepsSpentError,
)

Matrix: TypeAlias = NDArray[np.float64]
"""A row for each slot, and a column for each rule."""
LogChances: TypeAlias = Sequence[Sequence[float]]
"""The logarithm of each rule's chance in each slot."""

SEEN = 0.5
"""An expected count from which a filler counts as seen in a slot."""

_ROUNDS = 8
_EARLY_FORESTS = 300
_LEFT_BIAS = 1.5
_LEAST_SMOOTHING = 0.1
_MOST_SMOOTHING = 0.9
_FAR = 0.1
_ANY = 1e-3
_FLUENCY_WEIGHT = 4.0


class Forest:
    """Every derivation of one pair, packed.

    A choice is a phrase in a slot, with the rules that may derive it. Each of those has a choice
    for each argument, which stands earlier in the list. The last choice is the root.
    """

    def __init__(self, root: Phrase, parser: ChartParser) -> None:
        self.choices: list[tuple[int, list[tuple[int, list[int]]]]] = []
        self._spans: list[tuple[int, int]] = []
        indices: dict[tuple[Phrase, int], int] = {}

        def add(phrase: Phrase, slot: int) -> int:
            if (phrase, slot) not in indices:
                ways = [(r, [*map(add, below, parser.slots(r))]) for r, below, _ in phrase.ways]
                indices[phrase, slot] = len(self.choices)
                self.choices.append((slot, ways))
                self._spans.append((phrase.start, phrase.end))
            return indices[phrase, slot]

        add(root, ROOT)

    def log_chance(self, chances: LogChances) -> float:
        return log_sum(self._inside(chances)[-1])

    def count(self, chances: LogChances, counts: list[list[float]]) -> None:
        """Add how often each rule is expected to fill each slot (the inside-outside algorithm)."""
        flows = [0.0] * (len(self.choices) - 1) + [1.0]
        inside = self._inside(chances)
        for index in reversed(range(len(self.choices))):
            (slot, ways), total = self.choices[index], log_sum(inside[index])
            for (rule, children), score in zip(ways, inside[index], strict=True):
                share = flows[index] * exp(score - total)
                counts[slot][rule] += share
                for child in children:
                    flows[child] += share

    def likeliest(self, chances: LogChances) -> Node[int]:
        best: list[tuple[float, Node[int]]] = []
        for (slot, ways), span in zip(self.choices, self._spans, strict=True):
            scores = [chances[slot][rule] + sum(best[c][0] for c in below) for rule, below in ways]
            rule, below = ways[scores.index(max(scores))]
            best.append((max(scores), Node(rule, tuple(best[c][1] for c in below), span)))
        return best[-1][1]

    def _inside(self, chances: LogChances) -> list[list[float]]:
        """Give the log chance of each way of each choice, summed over everything below it."""
        inside, totals = [], list[float]()
        for slot, ways in self.choices:
            row = chances[slot]
            inside.append([sum(map(totals.__getitem__, below), row[rule]) for rule, below in ways])
            totals.append(log_sum(inside[-1]))
        return inside


def log_sum(scores: Sequence[float]) -> float:
    if len(scores) == 1:
        return scores[0]
    most = max(scores)
    return most + log(sum([exp(score - most) for score in scores]))


def count_uses(
    pairs: Sequence[Production], parser: ChartParser, steps: Steps
) -> tuple[Matrix, dict[int, Production]]:
    """Count the fillers of each slot, and find for each rule the shortest pair that uses it.

    A pair often has several derivations. Rounds of expectation maximisation settle on those that
    other pairs support.
    """
    forests = {}
    with suppress(StepsSpentError):
        for pair in pairs:
            if root := parser.derive(pair, steps):
                forests[pair] = forest = Forest(root, parser)
                steps.spend(_ROUNDS * sum(len(ways) for _, ways in forest.choices))
    chances = _first_guess(parser).tolist()
    for rounds_left in reversed(range(_ROUNDS)):
        rows = np.zeros((parser.slot_count, len(parser.rules))).tolist()
        for forest in islice(forests.values(), _EARLY_FORESTS if rounds_left > 1 else None):
            forest.count(chances, rows)
        chances = np.log(smoothed(counts := np.array(rows))).tolist()
    examples: dict[int, Production] = {}
    for pair in sorted(forests, key=lambda pair: len(pair.input)):
        for node in forests[pair].likeliest(chances).walk():
            examples.setdefault(node.rule, pair)
    return counts, examples


def _first_guess(parser: ChartParser) -> Matrix:
    """Give starting log chances that favour few rules, grouped from the left.

    Where `(a 1) on 2` and `a (1 on 2)` write the same, either is right, but a mixture of the two
    lets wrong parses through. A common start keeps the rules from settling differently.
    """
    chances = np.full((parser.slot_count, len(parser.rules)), -log(len(parser.rules) + 1))
    last_slots = [
        parser.slots(n)[-1]
        for n, own in enumerate(parser.patterns)
        if not own.reads[-1] and own.reads[1:]
    ]
    open_rules = [n for n, own in enumerate(parser.patterns) if not own.reads[0] and own.reads[1:]]
    chances[np.ix_(last_slots, open_rules)] -= _LEFT_BIAS
    return chances


def smoothed(counts: Matrix) -> Matrix:
    """Give each rule's chance in each slot, with a share for the fillers of similar slots.

    Slots are similar if a short random walk leads from one to the other: from a slot to one of
    its fillers, and on to another slot of that filler.
    """
    below_root = counts.copy()
    below_root[ROOT] *= 1e-3  # Nearly anything may stand alone, so that says little of its kind.
    down = shares(counts)
    step = down @ shares(below_root.T)
    near = step @ down
    uses = counts.sum(0, keepdims=True)
    # Of a rule that was seen only once, and alone, we cannot say where it does not belong.
    is_unplaced = (counts[ROOT] >= SEEN) & (uses < 1 + SEEN)
    similar = near + _FAR * step @ near + np.where(is_unplaced, _FAR, _ANY) * shares(uses + 1)
    # A slot whose fillers keep changing is likelier to get a new one (Witten and Bell, 1991).
    kinds = counts.clip(max=1).sum(1, keepdims=True) + 1e-9
    share = (kinds / (kinds + counts.sum(1, keepdims=True))).clip(min=_LEAST_SMOOTHING)
    np.fill_diagonal(step, 0)
    share = np.maximum(share, _MOST_SMOOTHING * _share_of_others(counts, shares(step) @ down))
    return shares((1 - share) * down + share * shares(similar))


def _share_of_others(counts: Matrix, others: Matrix) -> Matrix:
    """Find how much of each slot other slots predict best, leaving out one use at a time."""
    totals = counts.sum(1, keepdims=True).clip(min=2)
    own = (counts - 1).clip(min=0) / (totals - 1)
    share: Matrix = np.full_like(totals, 0.5)
    for _ in range(10):
        explained = share * others / (share * others + (1 - share) * own + 1e-300)
        share = (counts * explained).sum(1, keepdims=True) / totals
    return share


def shares(rows: Matrix) -> Matrix:
    """Scale each row to a sum of one, unless it is all zero."""
    return np.asarray(rows / rows.sum(1, keepdims=True).clip(min=1e-300))


class Fluency:
    """Marks an output down for neighbours that training would have shown, and never did."""

    def __init__(self, outputs: Iterable[str] = ()) -> None:
        self._seen = Counter(pair for own in outputs for pair in set(pairwise(EDGE + own + EDGE)))
        self._lefts, self._rights = Counter[str](), Counter[str]()
        for (left, right), count in self._seen.items():
            self._lefts[left] += count
            self._rights[right] += count
        self._total = self._seen.total()

    def __call__(self, output: str) -> float:
        if not self._seen:
            return 0.0
        unseen = [pair for pair in pairwise(output) if pair not in self._seen]
        expected = (self._lefts[left] * self._rights[right] / self._total for left, right in unseen)
        return -_FLUENCY_WEIGHT * sum(map(log1p, expected))
