"""A loaded learner, which can be asked in plain text."""

import logging
from collections.abc import Sequence
from typing import overload

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode, Pairs, examples_of
from mlc_lab.core.examples import Example, Words, make_example
from mlc_lab.core.learner import OK, NoAnswer
from mlc_lab.evaluation.model_spec import ModelSpec
from mlc_lab.evaluation.scoring import NeedsEpisodes, as_seen_by
from mlc_lab.learners import adapter

# No target tells how long an answer may be. This is far past what training shows.
_CAP = 128
_log = logging.getLogger(__name__)


class Model:
    """What `mlc_lab.load` gives. Results know it by the same identity as its item of `--models`."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def __repr__(self) -> str:
        return f"Model({self.spec.label!r})"

    @overload
    def ask(self, support: Pairs, queries: str) -> str | NoAnswer: ...
    @overload
    def ask(self, support: Pairs, queries: list[str]) -> list[str | NoAnswer]: ...
    def ask(self, support: Pairs, queries: str | list[str]) -> object:
        """The answer to one query, or a list of answers to a list of them."""
        texts = [queries] if isinstance(queries, str) else queries
        shown, asked = examples_of(support), [make_example(text, "?").input for text in texts]
        answers = [a if isinstance(a, NoAnswer) else " ".join(a) for a in self.answer(shown, asked)]
        known = {word.casefold() for pair in shown for word in pair.input}
        if unseen := [w for words in asked for w in words if shown and w.casefold() not in known]:
            label = self.spec.label
            _log.warning("The support lacks %r, so %s cannot know what it means.", unseen[0], label)
        return answers[0] if isinstance(queries, str) else answers

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        learner, label = self.spec.learner, self.spec.label
        if isinstance(learner, NeedsEpisodes):
            raise UserError(f"{label} answers only whole episodes. Score it, or ask a learner.")
        asked = Episode(tuple(support), tuple(Example(q, ()) for q in queries), source="The task")
        (spelt,) = as_seen_by(learner, [asked], label)
        (answers,) = adapter.ask(learner, [spelt.task], _CAP) if queries else [[]]
        return [a.words if a.status == OK else NoAnswer(a.status) for a in answers]
