"""What `--task` means."""

from pathlib import Path
from typing import TypeAlias

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.user_code import names_a_class
from mlc_lab.core.family import TaskFamily
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.edits import Edits
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.sampled_family import SampledFamily

TaskChoice: TypeAlias = str | TaskFamily | Family | None
"""A built-in name, `file.py:Class`, `module:Class`, or the family itself. None is the colours."""


def load_task(task: TaskChoice) -> Family:
    if task is None or task == COLOURS.name:
        return COLOURS
    if isinstance(task, Family):
        return task
    if task == "edits":
        return SampledFamily(Edits(), {"name": "edits"})
    if isinstance(task, type):
        raise UserError(f"{task.__name__} is a class. Give a task: {task.__name__}().")
    if not isinstance(task, str | Path):
        return SampledFamily(task, {"name": type(task).__name__, "object": True})
    if not names_a_class(str(task)):
        raise UserError(
            f"There is no task {str(task)!r}. {suggest(str(task), [COLOURS.name, 'edits'])} "
            "Name your own as file.py:Class."
        )
    return SampledFamily.imported(str(task))


def task_behind(episodes: object) -> Family | None:
    """The task that drew a list of episodes, if one did."""
    listed = episodes if isinstance(episodes, list | tuple) else [episodes]
    drawers: list[Family | None] = [getattr(episode, "drawn_by", None) for episode in listed]
    if len(names := {own.name if own else "no task" for own in drawers}) > 1:
        raise UserError(f"The episodes are of {' and of '.join(sorted(names))}. Give them apart.")
    return drawers[0] if drawers else None
