"""The sampler that regenerates Lake & Baroni's dataset from seed 0.

The order of the random draws below decides every later episode, so none may be added, dropped
or moved, not even one whose result is unused.
"""

from collections.abc import Sequence
from functools import partial
from random import Random
from typing import TypeVar

import numpy as np

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Words
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.grammar import prior
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.grammar.rules import Rule
from mlc_lab.tasks.colours.samplers.conflicts import check_vocabulary
from mlc_lab.tasks.colours.samplers.pairs import Effort, PairDrawer, Wanted
from mlc_lab.tasks.colours.samplers.rejection import Drawn, Excluded, cut, first_admissible

T = TypeVar("T")


class OriginalSampler:
    """One sequence of episodes: each depends on all that were drawn before it."""

    def __init__(self, seed: int, vocabulary: Vocabulary = DEFAULT_VOCABULARY) -> None:
        self._python = Random(seed)
        self._numpy = np.random.RandomState(seed)
        self._vocabulary = vocabulary

    def episode(
        self, parameters: Parameters, excluded: Excluded = (), *, is_first: bool = True
    ) -> Drawn:
        check_vocabulary(parameters, self._vocabulary)
        return first_admissible(partial(self._attempt, parameters), excluded, is_first=is_first)

    def _attempt(self, parameters: Parameters, effort: Effort) -> Episode:
        grammar = self._grammar(parameters)
        options = {
            prior.ANY_INPUT: prior.input_expansions(grammar),
            prior.ANY_PRIMITIVE: [rule.pattern for rule in grammar.primitives],
        }
        draw = partial(self._input, options, parameters.input_lengths[-1])
        drawer = PairDrawer(self._python, grammar, effort, aims=False)
        pairs = drawer.take(Wanted(parameters), parameters.nsupport + parameters.nquery, draw=draw)
        return cut(grammar, self._shuffled(pairs), parameters)

    def _grammar(self, parameters: Parameters) -> Grammar:
        words = self._shuffled(self._vocabulary.words)
        colours = self._shuffled(self._vocabulary.colours)
        n = parameters.nprims
        while True:
            operators = [self._operator(w, parameters) for w in words[n : n + parameters.nrules]]
            if prior.count_unary(operators) in parameters.unary_rule_counts:
                return prior.assemble(words[:n], colours[:n], operators)

    def _operator(self, word: str, parameters: Parameters) -> Rule:
        singles, spans = ["u1", "u2"], ["x1", "x2"]
        merged = []
        while singles and spans:
            queue = singles if self._python.random() < prior.SINGLE_TOKEN_PROBABILITY else spans
            merged.append(queue.pop(0))
        variables = merged[: 1 if self._python.random() < prior.UNARY_PROBABILITY else 2]
        slots = prior.grow_slots(
            self._python, variables, parameters.minlen_rules, parameters.maxlen_rules
        )
        return prior.operator_rule(word, variables, self._shuffled(slots))

    def _input(self, options: dict[str, list[Words]], longest: int) -> Words:
        """An input, or the unfinished symbols of one that has grown too long."""
        choice = self._python.choice
        symbols = [prior.ANY_INPUT]
        while True:
            grown: list[str] = []
            for symbol in symbols:
                grown += choice(options[symbol]) if symbol in options else (symbol,)
            if len(symbols) > longest or options.keys().isdisjoint(grown):
                return tuple(grown)
            symbols = grown

    def _shuffled(self, items: Sequence[T]) -> list[T]:
        order = list(range(len(items)))
        self._numpy.shuffle(order)
        return [items[index] for index in order]
