"""A prior over grammars with many more shapes of rule and primitive than the benchmark's."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise, product
from math import prod
from random import Random
from typing import Any, NamedTuple

from pydantic import Field, field_validator

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings
from mlc_lab.core.episodes import Words
from mlc_lab.tasks.colours.grammar.grammars import (
    SINGLE_TOKEN_PROBABILITY,
    Grammar,
    Rule,
    is_usual,
    number_variables,
)
from mlc_lab.tasks.colours.planting import parse_entry
from mlc_lab.tasks.colours.sampler import ShortfallError

_ARITY_CHANCES = {1: 0.3, 2: 0.4, 3: 0.3}
_LENGTH_CHANCES = {1: 0.2, 2: 0.35, 3: 0.3, 4: 0.15}
_COLOUR_CHANCE = 0.15
# Most templates would drop an argument, and the support then shows little of the other rules.
_WEIGHT_OF_DROPPING = 0.3


class Shape(NamedTuple):
    """A rule without its names, and without the kinds of its variables.

    >>> Shape.of(Rule.parse("u1 fep x1 -> [x1] RED"))
    Shape(left='vfv', right=(1, None))
    """

    left: str
    right: tuple[int | None, ...]
    """Arguments by their index, and None for a colour."""

    @staticmethod
    def of(rule: Rule) -> "Shape":
        left = "".join("v" if token in rule.variables else "f" for token in rule.pattern)
        return Shape(left, tuple(slot if isinstance(slot, int) else None for slot in rule.slots))

    def rule(self, word: str, colours: Words, rng: Random) -> Rule:
        while True:
            left = [
                word if token == "f" else "u" if rng.random() < SINGLE_TOKEN_PROBABILITY else "x"
                for token in self.left
            ]
            # Of two spans side by side, the first would always take all but one word.
            if ("x", "x") not in pairwise(left):
                break
        variables = number_variables([token for token in left if token != word])
        right = (rng.choice(colours) if s is None else f"[{variables[s]}]" for s in self.right)
        variables_in_turn = iter(variables)
        pattern = (token if token == word else next(variables_in_turn) for token in left)
        return Rule(tuple(pattern), tuple(right))


class WidePrior(Settings):
    """A prior that changes some rules of a grammar from the benchmark's."""

    rule_share: float = Field(default=0.5, ge=0, le=1)
    """The chance that an operator gets a shape that the benchmark lacks."""
    primitive_share: float = Field(default=0.15, ge=0, le=1)
    """The chance that a primitive gets further colours."""
    most_colours: int = Field(default=2, ge=2, le=8)
    shapes: int | None = Field(default=None, ge=0)
    """How many shapes those operators draw from. Fewer are a subset of more. None is all."""
    hold_out: tuple[str, ...] = ()
    """Entries, as in probes. No grammar has a rule of their shapes."""

    @field_validator("hold_out", mode="before")
    @classmethod
    def _read_entries(cls, entries: Any) -> Any:
        if not isinstance(entries, list | tuple):
            raise ValueError('Give a list of entries, as in ["x1 f1 x2 -> [x2]"]')
        try:
            return tuple(str(parse_entry(entry)) for entry in entries)
        except UserError as error:
            raise ValueError(str(error).removesuffix(".")) from None

    def widen(self, grammar: Grammar, colours: Words, rng: Random) -> Grammar:
        shapes, bounds = _drawn_shapes(self)
        rules = list(grammar.rules)
        for index, rule in enumerate(rules):
            if rule.is_operator and shapes and rng.random() < self.rule_share:
                (shape,) = rng.choices(shapes, cum_weights=bounds)
                rules[index] = shape.rule(rule.words[0], colours, rng)
            elif rule.is_primitive and rng.random() < self.primitive_share:
                further = rng.choices(colours, k=rng.randint(1, self.most_colours - 1))
                rules[index] = Rule(rule.pattern, (*rule.template, *further))
        if any(map(self.holds_out, rules)):
            raise ShortfallError("had a rule of a shape that is held out. Hold out fewer")
        return Grammar(tuple(rules))

    def holds_out(self, rule: Rule) -> bool:
        return Shape.of(rule) in _held_out(self.hold_out)

    def adds(self, rule: Rule) -> bool:
        """Tell whether it draws such rules, beside those of the benchmark."""
        if self.holds_out(rule):
            return False
        if rule.is_primitive:
            has_size = len(rule.pattern) == 1 and len(rule.template) <= self.most_colours
            return has_size and self.primitive_share > 0
        has_adjacent_spans = any(
            {*pair} <= {*rule.variables} and pair[0][0] == pair[1][0] == "x"
            for pair in pairwise(rule.pattern)
        )
        is_drawn = Shape.of(rule) in _drawn_shapes(self)[0]
        return is_drawn and self.rule_share > 0 and not has_adjacent_spans


@lru_cache(maxsize=16)
def _held_out(entries: tuple[str, ...]) -> frozenset[Shape]:
    return frozenset(Shape.of(Rule.parse(entry)) for entry in entries)


@lru_cache(maxsize=16)
def _drawn_shapes(prior: WidePrior) -> tuple[list[Shape], list[float]]:
    """Give the shapes that the prior draws, with their cumulative weights."""
    rng, held_out = stream(0, "shapes"), _held_out(prior.hold_out)
    # One order for every run, as if drawn by weight without replacement.
    ordered = sorted(_new_shapes(), key=lambda item: rng.expovariate(item[1]))
    kept = [item for item in ordered if item[0] not in held_out][: prior.shapes]
    return [shape for shape, _ in kept], list(accumulate(weight for _, weight in kept))


def _new_shapes() -> Iterator[tuple[Shape, float]]:
    """Yield the shapes that the benchmark lacks, with their weights."""
    for (arity, of_arity), (length, of_length) in product(
        _ARITY_CHANCES.items(), _LENGTH_CHANCES.items()
    ):
        slots = [*range(arity), None]
        for at, right in product(range(arity + 1), product(slots, repeat=length)):
            shape = Shape("v" * at + "f" + "v" * (arity - at), right)
            if not is_usual(shape.rule("f", ("c",), Random(0))):
                of_slots = (
                    _COLOUR_CHANCE if s is None else (1 - _COLOUR_CHANCE) / arity for s in right
                )
                of_dropping = 1 if {*range(arity)} <= {*right} else _WEIGHT_OF_DROPPING
                yield shape, of_arity / (arity + 1) * of_length * prod(of_slots) * of_dropping
