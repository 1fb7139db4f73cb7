"""A grammar that is known only as far as some examples have needed, and how it grows.

Outputs are strings here, with a character for each colour. A method that grows a hypothesis
yields once for each way, with the change in place, and takes the change back before the next.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, permutations, product

from mlc_lab.core.examples import MAX_OUTPUT_TOKENS, Words
from mlc_lab.tasks.colours.grammar.families import (
    DEPARTURE_CHANCE,
    TRAINING_FORMS,
    Family,
    Form,
    Template,
    arity,
    form_chance,
)
from mlc_lab.tasks.colours.grammar.open_parses import (
    CONCATENATED,
    OpenParser,
    Operator,
    Orders,
    Tree,
)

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
    """Of all that is decided, but for the order."""

    def copy(self) -> "Hypothesis":
        tables = self.roles.copy(), self.operators.copy(), self.meanings.copy()
        counts = self.primitives, self.departures, self.weight
        return Hypothesis(self.orders, *tables, self.templates.copy(), *counts)


class Grower:
    def __init__(self, family: Family, parser: OpenParser, budget: int) -> None:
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
        """What the tree may give. Of right sides that nothing has shown, the shortest are tried."""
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
        """Given a target, only outputs that stand in it."""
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
        """Lazily, since their number doubles with each argument."""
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
        may_be_odd = self._may_be_odd(h, form)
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
            if not all(index in template for index in kept):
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
        """The right sides that spell the target, or at a lower node a stretch of it."""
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
