"""Is this learner really compositional, or does it only score well?

The public names are those in docs/reference/python.md. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mlc_lab.base.errors import IncompleteError, UserError
from mlc_lab.core.episodes import Episode, Example, Task, Vocabulary, Words
from mlc_lab.core.learner import Learner, NoAnswer
from mlc_lab.core.task import TaskFamily
from mlc_lab.tasks.colours.grammar.grammars import Grammar

if TYPE_CHECKING:
    from mlc_lab.evaluation.results import Result
    from mlc_lab.interface import audit, evaluate, load, report, sample, train

__all__ = [
    "Episode",
    "Example",
    "Grammar",
    "IncompleteError",
    "Learner",
    "NoAnswer",
    "Result",
    "Task",
    "TaskFamily",
    "UserError",
    "Vocabulary",
    "Words",
    "audit",
    "evaluate",
    "load",
    "report",
    "sample",
    "train",
]


def _picture(episode: Episode) -> bytes:
    from mlc_lab.reporting.figures import episode_figure
    from mlc_lab.reporting.plots import render

    return render(episode_figure(episode), "png")


# What a notebook shows. It is set here, since the episodes' own package lies below the figures.
Episode._repr_png_ = _picture  # type: ignore[attr-defined]

if not TYPE_CHECKING:
    # Every command imports this package, and should not wait for what it does not use.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("mlc_lab.interface"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
