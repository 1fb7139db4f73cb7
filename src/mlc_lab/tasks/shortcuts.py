"""Learners that compose nothing, to show what a score is worth."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from mlc_lab.core.episodes import Example, Task, Words
from mlc_lab.core.learner import CAPPED, OK, Answer, NoAnswer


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


# The shortcuts of a fixed split, which learn from its training pairs and not from a support.

_FIRST_LETTER = 1


class _SplitShortcut(ABC):
    """Answers many items in one call, since a test set has thousands."""

    @abstractmethod
    def answer(self, support: Sequence[Example], queries: Sequence[Words]) -> list[Words]: ...

    def answer_tasks(self, tasks: Sequence[Task], cap: int) -> list[list[Answer]]:
        outputs = iter(self.answer((), [query for task in tasks for query in task.queries]))
        return [
            [
                Answer(o[:cap], CAPPED if o[cap:] else OK)
                for _, o in zip(t.queries, outputs, strict=False)
            ]
            for t in tasks
        ]


class Translator(_SplitShortcut):
    """Gives each aligned word's output token, and skips the other words."""

    def __init__(self, lexicon: Mapping[str, str]) -> None:
        self._lexicon = lexicon

    def answer(self, support: Sequence[Example], queries: Sequence[Words]) -> list[Words]:
        return [tuple(filter(None, map(self._lexicon.get, words))) for words in queries]


class NearestInTraining(_SplitShortcut):
    """Copies the output of the training input that is closest by edit distance."""

    def __init__(self, train: Sequence[Example]) -> None:
        self._pairs = list(dict.fromkeys(train))
        words = dict(Counter(word for pair in self._pairs for word in pair.input).most_common())
        # Rapidfuzz is fastest on texts, and on their first 256 letters, so common words get those.
        self._letters = {word: chr(number) for number, word in enumerate(words, _FIRST_LETTER)}
        self._inputs = [self._spelt(pair.input) for pair in self._pairs]

    def answer(self, support: Sequence[Example], queries: Sequence[Words]) -> list[Words]:
        asked = [*map(self._spelt, queries)]
        distances = process.cdist(
            asked, self._inputs, scorer=Levenshtein.distance, dtype=np.int16, workers=-1
        )
        return [self._pairs[place].output for place in distances.argmin(1)]

    def _spelt(self, words: Words) -> str:
        return "".join(self._letters.get(word, "\0") for word in words)
