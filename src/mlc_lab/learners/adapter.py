"""From whatever a learner returns to answers that can be scored."""

import reprlib
import traceback
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path

from mlc_lab.base.errors import UserError
from mlc_lab.base.user_code import use_neighbours_of
from mlc_lab.data.episodes import Task
from mlc_lab.learners.protocol import CAPPED, OK, UNASKED, Answer, BatchedLearner, Learner, NoAnswer


def ask(learner: Learner, tasks: Sequence[Task], cap: int) -> list[list[Answer]]:
    use_neighbours_of(type(learner))
    if isinstance(learner, BatchedLearner):
        return learner.answer_tasks(tasks, cap)
    who = f"{type(learner).__name__}.answer"
    answers = []
    for task in tasks:
        try:
            replies = _items(learner.answer(task.support, task.queries))
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"{who} raised {type(error).__name__}: {error} "
                f"({Path(frame.filename).name}, line {frame.lineno})."
            ) from error
        if replies is None or len(replies) != len(task.queries):
            raise UserError(
                f"{who} must return a list with an answer for each of the {len(task.queries)} "
                f"queries, but returned {'no list' if replies is None else len(replies)}."
            )
        answers.append([_as_answer(reply, cap, who) for reply in replies])
    return answers


def _as_answer(reply: object, cap: int, who: str) -> Answer:
    if isinstance(reply, NoAnswer):
        reason = " ".join(str(reply.reason).split())
        return Answer((), "no_answer" if reason in ("", OK, CAPPED, UNASKED) else reason)
    parts = [reply] if isinstance(reply, str) else _items(reply)
    if parts is None or not all(isinstance(part, str) for part in parts):
        raise UserError(
            f"{who} gave {reprlib.repr(reply)} as an answer. "
            "Give a tuple of strings, such as ('RED', 'BLUE'), or NoAnswer(reason)."
        )
    # Results store answers as spaced text, so what is scored must be what that text says.
    words = tuple(" ".join(map(str, parts)).split())
    return Answer(words[:cap], CAPPED if len(words) > cap else OK)


def _items(value: object) -> list[object] | None:
    is_ordered = isinstance(value, Iterable) and not isinstance(value, str | Mapping | Set)
    return list(value) if isinstance(value, Iterable) and is_ordered else None
