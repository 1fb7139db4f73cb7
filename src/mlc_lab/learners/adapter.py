"""From whatever a learner returns to answers that can be scored."""

import reprlib
import traceback
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice
from pathlib import Path

from mlc_lab.base.errors import UserError
from mlc_lab.base.user_code import running
from mlc_lab.core.conditions import MAX_DECODER_CAP
from mlc_lab.core.episodes import Task
from mlc_lab.core.learner import CAPPED, OK, UNASKED, Answer, BatchedLearner, Learner, NoAnswer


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
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{who} raised {type(error).__name__}: {error} "
            f"({Path(frame.filename).name}, line {frame.lineno})."
        ) from error
    if replies is None or len(replies) != count:
        found = "no list" if replies is None else "more" if replies[count:] else len(replies)
        raise UserError(
            f"{who} must return a list with an answer for each of the {count} queries, but "
            f"returned {found}."
        )
    return [_as_answer(*pair, cap, who) for pair in zip(replies, parts, strict=True)]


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
    words = tuple(_writable(" ".join(map(str, parts))).split())
    is_capped = len(words) > cap or len(parts) > MAX_DECODER_CAP
    return Answer(words[:cap], CAPPED if is_capped else OK)


def _writable(text: str) -> str:
    """No file can hold half of a character."""
    return text.encode(errors="backslashreplace").decode()


def _items(value: object, most: int) -> list[object] | None:
    """One more than `most` at the most, since an iterator need not end."""
    is_ordered = isinstance(value, Iterable) and not isinstance(value, str | Mapping | Set)
    return list(islice(value, most + 1)) if isinstance(value, Iterable) and is_ordered else None
