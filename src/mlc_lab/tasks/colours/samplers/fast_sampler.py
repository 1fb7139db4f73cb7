"""The default sampler: the `original` one's distribution, with a random stream per episode."""

from random import Random

from mlc_lab.core.episodes import Episode
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.grammar import prior
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.samplers.conflicts import check_vocabulary
from mlc_lab.tasks.colours.samplers.pairs import Effort, PairDrawer, Wanted
from mlc_lab.tasks.colours.samplers.rejection import Drawn, Excluded, cut, first_admissible


def sample_episode(
    rng: Random, parameters: Parameters, excluded: Excluded = (), *, is_first: bool = True
) -> Drawn:
    check_vocabulary(parameters, DEFAULT_VOCABULARY)

    def attempt(effort: Effort) -> Episode:
        grammar = sample_grammar(rng, parameters, DEFAULT_VOCABULARY)
        count = parameters.nsupport + parameters.nquery
        pairs = PairDrawer(rng, grammar, effort).take(Wanted(parameters), count)
        rng.shuffle(pairs)
        return cut(grammar, pairs, parameters)

    return first_admissible(attempt, excluded, is_first=is_first)


def sample_grammar(rng: Random, parameters: Parameters, vocabulary: Vocabulary) -> Grammar:
    n, unary_counts = parameters.nprims, parameters.unary_rule_counts
    words = rng.sample(vocabulary.words, n + parameters.nrules)
    while True:
        operators = [
            prior.sample_operator(rng, word, parameters.minlen_rules, parameters.maxlen_rules)
            for word in words[n:]
        ]
        if prior.count_unary(operators) in unary_counts:
            return prior.assemble(words[:n], rng.sample(vocabulary.colours, n), operators)
