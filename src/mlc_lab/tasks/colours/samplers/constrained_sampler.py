"""Drawing inputs with the distribution of plain rejection, without waiting for rare ones.

An input's length and its counts of rule applications depend only on how often each rule is used
in growing it. All derivations with the same such tally are equally likely, and the cycle lemma
counts them. So a tally that meets the constraints is drawn by its total chance, and then one of
its derivations uniformly. Output length and nesting depend on the parse, and are checked there;
a derivation that fails is never drawn again, so that a search also knows when nothing is left.
"""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import factorial, prod
from random import Random

from mlc_lab.core.examples import Words
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.grammar import prior
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.grammar.prior import ANY_INPUT, ANY_PRIMITIVE
from mlc_lab.tasks.colours.samplers.rule_uses import RuleUses, Uses


def can_aim(grammar: Grammar) -> bool:
    """Whether an input's words tell how often its parse uses each rule."""
    words = [word for rule in grammar.rules for word in set(rule.words)]
    phrases = [rule for rule in grammar.rules if len(rule.pattern) > 1]
    return len(set(words)) == len(words) and phrases == [*grammar.operators, prior.CONCATENATION]


@dataclass(slots=True)
class _Tally:
    """The derivations from one frame that use each expansion a given number of times."""

    frame: Words
    uses: Uses
    chance_of_each: float
    left: int
    moved: dict[int, int] = field(default_factory=dict)
    """Places below `left` hold the ranks still in play; only the displaced ones are stored."""

    def remove(self, place: int) -> None:
        self.left -= 1
        self.moved[place] = self.moved.get(self.left, self.left)


def aimed_inputs(
    rng: Random,
    grammar: Grammar,
    parameters: Parameters,
    frames: Sequence[Words],
    could_do: Callable[[Words], bool],
    spend: Callable[[int], None],
) -> Iterator[Words | None]:
    """Each input at most once, and None for a draw that gave no new one, until none is left.

    `could_do` judges a skeleton: an input with `ANY_PRIMITIVE` for the primitives to be drawn.
    """
    primitives, expansions = prior.lone_words(grammar), prior.input_expansions(grammar)
    tallies = [
        t
        for frame in frames
        for t in _tallies(frame, RuleUses(grammar, parameters, frame, spend), expansions)
    ]
    steps = [(i, e.count(ANY_INPUT) - 1, e[::-1]) for i, e in enumerate(expansions)]
    given: dict[Words, set[Words]] = {}
    spent: set[Words] = set()
    while tallies := [tally for tally in tallies if tally.left]:
        # These weights go stale as derivations are removed; a draw past `left` makes up for it.
        sizes = [tally.left for tally in tallies]
        bounds = list(accumulate(tally.left * tally.chance_of_each for tally in tallies))
        removed = 0.0
        while removed < bounds[-1] / 2:
            index = bisect(bounds, rng.random() * bounds[-1], hi=len(bounds) - 1)
            tally, place = tallies[index], rng.randrange(sizes[index])
            if place >= tally.left:
                continue
            skeleton = _derive(tally, tally.moved.get(place, place), steps)
            if skeleton in spent or (skeleton not in given and not could_do(skeleton)):
                spent.add(skeleton)
                tally.remove(place)
                removed += tally.chance_of_each
                yield None
                continue
            words = tuple(rng.choice(primitives) if s is ANY_PRIMITIVE else s for s in skeleton)
            earlier = given.setdefault(skeleton, set())
            is_new = words not in earlier
            earlier.add(words)
            if len(earlier) == len(primitives) ** skeleton.count(ANY_PRIMITIVE):
                spent.add(skeleton)
            yield words if is_new else None


def _derive(tally: _Tally, rank: int, expansions: Sequence[tuple[int, int, Words]]) -> Words:
    """The skeleton of the derivation with this rank, expanding from left to right.

    An expansion is its index, the change in open inputs, and its symbols from the right.
    """
    uses, steps = list(tally.uses), sum(tally.uses)
    orders = _orders(uses)
    open_inputs = tally.frame.count(ANY_INPUT)
    skeleton, waiting = [], list(tally.frame[::-1])
    while waiting:
        symbol = waiting.pop()
        if symbol is not ANY_INPUT:
            skeleton.append(symbol)
            continue
        for index, opened, symbols in expansions:  # noqa: B007
            if not uses[index]:
                continue
            later_orders = orders * uses[index] // steps
            later_inputs = open_inputs + opened
            ways = later_orders * later_inputs // (steps - 1) if steps > 1 else 1
            if rank < ways:
                break
            rank -= ways
        uses[index] -= 1
        orders, open_inputs, steps = later_orders, later_inputs, steps - 1
        waiting += symbols
    return tuple(skeleton)


def _orders(uses: Sequence[int]) -> int:
    return factorial(sum(uses)) // prod(map(factorial, uses))


def _tallies(
    frame: Words, candidates: Iterable[Uses], expansions: Sequence[Words]
) -> Iterator[_Tally]:
    roots = frame.count(ANY_INPUT)
    branching = [expansion.count(ANY_INPUT) - 1 for expansion in expansions[1:]]
    for rule_uses in candidates:
        leaves = roots + sum(n * more for n, more in zip(rule_uses, branching, strict=True))
        uses = (leaves, *rule_uses)
        steps = sum(uses)
        if leaves >= 0 and (roots or not steps):
            derivations = _orders(uses) * roots // steps if steps else 1
            yield _Tally(frame, uses, len(expansions) ** -steps, derivations)
