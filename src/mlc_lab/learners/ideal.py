"""Learners that infer the grammar from the support alone."""

from collections.abc import Sequence

from mlc_lab.data.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.grammar.examples import Example, Words
from mlc_lab.grammar.families import Family
from mlc_lab.grammar.hypotheses import OutOfBudgetError
from mlc_lab.grammar.induction import Fits, fitting_grammars
from mlc_lab.learners.protocol import NoAnswer


def training_family() -> Family:
    p = Parameters()
    colours = len(DEFAULT_VOCABULARY.colours)
    return Family(p.nprims, p.nrules, colours, p.minlen_rules, p.maxlen_rules)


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
