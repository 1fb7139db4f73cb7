"""The default sampler: the `original` one's distribution, with a random stream per episode."""

from collections.abc import Callable
from random import Random

from mlc_lab.data.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.data.episodes import Episode
from mlc_lab.data.rejection import Excluded, check_vocabulary, distinct_pairs, first_admissible
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.grammar import prior
from mlc_lab.grammar.examples import Example, Words
from mlc_lab.grammar.grammars import Grammar
from mlc_lab.grammar.prior import ANY_INPUT, ANY_PRIMITIVE


def sample_episode(
    rng: Random,
    parameters: Parameters,
    excluded: Excluded = frozenset(),
    vocabulary: Vocabulary = DEFAULT_VOCABULARY,
) -> Episode:
    check_vocabulary(parameters, vocabulary)

    def attempt() -> tuple[Grammar, list[Example]]:
        grammar = _sample_grammar(rng, parameters, vocabulary)
        draw = input_sampler(rng, grammar, parameters.input_lengths[-1])
        pairs = distinct_pairs(grammar, draw, parameters)
        rng.shuffle(pairs)
        return grammar, pairs

    return first_admissible(attempt, parameters, excluded)


def _sample_grammar(rng: Random, parameters: Parameters, vocabulary: Vocabulary) -> Grammar:
    n = parameters.nprims
    words = rng.sample(vocabulary.words, n + parameters.nrules)
    operators = [
        prior.sample_operator(rng, word, parameters.minlen_rules, parameters.maxlen_rules)
        for word in words[n:]
    ]
    return prior.assemble(words[:n], rng.sample(vocabulary.colours, n), operators)


def input_sampler(rng: Random, grammar: Grammar, longest: int) -> Callable[[], Words]:
    """A function that draws inputs of at most `longest` tokens."""
    primitives = [rule.pattern[0] for rule in grammar.primitives]
    expansions = [(len(symbols) - 1, symbols[::-1]) for symbols in prior.input_expansions(grammar)]
    random = rng.random

    def draw() -> Words:
        words: list[str] = []
        waiting, room = [ANY_INPUT], longest - 1
        while waiting:
            symbol = waiting.pop()
            if symbol is ANY_PRIMITIVE:
                words.append(primitives[int(random() * len(primitives))])
            elif symbol is not ANY_INPUT:
                words.append(symbol)
            else:
                growth, symbols = expansions[int(random() * len(expansions))]
                waiting += symbols
                room -= growth
                # Symbols never vanish, so starting over now is the same as rejecting at the end.
                if room < 0:
                    words, waiting, room = [], [ANY_INPUT], longest - 1
        return tuple(words)

    return draw
