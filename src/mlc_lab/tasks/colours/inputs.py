"""Drawing one grammar's inputs: as the prior grows them, or under constraints."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from math import factorial, prod
from random import Random
from typing import TypeAlias

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Example, Words
from mlc_lab.core.trees import Node
from mlc_lab.tasks.colours.datasets_grammar import Parameters, within
from mlc_lab.tasks.colours.grammar import grammars
from mlc_lab.tasks.colours.grammar.grammars import (
    ANY_INPUT,
    ANY_PRIMITIVE,
    Grammar,
    Interpreter,
    NoParseError,
    Rule,
    TooLongError,
)

# Inputs as the prior grows them, with no regard to constraints other than a length limit.

ANY_FRAME = ((ANY_INPUT,),)
"""A frame is what an input grows from: words, `ANY_INPUT` and `ANY_PRIMITIVE`."""


def input_sampler(
    rng: Random, grammar: Grammar, longest: int, frames: Sequence[Words] = ANY_FRAME
) -> Callable[[], Words]:
    """Make a function that draws inputs of at most `longest` tokens. No frame may be longer."""
    primitives = grammars.lone_words(grammar)
    expansions = [
        (len(symbols) - 1, symbols[::-1]) for symbols in grammars.input_expansions(grammar)
    ]
    random = rng.random

    def start() -> tuple[list[str], list[str], int]:
        frame = rng.choice(frames) if len(frames) > 1 else frames[0]
        return [], list(frame[::-1]), longest - len(frame)

    def draw() -> Words:
        words, waiting, room = start()
        while waiting:
            symbol = waiting.pop()
            if symbol is ANY_PRIMITIVE:
                words.append(primitives[int(random() * len(primitives))])
            elif symbol is not ANY_INPUT:
                words.append(symbol)
            else:
                growth, symbols = expansions[int(random() * len(expansions))]
                waiting += symbols
                room -= growth
                # Symbols never vanish, so starting over now is the same as rejecting at the end.
                if room < 0:
                    words, waiting, room = start()
        return tuple(words)

    return draw


_DRAWS_FOR_A_FREE_INPUT = 6


def parses_to_teach(
    grammar: Grammar, pairs: Iterable[Example], count: int, rng: Random
) -> dict[Words, Node]:
    """Parse the pairs, and `count` inputs no longer than theirs with outputs of any length.

    With short outputs alone, an operator that copies never gets a long argument, and a network
    learns that it cannot have one. The longer inputs are taken, as those show precedence.
    """
    interpreter = Interpreter(grammar)
    parses = {pair.input: interpreter.parse(pair.input) for pair in pairs}
    longest, wanted = max(map(len, parses)), len(parses) + count
    draw = input_sampler(rng, grammar, longest)
    for _ in range(count * _DRAWS_FOR_A_FREE_INPUT):
        if len(parses) == wanted:
            break
        if len(words := draw()) > longest // 2 and words not in parses:
            with suppress(NoParseError, TooLongError):
                parses[words] = interpreter.parse(words)
    return parses


# How often an input may use each rule, if it is to have a chance of meeting the constraints.

Uses: TypeAlias = tuple[int, ...]

_MOST_WAYS = 200_000
_TRIES_WORTH_REPORTING = 5000


class RuleUses:
    """The uses of rules in inputs that grow from one frame. A long search calls `spend`."""

    def __init__(
        self, grammar: Grammar, parameters: Parameters, frame: Words, spend: Callable[[int], None]
    ) -> None:
        operators = self._operators = grammar.operators
        self._parameters, self._spend, self._tried = parameters, spend, 0
        self._inputs, self._outputs = parameters.input_lengths, parameters.output_lengths
        self._ranges = parameters.measure_ranges
        self._most_applications = within(parameters.func_count)[-1]
        self._most_distinct = within(parameters.distinct_func_count)[-1]
        widths = [len(rule.template) for rule in grammar.primitives]
        # Where an argument is dropped, a primitive may add nothing.
        drops = any({*range(len(rule.variables))} - {*rule.slots} for rule in operators)
        self._narrowest, self._widest = 0 if drops else min(widths), max(widths)
        self._tokens_added = [len(rule.pattern) - 1 for rule in operators]
        # Each use of an operator adds at least its further slots to the output.
        self._least_added = [
            self._narrowest * (len(rule.slots) - len(rule.colours) - 1) for rule in operators
        ]
        self._most_growth = list(map(_most_growth, operators))
        self._in_frame = [frame.count(r.words[0]) // r.words.count(r.words[0]) for r in operators]
        self._joins_in_frame = len(frame) - 1 - _weighted(self._in_frame, self._tokens_added)

    def __iter__(self) -> Iterator[Uses]:
        """Yield counts of uses beyond the frame's own: of each operator, then concatenation."""
        for count, uses in enumerate(self._extended((), 1, self._narrowest)):
            if count > _MOST_WAYS:
                raise self._too_many()
            yield uses

    def _extended(self, uses: Uses, tokens: int, colours: int) -> Iterator[Uses]:
        """Complete the counts of the first operators, which need so many tokens and colours."""
        self._count_a_try()
        at, longest = len(uses), self._inputs[-1]
        if tokens > longest or colours > self._outputs[-1]:
            return
        if sum(uses) > self._most_applications or at - uses.count(0) > self._most_distinct:
            return
        if at < len(self._operators):
            growth, least = self._tokens_added[at], self._least_added[at]
            for n in range(self._in_frame[at], (longest - tokens) // growth + 1):
                yield from self._extended((*uses, n), tokens + n * growth, colours + n * least)
        elif self._has_wanted_counts(uses) and _can_nest(
            self._operators, uses, self._parameters, self._narrowest
        ):
            yield from self._with_concatenations(uses, tokens, colours)

    def _has_wanted_counts(self, uses: Uses) -> bool:
        arities = [len(rule.variables) for rule, n in zip(self._operators, uses, strict=True) if n]
        counts = {
            "func_count": sum(uses),
            "distinct_func_count": len(arities),
            "distinct_unary_count": arities.count(1),
            "distinct_binary_count": arities.count(2),
        }
        return all(counts[name] in self._ranges[name] for name in counts.keys() & self._ranges)

    def _with_concatenations(self, uses: Uses, tokens: int, colours: int) -> Iterator[Uses]:
        inputs, outputs, allowed = (
            self._inputs,
            self._outputs,
            within(self._parameters.concat_count),
        )
        own = tuple(n - fixed for n, fixed in zip(uses, self._in_frame, strict=True))
        added = _weighted(uses, [more for more, _ in self._most_growth])
        factor = prod(times**n for (_, times), n in zip(self._most_growth, uses, strict=True))
        fewest = max(0, self._joins_in_frame, inputs[0] - tokens)
        for joins in range(fewest, inputs[-1] - tokens + 1):
            most = (1 + joins + added) * self._widest * factor
            least = colours + joins * self._narrowest
            if joins in allowed and least <= outputs[-1] and most >= outputs[0]:
                yield (*own, joins - self._joins_in_frame)

    def _count_a_try(self) -> None:
        self._tried += 1
        if self._tried > _MOST_WAYS:
            raise self._too_many()
        if not self._tried % _TRIES_WORTH_REPORTING:
            self._spend(_TRIES_WORTH_REPORTING)

    def _too_many(self) -> UserError:
        return UserError(
            f"Pairs with {self._parameters.describe_pairs()} are rare, and can be made in too "
            "many ways to aim at. Lower maxlen_input or nrules, or fix func_count."
        )


def _can_nest(
    operators: Sequence[Rule], uses: Sequence[int], parameters: Parameters, narrowest: int
) -> bool:
    """Tell whether these uses could make a path of the wanted depth, within the output's limit."""
    nestings = parameters.nestings
    if sum(uses) < nestings[0] or (any(uses) and not nestings[-1]):
        return False
    if nestings[0] < 2:
        return True
    # Only a rule with an x can stand above another, and it copies all that is below it.
    steps = [
        (min(copies), len(rule.slots) - len(rule.colours) - max(copies))
        for rule, n in zip(operators, uses, strict=True)
        if (copies := [rule.slots.count(i) for i, v in enumerate(rule.variables) if v[0] == "x"])
        for _ in range(n)
    ]
    if len(steps) < nestings[0] - 1:
        return False
    factors, others = (sorted(side)[: nestings[0] - 1] for side in zip(*steps, strict=True))
    least = narrowest * (prod(factors) + sum(others))
    return bool(least <= parameters.output_lengths[-1])


def _most_growth(rule: Rule) -> tuple[int, int]:
    """Give the most that one use adds to an output, in primitives, and the most it multiplies."""
    spans = [index for index, variable in enumerate(rule.variables) if variable[0] == "x"]
    singles = sum(slot not in spans for slot in rule.slots)
    return singles + len(spans) - 1, max([1, *map(rule.slots.count, spans)])


def _weighted(counts: Sequence[int], weights: Sequence[int]) -> int:
    return sum(count * weight for count, weight in zip(counts, weights, strict=True))


# Drawing inputs with the distribution of plain rejection, without waiting for rare ones.
#
# An input's length and its counts of rule applications depend only on how often each rule is used
# in growing it. All derivations with the same such tally are equally likely, and the cycle lemma
# counts them. So a tally that meets the constraints is drawn by its total chance, and then one of
# its derivations uniformly. Output length and nesting depend on the parse, and are checked there; a
# derivation that fails is never drawn again, so that a search also knows when nothing is left.


def can_aim(grammar: Grammar) -> bool:
    """Tell whether an input's words show how often its parse uses each rule."""
    words = [word for rule in grammar.rules for word in set(rule.words)]
    phrases = [rule for rule in grammar.rules if len(rule.pattern) > 1]
    return len(set(words)) == len(words) and phrases == [*grammar.operators, grammars.CONCATENATION]


@dataclass(slots=True)
class _Tally:
    """The derivations from one frame that use each expansion a given number of times."""

    frame: Words
    uses: Uses
    orders: int
    """The ways to put those uses in a row."""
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
    """Yield each input once, and None for a draw that gave no new one, until none is left.

    `could_do` judges a skeleton: an input with `ANY_PRIMITIVE` for the primitives to be drawn.
    """
    primitives, expansions = grammars.lone_words(grammar), grammars.input_expansions(grammar)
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
    """Build the skeleton of the derivation with this rank, expanding from left to right.

    An expansion is its index, the change in open inputs, and its symbols from the right.
    """
    uses, steps, orders = list(tally.uses), sum(tally.uses), tally.orders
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
            orders = factorial(steps) // prod(map(factorial, uses))
            derivations = orders * roots // steps if steps else 1
            yield _Tally(frame, uses, orders, len(expansions) ** -steps, derivations)
