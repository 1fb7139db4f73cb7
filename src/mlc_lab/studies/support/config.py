"""The config of the support study. docs/reference/support-conditions.md explains each key."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mlc_lab.base.settings import Settings
from mlc_lab.studies.study import StudyConfig
from mlc_lab.studies.support.sprites import FRONT_ANCHORS

_MAX_GIB = 8


class Arm(Settings):
    model: Literal["compositional", "monolithic"]
    support: Literal["random", "orthogonal", "diagonal", "gap", "occluded"]
    delta: float | None = Field(default=None, ge=0.001)
    gap: tuple[float, float] | None = None
    front_anchors: Literal[1, 2] | None = None

    @model_validator(mode="after")
    def _has_the_keys_of_its_support(self) -> Self:
        for key, support in (("delta", "diagonal"), ("gap", "gap"), ("front_anchors", "occluded")):
            if getattr(self, key) is None and self.support == support:
                raise ValueError(f"The support {support!r} needs the key {key!r}")
            if getattr(self, key) is not None and self.support != support:
                raise ValueError(f"The key {key!r} is only for the support {support!r}")
        if self.gap and not 0 <= self.gap[0] < self.gap[1] <= 1:
            raise ValueError("'gap' must be a part of the range from 0 to 1, as [0.3, 0.7]")
        for x, *_ in FRONT_ANCHORS:
            if self.gap and self.gap[0] < x < self.gap[1]:
                raise ValueError(f"'gap' holds the front anchor at x = {x}. Move it off that")
        return self


class Checks(Settings):
    distance: float = Field(default=0.175, ge=0)
    singular_value: float = Field(default=1e-6, ge=0)
    values: int = Field(default=32, ge=1)
    resolution: int = Field(default=16, ge=4, le=48)


class SupportConfig(StudyConfig):
    arms: dict[str, Arm] = Field(min_length=1)
    resolution: int = Field(default=16, ge=4, le=128)
    training_points: int = Field(default=100_000, ge=10)
    test_points: int = Field(default=20_000, ge=10)
    width: int = Field(default=128, ge=1, le=4096)
    layers: int = Field(default=3, ge=1, le=32)
    steps: int = Field(default=6000, ge=1)
    batch_size: int = Field(default=128, ge=1, le=8192)
    learning_rate: float = Field(default=0.01, gt=0)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    checks: Checks = Checks()

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        gib = (self.training_points + self.test_points) * 3 * self.resolution**2 * 4 / 2**30
        if gib > _MAX_GIB:
            raise ValueError(
                f"The images would take {gib:.1f} GiB, and the limit is {_MAX_GIB}. "
                "Lower 'resolution', 'training_points' or 'test_points'"
            )
        return self
