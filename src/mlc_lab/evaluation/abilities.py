"""The conditions behind each ability of the profile. A change to them needs a new version."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlc_lab.core.conditions import BATTERY, CONSISTENCY, VALIDATION

VERSION = 1
VARIANTS = 2
"""Of each change. With more, fewer queries stay right under all."""


class Ability(NamedTuple):
    name: str
    about: str
    conditions: Mapping[str, Sequence[str]]
    """By experiment."""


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
    "Nesting of 5 and 6, where the benchmark has at most 4; the query or its answer is then long",
    {"nesting_deep": ["5", "6"]},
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
ABILITIES = (BENCHMARK, FAMILIAR_RULES, LENGTH, DEPTH, NEW_RULES, NEW_PRIMITIVES, UNDER_CHANGES)


def conditions_in(experiment: str) -> list[str]:
    return [label for ability in ABILITIES for label in ability.conditions.get(experiment, ())]
