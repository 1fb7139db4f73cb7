"""The sampling defaults, which stand here and nowhere else."""

from typing import Annotated, Any, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from mlc_lab.base.settings import Settings
from mlc_lab.core.episodes import (
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    MAX_SAMPLED_PAIRS,
    MAX_SAMPLED_RULES,
    MAX_SAMPLED_SLOTS,
    Vocabulary,
)
from mlc_lab.core.trees import Measures

DEFAULT_VOCABULARY = Vocabulary(
    words=("dax", "lug", "wif", "zup", "fep", "blicket", "kiki", "tufa", "gazzer"),
    colours=("RED", "YELLOW", "GREEN", "BLUE", "PURPLE", "PINK"),
)
TRAINING_EPISODES = 100_000
VALIDATION_EPISODES = 200


def _as_bounds(count: object) -> object:
    bounds = count if isinstance(count, list | tuple) else (count, count)
    if len(bounds) != 2 or any(type(end) is not int for end in bounds):
        raise ValueError("Give a whole number, or a range such as [1, 3]")
    if not 0 <= bounds[0] <= bounds[1]:
        raise ValueError("A count is 0 or more, and a range runs from low to high")
    return tuple(bounds)


Count: TypeAlias = Annotated[tuple[int, int], BeforeValidator(_as_bounds)]
"""Given as a number or an inclusive range, and kept as its two ends."""

PARSE_COUNTS = tuple(name for name in Measures._fields if name.endswith("_count"))
RULE_COUNTS = ("n_unary_rules", "n_binary_rules")
EPISODE_WIDE = (
    *("nsupport", "nquery", "min_nquery"),
    *("nprims", "nrules", *RULE_COUNTS, "minlen_rules", "maxlen_rules"),
)
"""The parameters that the support and the queries must share."""


def within(bounds: tuple[int, int] | None) -> range:
    return range(bounds[0], bounds[1] + 1) if bounds else range(MAX_INPUT_TOKENS + 1)


class Parameters(Settings):
    """What a sampled episode looks like."""

    nsupport: int = Field(default=14, ge=0, le=MAX_SAMPLED_PAIRS, description="support pairs")
    nquery: int = Field(default=10, ge=1, le=MAX_SAMPLED_PAIRS, description="query pairs")
    min_nquery: int | None = Field(
        default=None, ge=1, description="accept an episode with as few queries as this"
    )
    nprims: int = Field(default=4, ge=1, description="primitives")
    nrules: int = Field(default=3, ge=0, le=MAX_SAMPLED_RULES, description="operator rules")
    n_unary_rules: Count | None = Field(default=None, description="unary rules")
    n_binary_rules: Count | None = Field(default=None, description="binary rules")
    minlen_rules: int = Field(default=2, ge=1, description="fewest slots on a right side")
    maxlen_rules: int = Field(
        default=8, ge=2, le=MAX_SAMPLED_SLOTS, description="most slots on a right side"
    )
    minlen: int = Field(default=1, ge=1, description="fewest tokens in an input and an output")
    maxlen: int = Field(
        default=8, ge=1, le=MAX_INPUT_TOKENS, description="most tokens in an input and an output"
    )
    minlen_input: int | None = Field(default=None, ge=1, description="minlen for inputs")
    maxlen_input: int | None = Field(
        default=None, ge=1, le=MAX_INPUT_TOKENS, description="maxlen for inputs"
    )
    minlen_output: int | None = Field(default=None, ge=1, description="minlen for outputs")
    maxlen_output: int | None = Field(
        default=None, ge=1, le=MAX_OUTPUT_TOKENS, description="maxlen for outputs"
    )
    func_count: Count | None = Field(default=None, description="operator applications")
    concat_count: Count | None = Field(default=None, description="concatenations")
    distinct_func_count: Count | None = Field(default=None, description="different operators")
    distinct_unary_count: Count | None = Field(
        default=None, description="different unary operators"
    )
    distinct_binary_count: Count | None = Field(
        default=None, description="different binary operators"
    )
    min_nesting: int | None = Field(
        default=None, ge=0, description="fewest operators on the deepest path of a parse"
    )
    max_nesting: int | None = Field(
        default=None, ge=0, description="most operators on a path of a parse"
    )

    @property
    def input_lengths(self) -> range:
        return range(self.minlen_input or self.minlen, (self.maxlen_input or self.maxlen) + 1)

    @property
    def output_lengths(self) -> range:
        return range(self.minlen_output or self.minlen, (self.maxlen_output or self.maxlen) + 1)

    @property
    def nestings(self) -> range:
        deepest = MAX_INPUT_TOKENS if self.max_nesting is None else self.max_nesting
        return range(self.min_nesting or 0, deepest + 1)

    @property
    def unary_rule_counts(self) -> list[int]:
        unary, binary = within(self.n_unary_rules), within(self.n_binary_rules)
        return [n for n in range(self.nrules + 1) if n in unary and self.nrules - n in binary]

    @property
    def fewest_queries(self) -> int:
        return self.min_nquery or self.nquery

    @property
    def measure_ranges(self) -> dict[str, range]:
        """Give the allowed values of each constrained measure, by its name in `Measures`."""
        ranges = {name: within(count) for name in PARSE_COUNTS if (count := getattr(self, name))}
        if self.min_nesting or self.max_nesting is not None:
            ranges["nesting"] = self.nestings
        return ranges

    def admits_the_same_pairs_as(self, other: "Parameters") -> bool:
        one, another = (
            (p.input_lengths, p.output_lengths, p.measure_ranges) for p in (self, other)
        )
        return one == another

    def describe_pairs(self) -> str:
        """Put the limits on pairs into words, for a message.

        >>> Parameters(maxlen_input=2, func_count=1).describe_pairs()
        'inputs of 1 to 2 tokens, outputs of 1 to 8 tokens, func_count 1'
        """
        return ", ".join(
            [
                f"inputs of {describe_range(self.input_lengths)} tokens",
                f"outputs of {describe_range(self.output_lengths)} tokens",
                *(f"{name} {describe_range(r)}" for name, r in self.measure_ranges.items()),
            ]
        )

    @model_validator(mode="before")
    @classmethod
    def _count_the_rules(cls, values: Any) -> Any:
        if isinstance(values, dict) and "nrules" not in values:
            kinds = [values.get(name) for name in RULE_COUNTS]
            if all(type(count) is int and count >= 0 for count in kinds):
                return {**values, "nrules": sum(values[name] for name in RULE_COUNTS)}
        return values

    @model_validator(mode="after")
    def _ranges_are_not_empty(self) -> Self:
        for low, high, values in (
            ("minlen_rules", "maxlen_rules", range(self.minlen_rules, self.maxlen_rules + 1)),
            ("minlen_input", "maxlen_input", self.input_lengths),
            ("minlen_output", "maxlen_output", self.output_lengths),
            ("min_nesting", "max_nesting", self.nestings),
            ("min_nquery", "nquery", range(self.fewest_queries, self.nquery + 1)),
        ):
            if not values:
                raise ValueError(
                    f"{low} comes to {values.start}, which is above {high}, {values.stop - 1}. "
                    "Lower the one or raise the other"
                )
        if not self.unary_rule_counts:
            counts = ((name, getattr(self, name)) for name in RULE_COUNTS)
            given = (f"{name} {describe_range(within(count))}" for name, count in counts if count)
            raise ValueError(
                f"nrules {self.nrules} cannot be made up with {' and '.join(given)}. Change one"
            )
        return self


def describe_range(values: range) -> str:
    low, high = values[0], values[-1]
    if low == high:
        return str(low)
    return f"{low} or more" if high == MAX_INPUT_TOKENS else f"{low} to {high}"
