"""What a sampled answer earns."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from rapidfuzz.distance import Levenshtein

from mlc_lab.core.examples import Example, Words
from mlc_lab.core.learner import UNFINISHED, Answer
from mlc_lab.core.trees import Node, constituent_score

# No token holds a space.
_PLACEHOLDER = " "


@dataclass(frozen=True)
class Reward:
    """Binary is exact match. Composite adds half a score each for primitives and for structure.

    >>> reward = Reward("composite", primitives={"WALK", "RUN"})
    >>> reward(Answer(("LEFT", "RUN")), Example(("walk", "left"), ("LEFT", "WALK")))
    0.5
    """

    kind: Literal["binary", "composite"]
    primitives: Container[str] | None = None
    """None is every token."""

    def __call__(self, answer: Answer, query: Example, parse: Node | None = None) -> float:
        exact = float(answer.is_right(query.output))
        if self.kind == "binary":
            return exact
        given = answer.as_compared
        if parse:
            structure = constituent_score(given, query.output, parse)
        else:
            skeletons = map(self._skeleton, (given, query.output))
            structure = Levenshtein.normalized_similarity(*skeletons)
        return exact + (self._primitive_f1(answer.words, query.output) + structure) / 2

    def _is_primitive(self, token: str) -> bool:
        return token != UNFINISHED and (self.primitives is None or token in self.primitives)

    def _skeleton(self, tokens: Words) -> list[str]:
        return [_PLACEHOLDER if self._is_primitive(token) else token for token in tokens]

    def _primitive_f1(self, given: Words, target: Words) -> float:
        ours, theirs = (Counter(filter(self._is_primitive, side)) for side in (given, target))
        total = ours.total() + theirs.total()
        return 2 * (ours & theirs).total() / total if total else 1.0
