"""The kinds of experiment, their defaults, and the conditions behind each ability."""

from collections.abc import Mapping, Sequence
from enum import Enum
from math import isfinite
from types import MappingProxyType
from typing import Any, NamedTuple

from mlc_lab.core.task import (
    BATTERY,
    CONSISTENCY,
    DEEPER,
    HUMAN,
    IN_DISTRIBUTION,
    LONGER,
    MECHANISM,
    NEW_COMBINATION,
    NEW_ROLE,
    VALIDATION,
)

# The defaults that the commands and `mlc_lab.experiments` share.
#
# This file imports little, so that `--help` can read it at once.

EPISODES = 100
"""In each probe, each cell of a sweep, and each condition of an inspection."""
SUITE_EPISODES = 50
VARIANTS = 3
NAMINGS = 100
INSPECTED_QUERIES = 5
THRESHOLD = 0.9
FAILURES = 3
QUICK_EPISODES = 20
DETERMINED, ALL = "determined", "all"
"""The queries that a report's numbers can be on. The first is the default."""
STORED_DIGITS = 6
"""Of a share that is later printed as 12.3%. From four, one in twenty would round the wrong way."""


# The kinds of experiment that a result folder can hold.

QUICK = "quick"
"""A key of the design, in the results of the quick suite."""

_FROM_ANYWHERE = (
    "Episodes from a dataset, a file, a list or a task. Beside a network's score stands whether "
    "its training covered them."
)


class Kind(Enum):
    """A kind of experiment: its place in a report, its title, and what the page says of it."""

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
        """Tell the kind of a `run.json`. A sweep may have any name, so its design tells."""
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
    """Give the record of a run's task, or None for the colours and for episodes from files."""
    task: Mapping[str, Any] | None = run.get("design", {}).get("task")
    return task


def as_numbers(labels: Sequence[str]) -> dict[str, float] | None:
    """Give the values of a sweep's cells, or None unless all are numbers."""
    try:
        values = {label: float(label) for label in labels}
    except ValueError:
        return None
    return values if all(map(isfinite, values.values())) else None


# The conditions behind each ability of the profile. A change to them needs a new version.

VERSION = 2
PROFILE_VARIANTS = 2
"""Of each change. With more, fewer queries stay right under all."""


class Ability(NamedTuple):
    name: str
    about: str
    conditions: Mapping[str, Sequence[str]]
    """By experiment."""
    only: str = ""
    """A column of the predictions, if only the items for which it is 1 count."""
    control: Mapping[str, Sequence[str]] = MappingProxyType({})
    """Conditions of the same lengths without the ability. It fails only clearly below those."""


BENCHMARK = Ability(
    "Benchmark", "Held-out episodes like those of training", {VALIDATION: [VALIDATION]}
)
FAMILIAR_RULES = Ability(
    "Familiar rules",
    "Rules like those of training, on queries that only the right reading answers",
    {BATTERY: ["swap_span", "swap_token", "repeat_span", "sandwich_span", "swap_span_nested"]},
)
LENGTH = Ability(
    "Length",
    "Queries or answers of 10 to 24 tokens, where the benchmark has at most 8",
    {
        "length_x": ["10"],
        "length_y": ["10"],
        "length_x_long": ["12", "16", "24"],
        "length_y_long": ["12", "16", "24"],
    },
)
DEPTH = Ability(
    "Depth",
    "Nesting of 5 and 6, where the benchmark has at most 4. Such a query or its answer is long, so "
    "the control has the same lengths and no more nesting than the benchmark",
    {"nesting_deep": ["5", "6"]},
    control={"nesting_control": ["5", "6"]},
)
LONG_EXAMPLES = Ability(
    "Long examples",
    "Queries of the usual lengths, after a support whose inputs all have 12 words",
    {"support_length": ["12"]},
)
NEW_RULES = Ability(
    "New rules",
    "Shapes of rule that the benchmark never has",
    {
        BATTERY: [
            *("identity", "keep_left", "keep_right", "prefix_repeat"),
            *("postfix_swap", "rotate_three", "append_colour"),
        ]
    },
)
DISTANT_RULES = Ability(
    "Distant rules",
    "Shapes of rule that even the wide prior lacks: two operator words, or four arguments",
    {BATTERY: ["two_words", "reverse_four"]},
)
NEW_PRIMITIVES = Ability(
    "New primitives",
    "Words of several colours, synonyms, and words that are never shown alone",
    {
        BATTERY: [
            *("synonyms", "prim_w2", "prim_w3"),
            *("holdout_prim_w1", "holdout_prim_w2", "holdout_prim_w3"),
        ]
    },
)
UNDER_CHANGES = Ability(
    "Consistency",
    "Queries that are right, and stay so under every change that should not matter",
    {CONSISTENCY: ["rename", "reorder", "substitute", "localism", "synonym", "remove", "resample"]},
)
ABILITIES = (
    *(BENCHMARK, FAMILIAR_RULES, LENGTH, DEPTH, LONG_EXAMPLES),
    *(NEW_RULES, DISTANT_RULES, NEW_PRIMITIVES, UNDER_CHANGES),
)


_TEST_SET = {VALIDATION: [VALIDATION]}
OF_A_SPLIT = (
    Ability(
        "In distribution",
        "Pairs like those of training that the learner did not train on, where that is known",
        {BATTERY: [IN_DISTRIBUTION]},
    ),
    Ability(BENCHMARK.name, "The whole test set", _TEST_SET),
    Ability(LENGTH.name, "An input or an output longer than any in training", _TEST_SET, LONGER),
    Ability(DEPTH.name, "A tree deeper than any in training", _TEST_SET, DEEPER),
    Ability(
        "New combinations",
        "A parent and a child that never met in training, within training's sizes",
        _TEST_SET,
        NEW_COMBINATION,
    ),
    Ability(
        "Words in new roles",
        "A word in a place that it never had in training, within training's sizes",
        _TEST_SET,
        NEW_ROLE,
    ),
    Ability(
        UNDER_CHANGES.name,
        "Items that are right, stay so when two interchangeable words are swapped, and whose "
        "parts are right when asked alone",
        {CONSISTENCY: ["substitute", "localism"]},
    ),
)


def is_of_split(run: Mapping[str, Any]) -> bool:
    return "train_sha256" in (task_of(run) or ())


def conditions_in(experiment: str) -> list[str]:
    tests = (own for ability in ABILITIES for own in (ability.conditions, ability.control))
    return [label for own in tests for label in own.get(experiment, ())]
