"""The induced grammar as a learner."""

from collections.abc import Callable, Sequence

from mlc_lab.core.episodes import Example, Words
from mlc_lab.core.learner import NoAnswer
from mlc_lab.induction.grammar import InducedGrammar
from mlc_lab.induction.learning import induce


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
