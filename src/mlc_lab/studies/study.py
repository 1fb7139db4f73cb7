"""What every kind of study is: a config of arms and seeds, and a way to run one of each."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field, NonNegativeInt

from mlc_lab.base.settings import Settings, unrecorded_default
from mlc_lab.evaluation.results import STUDY_RUNS

RUNS = STUDY_RUNS


class Published(Settings):
    """A figure quoted from a paper, to stand beside ours."""

    arm: str
    split: str
    metric: str
    value: float


class StudyConfig(Settings):
    """A kind of study adds its own keys, and says what an arm's settings are."""

    kind: str
    about: str = ""
    arms: dict[str, Any] = Field(min_length=1)
    baseline: str | None = None
    """The arm that the others are compared with."""
    baselines: dict[str, str] = unrecorded_default({})
    """For single arms, another to be compared with."""
    seeds: list[NonNegativeInt] = Field(default=[0, 1, 2], min_length=1)
    published: list[Published] = Field(default=[])
    notes: list[str] = Field(default=[])
    """What a reader of the results must know, such as the difference in scale from a paper."""
    quick: dict[str, Any] = Field(default={})
    """What `--quick` changes."""

    def when_quick(self) -> dict[str, Any]:
        return self.quick

    def resolved(self) -> Self:
        """With its arms as they are run, if its keys fit together."""
        return self


@dataclass(frozen=True)
class Request:
    """The flags of the same names."""

    out_dir: Path
    device: str = "auto"
    data: Path | None = None
    splits: Sequence[str] = ()
    train: Path | None = None
    test: Path | None = None
    init_from: str | None = None
    task: str | None = None


class Job(NamedTuple):
    task: str
    """Empty, unless the study runs every arm on several datasets."""
    arm: str
    seed: int

    @property
    def series(self) -> str:
        """What the seeds have in common."""
        return f"{self.task}/{self.arm}" if self.task else self.arm

    def __str__(self) -> str:
        return f"{self.series}/seed_{self.seed}"


class Measurement(NamedTuple):
    split: str
    metric: str
    value: float


DIVERGED = Measurement("training", "diverged", 1)


class Outcome(NamedTuple):
    measurements: Sequence[Measurement]
    steps: int
    seconds: float
    """Of training, by the clock, over all the times that the job was started."""
    cpu_seconds: float


class Mean(NamedTuple):
    """A row of the summary: one measurement of one arm, over the seeds. None is not known."""

    arm: str
    split: str
    metric: str
    seeds: int
    mean: float
    sd: float | None
    ci_low: float | None
    ci_high: float | None
    lead: float | None
    """Over the baseline arm, seed by seed."""
    lead_ci_low: float | None
    lead_ci_high: float | None
    published: float | None
    steps: int
    cpu_seconds: float
    baseline: str | None = None
    detectable_lead: float | None = None
    """The true lead that so many seeds, with this spread, would show four times in five."""


class Study(ABC):
    """Its constructor refuses all bad input, so that nothing fails after hours of training."""

    Config: ClassVar[type[StudyConfig]]
    flags: ClassVar[tuple[str, ...]] = ()
    """The fields of `Request` that it reads, besides `out_dir` and `device`."""

    def __init__(self, config: StudyConfig, request: Request) -> None:
        self.config, self.request = config, request

    def tasks(self) -> Sequence[str]:
        return [""]

    def identity(self, job: Job) -> Mapping[str, Any]:
        """As JSON, all that the job's outcome depends on, besides its seed."""
        own = self.config.model_dump(mode="json", exclude={*StudyConfig.model_fields} - {"arms"})
        return {**own, "arms": own["arms"][job.arm]}

    def folder_of(self, job: Job) -> Path:
        return self.request.out_dir / RUNS / str(job)

    @abstractmethod
    def run(self, job: Job) -> Outcome:
        """Train and measure. It keeps its state in its folder, and goes on from what is there."""

    @abstractmethod
    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        """Figures and further tables, by file name, once every job has run."""

    def forecast(self, pending: Sequence[Job]) -> str:
        """What else to know of the cost of these jobs, before they start."""
        return ""

    def notes_on(self, outcomes: Mapping[Job, Outcome]) -> list[str]:
        return []

    def is_headline(self, mean: Mean) -> bool:
        """Whether the printed summary shows this row."""
        return True

    def notes(self) -> list[str]:
        return list(self.config.notes)
