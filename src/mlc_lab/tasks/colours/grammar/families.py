"""Families of grammars, with a prior on each: what a search for fitting grammars ranges over."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import factorial, prod
from typing import TypeAlias

from mlc_lab.tasks.colours.grammar import prior
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.grammar.rules import Rule

Form: TypeAlias = str
"""A left side, as a letter for each token: `u`, `x`, or `f` for an operator."""
Template: TypeAlias = tuple[int | str, ...]

TRAINING_FORMS = ("uf", "xf", "ufu", "ufx", "xfu", "xfx")
MOST_RULES = 7
"""Orders of precedence are held as bits, one for each permutation."""
DEPARTURE_CHANCE = 0.05


def _forms_up_to(arguments: int) -> Iterator[Form]:
    for count in range(1, arguments + 1):
        for kinds, at in product(product("ux", repeat=count), range(count + 1)):
            yield "".join((*kinds[:at], "f", *kinds[at:]))


@dataclass(frozen=True, slots=True)
class Family:
    """Grammars with up to so many primitives and rules. All but `departures` are as in training."""

    nprims: int
    nrules: int
    ncolours: int
    minlen_rules: int
    maxlen_rules: int
    is_open: bool = False
    """Its prior favours short grammars. Otherwise it is the training prior, of one size."""
    departures: int = 0
    """Entries that may be odd in the ways below. A primitive is odd if it shares its colour."""
    odd_forms: tuple[Form, ...] = ()
    odd_slots: int = 0
    odd_colours: int = 0
    """Colours on an odd rule's right side, which may also drop variables."""
    odd_width: int = 1
    """Colours of an odd primitive."""

    def widened(self) -> "Family":
        return replace(
            self,
            nprims=max(6, self.nprims),
            nrules=max(5, self.nrules),
            is_open=True,
            departures=1,
            odd_forms=tuple(form for form in _forms_up_to(3) if form not in TRAINING_FORMS),
            odd_slots=16,
            odd_colours=1,
            odd_width=3,
        )

    def is_usual(self, form: Form, template: Template) -> bool:
        return (
            form in TRAINING_FORMS
            and self.minlen_rules <= len(template) <= self.maxlen_rules
            and set(template) == set(range(arity(form)))
        )

    def count_departures(self, grammar: Grammar) -> int:
        meanings = [rule.template for rule in grammar.primitives if len(rule.template) == 1]
        odd_rules = sum(not self.is_usual(form_of(rule), rule.slots) for rule in grammar.operators)
        return odd_rules + len(grammar.primitives) - len(set(meanings))

    def holds(self, grammar: Grammar) -> bool:
        """For a family of one size."""
        sizes = len(grammar.primitives), len(grammar.operators)
        is_sized = sizes == (self.nprims, self.nrules)
        return is_sized and is_searchable(grammar) and not self.count_departures(grammar)

    def extended_to(self, grammar: Grammar) -> "Family":
        """With just enough more to hold the grammar."""
        operators = grammar.operators
        forms = dict.fromkeys([*self.odd_forms, *map(form_of, operators)])
        return replace(
            self,
            nprims=max(self.nprims, len(grammar.primitives)),
            nrules=max(self.nrules, len(operators)),
            departures=max(self.departures, self.count_departures(grammar)),
            odd_forms=tuple(form for form in forms if form not in TRAINING_FORMS),
            odd_slots=max([self.odd_slots, *(len(rule.slots) for rule in operators)]),
            odd_colours=max([self.odd_colours, *(len(rule.colours) for rule in operators)]),
            odd_width=max([self.odd_width, *(len(rule.slots) for rule in grammar.primitives)]),
        )

    def template_chance(self, variables: int, template: Template) -> float:
        """Under the training prior, given the left side."""
        return _template_chance(variables, template, self.minlen_rules, self.maxlen_rules)

    def odd_template_chance(self, variables: int, template: Template) -> float:
        """Each further slot is less likely, and a colour less likely than a variable."""
        slot_chances = (
            1 / variables if isinstance(s, int) else 0.25 / self.ncolours for s in template
        )
        return float(prod(0.5 * chance for chance in slot_chances))


def is_searchable(grammar: Grammar) -> bool:
    """Each word has one rule, primitives are single words, and concatenation comes last."""
    words = [word for rule in grammar.rules for word in rule.words]
    phrases = Grammar(tuple(rule for rule in grammar.rules if len(rule.pattern) > 1))
    last = Grammar(phrases.rules[len(grammar.operators) :])
    return (
        len(set(words)) == len(words)
        and len(grammar.operators) <= MOST_RULES
        and len(phrases.rules) == len(grammar.operators) + len(last.rules)
        and (not last.rules or last.exact_key() == {prior.CONCATENATION})
    )


def form_of(rule: Rule) -> Form:
    """
    >>> form_of(Rule.parse("u1 fep x1 -> [x1]"))
    'ufx'
    """
    return "".join(token[0] if token in rule.variables else "f" for token in rule.pattern)


def arity(form: Form) -> int:
    return len(form) - form.count("f")


def form_chance(form: Form) -> float:
    kinds = {"u": prior.SINGLE_TOKEN_PROBABILITY, "x": 1 - prior.SINGLE_TOKEN_PROBABILITY, "f": 1}
    chance = float(prod(kinds[letter] for letter in form))
    if form not in TRAINING_FORMS:
        return DEPARTURE_CHANCE * chance / len(form) * 0.5 ** arity(form)
    unary = prior.UNARY_PROBABILITY
    return chance * (unary if arity(form) == 1 else 1 - unary)


@lru_cache(maxsize=2**12)
def _template_chance(variables: int, template: Sequence[int], fewest: int, most: int) -> float:
    size, counts = len(template), Counter(template).values()
    growing = (1 - prior.STOP_PROBABILITY) ** (size - max(fewest, variables))
    length = growing * (prior.STOP_PROBABILITY if size < most else 1)
    added = size - variables
    contents = factorial(added) / prod(factorial(n - 1) for n in counts) / variables**added
    return float(length * contents * prod(map(factorial, counts)) / factorial(size))
