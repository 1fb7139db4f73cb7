"""The sampling defaults, which stand here and nowhere else."""

from typing import Self

from pydantic import Field, model_validator

from mlc_lab.base.settings import Settings
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.grammar.examples import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS

DEFAULT_VOCABULARY = Vocabulary(
    words=("dax", "lug", "wif", "zup", "fep", "blicket", "kiki", "tufa", "gazzer"),
    colours=("RED", "YELLOW", "GREEN", "BLUE", "PURPLE", "PINK"),
)
TRAINING_EPISODES = 100_000
VALIDATION_EPISODES = 200


class Parameters(Settings):
    """What a sampled episode looks like."""

    nsupport: int = Field(default=14, ge=0, le=1000, description="support pairs")
    nquery: int = Field(default=10, ge=1, le=1000, description="query pairs")
    nprims: int = Field(default=4, ge=1, description="primitives")
    nrules: int = Field(default=3, ge=0, description="operator rules")
    minlen_rules: int = Field(default=2, ge=1, description="fewest slots on a right side")
    maxlen_rules: int = Field(default=8, ge=2, le=64, description="most slots on a right side")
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

    @property
    def input_lengths(self) -> range:
        return range(self.minlen_input or self.minlen, (self.maxlen_input or self.maxlen) + 1)

    @property
    def output_lengths(self) -> range:
        return range(self.minlen_output or self.minlen, (self.maxlen_output or self.maxlen) + 1)

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        for side, lengths in (
            ("rules", range(self.minlen_rules, self.maxlen_rules + 1)),
            ("input", self.input_lengths),
            ("output", self.output_lengths),
        ):
            if not lengths:
                raise ValueError(
                    f"minlen_{side} comes to {lengths.start}, which is above maxlen_{side}, "
                    f"{lengths.stop - 1}. Lower the one or raise the other"
                )
        return self
