"""Every grammar of a family that fits a support, and what those grammars say of a query."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from math import exp, log

from mlc_lab.core.episodes import Example, Words
from mlc_lab.tasks.colours.grammar.grammars import CONCATENATION, is_variable
from mlc_lab.tasks.colours.grammar.hypotheses import (
    TRAINING_FORMS,
    UNSEEN,
    Form,
    GrammarFamily,
    Grower,
    Hypothesis,
    OpenParser,
    Operator,
    OutOfBudgetError,
    Roles,
    all_orders,
    as_rule,
)

# The chance of drawing some inputs, given the rules' left sides.


class InputChance:
    """The chance of drawing an input, ignoring that long and repeated pairs are rejected."""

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


# The search

# In steps of the search, so that an answer is the same on every machine.
SUPPORT_BUDGET = 150_000
QUERY_BUDGET = 15_000
LONGEST_INPUT = 64
MOST_WORDS = 100


class Fits:
    """The grammars of a family that fit a support, as far as the budget finds them.

    >>> support = [Example(("a",), ("A",)), Example(("b",), ("B",)),
    ...            Example(("a", "f", "a"), ("A", "A"))]
    >>> fits = Fits(support, GrammarFamily(2, 1, 6, 2, 8))
    >>> fits.agree_on(("b", "f", "b")), fits.agree_on(("a", "f", "b"))
    (True, False)
    """

    def __init__(
        self, support: Iterable[Example], family: GrammarFamily, budget: int = SUPPORT_BUDGET
    ) -> None:
        pairs, self._family = set(support), family
        words = {word for pair in pairs for word in pair.input}
        is_in_reach = len(words) <= MOST_WORDS and all(_can_be_searched(p.input) for p in pairs)
        self._support = _easiest_first(pairs) if is_in_reach else []
        colours = dict.fromkeys(colour for pair in self._support for colour in pair.output)
        self._characters = {colour: chr(index + 1) for index, colour in enumerate(colours)}
        self._colours = {character: colour for colour, character in self._characters.items()}
        self._agreements: dict[Words, bool | None] = {}
        self.hypotheses: list[Hypothesis] = []
        self.is_complete = False
        if is_in_reach:
            with suppress(OutOfBudgetError):
                self.hypotheses.extend(self._search(budget))
                self.is_complete = True

    def agree_on(self, query: Words) -> bool | None:
        """Tell whether all fits that parse the query give one output. None if out of budget."""
        if query not in self._agreements:
            self._agreements[query] = self._agree_on(query)
        return self._agreements[query]

    def _agree_on(self, query: Words) -> bool | None:
        outputs = set()
        try:
            for output, _ in self._predictions(query, self.hypotheses):
                outputs.add(output)
                if UNSEEN in output or len(outputs) > 1:
                    return False
        except OutOfBudgetError:
            return None
        return bool(outputs) if self.is_complete else None

    def chances(self, query: Words) -> dict[Words, float]:
        """Give the chance of each output in the support's colours. Raises `OutOfBudgetError`."""
        return {output: weight for output, (weight, _) in self._weigh(query).items()}

    def most_probable(self, query: Words) -> Words | None:
        """Give the likeliest output: on a tie the shorter, then the nearer to the query's order."""
        weighed = self._weigh(query)
        best = max((weight for weight, _ in weighed.values()), default=0)
        ties = [output for output, (weight, _) in weighed.items() if weight > best * (1 - 1e-9)]
        return min(ties, key=lambda output: (len(output), weighed[output][1]), default=None)

    def _weigh(self, query: Words) -> dict[Words, tuple[float, list[int]]]:
        if not self.is_complete:
            raise OutOfBudgetError
        weights: dict[str, float] = defaultdict(float)
        places: dict[str, list[int]] = {}
        for output, h in self._predictions(query, self._weighted):
            weights[output] += h.weight * h.orders.bit_count()
            spelt = "".join(h.meanings.get(word, UNSEEN) for word in query)
            own = [spelt.find(colour) for colour in output]
            places[output] = min(own, places.get(output, own))
        total = sum(weights.values())
        return {
            tuple(map(self._colours.__getitem__, output)): (weight / total, places[output])
            for output, weight in weights.items()
            if UNSEEN not in output and weight
        }

    @cached_property
    def _weighted(self) -> list[Hypothesis]:
        """Give the hypotheses, with the chance of the support's inputs in their weights."""
        family, inputs = self._family, InputChance([pair.input for pair in self._support])
        by_roles: dict[object, float] = {}
        logs = []
        for h in self.hypotheses:
            roles = tuple(h.roles.items())
            if roles not in by_roles:
                own_size = max(1, h.primitives), len(h.operators)
                size = own_size if family.is_open else (family.nprims, family.nrules)
                by_roles[roles] = inputs.log_chance(h.roles, *size)
            logs.append(log(max(h.weight, 1e-300)) + by_roles[roles])
        top = max(logs, default=0)
        return [replace(h, weight=exp(x - top)) for h, x in zip(self.hypotheses, logs, strict=True)]

    def _search(self, budget: int) -> Iterator[Hypothesis]:
        family, support = self._family, self._support
        inputs = [pair.input for pair in support]
        grower = Grower(family, OpenParser(family.nrules), budget)
        forms = _possible_roles(inputs, family)
        targets = ["".join(map(self._characters.__getitem__, pair.output)) for pair in support]
        h = Hypothesis(all_orders(family.nrules))

        def ways_to_fit(index: int) -> Iterator[bool]:
            for tree in grower.readings(h, inputs[index], forms.__getitem__):
                for _ in grower.fits(h, tree, targets[index]):
                    yield True

        # A stack and not recursion, since a support may have thousands of pairs.
        stack = [iter([True])]
        while stack:
            if not next(stack[-1], False):
                stack.pop()
            elif len(stack) > len(support):
                yield h.copy()
            else:
                stack.append(ways_to_fit(len(stack) - 1))

    def _predictions(
        self, query: Words, hypotheses: Sequence[Hypothesis]
    ) -> Iterator[tuple[str, Hypothesis]]:
        if not _can_be_searched(query):
            raise OutOfBudgetError
        family = self._family
        budget = QUERY_BUDGET + 4 * len(hypotheses)
        grower = Grower(family, OpenParser(family.nrules), budget)
        forms = _possible_roles([query], replace(family, odd_forms=()))
        for h in _merged(hypotheses, query):
            for tree in grower.readings(h, query, forms.__getitem__):
                for output in grower.predictions(h, tree):
                    yield output, h


# The cells of a sweep share their supports, and the ideal learner follows the search for what is
# determined.
@lru_cache(maxsize=1024)
def fitting_grammars(support: frozenset[Example], family: GrammarFamily) -> Fits:
    return Fits(support, family)


def _merged(hypotheses: Sequence[Hypothesis], query: Words) -> Iterable[Hypothesis]:
    """Copy the hypotheses, and merge those that differ only in what the query does not use."""
    words = list(dict.fromkeys(query))
    merged: dict[object, Hypothesis] = {}
    for h in hypotheses:
        known = tuple(
            (role, h.templates.get(role.number))
            if (role := h.roles.get(word))
            else h.meanings.get(word)
            for word in words
        )
        key = known, h.orders, h.primitives, len(h.operators), h.departures
        if key in merged:
            merged[key].weight += h.weight
        else:
            merged[key] = h.copy()
    return merged.values()


def _can_be_searched(words: Words) -> bool:
    return 0 < len(words) <= LONGEST_INPUT and not any(map(is_variable, words))


def _easiest_first(support: set[Example]) -> list[Example]:
    """Order the pairs so that each brings few new words, and few guesses are open at once."""
    waiting = sorted(support, key=lambda pair: (len(pair.input), len(pair.output), pair))
    ordered: list[Example] = []
    known: set[str] = set()
    while waiting:
        first = min(waiting, key=lambda pair: (len({*pair.input} - known), -len({*pair.output})))
        known.update(first.input)
        ordered += [pair for pair in waiting if known.issuperset(pair.input)]
        waiting = [pair for pair in waiting if not known.issuperset(pair.input)]
    return ordered


def _possible_roles(inputs: Sequence[Words], family: GrammarFamily) -> dict[str, list[Form | None]]:
    """List each word's roles: a primitive, or any form for which all its uses leave room."""
    rooms: dict[str, tuple[int, int]] = {}
    for words in inputs:
        for at, word in enumerate(words):
            left, right = rooms.get(word, (at, len(words)))
            rooms[word] = min(left, at), min(right, len(words) - 1 - at)
    forms = (*TRAINING_FORMS, *family.odd_forms)
    return {
        word: [None, *(form for form in forms if _has_room(form, *room))]
        for word, room in rooms.items()
    }


def _has_room(form: Form, left: int, right: int) -> bool:
    return any(f == "f" and i <= left and len(form) - 1 - i <= right for i, f in enumerate(form))
