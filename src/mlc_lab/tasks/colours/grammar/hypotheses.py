"""Families of grammars, and a grammar that is known only as far as some examples have needed."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import combinations, permutations, product
from math import factorial, prod
from typing import NamedTuple, TypeAlias

from mlc_lab.core.episodes import MAX_OUTPUT_TOKENS, Words
from mlc_lab.tasks.colours.grammar import grammars
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Rule, number_variables

# Families of grammars, with a prior on each: what a search for fitting grammars ranges over.

Form: TypeAlias = str
"""A left side, as a letter for each token: `u`, `x`, or `f` for an operator."""
Template: TypeAlias = tuple[int | str, ...]

TRAINING_FORMS = ("uf", "xf", "ufu", "ufx", "xfu", "xfx")
MOST_RULES = 7
"""Orders of precedence are held as bits, one for each permutation."""
DEPARTURE_CHANCE = 0.05


def _forms_with(arguments: Iterable[int], words: int = 1) -> Iterator[Form]:
    """Yield the left sides that have one of these numbers of arguments, and so many words."""
    for count in arguments:
        places = range(count + words)
        for kinds, at in product(product("ux", repeat=count), combinations(places, words)):
            kind = iter(kinds)
            yield "".join("f" if place in at else next(kind) for place in places)


@dataclass(frozen=True, slots=True)
class GrammarFamily:
    """Grammars with up to so many primitives and rules. All but `departures` are as in training."""

    nprims: int
    nrules: int
    ncolours: int
    minlen_rules: int
    maxlen_rules: int
    is_open: bool = False
    """Whether its prior favours short grammars. Otherwise it is training's, of one size."""
    departures: int = 0
    """Entries that may be odd in the ways below. A primitive is odd if it shares its colour."""
    odd_forms: tuple[Form, ...] = ()
    odd_slots: int = 0
    odd_colours: int = 0
    """Colours on an odd rule's right side, which may also drop variables."""
    odd_width: int = 1
    """Colours of an odd primitive."""

    def widened(self) -> "GrammarFamily":
        return replace(
            self,
            nprims=max(6, self.nprims),
            nrules=max(5, self.nrules),
            is_open=True,
            departures=1,
            odd_forms=tuple(form for form in _forms_with((1, 2, 3)) if form not in TRAINING_FORMS),
            odd_slots=16,
            odd_colours=1,
            odd_width=3,
        )

    def with_distant_forms(self) -> "GrammarFamily":
        """Allow an odd rule two words or four arguments, in place of the nearer odd forms."""
        return replace(self, odd_forms=(*_forms_with((1, 2), words=2), *_forms_with([4])))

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
        """Tell whether the grammar belongs to this family, which must be of one size."""
        sizes = len(grammar.primitives), len(grammar.operators)
        is_sized = sizes == (self.nprims, self.nrules)
        return is_sized and is_searchable(grammar) and not self.count_departures(grammar)

    def extended_to(self, grammar: Grammar) -> "GrammarFamily":
        """Widen the family just enough to hold the grammar."""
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
        """Give a right side's chance under the training prior, given the left side."""
        return _template_chance(variables, template, self.minlen_rules, self.maxlen_rules)

    def odd_template_chance(self, variables: int, template: Template) -> float:
        """Give an odd right side's chance, which falls with each slot, and most with a colour."""
        variable, colour = 0.5 / max(1, variables), 0.125 / self.ncolours
        return float(prod([variable if isinstance(slot, int) else colour for slot in template]))


def is_searchable(grammar: Grammar) -> bool:
    """Tell whether each word has one rule, primitives are lone words and concatenation is last."""
    words = [word for rule in grammar.rules for word in rule.words]
    phrases = tuple(rule for rule in grammar.rules if len(rule.pattern) > 1)
    last = Grammar(phrases[len(grammar.operators) :])
    return (
        len(set(words)) == len(words)
        and len(grammar.operators) <= MOST_RULES
        and (not last.rules or last.exact_key() == {grammars.CONCATENATION})
    )


def form_of(rule: Rule) -> Form:
    """Write a rule's left side as a `Form`.

    >>> form_of(Rule.parse("u1 fep x1 -> [x1]"))
    'ufx'
    """
    return "".join(token[0] if token in rule.variables else "f" for token in rule.pattern)


@cache
def arity(form: Form) -> int:
    return len(form) - form.count("f")


@cache
def form_chance(form: Form) -> float:
    kinds = {
        "u": grammars.SINGLE_TOKEN_PROBABILITY,
        "x": 1 - grammars.SINGLE_TOKEN_PROBABILITY,
        "f": 1,
    }
    chance = float(prod(kinds[letter] for letter in form))
    if form not in TRAINING_FORMS:
        return DEPARTURE_CHANCE * chance / len(form) * 0.5 ** arity(form)
    unary = grammars.UNARY_PROBABILITY
    return chance * (unary if arity(form) == 1 else 1 - unary)


@lru_cache(maxsize=2**12)
def _template_chance(variables: int, template: Sequence[int], fewest: int, most: int) -> float:
    size, counts = len(template), Counter(template).values()
    growing = (1 - grammars.STOP_PROBABILITY) ** (size - max(fewest, variables))
    length = growing * (grammars.STOP_PROBABILITY if size < most else 1)
    added = size - variables
    contents = factorial(added) / prod(factorial(n - 1) for n in counts) / variables**added
    return float(length * contents * prod(map(factorial, counts)) / factorial(size))


# Parsing while the order of the rules is still open.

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
    """Tabulate for rules a and b the orders in which a comes before b, or is b."""
    ranks = list(permutations(range(rules)))
    return [
        [sum((rank[a] <= rank[b]) << bit for bit, rank in enumerate(ranks)) for b in range(rules)]
        for a in range(rules)
    ]


def all_orders(rules: int) -> Orders:
    return precedences(rules)[0][0] if rules else 1


@lru_cache(maxsize=2**12)
def as_rule(form: Form, words: Words) -> Rule:
    """Make a rule with this left side and no real right side, for matching alone."""
    variables, operators = iter(number_variables(form.replace("f", ""))), iter(words)
    return Rule(tuple(next(operators if letter == "f" else variables) for letter in form), ("",))


class OpenParser:
    def __init__(self, rules: int) -> None:
        self._before, self._any = precedences(rules), all_orders(rules)
        self._known: dict[object, list[tuple[Tree, Orders]]] = {}
        self.steps = 0

    def parses(self, words: Words, roles: Roles) -> list[tuple[Tree, Orders]]:
        """List each parse that the input can have, with the orders under which it has that one."""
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


# A grammar that is known only as far as some examples have needed, and how it grows.
#
# Outputs are strings here, with a character for each colour. A method that grows a hypothesis
# yields once for each way, with the change in place, and takes the change back before the next.

UNSEEN = "\0"
"""Stands for a colour that the examples do not show."""


class OutOfBudgetError(Exception):
    pass


@dataclass(slots=True)
class Hypothesis:
    orders: Orders
    roles: dict[str, Operator | None] = field(default_factory=dict)
    operators: dict[int, Operator] = field(default_factory=dict)
    meanings: dict[str, str] = field(default_factory=dict)
    templates: dict[int, Template] = field(default_factory=dict)
    primitives: int = 0
    departures: int = 0
    weight: float = 1.0
    """The prior weight of all that is decided, except the order of the rules."""

    def copy(self) -> "Hypothesis":
        tables = self.roles.copy(), self.operators.copy(), self.meanings.copy()
        counts = self.primitives, self.departures, self.weight
        return Hypothesis(self.orders, *tables, self.templates.copy(), *counts)


class Grower:
    def __init__(self, family: GrammarFamily, parser: OpenParser, budget: int) -> None:
        self._family, self._parser = family, parser
        self._limit, self._steps = parser.steps + budget, 0

    def readings(
        self, h: Hypothesis, words: Words, forms: Callable[[str], Sequence[Form | None]]
    ) -> Iterator[Tree]:
        """Give the new words roles, out of `forms`, and order the rules as a parse needs."""
        self._spend()
        new = [word for word in dict.fromkeys(words) if word not in h.roles]
        if new:
            for _ in self._roles(h, new, forms(new[0])):
                yield from self.readings(h, words, forms)
            return
        orders = h.orders
        for tree, needed in self._parser.parses(words, h.roles):
            if orders & needed:
                h.orders = orders & needed
                yield tree
        h.orders = orders

    def fits(self, h: Hypothesis, tree: Tree, target: str) -> Iterator[None]:
        """Fill in colours and right sides so that the tree gives the target."""
        if (known := self._known_output(h, tree)) is not None:
            return iter([None] if known == target else [])
        return (None for out in self._outputs(h, tree, target, is_root=True) if out == target)

    def predictions(self, h: Hypothesis, tree: Tree) -> Iterator[str]:
        """Yield what the tree may give. For a right side not yet known, short ones are tried."""
        if (known := self._known_output(h, tree)) is not None:
            return iter([known])
        return self._outputs(h, tree, None)

    def _spend(self) -> None:
        self._steps += 1
        if self._steps + self._parser.steps > self._limit:
            raise OutOfBudgetError

    def _roles(self, h: Hypothesis, new: list[str], forms: Sequence[Form | None]) -> Iterator[None]:
        family, word, weight, number = self._family, new[0], h.weight, len(h.operators)
        for form in forms:
            if form is None and h.primitives < family.nprims:
                h.weight = weight * (1 if family.is_open else family.nprims - h.primitives)
                h.roles[word], h.primitives = None, h.primitives + 1
                yield
                del h.roles[word]
                h.primitives -= 1
            is_odd = form not in TRAINING_FORMS
            if not form or number == family.nrules or h.departures + is_odd > family.departures:
                continue
            for partners in combinations(new[1:], form.count("f") - 1):
                for words in permutations((word, *partners)):
                    places = 1 if family.is_open else family.nrules - number
                    h.weight, h.departures = (
                        weight * places * form_chance(form),
                        h.departures + is_odd,
                    )
                    h.operators[number] = Operator(number, form, words)
                    h.roles.update(dict.fromkeys(words, h.operators[number]))
                    yield
                    for own in words:
                        del h.roles[own]
                    del h.operators[number]
                    h.departures -= is_odd
        h.weight = weight

    def _known_output(self, h: Hypothesis, tree: Tree) -> str | None:
        if isinstance(tree, str):
            return h.meanings.get(tree)
        number, children = tree
        template = (0, 1) if number == CONCATENATED else h.templates.get(number)
        if template is None:
            return None
        parts = []
        for index, child in enumerate(children):
            part = self._known_output(h, child) if index in template else ""
            if part is None:
                return None
            parts.append(part)
        return _fill(template, parts)

    def _outputs(
        self, h: Hypothesis, tree: Tree, target: str | None, *, is_root: bool = False
    ) -> Iterator[str]:
        """Yield each output that the tree may give. With a target, only those within it."""
        self._spend()
        if isinstance(tree, str):
            if tree in h.meanings or target is None:
                yield h.meanings.get(tree, UNSEEN)
            else:
                yield from self._meanings(h, tree, target)
            return
        number, children = tree
        template = (0, 1) if number == CONCATENATED else h.templates.get(number)
        choices: Iterable[tuple[int, ...]]
        if template is not None:
            choices = [tuple(i for i in range(len(children)) if i in template)]
        else:
            choices = self._kept_arguments(h, number, may_drop=target is not None)
        for kept in choices:
            for parts in self._arguments(h, children, kept, target):
                # A use of the same rule further down may have decided its right side by now.
                decided = template or h.templates.get(number)
                if decided is None:
                    yield from self._templates(h, number, parts, kept, target, is_root)
                elif {slot for slot in decided if isinstance(slot, int)} == set(kept):
                    output = _fill(decided, parts)
                    if target is None or output in target:
                        yield output

    def _arguments(
        self, h: Hypothesis, children: Sequence[Tree], kept: Sequence[int], target: str | None
    ) -> Iterator[list[str]]:
        if not kept:
            yield [""] * len(children)
            return
        for parts in self._arguments(h, children, kept[:-1], target):
            for output in self._outputs(h, children[kept[-1]], target):
                if target is None or output in target:
                    parts[kept[-1]] = output
                    yield parts

    def _meanings(self, h: Hypothesis, word: str, target: str) -> Iterator[str]:
        family, weight = self._family, h.weight
        may_depart = h.departures < family.departures
        widths = range(1, 1 + (family.odd_width if may_depart else 1))
        taken = {meaning for meaning in h.meanings.values() if len(meaning) == 1}
        parts = (target[at : at + n] for n in widths for at in range(len(target) - n + 1))
        for meaning in dict.fromkeys(parts):
            is_odd = len(meaning) > 1 or meaning in taken
            if is_odd and not may_depart:
                continue
            if is_odd:
                chance = DEPARTURE_CHANCE / (2 * family.ncolours) ** len(meaning)
            else:
                chance = 1 / max(1, family.ncolours - len(taken))
            h.meanings[word], h.weight = meaning, weight * chance
            h.departures += is_odd
            yield meaning
            h.departures -= is_odd
            del h.meanings[word]
        h.weight = weight

    def _may_be_odd(self, h: Hypothesis, form: Form) -> bool:
        return form not in TRAINING_FORMS or h.departures < self._family.departures

    def _kept_arguments(
        self, h: Hypothesis, number: int, may_drop: bool
    ) -> Iterable[tuple[int, ...]]:
        """Yield the sets of arguments that a rule may keep, lazily, since there are many."""
        form = h.operators[number].form
        count = arity(form)
        fewest = 0 if may_drop and self._may_be_odd(h, form) else count
        return (
            kept for n in range(count, fewest - 1, -1) for kept in combinations(range(count), n)
        )

    def _templates(
        self,
        h: Hypothesis,
        number: int,
        parts: Sequence[str],
        kept: Sequence[int],
        target: str | None,
        is_root: bool,
    ) -> Iterator[str]:
        family, form, weight = self._family, h.operators[number].form, h.weight
        may_be_odd, needed = self._may_be_odd(h, form), {*kept}
        candidates: Iterable[Template]
        if target is None:
            shortest = max(family.minlen_rules, len(kept))
            sizes = range(shortest, min(shortest + 1, max(shortest, family.maxlen_rules)) + 1)
            candidates = (template for n in sizes for template in product(kept, repeat=n))
        else:
            most = family.odd_slots if may_be_odd else family.maxlen_rules
            colours = family.odd_colours if may_be_odd else 0
            candidates = self._spell(parts, kept, target, is_root, most, colours)
        for template in candidates:
            if not needed.issubset(template):
                continue
            departs = False
            if family.is_usual(form, template):
                chance = family.template_chance(len(parts), template)
            elif may_be_odd:
                departs = form in TRAINING_FORMS
                chance = family.odd_template_chance(len(parts), template)
                chance *= DEPARTURE_CHANCE if departs else 1
            else:
                continue
            self._spend()
            h.templates[number], h.weight = template, weight * chance
            h.departures += departs
            yield _fill(template, parts)
            h.departures -= departs
            del h.templates[number]
        h.weight = weight

    def _spell(
        self,
        parts: Sequence[str],
        kept: Sequence[int],
        target: str,
        is_root: bool,
        most_slots: int,
        most_colours: int,
    ) -> Iterator[Template]:
        """Yield the right sides that spell the target, or at a lower node a stretch of it."""
        variables: list[tuple[int | str, str, int]] = [(i, parts[i], 0) for i in kept]
        everything = variables + [(colour, colour, 1) for colour in dict.fromkeys(target)]
        stands = target.startswith if is_root else target.__contains__
        waiting: list[tuple[Template, str, int]] = [((), "", most_colours)]
        while waiting:
            self._spend()
            template, output, colours = waiting.pop()
            if template and (not is_root or output == target):
                yield template
            if len(template) < most_slots:
                for slot, part, cost in everything if colours else variables:
                    if stands(output + part):
                        waiting.append(((*template, slot), output + part, colours - cost))


def _fill(template: Template, parts: Sequence[str]) -> str:
    output = "".join([parts[slot] if isinstance(slot, int) else slot for slot in template])
    return output if len(output) <= MAX_OUTPUT_TOKENS else UNSEEN
