"""The choices that hold for all the probes or cells of one command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.settings import validate
from mlc_lab.core.conditions import Condition, Sample
from mlc_lab.core.limits import check_count
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.tasks.colours.designs.option_merging import Options
from mlc_lab.tasks.colours.designs.sampling import (
    Sampling,
    sample_conditions,
)
from mlc_lab.tasks.colours.samplers.exclusion import Exclusion, Strictness
from mlc_lab.tasks.colours.training_grammars import TrainingGrammars
from mlc_lab.tasks.files.datasets import BENCHMARK


@dataclass(frozen=True)
class Drawing:
    """How the episodes of probes and sweeps are drawn: the flags of the same names."""

    sampler: Literal["fast", "original"] = "fast"
    exclude: Strictness = "exact"
    training_data: Sequence[str | Path] = (BENCHMARK,)
    overrides: Mapping[str, Any] | None = None
    """The last layer of options, as in `{"query": {"nquery": 4}, "decoder_cap": 20}`."""

    def __post_init__(self) -> None:
        choices = {"sampler": ("fast", "original"), "exclude": ("exact", "structure", "none")}
        for key, known in choices.items():
            if (value := getattr(self, key)) not in known:
                raise UserError(f"{key} is {value!r}. {suggest(value, known)}")
        if isinstance(self.training_data, str | Path):
            object.__setattr__(self, "training_data", [self.training_data])
        if not self.training_data and self.exclude != "none":
            raise UserError("training_data is empty. Name a dataset, or set exclude to 'none'.")

    @property
    def layers(self) -> list[Options]:
        return [validate(Options, self.overrides or {}, "The overrides")]

    @cached_property
    def training(self) -> TrainingGrammars:
        return TrainingGrammars.of(self.training_data)

    def sample(
        self, conditions: Sequence[Condition], episodes: int, seed: int, vocabulary: Vocabulary
    ) -> dict[Condition, Sample]:
        check_count("episodes", episodes)
        excluded: Exclusion | tuple[()] = ()
        if self.exclude != "none":
            excluded = self.training.exclusion(self.exclude, vocabulary)
        return sample_conditions(
            conditions, episodes, Sampling(seed, self.sampler, vocabulary, excluded)
        )
