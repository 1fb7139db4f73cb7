"""What evaluation asks of a learner. It never shows targets or the grammar."""

import reprlib
import traceback
import unicodedata
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Protocol, TypeGuard, runtime_checkable

from mlc_lab.base.errors import UserError
from mlc_lab.base.user_code import running
from mlc_lab.core.episodes import Episode, Example, Task, Words
from mlc_lab.core.task import MAX_DECODER_CAP

OK = "ok"
UNFINISHED = ""
"""Appended to an answer that did not end, so that it equals no target. No real token is empty."""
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
UNKNOWN_TOKEN = "unknown_token"
"""An item of a fixed split has a token that the network lacks."""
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
        """Give the tokens for partial credit. An unended answer differs from the target."""
        return self.words if self.status == OK else (*self.words, UNFINISHED)

    def is_right(self, target: Words) -> bool:
        return self.status == OK and self.words == target


def plain_error_type(answer: Answer, target: Words) -> str:
    """Classify a wrong answer by its status and its length, without knowing the task."""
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
    """Tell whether it has the method and does not opt out, as one with its own decoding does."""
    return isinstance(learner, GivesProbabilities) and getattr(learner, "has_probabilities", True)


@runtime_checkable
class HasVocabulary(Protocol):
    """A learner that knows only certain tokens, so that episodes are checked before it runs."""

    def respell(self, episode: Episode, owner: str) -> Episode: ...

    def knows(self, pair: Example) -> bool: ...


# From whatever a learner returns to answers that can be scored.


def ask(learner: Learner, tasks: Sequence[Task], cap: int) -> list[list[Answer]]:
    with running(type(learner)):
        if isinstance(learner, BatchedLearner):
            return learner.answer_tasks(tasks, cap)
        return [_ask_one(learner, task, cap) for task in tasks]


def _ask_one(learner: Learner, task: Task, cap: int) -> list[Answer]:
    who, count = f"{type(learner).__name__}.answer", len(task.queries)
    try:
        replies = _items(learner.answer(task.support, task.queries), count)
        # Here, since an answer may be a generator, whose code runs only when it is read.
        parts = [_items(reply, MAX_DECODER_CAP) for reply in replies or ()]
    except (Exception, SystemExit) as error:
        raise user_code_error(who, error) from error
    if replies is None or len(replies) != count:
        found = "no list" if replies is None else "more" if replies[count:] else len(replies)
        raise UserError(
            f"{who} must return a list with an answer for each of the {count} queries, but "
            f"returned {found}."
        )
    return [_as_answer(*pair, cap, who) for pair in zip(replies, parts, strict=True)]


def user_code_error(who: str, error: BaseException, file: str | None = None) -> UserError:
    """Report an exception of a user's code, at its last line in `file`, or else its last of all."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((own for own in reversed(frames) if own.filename == file), frames[-1])
    return UserError(
        f"{who} raised {type(error).__name__}: {error} "
        f"({Path(frame.filename).name}, line {frame.lineno})."
    )


def _as_answer(reply: object, parts: list[object] | None, cap: int, who: str) -> Answer:
    if isinstance(reply, NoAnswer):
        reason = " ".join(_writable(str(reply.reason)).split())
        return Answer((), "no_answer" if reason in ("", OK, CAPPED, UNASKED) else reason)
    parts = [reply] if isinstance(reply, str) else parts
    if parts is None or not all(isinstance(part, str) for part in parts):
        raise UserError(
            f"{who} gave {reprlib.repr(reply)} as an answer. "
            "Give a tuple of strings, such as ('RED', 'BLUE'), or NoAnswer(reason)."
        )
    # Results store answers as spaced text, so what is scored must be what that text says.
    # Accents are composed, as those of the targets are.
    text = unicodedata.normalize("NFC", " ".join(map(str, parts)))
    words = tuple(_writable(text).split())
    is_capped = len(words) > cap or len(parts) > MAX_DECODER_CAP
    return Answer(words[:cap], CAPPED if is_capped else OK)


def _writable(text: str) -> str:
    """Replace halves of characters, which no file can hold."""
    return text.encode(errors="backslashreplace").decode()


def _items(value: object, most: int) -> list[object] | None:
    """List up to `most + 1` items, since an iterator may not end. None if it is no sequence."""
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping | Set):
        return list(islice(value, most + 1))
    return None
