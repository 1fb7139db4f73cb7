"""Learners that infer the grammar from the support alone."""

from collections.abc import Sequence

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example, Words
from mlc_lab.core.learner import CAPPED, OK, Answer, NoAnswer
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.grammar.grammars import Grammar, NoParseError, TooLongError
from mlc_lab.tasks.colours.grammar.hypotheses import GrammarFamily, OutOfBudgetError, is_searchable
from mlc_lab.tasks.colours.grammar.induction import Fits, fitting_grammars


def training_family() -> GrammarFamily:
    p = Parameters()
    colours = len(DEFAULT_VOCABULARY.colours)
    return GrammarFamily(p.nprims, p.nrules, colours, p.minlen_rules, p.maxlen_rules)


class Ideal:
    """The most probable output under the prior that networks are trained on."""

    def __init__(self) -> None:
        self.family = training_family()

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        fits = fitting_grammars(frozenset(support), self.family)
        return [_answer(fits, query) for query in queries]


class IdealOpen(Ideal):
    """The same over a family that holds every built-in probe and sweep."""

    def __init__(self) -> None:
        self.family = training_family().widened()


def _answer(fits: Fits, query: Words) -> Words | NoAnswer:
    try:
        best = fits.most_probable(query)
    except OutOfBudgetError:
        return NoAnswer("unknown")
    return best or NoAnswer("not_inferable" if fits.hypotheses else "no_grammar_fits")


def determined(episode: Episode) -> list[bool | None]:
    """For each query. None is unknown: no grammar gives the support, or the search cannot tell."""
    grammar = episode.grammar
    if grammar is None or not is_searchable(grammar) or not grammar.gives(episode.support):
        return [None] * len(episode.queries)
    family = training_family()
    if not family.holds(grammar):
        family = family.widened().extended_to(grammar)
    fits = fitting_grammars(frozenset(episode.support), family)
    return [fits.agree_on(query.input) for query in episode.queries]


class Oracle:
    """Interprets with the episode's own grammar. No `Learner` gets that, so this is none."""

    def answer_episode(self, episode: Episode, cap: int) -> list[Answer]:
        return [_interpret(episode.grammar, query.input, cap) for query in episode.queries]


def _interpret(grammar: Grammar | None, words: Words, cap: int) -> Answer:
    if grammar is None:
        return Answer((), "no_grammar")
    try:
        output = grammar.interpret(words)
    except NoParseError:
        return Answer((), "no_parse")
    except TooLongError:
        return Answer((), CAPPED)
    return Answer(output[:cap], CAPPED if len(output) > cap else OK)


def is_of_training_prior(episode: Episode) -> bool:
    grammar = episode.grammar
    return grammar is not None and is_searchable(grammar) and training_family().holds(grammar)
