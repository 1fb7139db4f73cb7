"""Induce a grammar from pairs, and measure how well one fits them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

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
from mlc_lab.induction.weights import Fluency, Forest, Matrix, expected_counts, smoothed

STEPS = 10_000_000
STEPS_FOR_EACH_PAIR = 1000
MAX_COUNTS = 2_000_000
"""The most cells in the table of slots and their fillers."""

_COUNTED_PAIRS = 1000
_COUNTED_USES = 20
_LARGEST_CLOSED_CLASS = 6
_USES_THAT_BIND = 10
_OWN_PAIRS = 100
_OWN_ERRORS = 0.1
_HELD_OUT = 300
_USES_THAT_SPARE_ONE = 5


def induce(pairs: Sequence[Example]) -> InducedGrammar:
    """Learn a grammar from pairs alone. A repeated pair counts once.

    >>> from mlc_lab.core.episodes import examples_of
    >>> grammar = induce(examples_of({"dax": "RED", "lug": "BLUE", "dax fep": "RED RED"}))
    >>> grammar.answer(("lug", "fep"))
    ('BLUE', 'BLUE')
    >>> print(grammar.parse(("lug", "fep")).rule)
    1 fep -> 1 1
    """
    words, tokens = Alphabet(p.input for p in pairs), Alphabet(p.output for p in pairs)
    coded = [Production(words.encode(x), tokens.encode(y)) for x, y in dict.fromkeys(pairs)]
    stream(0, "induction").shuffle(coded)
    budget = STEPS + STEPS_FOR_EACH_PAIR * len(coded)

    brackets = find_brackets([pair.output for pair in coded])
    links = link_words(coded, brackets)
    sources = {template(pair, own): pair for pair, own in zip(coded, links, strict=True)}
    search = Compressor(Subtrees(brackets, (own.output for own in sources)), Steps(budget))
    with suppress(StepsSpentError):
        search.learn(sources)

    rules = search.usable_rules()
    lexicon = Counter(Production(*link) for own in links for link in own.items())
    room = MAX_COUNTS // ChartParser(rules).slot_count
    parser = ChartParser([*dict.fromkeys([*rules, *dict(lexicon.most_common(room))])])

    steps = Steps(budget)
    counted = [*dict.fromkeys([*map(sources.__getitem__, search.novel), *_with_every_word(coded)])]
    first = _forests(counted[:_COUNTED_PAIRS], parser, Steps(budget))
    parser = ChartParser(_merged(parser, expected_counts([*first.values()], parser)))
    forests = _forests(counted, parser, steps)
    counts = expected_counts([*forests.values()], parser)

    grammar = InducedGrammar(
        words,
        tokens,
        parser,
        counts,
        Fluency(()),
        _examples(forests, counts),
        most_words=max((len(pair.input) for pair in coded), default=0),
        most_tokens=max((len(pair.output) for pair in coded), default=0),
        out_of_budget=search.stopped_early or steps.left < 0 or len(lexicon) > room,
    )
    if _answers_its_own(grammar, pairs):
        return grammar
    # Loose rules, as for natural language, derive many wrong outputs. Fluency weeds those out.
    return replace(grammar, fluency=Fluency(pair.output for pair in coded))


def held_out_accuracy(pairs: Sequence[Example]) -> float:
    """Induce a grammar without some inputs, and give the share of their pairs that it answers.

    A tenth of the inputs are held out, and at most 300. Single words and inputs with a rare word
    stay, unless there are no others, since nothing else may show what the word means.
    """
    inputs = list(dict.fromkeys(pair.input for pair in pairs))
    if len(inputs) < 2:
        raise UserError("No pair can be held out. Give two distinct inputs or more.")
    uses = Counter(word for words in inputs for word in set(words))
    spare = [x for x in inputs if x[1:] and min(uses[w] for w in x) >= _USES_THAT_SPARE_ONE]
    count = min(_HELD_OUT, len(spare or inputs), max(1, len(inputs) // 10))
    aside = set(stream(0, "held out").sample(spare or inputs, count))
    grammar = induce([pair for pair in pairs if pair.input not in aside])
    asked = {pair for pair in pairs if pair.input in aside}
    return sum(grammar.answer(pair.input) == pair.output for pair in asked) / len(asked)


def _answers_its_own(grammar: InducedGrammar, pairs: Sequence[Example]) -> bool:
    """Tell whether a grammar gets nearly all of a sample of its training pairs right."""
    distinct = list(dict.fromkeys(pairs))
    asked = stream(0, "own pairs").sample(distinct, min(len(distinct), _OWN_PAIRS))
    wrong = (pair for pair in asked if grammar.answer(pair.input) != pair.output)
    return not any(islice(wrong, round(_OWN_ERRORS * len(asked)), None))


def _with_every_word(pairs: Sequence[Production]) -> Iterator[Production]:
    """Yield the first pairs, and each later one that has a word which those seldom had."""
    uses = Counter[str]()
    for index, pair in enumerate(pairs):
        if index < _COUNTED_PAIRS or min(uses[word] for word in pair.input) < _COUNTED_USES:
            uses.update(pair.input)
            yield pair


def _forests(
    pairs: Sequence[Production], parser: ChartParser, steps: Steps
) -> dict[Production, Forest]:
    forests = {}
    with suppress(StepsSpentError):
        for pair in pairs:
            if root := parser.derive(pair, steps):
                forests[pair] = Forest(root, parser)
    return forests


def _merged(parser: ChartParser, counts: Matrix) -> list[Production]:
    """Give the rules, with each filler that stands in only one slot written into that slot.

    Such a filler is one of a few words, such as the operators, or a rule that skips words. Once
    merged it has slots of its own, and so its own precedence and its own kinds of argument.
    """
    rules = dict.fromkeys(parser.rules)
    is_bound = (counts >= _USES_THAT_BIND) & (counts > counts.sum(0) - 1)
    for number, rule in enumerate(parser.rules):
        for argument, slot in enumerate(() if rule.move else parser.slots(number)):
            is_closed = (counts[slot] >= 0.5).sum() <= _LARGEST_CLOSED_CLASS
            for filler in (parser.rules[n] for n in np.flatnonzero(is_bound[slot])):
                if filler.skips or (is_closed and filler.input and not filler.arity):
                    words, tokens = (side.replace(chr(0), chr(argument)) for side in filler[:2])
                    words = rule.input.replace(chr(argument), words)
                    rules[renumbered(words, rule.output.replace(chr(argument), tokens))] = None
                    del rules[filler]
    return list(rules)


def _examples(forests: Mapping[Production, Forest], counts: Matrix) -> dict[int, Production]:
    """Find for each rule the shortest pair whose likeliest derivation uses it."""
    chances, examples = np.log(smoothed(counts)).tolist(), dict[int, Production]()
    for pair in sorted(forests, key=lambda pair: len(pair.input)):
        nodes = [forests[pair].likeliest(chances)]
        while nodes:
            node = nodes.pop()
            examples.setdefault(node.rule, pair)
            nodes += node.children
    return examples
