"""The training config and the dataset config. docs/reference/training.md explains each key."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, model_validator

from mlc_lab.base import paths
from mlc_lab.base.settings import Settings
from mlc_lab.core.episodes import MAX_EPISODES, MAX_TRAINING_BATCH
from mlc_lab.tasks.colours.benchmark import BENCHMARK

SUPERVISED = "supervised"
_Beta = Annotated[float, Field(ge=0, lt=1)]


class DatasetConfig(Settings):
    data_dir: str = Field(default=BENCHMARK, min_length=1)
    condition: Literal["algebraic", "algebraic_noise", "algebraic+biases", "retrieve"] = "algebraic"
    mixture: list[Any] | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.mixture is not None and "data_dir" in self.model_fields_set:
            raise ValueError("Give data_dir or mixture. A dataset can be an item of the mixture")
        return self

    def record(self) -> dict[str, Any]:
        """Describe the data for a checkpoint, whose `distribution` holds a mixture's items."""
        name = "mixture" if self.mixture else paths.portable(self.data_dir)
        return {"data_dir": name, "condition": self.condition}


class GRPOConfig(Settings):
    reward: Literal["binary", "composite"] = "binary"
    group_size: int = Field(default=8, ge=2, le=256)
    clip: float = Field(default=0.2, gt=0, lt=1)
    kl_weight: float = Field(default=0.02, ge=0)
    steps_per_policy: int = Field(default=4, ge=1)
    """The steps between renewals of the sampling policy. At 1, nothing is ever clipped."""


class TrainConfig(Settings):
    epochs: int = Field(default=10, ge=1)
    episodes_per_epoch: int = Field(default=10_000, ge=1)
    batch_size: int = Field(default=16, ge=1, le=MAX_TRAINING_BATCH)
    checkpoint: Literal["best", "last"] = "best"
    held_out_episodes: int = Field(default=200, ge=1, le=MAX_EPISODES)

    optimizer: Literal["muon", "adamw", "adam"] = "muon"
    learning_rate: float = Field(default=2e-3, gt=0)
    muon_learning_rate: float = Field(default=2e-3, gt=0)
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    weight_decay: float = Field(default=0.01, ge=0)
    clip_norm: float | None = Field(default=1.0, gt=0)

    schedule: Literal["linear", "square_root", "step"] = "linear"
    warmup_episodes: int = Field(default=800, ge=0)
    flat_fraction: float = Field(default=0.4, ge=0, le=1)
    final_rate_fraction: float = Field(default=0.0, ge=0, le=1)

    share_support: bool = True
    plant_heads: bool = True
    carry_tokens: bool = True
    curriculum_episodes: int = Field(default=10_000, ge=0)
    drill_share: float = Field(default=0.0, ge=0, le=1)
    drill_episodes: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    sort_by_length: bool = True
    use_dropout: bool = False
    rename: bool = True
    recut: bool = True
    support_as_queries: bool = False
    extra_queries: int = Field(default=0, ge=0, le=1000)
    average_steps: int = Field(default=100, ge=1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    grpo: GRPOConfig | None = None
    small_support_share: float = Field(default=0, ge=0, le=1)
    objective: str = Field(default=SUPERVISED, exclude_if=lambda name: name in (SUPERVISED, "grpo"))
    objective_options: dict[str, JsonValue] = Field(default={})
    free_steps: int = Field(default=0, ge=0, le=1000)
    lookups: bool | None = None
    rule_levels: bool = False
    drill_unary: bool = False
    length_groups: int = Field(default=1, ge=1, le=3)
    compile: bool = False

    @model_validator(mode="before")
    @classmethod
    def _grpo_is_named_either_way(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        if values.get("objective") == "grpo":
            return {**values, "grpo": values.get("grpo") or {}}
        if values.get("grpo") is not None and "objective" in values:
            raise ValueError(f"grpo holds settings, but the objective is {values['objective']}")
        return values

    @model_validator(mode="after")
    def _has_no_unread_options(self) -> Self:
        if self.objective_options and self.objective_name in (SUPERVISED, "grpo"):
            raise ValueError(f"The objective {self.objective_name} takes no objective_options")
        return self

    @model_validator(mode="before")
    @classmethod
    def _adam_decays_only_if_asked(cls, values: Any) -> Any:
        """Adam's decay is an L2 penalty, which at AdamW's usual size can undo the learning."""
        is_adam = isinstance(values, Mapping) and values.get("optimizer") == "adam"
        return {"weight_decay": 0.0, **values} if is_adam else values

    @model_validator(mode="after")
    def _samples_without_dropout(self) -> Self:
        if self.grpo and self.use_dropout:
            raise ValueError("GRPO samples with dropout off. Set use_dropout to false")
        return self

    @model_validator(mode="after")
    def _has_groups_only_for_the_next_token(self) -> Self:
        if self.length_groups > 1 and self.objective_name not in (SUPERVISED, "maml"):
            raise ValueError(f"The objective {self.objective_name} needs length_groups of 1")
        return self

    @property
    def objective_name(self) -> str:
        return "grpo" if self.grpo else self.objective

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.episodes_per_epoch / self.batch_size)

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def drill_share_at(self, episode: int) -> float:
        """Give the share of drills: full over the first half of `drill_episodes`, then falling.

        >>> config = TrainConfig(drill_share=0.8, drill_episodes=(10, 50))
        >>> [config.drill_share_at(episode) for episode in (9, 10, 30, 40, 50)]
        [0.0, 0.8, 0.8, 0.4, 0.0]
        """
        first, end = self.drill_episodes
        if not first <= episode < end:
            return 0.0
        return self.drill_share * min(1, 2 * (end - episode) / (end - first))

    def rate_factor(self, step: int) -> float:
        """Give the share of the full learning rate at a step, counted from 0.

        >>> config = TrainConfig(epochs=1, episodes_per_epoch=10, batch_size=1, warmup_episodes=2)
        >>> [round(config.rate_factor(step), 2) for step in (0, 1, 4, 7)]
        [0.5, 1.0, 1.0, 0.5]
        """
        warmth = min(1.0, (step + 1) * self.batch_size / max(1, self.warmup_episodes))
        progress = min(step, self.total_steps - 1) / self.total_steps
        if progress < self.flat_fraction:
            return warmth
        fallen = (progress - self.flat_fraction) / (1 - self.flat_fraction)
        shares = {"linear": fallen, "square_root": 1 - math.sqrt(1 - fallen), "step": 1}
        drop = (1 - self.final_rate_fraction) * shares[self.schedule]
        return warmth * (1 - drop)
