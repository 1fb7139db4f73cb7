"""What the evaluation commands do, as functions for a notebook or a script.

Each takes the learners and a folder, writes the same files as its command, and returns a `Result`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mlc_lab.evaluation.results import Result
from mlc_lab.experiments.benchmark import structure, validation
from mlc_lab.experiments.changes import consistency
from mlc_lab.experiments.designed import battery, sample_probe, sample_sweep, sweep
from mlc_lab.experiments.inspection import inspect
from mlc_lab.experiments.people import human
from mlc_lab.experiments.running import DryRun
from mlc_lab.experiments.standard import suite
from mlc_lab.learners.prompts import LanguageOptions
from mlc_lab.tasks.colours.drawing import Drawing

if TYPE_CHECKING:
    from mlc_lab.reporting.figures import episode_figure
    from mlc_lab.reporting.page import write_report

__all__ = [
    "Drawing",
    "DryRun",
    "LanguageOptions",
    "Result",
    "battery",
    "consistency",
    "episode_figure",
    "human",
    "inspect",
    "sample_probe",
    "sample_sweep",
    "structure",
    "suite",
    "sweep",
    "validation",
    "write_report",
]

# These load matplotlib, which a preview or a dry run should not have to wait for.
_LOADED_ON_USE = {
    "episode_figure": "mlc_lab.reporting.figures",
    "write_report": "mlc_lab.reporting.page",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LOADED_ON_USE[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LOADED_ON_USE]
