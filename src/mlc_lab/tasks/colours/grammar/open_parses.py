"""Parsing while the order of the rules is still open."""

from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import permutations, product
from typing import NamedTuple, TypeAlias

from mlc_lab.core.examples import Words
from mlc_lab.tasks.colours.grammar.families import Form
from mlc_lab.tasks.colours.grammar.rules import Rule, number_variables

CONCATENATED = -1


class Operator(NamedTuple):
    """A rule's left side. Rules are numbered as a search meets them."""

    number: int
    form: Form
    words: Words


Roles: TypeAlias = Mapping[str, Operator | None]
"""The operator that each word belongs to, or None for a primitive."""
Tree: TypeAlias = "str | tuple[int, tuple[Tree, ...]]"
"""A primitive, or a rule's number with its arguments."""
Orders: TypeAlias = int
"""A set of orders of precedence, with a bit for each permutation of the rules' numbers."""


@cache
def precedences(rules: int) -> list[list[Orders]]:
    """The orders in which one rule is before another, or is that other."""
    ranks = list(permutations(range(rules)))
    return [
        [sum((rank[a] <= rank[b]) << bit for bit, rank in enumerate(ranks)) for b in range(rules)]
        for a in range(rules)
    ]


def all_orders(rules: int) -> Orders:
    return precedences(rules)[0][0] if rules else 1


@lru_cache(maxsize=2**12)
def as_rule(form: Form, words: Words) -> Rule:
    """A rule with this left side, to match with."""
    variables, operators = iter(number_variables(form.replace("f", ""))), iter(words)
    return Rule(tuple(next(operators if letter == "f" else variables) for letter in form), ("",))


class OpenParser:
    def __init__(self, rules: int) -> None:
        self._before, self._any = precedences(rules), all_orders(rules)
        self._known: dict[object, list[tuple[Tree, Orders]]] = {}
        self.steps = 0

    def parses(self, words: Words, roles: Roles) -> list[tuple[Tree, Orders]]:
        """Each parse that the input can have, with the orders under which it has that one."""
        own_roles = tuple(map(roles.__getitem__, words))
        found = self._known.get((words, own_roles))
        if found is None:
            found = self._known[words, own_roles] = self._parse(words, own_roles, roles)
            self.steps += 1 + len(found)
        return found

    def _parse(
        self, words: Words, own_roles: tuple[Operator | None, ...], roles: Roles
    ) -> list[tuple[Tree, Orders]]:
        if len(words) == 1:
            return [] if own_roles[0] else [(words[0], self._any)]
        matching = {
            operator.number: spans
            for operator in dict.fromkeys(own_roles)
            if operator and (spans := as_rule(operator.form, operator.words).match(words))
        }
        found: list[tuple[Tree, Orders]] = []
        for number, spans in (matching or {CONCATENATED: [(0, 1), (1, len(words))]}).items():
            first = self._any
            for other in matching:
                first &= self._before[number][other]
            arguments = [self.parses(words[start:end], roles) for start, end in spans]
            for choice in product(*arguments):
                orders = first
                for _, needed in choice:
                    orders &= needed
                if orders:
                    found.append(((number, tuple(tree for tree, _ in choice)), orders))
        return found
