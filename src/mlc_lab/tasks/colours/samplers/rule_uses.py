"""How often an input may use each rule, if it is to have a chance of meeting the constraints."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import TypeAlias

from mlc_lab.base.errors import UserError
from mlc_lab.core.examples import Words
from mlc_lab.tasks.colours.datasets_grammar import Parameters, within
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.grammar.rules import Rule

Uses: TypeAlias = tuple[int, ...]

_MOST_WAYS = 200_000
_TRIES_WORTH_REPORTING = 5000


class RuleUses:
    """For inputs that grow from one frame. `spend` is told of the steps of a long search."""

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
        """The uses beyond the frame's own, of each operator and then of concatenation."""
        for count, uses in enumerate(self._extended((), 1, self._narrowest)):
            if count > _MOST_WAYS:
                raise self._too_many()
            yield uses

    def _extended(self, uses: Uses, tokens: int, colours: int) -> Iterator[Uses]:
        """`uses` are of the first operators, and make at least so many tokens and colours."""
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
