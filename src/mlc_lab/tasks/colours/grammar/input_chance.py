"""The chance of drawing some inputs, given the rules' left sides."""

from collections.abc import Iterator, Sequence
from math import log

from mlc_lab.core.examples import Words
from mlc_lab.tasks.colours.grammar.open_parses import Operator, Roles, as_rule
from mlc_lab.tasks.colours.grammar.prior import CONCATENATION
from mlc_lab.tasks.colours.grammar.rules import is_variable


class InputChance:
    """Of the draws themselves: the rejection of long and repeated pairs is not accounted for."""

    def __init__(self, inputs: Sequence[Words]) -> None:
        self._inputs = inputs
        self._known: dict[object, float] = {}

    def log_chance(self, roles: Roles, primitives: int, rules: int) -> float:
        expansion, primitive = 1 / (rules + 2), 1 / primitives

        def chance(words: Words) -> float:
            own_roles = tuple(map(roles.__getitem__, words))
            key = words, tuple(role and role[1:] for role in own_roles), primitives, rules
            if key not in self._known:
                total = primitive if own_roles == (None,) else 0.0
                for pattern in _patterns(own_roles):
                    total += fill(pattern, words)
                self._known[key] = expansion * total
            return self._known[key]

        def fill(pattern: Words, words: Words) -> float:
            if len(words) < len(pattern) or not pattern:
                return float(not words and not pattern)
            first, rest = pattern[0], pattern[1:]
            if not is_variable(first):
                return fill(rest, words[1:]) if words[0] == first else 0.0
            if first[0] == "u":
                return 0.0 if roles[words[0]] else primitive * fill(rest, words[1:])
            cuts = range(1, len(words) - len(rest) + 1) if rest else [len(words)]
            return sum(
                right * chance(words[:cut]) for cut in cuts if (right := fill(rest, words[cut:]))
            )

        return sum(log(max(chance(words), 1e-300)) for words in self._inputs)


def _patterns(roles: Sequence[Operator | None]) -> Iterator[Words]:
    yield CONCATENATION.pattern
    for operator in dict.fromkeys(roles):
        if operator:
            yield as_rule(operator.form, operator.words).pattern
