"""Learners that compose nothing, to show what a score is worth."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from mlc_lab.core.episodes import Example, Words
from mlc_lab.core.learner import NoAnswer


class WordByWord:
    """Translates each word that goes with exactly one colour, and skips the others."""

    def answer(self, support: Sequence[Example], queries: Sequence[Words]) -> list[Words]:
        colours: dict[str, str] = {}
        for word in {word for pair in support for word in pair.input}:
            always = set.intersection(*({*pair.output} for pair in support if word in pair.input))
            only = always.difference(*(pair.output for pair in support if word not in pair.input))
            if len(only) == 1:
                colours[word] = only.pop()
        return [tuple(colours[word] for word in query if word in colours) for query in queries]


class Nearest:
    """Copies the output of the support input that is closest by edit distance."""

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        def nearest(query: Words) -> Words:
            return min(support, key=lambda pair: Levenshtein.distance(pair.input, query)).output

        return [nearest(query) if support else NoAnswer("no_support") for query in queries]
