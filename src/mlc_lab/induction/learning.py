"""Induce a grammar from pairs, and measure how well one fits them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Example
from mlc_lab.induction.brackets import Subtrees, find_brackets
from mlc_lab.induction.chart import ChartParser, Steps, StepsSpentError
from mlc_lab.induction.compression import Compressor
from mlc_lab.induction.grammar import InducedGrammar
from mlc_lab.induction.lexicon import link_words, template
from mlc_lab.induction.productions import Alphabet, Production, renumbered
from mlc_lab.induction.weights import Fluency, Forest, Matrix, expected_counts

STEPS = 10_000_000
STEPS_FOR_EACH_PAIR = 500

_COUNTED_PAIRS = 1000
_COUNTED_USES = 20
_LEAST_USES = 0.1
_LARGEST_CLOSED_CLASS = 6
_HELD_OUT = 300
_USES_THAT_SPARE_ONE = 5


def induce(pairs: Sequence[Example]) -> InducedGrammar:
    """Learn a grammar from pairs alone. Repeats count once."""
    words, tokens = Alphabet(p.input for p in pairs), Alphabet(p.output for p in pairs)
    coded = [Production(words.encode(x), tokens.encode(y)) for x, y in dict.fromkeys(pairs)]
    stream(0, "induction").shuffle(coded)
    budget = STEPS + STEPS_FOR_EACH_PAIR * len(coded)

    brackets = find_brackets([pair.output for pair in coded])
    links = link_words(coded, brackets)
    sources = {template(pair, own): pair for pair, own in zip(coded, links, strict=True)}
    lexicon = [Production(word, meaning) for own in links for word, meaning in own.items()]

    search = Compressor(Subtrees(brackets, (own.output for own in sources)), Steps(budget))
    with suppress(StepsSpentError):
        search.learn(sources)

    parser = ChartParser([*dict.fromkeys([*search.usable_rules(), *lexicon])])
    counted, steps = _to_count(coded, [sources[own] for own in search.novel]), Steps(budget)
    counts, examples = _count(parser, counted, steps)
    rules = _with_closed_classes_inlined(parser, counts)
    if rules != parser.rules and steps.left >= 0:
        parser = ChartParser(rules)
        counts, examples = _count(parser, counted, steps := Steps(budget))

    fluency = Fluency(pair.output for pair in coded)
    longest = max(len(pair.input) for pair in coded), max(len(pair.output) for pair in coded)
    out_of_budget = min(search.steps.left, steps.left) < 0
    return InducedGrammar(words, tokens, parser, counts, fluency, examples, longest, out_of_budget)


def _to_count(pairs: Sequence[Production], needed: Sequence[Production]) -> list[Production]:
    """Choose a sample of the pairs that has the needed ones, and enough uses of every word."""
    chosen, uses = [], Counter[str]()
    for pair in pairs:
        if len(chosen) < _COUNTED_PAIRS or min(uses[word] for word in pair.input) < _COUNTED_USES:
            chosen.append(pair)
            uses.update(pair.input)
    return list(dict.fromkeys([*chosen, *needed]))


def _count(
    parser: ChartParser, pairs: Sequence[Production], steps: Steps
) -> tuple[Matrix, list[Production]]:
    forests = {}
    with suppress(StepsSpentError):
        for pair in pairs:
            if root := parser.derive(pair, steps):
                forests[pair] = Forest(root, parser)
    counts = expected_counts([*forests.values()], parser)
    return counts, [pairs[0]] * len(parser.rules)


def _with_closed_classes_inlined(parser: ChartParser, counts: Matrix) -> list[Production]:
    """Drop unused rules, and write into a rule the few words that fill only one slot of it.

    The grammar derives the same pairs. But each of the words, such as an operator, now has slots
    of its own, and so a precedence of its own.
    """
    seen = counts >= _LEAST_USES
    is_bound = [not r.arity and bool(r.input) and n == 1 for r, n in zip(parser.rules, seen.sum(0))]
    rules, inlined = [], set()
    for number, rule in enumerate(parser.rules):
        versions = [rule] if counts[:, number].sum() >= _LEAST_USES else []
        for argument, slot in enumerate(parser.slots(number)):
            fillers = np.flatnonzero(seen[slot])
            if (
                0 < len(fillers) <= _LARGEST_CLOSED_CLASS
                and all(is_bound[filler] for filler in fillers)
                and counts[slot].sum() >= 10 * len(fillers)
                and argument not in rule.move
            ):
                words = [parser.rules[filler] for filler in fillers]
                inlined.update(words)
                versions = [
                    Production(*(a.replace(chr(argument), b) for a, b in zip(own[:2], word[:2])))
                    for own in versions
                    for word in words
                ]
                break
        rules += [renumbered(own.input, own.output, "".join(map(chr, rule.move))) for own in versions]
    return [rule for rule in dict.fromkeys(rules) if rule not in inlined]
