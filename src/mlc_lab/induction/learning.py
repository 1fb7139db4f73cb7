"""Induce a grammar from pairs, and measure how well one fits them."""

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import HELD_OUT_PAIRS, Example, Pairs, Words, examples_of, spare_pairs
from mlc_lab.core.learner import NoAnswer
from mlc_lab.induction.chart import Alphabet, ChartParser, Production, Steps, StepsSpentError
from mlc_lab.induction.compression import Compressor, Subtrees, find_brackets, length
from mlc_lab.induction.grammar import InducedGrammar, Outline
from mlc_lab.induction.lexicon import link_words, template
from mlc_lab.induction.weights import SEEN, Fluency, Matrix, count_uses

STEPS = 25_000_000
STEPS_FOR_EACH_PAIR = 1000
"""The budget of the search for rules. Counting their uses gets as much again, twice."""
MAX_SLOTS = 1000
MAX_COUNTS = 1_000_000
"""The most cells in the table of slots and their fillers."""

_COUNTED_PAIRS = 1000
_COUNTED_USES = 20
_CHECKED_PAIRS = 200
_FEW_ERRORS = 0.02
_MANY_ERRORS = 0.1
_MANY_RARE_RULES = 15
_CLEARLY_FEWER = 0.75
_BOLDER_SHARES = (0.95, 0.5, 0.5)
"""For each further round of merging, how much of a filler's uses must be in one slot."""
_FEW_FILLERS = 6
_USES_THAT_BIND = 10


def induce(pairs: Pairs) -> InducedGrammar:
    """Learn a grammar from pairs alone. A repeated pair counts once.

    >>> grammar = induce({"dax": "RED", "lug": "BLUE", "dax fep": "RED RED"})
    >>> grammar.answer("lug fep")
    ('BLUE', 'BLUE')
    >>> print(grammar.parse(("lug", "fep")).rule)
    1 fep -> 1 1
    """
    if not (distinct := list(dict.fromkeys(examples_of(pairs)))):
        raise UserError("Give a pair or more, each with an input and an output.")
    words, tokens = Alphabet(x for x, _ in distinct), Alphabet(y for _, y in distinct)
    stream(0, "induction").shuffle(distinct)
    coded = [Production(words.encode(x), tokens.encode(y)) for x, y in distinct]
    budget, outline = STEPS + STEPS_FOR_EACH_PAIR * len(coded), Outline(coded)

    parser, novel, is_complete = _find_rules(coded, Steps(budget))
    counted, steps = [*dict.fromkeys([*novel, *_with_every_word(coded)])], Steps(budget)

    def weighed(rules: Sequence[Production]) -> tuple[InducedGrammar, float]:
        """Count the uses of these rules. Give their grammar, and its errors on training pairs."""
        parser = ChartParser(rules)
        counts, examples = count_uses(counted, parser, steps)
        is_out = not is_complete or steps.left < 0
        grammar = InducedGrammar(words, tokens, parser, counts, examples, outline, is_out)
        if is_out:
            return grammar, 1.0
        grammar.learn_from_rivals(distinct[:_CHECKED_PAIRS])
        return grammar, 1 - _accuracy(grammar, distinct[:_CHECKED_PAIRS])

    rules = parser.rules
    if is_complete:
        first_counts, _ = count_uses(counted[:_COUNTED_PAIRS], parser, Steps(budget))
        rules = _merged(parser, first_counts)
    grammar, errors = weighed(rules)
    # The shortest rules may be too few to tell right parses from wrong ones.
    bolder = grammar
    for share in _BOLDER_SHARES:
        if errors <= _FEW_ERRORS or bolder.out_of_budget:
            break
        bolder, its_errors = weighed(_merged(bolder.parser, bolder.counts, share))
        if its_errors <= _CLEARLY_FEWER * errors:
            grammar, errors = bolder, its_errors
    if errors > _MANY_ERRORS or _rare_rules(grammar) > _MANY_RARE_RULES:
        # Loose rules, as for natural language, derive many wrong outputs. Fluency weeds them out.
        grammar.fluency = Fluency(pair.output for pair in coded)
    return grammar


class Fit(NamedTuple):
    grammar: InducedGrammar
    accuracy: float
    """On the pairs that it was not induced from."""


def held_out_fit(pairs: Pairs) -> Fit:
    """Induce a grammar without a tenth of the inputs, or at most 300, and score it on those."""
    examples = examples_of(pairs)
    inputs = list(dict.fromkeys(pair.input for pair in examples))
    if len(inputs) < 2:
        raise UserError("No pair can be held out. Give two distinct inputs or more.")
    spare = list(dict.fromkeys(pair.input for pair in spare_pairs(examples))) or inputs
    count = min(HELD_OUT_PAIRS, len(spare), max(1, len(inputs) // 10))
    aside = set(stream(0, "held out").sample(spare, count))
    grammar = induce([pair for pair in examples if pair.input not in aside])
    return Fit(grammar, _accuracy(grammar, {pair for pair in examples if pair.input in aside}))


def _accuracy(grammar: InducedGrammar, pairs: Collection[Example]) -> float:
    return sum(grammar.answer(pair.input) == pair.output for pair in pairs) / len(pairs)


def _rare_rules(grammar: InducedGrammar) -> int:
    """Count the rules with arguments that have just one use. New pairs would need more such."""
    uses = zip(grammar.parser.rules, grammar.counts.sum(0).tolist(), strict=True)
    return sum(rule.arity > 0 and round(count) == 1 for rule, count in uses)


def _find_rules(
    pairs: Sequence[Production], steps: Steps
) -> tuple[ChartParser, list[Production], bool]:
    """Give the rules and words, the pairs that called for new rules, and whether all had a turn."""
    brackets = find_brackets([pair.output for pair in pairs])
    links = link_words(pairs, brackets)
    sources = {template(pair, own): pair for pair, own in zip(pairs, links, strict=True)}
    search = Compressor(Subtrees(brackets, (own.output for own in sources)), steps)
    with suppress(StepsSpentError):
        search.learn(sources)
    found = sorted(search.usable_rules(), key=length)
    rules = found[: bisect(list(accumulate(rule.arity for rule in found)), MAX_SLOTS)]
    lexicon = Counter(Production(*link) for own in links for link in own.items())
    room = MAX_COUNTS // ChartParser(rules).slot_count
    parser = ChartParser([*dict.fromkeys([*rules, *dict(lexicon.most_common(room))])])
    is_complete = steps.left >= 0 and rules == found and len(lexicon) <= room
    return parser, [sources[own] for own in search.novel], is_complete


def _with_every_word(pairs: Sequence[Production]) -> Iterator[Production]:
    """Yield the first pairs, and each later one that is a single word or has a rare one."""
    uses = Counter[str]()
    for index, pair in enumerate(pairs):
        is_rare = len(pair.input) == 1 or min(uses[word] for word in pair.input) < _COUNTED_USES
        if index < _COUNTED_PAIRS or is_rare:
            uses.update(pair.input)
            yield pair


def _merged(parser: ChartParser, counts: Matrix, share: float = 1.0) -> list[Production]:
    """Give the rules, with fillers that keep to one slot written into that slot.

    The rest of the rule then has slots for that filler alone, so an operator gets a precedence
    of its own. At a share of 1, merge only what would gain nothing from standing elsewhere, and
    drop it: a rule that skips words, or a few words that have their slot to themselves.
    """
    rules = dict.fromkeys(parser.rules)
    boldly = share < 1
    is_bound = (counts >= _USES_THAT_BIND) & (counts > share * counts.sum(0) - 1)

    def fillers(slot: int) -> list[Production]:
        numbers = sorted(np.flatnonzero(is_bound[slot]).tolist(), key=lambda n: -counts[slot, n])
        bound = [rule for n in numbers if (rule := parser.rules[n]).input and not rule.move]
        words = [rule for rule in bound if not rule.arity]
        if boldly or len(words) == (counts[slot] >= SEEN).sum() <= _FEW_FILLERS:
            return bound[:_FEW_FILLERS]
        return [rule for rule in bound if rule.skips]

    for number, rule in enumerate(parser.rules):
        if not rule.move and (choices := list(map(fillers, parser.slots(number)))):
            argument = choices.index(max(choices, key=len))
            for filler in choices[argument]:
                rules[rule.filled(argument, filler)] = None
                if not boldly:
                    rules.pop(filler, None)
    return list(rules)


class Induced:
    """Answers by a grammar of the support, or of a split's training pairs. It never guesses."""

    def __init__(self, of_training: Callable[[], InducedGrammar] | None = None) -> None:
        self._of_training = of_training

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        if not (support or self._of_training):
            return [NoAnswer("no_support")] * len(queries)
        grammar = self._of_training() if self._of_training else induce(support)
        return [grammar.answer(words) or NoAnswer("no_parse") for words in queries]
