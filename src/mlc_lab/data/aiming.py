"""Drawing inputs with the distribution of plain rejection, without waiting for rare ones.

An input's length and its counts of rule applications depend only on how often each rule is used
in growing it. All derivations with the same such tally are equally likely, and the cycle lemma
counts them. So a tally that meets the constraints is drawn by its total chance, and then one of
its derivations uniformly. Output length and nesting depend on the parse, and are checked there;
a derivation that fails is never drawn again, so that a search also knows when nothing is left.
"""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import factorial, prod
from random import Random

from mlc_lab.base.errors import UserError
from mlc_lab.data.datasets_grammar import Parameters, within
from mlc_lab.grammar import prior
from mlc_lab.grammar.examples import Words
from mlc_lab.grammar.grammars import Grammar
from mlc_lab.grammar.prior import ANY_INPUT, ANY_PRIMITIVE
from mlc_lab.grammar.rules import Rule

_MOST_TALLIES = 200_000


def can_aim(grammar: Grammar) -> bool:
    """Whether an input's words tell how often its parse uses each rule."""
    words = [word for rule in grammar.rules for word in set(rule.words)]
    phrases = [rule for rule in grammar.rules if len(rule.pattern) > 1]
    return len(set(words)) == len(words) and phrases == [*grammar.operators, prior.CONCATENATION]


@dataclass(slots=True)
class _Tally:
    """The derivations from one frame that use each expansion a given number of times."""

    frame: Words
    uses: tuple[int, ...]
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
) -> Iterator[Words | None]:
    """Each input at most once, and None for a draw that gave no new one, until none is left.

    `could_do` judges a skeleton: an input with `ANY_PRIMITIVE` for the primitives to be drawn.
    """
    primitives, expansions = prior.lone_words(grammar), prior.input_expansions(grammar)
    tallies = [t for frame in frames for t in _tallies(grammar, parameters, frame, expansions)]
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
    grammar: Grammar, parameters: Parameters, frame: Words, expansions: Sequence[Words]
) -> Iterator[_Tally]:
    roots = frame.count(ANY_INPUT)
    branching = [expansion.count(ANY_INPUT) - 1 for expansion in expansions[1:]]
    for count, rule_uses in enumerate(_rule_uses(grammar, parameters, frame)):
        if count > _MOST_TALLIES:
            raise UserError(
                f"Pairs with {parameters.describe_pairs()} are rare, and can be made in too many "
                "ways to aim at. Lower maxlen_input or nrules, or fix func_count."
            )
        leaves = roots + sum(n * more for n, more in zip(rule_uses, branching, strict=True))
        uses = (leaves, *rule_uses)
        steps = sum(uses)
        if leaves >= 0 and (roots or not steps):
            derivations = _orders(uses) * roots // steps if steps else 1
            yield _Tally(frame, uses, len(expansions) ** -steps, derivations)


def _rule_uses(grammar: Grammar, parameters: Parameters, frame: Words) -> Iterator[tuple[int, ...]]:
    """The numbers of uses, for each operator and then concatenation, that could meet the limits."""
    operators = grammar.operators
    inputs, outputs = parameters.input_lengths, parameters.output_lengths
    ranges = parameters.measure_ranges
    applications, concatenations = within(parameters.func_count), within(parameters.concat_count)
    widths = [len(rule.template) for rule in grammar.primitives]
    narrowest, widest = min(widths), max(widths)
    if any({*range(len(rule.variables))} - {*rule.slots} for rule in operators):
        narrowest = 0  # Where an argument is dropped, a primitive may add nothing.

    in_frame = [frame.count(rule.words[0]) // rule.words.count(rule.words[0]) for rule in operators]
    joins_in_frame = len(frame) - 1 - _weighted(in_frame, [len(r.pattern) - 1 for r in operators])
    # Each use of an operator adds at least its further slots to the output.
    least_added = [narrowest * (len(r.slots) - len(r.colours) - 1) for r in operators]
    added, factors = zip(*map(_most_growth, operators), strict=True) if operators else ((), ())

    def extend(uses: tuple[int, ...], tokens: int, colours: int) -> Iterator[tuple[int, ...]]:
        if tokens > inputs[-1] or colours > outputs[-1] or sum(uses) > applications[-1]:
            return
        if len(uses) < len(operators):
            growth, least = len(operators[len(uses)].pattern) - 1, least_added[len(uses)]
            fewest = in_frame[len(uses)]
            for n in range(fewest, (inputs[-1] - tokens) // growth + 1):
                yield from extend((*uses, n), tokens + n * growth, colours + n * least)
            return
        arities = [len(rule.variables) for rule, n in zip(operators, uses, strict=True) if n]
        counts = {
            "func_count": sum(uses),
            "distinct_func_count": len(arities),
            "distinct_unary_count": arities.count(1),
            "distinct_binary_count": arities.count(2),
        }
        if any(counts[name] not in ranges[name] for name in counts.keys() & ranges.keys()):
            return
        if not _can_nest(operators, uses, parameters, narrowest):
            return
        own = tuple(n - fixed for n, fixed in zip(uses, in_frame, strict=True))
        factor = prod(f**n for f, n in zip(factors, uses, strict=True))
        for joins in range(max(0, joins_in_frame, inputs[0] - tokens), inputs[-1] - tokens + 1):
            most = (1 + joins + _weighted(uses, added)) * widest * factor
            least = colours + joins * narrowest
            if joins in concatenations and least <= outputs[-1] and most >= outputs[0]:
                yield (*own, joins - joins_in_frame)

    return extend((), 1, narrowest)


def _can_nest(
    operators: Sequence[Rule], uses: Sequence[int], parameters: Parameters, narrowest: int
) -> bool:
    """Whether these uses could make a path of the wanted depth, within the output's limit."""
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
    """A use of the rule at most adds this many primitives' worth, and multiplies by this."""
    spans = [index for index, variable in enumerate(rule.variables) if variable[0] == "x"]
    singles = sum(slot not in spans for slot in rule.slots)
    return singles + len(spans) - 1, max([1, *map(rule.slots.count, spans)])


def _weighted(counts: Sequence[int], weights: Sequence[int]) -> int:
    return sum(count * weight for count, weight in zip(counts, weights, strict=True))
