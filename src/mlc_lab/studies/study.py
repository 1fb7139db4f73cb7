"""What every kind of study is: a config of arms and seeds, and a way to run one of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias

from pydantic import Field, JsonValue, NonNegativeInt

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.settings import (
    Settings,
    merged,
    nested,
    read_config,
    validate,
)
from mlc_lab.core.episodes import Episode, Vocabulary
from mlc_lab.core.task import Condition
from mlc_lab.evaluation.results import STUDY_RUNS
from mlc_lab.experiments import Drawing
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.files.datasets import BENCHMARK
from mlc_lab.tasks.mixtures.items import read_mixture

# A grid of settings, written as lists of values under dotted keys.

Grid: TypeAlias = dict[str, Annotated[list[JsonValue], Field(min_length=1)]]


def points(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Every combination of the values, as nested changes, by a label.

    >>> points({"train.epochs": [1, 2]})
    {'train.epochs=1': {'train': {'epochs': 1}}, 'train.epochs=2': {'train': {'epochs': 2}}}
    """
    return {
        label: merged(*(nested(key.split("."), value) for key, value in own.items()))
        for label, own in combinations(grid).items()
    }


def combinations(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Every combination of the values, under the keys as they are written, by a label."""
    found = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
    return {" ".join(f"{key}={value}" for key, value in own.items()): own for own in found}


# The study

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
    baselines: dict[str, str] = Field(default={})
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
class StudyRequest:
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
    """The fields of `StudyRequest` that it reads, besides `out_dir` and `device`."""

    def __init__(self, config: StudyConfig, request: StudyRequest) -> None:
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


# The tests of a study whose networks answer sampled episodes.

_TEST_SEED = 0


class TestedOnEpisodes(StudyConfig):
    tests: list[dict[str, Any]] = Field(min_length=1)
    """Written as the items of a mixture, without weights."""
    episodes: int = Field(default=100, ge=1)
    training_data: list[str] = Field(default=[BENCHMARK])
    """The tests leave out the grammars of these datasets."""
    task: str | None = None

    def drawing(self, family: Family) -> Drawing:
        if not family.benchmark:
            return Drawing()
        datasets = self.training_data
        return Drawing(training_data=datasets) if datasets else Drawing(exclude="none")


def sample_tests(
    config: TestedOnEpisodes, vocabulary: Vocabulary, family: Family = COLOURS, stream: str = ""
) -> dict[Condition, list[Episode]]:
    with naming("The tests"):
        items = read_mixture([{"weight": 1, **test} for test in config.tests], family)
        if any(item.data_dir for item in items):
            raise UserError("A test is sampled, and cannot be a data_dir. Use mlc-score.")
    conditions = [Condition(stream or config.kind, item.name, item.design) for item in items]
    samples = family.draw(
        conditions, config.episodes, _TEST_SEED, config.drawing(family), vocabulary
    )
    return {condition: sample.episodes for condition, sample in samples.items()}


# Study configs, built in or a user's, and the kind of study that each describes.

_FOLDER = "configs/studies"
# By name, since they import torch and `--list` should not wait for that.
_KINDS = {
    "episodes": "mlc_lab.studies.episodes.study:EpisodesStudy",
    "open_ended": "mlc_lab.studies.open_ended:OpenEndedStudy",
    "splits": "mlc_lab.studies.splits.study:SplitsStudy",
    "support": "mlc_lab.studies.support.study:SupportStudy",
    "transfer": "mlc_lab.studies.transfer:TransferStudy",
}


def built_in() -> dict[str, str]:
    """What each is about, by name."""
    files = sorted((paths.shipped_root() / _FOLDER).glob("*.json"))
    return {file.stem: read_config(file).get("about", "") for file in files}


def read_study(
    name: str | Path, *, quick: bool = False, changes: Mapping[str, Any] | None = None
) -> tuple[type[Study], StudyConfig]:
    path = _find(name)
    source, values = paths.portable(path), read_config(path)
    kind = str(values.get("kind"))
    if kind not in _KINDS:
        raise UserError(f"{source}: 'kind' is {values.get('kind')!r}. {suggest(kind, _KINDS)}")
    study: type[Study] = resolve_name(_KINDS[kind])
    config = validate(study.Config, values, source)
    if quick and not config.when_quick():
        raise UserError(f"{source} has no 'quick' settings. Add them, or drop --quick.")
    # Beside a smoke run's numbers, published ones and notes on scale would only mislead.
    smaller = {"published": [], "notes": [], **config.when_quick()} if quick else {}
    values = merged(values, smaller, changes or {})
    config = validate(study.Config, values, source)
    with naming(source):
        config = config.resolved()
    named = {"baseline": [config.baseline], "baselines": chain(*config.baselines.items())}
    for key, arms in named.items():
        for arm in arms:
            if arm is not None and arm not in config.arms:
                raise UserError(
                    f"{source}: {key!r} has {arm!r}, which is no arm. {suggest(arm, config.arms)}"
                )
    return study, config


def _find(name: str | Path) -> Path:
    # Files only: a folder of results may well have its study's name.
    for candidate in (name, f"{name}.json"):
        if (path := paths.find(candidate, _FOLDER)) and path.is_file():
            return path
    raise UserError(f"There is no study or config file {name}. {suggest(str(name), built_in())}")
