"""The kinds of experiment that a result folder can hold."""

from collections.abc import Mapping, Sequence
from enum import Enum
from math import isfinite
from typing import Any

from mlc_lab.core.conditions import BATTERY, CONSISTENCY, HUMAN, MECHANISM, VALIDATION

QUICK = "quick"
"""A key of the design, in the results of the quick suite."""
STANDARD_TESTS = "standard_tests"
"""A key of the design: by experiment and condition, the parameters that a task declares."""

_FROM_ANYWHERE = (
    "Episodes from a dataset, a file, a list or a task. Beside a network's score stands whether "
    "its training covered them."
)


class Kind(Enum):
    """Its place in a report, its figure's title, and what the page says of it."""

    BENCHMARK = 0, "Validation", _FROM_ANYWHERE
    CONDITIONS = 0, "By condition", _FROM_ANYWHERE
    """Episodes that have conditions of their own, and so are a test of behaviour."""
    PROBES = 1, "Probes", "Episodes that were built to need one thing, such as a chosen rule."
    SWEEP = 2, "Sweep", ""
    INSPECTION = 2, "Inspected", ""
    CHANGES = (
        3,
        "Consistency",
        "Changes that must not change an answer. A query counts as right only if it is right "
        "before the change and under every variant of it.",
    )
    PEOPLE = (
        4,
        "The human study",
        "The episode of Lake & Baroni's human study, under random namings. Its interval covers "
        "namings, not grammars.",
    )

    def __init__(self, place: int, title: str, about: str) -> None:
        self.place, self.title, self.about = place, title, about

    @staticmethod
    def of(run: Mapping[str, Any]) -> "Kind":
        """From a `run.json`. A sweep's experiment has any name, so its design tells."""
        design, name = run.get("design", {}), run["experiment"]
        if "sweep" in design:
            return Kind.SWEEP
        if MECHANISM in design:
            return Kind.INSPECTION
        if name == VALIDATION and [*run["settings"]] == [VALIDATION]:
            return Kind.BENCHMARK
        named = {BATTERY: Kind.PROBES, CONSISTENCY: Kind.CHANGES, HUMAN: Kind.PEOPLE}
        return named.get(name, Kind.CONDITIONS)


def task_of(run: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """None is the colours, or episodes from files."""
    task: Mapping[str, Any] | None = run.get("design", {}).get("task")
    return task


def as_numbers(labels: Sequence[str]) -> dict[str, float] | None:
    """The values of a sweep's cells, if all are numbers."""
    try:
        values = {label: float(label) for label in labels}
    except ValueError:
        return None
    return values if all(map(isfinite, values.values())) else None
