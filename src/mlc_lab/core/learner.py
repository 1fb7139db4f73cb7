"""What evaluation asks of a learner. It never shows targets or the grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeGuard, runtime_checkable

from mlc_lab.core.episodes import Episode, Task
from mlc_lab.core.examples import Example, Words

OK = "ok"
UNFINISHED = ""
"""Stands for what an answer would have gone on with. No token is empty."""
CAPPED = "capped"
UNASKED = "unasked"
"""A request failed or was not made. This is never stored, and never counts as an answer."""
CUT_OFF, EMPTY, UNREADABLE, AMBIGUOUS = UNREAD = (
    "cut_off",
    "empty_reply",
    "no_answer_found",
    "ambiguous",
)
"""Why no answer was read from a language model's reply, which may yet have been right."""
DEFAULT_BATCH_SIZE = 64
SHORTCUT_PREFIX = "shortcut-"
"""Starts the name of a shortcut that a task brings."""


@dataclass(frozen=True, slots=True)
class NoAnswer:
    """Given in place of words. It counts as wrong, and its reason is reported as the status."""

    reason: str


@dataclass(frozen=True, slots=True)
class Answer:
    words: Words
    status: str = OK
    reply: str = ""
    """The whole text that a language model gave."""

    @property
    def as_compared(self) -> Words:
        """For partial credit. One that never ended is not the target, even where its tokens are."""
        return self.words if self.status == OK else (*self.words, UNFINISHED)

    def is_right(self, target: Words) -> bool:
        return self.status == OK and self.words == target


def plain_error_type(answer: Answer, target: Words) -> str:
    """What can be said of a wrong answer without knowing the task."""
    if answer.status != OK:
        return "ran_on" if answer.status == CAPPED else "no_answer"
    if answer.words == target[: len(answer.words)]:
        return "stopped_early"
    return "ran_on" if answer.words[: len(target)] == target else "other"


class Learner(Protocol):
    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> Sequence[Words | NoAnswer]: ...


@runtime_checkable
class BatchedLearner(Protocol):
    """An optional ability: many episodes at once, with at most `cap` tokens an answer."""

    def answer_tasks(self, tasks: Sequence[Task], cap: int) -> list[list[Answer]]: ...


@runtime_checkable
class GivesProbabilities(Protocol):
    """An optional ability: for an output to each query, the chance of each symbol in turn.

    The end mark counts as the last symbol.
    """

    def symbol_probabilities(
        self, tasks: Sequence[Task], outputs: Sequence[Words]
    ) -> list[list[float]]: ...


def gives_probabilities(learner: object) -> TypeGuard[GivesProbabilities]:
    """One that has the method may still say no, as a network with its own decoding does."""
    return isinstance(learner, GivesProbabilities) and getattr(learner, "has_probabilities", True)


@runtime_checkable
class HasVocabulary(Protocol):
    """A learner that knows only certain tokens, so that episodes are checked before it runs."""

    def respell(self, episode: Episode, owner: str) -> Episode: ...
