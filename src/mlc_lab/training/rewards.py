"""What a sampled answer earns."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from rapidfuzz.distance import Levenshtein

from mlc_lab.evidence.errors import constituent_score
from mlc_lab.grammar.examples import Example, Words
from mlc_lab.grammar.grammars import Grammar
from mlc_lab.learners.protocol import UNFINISHED, Answer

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

    def __call__(self, answer: Answer, query: Example, grammar: Grammar | None = None) -> float:
        exact = float(answer.is_right(query.output))
        if self.kind == "binary":
            return exact
        given = answer.as_compared
        if grammar and grammar.gives([query]):
            structure = constituent_score(given, query.output, grammar.parse(query.input))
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
