"""A loaded learner, which can be asked in plain text."""

import logging
from collections.abc import Sequence
from typing import Any, overload

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode, Pairs, examples_of
from mlc_lab.core.examples import MAX_OUTPUT_TOKENS, Example, Words
from mlc_lab.core.learner import OK, NoAnswer
from mlc_lab.evaluation.model_spec import ModelSpec
from mlc_lab.evaluation.scoring import NeedsEpisodes, as_seen_by, score
from mlc_lab.learners import adapter

_log = logging.getLogger(__name__)


class Model:
    """What `mlc_lab.load` gives. Results know it by the same identity as its item of `--models`."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def __repr__(self) -> str:
        return f"Model({self.spec.label!r})"

    @overload
    def ask(self, support: Pairs, queries: str | Words) -> str | NoAnswer: ...
    @overload
    def ask(self, support: Pairs, queries: list[str] | list[Words]) -> list[str | NoAnswer]: ...
    def ask(self, support: Pairs, queries: str | Words | list[str] | list[Words]) -> object:
        """Answer a list of queries, or one: a text, or a tuple of tokens."""
        is_one, label = isinstance(queries, str | tuple), self.spec.label
        if isinstance(queries, tuple) and any(" " in str(token) for token in queries):
            raise UserError("A tuple is the tokens of one query. Give several queries as a list.")
        listed: list[Any] = [queries] if is_one else [*queries]
        shown, asked = examples_of(support), examples_of((query, "?") for query in listed)
        given = self.answer(shown, [query.input for query in asked])
        known = {word.casefold() for pair in shown for word in pair.input}
        if unseen := [
            w for words, _ in asked for w in words if shown and w.casefold() not in known
        ]:
            _log.warning("The support lacks %r, so %s cannot know what it means.", unseen[0], label)
        if shown and "checkpoint" in self.spec.details:
            self._warn_of_misfit(shown)
        answers = [a if isinstance(a, NoAnswer) else " ".join(a) for a in given]
        return answers[0] if is_one else answers

    def _warn_of_misfit(self, support: Sequence[Example]) -> None:
        """A network answers even where it has not understood the support."""
        longest = max(len(pair.output) for pair in support)
        again = Episode(tuple(support), tuple(support))
        (predictions,) = score(
            self.spec.learner, as_seen_by(self.spec.learner, [again], ""), longest
        )
        if (fitted := sum(prediction.correct for prediction in predictions)) < len(support):
            _log.warning(
                "%s gives the right output for only %d of the support's own %d inputs.",
                *(self.spec.label, fitted, len(support)),
            )

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        learner, label = self.spec.learner, self.spec.label
        if isinstance(learner, NeedsEpisodes):
            raise UserError(f"{label} answers only whole episodes. Score it, or ask a learner.")
        asked = Episode(tuple(support), tuple(Example(q, ()) for q in queries), source="The task")
        (spelt,) = as_seen_by(learner, [asked], label)
        (answers,) = adapter.ask(learner, [spelt.task], MAX_OUTPUT_TOKENS) if queries else [[]]
        return [a.words if a.status == OK else NoAnswer(a.status) for a in answers]
