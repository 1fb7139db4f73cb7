"""The base of every kind of study: a config of arms and seeds, and a folder of their runs."""

import hashlib
import re
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias

from filelock import FileLock, Timeout
from pydantic import Field, JsonValue, NonNegativeInt

from mlc_lab.base import atomic, paths, store
from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.settings import (
    Settings,
    differences,
    merged,
    nested,
    read_config,
    validate,
)
from mlc_lab.base.store import as_first_recorded, own_code_hash
from mlc_lab.base.user_code import USER_CODE
from mlc_lab.core.episodes import Episode, Vocabulary
from mlc_lab.core.task import Condition
from mlc_lab.evaluation.results import STUDY_RECORD, STUDY_RUNS
from mlc_lab.experiments import Drawing
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.datasets import content_hash
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.mixtures import read_mixture

# A grid of settings, written as lists of values under dotted keys.

Grid: TypeAlias = dict[str, Annotated[list[JsonValue], Field(min_length=1)]]


def points(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Give every combination of the values as nested changes, by a label.

    >>> points({"train.epochs": [1, 2]})
    {'train.epochs=1': {'train': {'epochs': 1}}, 'train.epochs=2': {'train': {'epochs': 2}}}
    """
    return {
        label: merged(*(nested(key.split("."), value) for key, value in own.items()))
        for label, own in combinations(grid).items()
    }


def combinations(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Give every combination of the values, under their dotted keys, by a label."""
    found = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
    return {" ".join(f"{key}={value}" for key, value in own.items()): own for own in found}


# The study

FINISHED_PARENT = "finished"
"""The file that marks a parent's run as finished. It holds the hash of our code, or nothing."""


class Published(Settings):
    """A figure quoted from a paper, to stand beside ours."""

    arm: str
    split: str
    metric: str
    value: float


class StudyConfig(Settings):
    """The keys that all studies have. Each kind adds its own, and the type of an arm."""

    kind: str
    about: str = ""
    arms: dict[str, Any] = Field(min_length=1)
    baseline: str | None = None
    """The arm that the others are compared with."""
    baselines: dict[str, str] = Field(default={})
    """By an arm's name, the arm that it is compared with in place of `baseline`."""
    seeds: list[NonNegativeInt] = Field(default=[0, 1, 2], min_length=1)
    published: list[Published] = Field(default=[])
    notes: list[str] = Field(default=[])
    """What a reader of the results must know, such as the difference in scale from a paper."""
    quick: dict[str, Any] = Field(default={})
    """What `--quick` changes."""

    def when_quick(self) -> dict[str, Any]:
        return self.quick

    def resolved(self) -> Self:
        """Check that the keys fit together, and give the config with the arms that will run."""
        return self


@dataclass(frozen=True)
class StudyRequest:
    """The values of the `mlc-study` flags with these names."""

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
    """The name of the split, in a study on fixed splits. Otherwise it is empty."""
    arm: str
    seed: int

    @property
    def series(self) -> str:
        """The name that all seeds of this task and arm share, as in `mcd1/plain`."""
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
    """The wall-clock time of training, summed over all the times that the job was started."""
    cpu_seconds: float


def by_measure(outcomes: Mapping[Job, Outcome]) -> dict[tuple[str, str], dict[str, list[float]]]:
    """Gather the seeds' values by split and metric, and then by arm."""
    found: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for job, outcome in outcomes.items():
        for split, metric, value in outcome.measurements:
            found[split, metric][job.arm].append(value)
    return found


class Mean(NamedTuple):
    """A row of the summary: one measurement of one arm, over the seeds. None means unknown."""

    arm: str
    split: str
    metric: str
    seeds: int
    mean: float
    sd: float | None
    ci_low: float | None
    ci_high: float | None
    lead: float | None
    """The mean difference from the baseline arm, taken seed by seed."""
    lead_ci_low: float | None
    lead_ci_high: float | None
    published: float | None
    steps: int
    cpu_seconds: float
    baseline: str | None = None
    detectable_lead: float | None = None
    """The true lead that so many seeds, with this spread, would show four times in five."""


class Study(ABC):
    """A kind of study. Its constructor refuses all bad input, lest that fail after hours."""

    Config: ClassVar[type[StudyConfig]]
    flags: ClassVar[tuple[str, ...]] = ()
    """The fields of `StudyRequest` that it reads, besides `out_dir` and `device`."""

    def __init__(self, config: StudyConfig, request: StudyRequest) -> None:
        self.config, self.request = config, request

    def tasks(self) -> Sequence[str]:
        return [""]

    def identity(self, job: Job) -> Mapping[str, Any]:
        """Give as JSON all that the job's outcome depends on, besides its seed."""
        own = self.config.model_dump(mode="json", exclude={*StudyConfig.model_fields} - {"arms"})
        return {**own, "arms": own["arms"][job.arm]}

    def folder_of(self, job: Job) -> Path:
        return self.request.out_dir / STUDY_RUNS / str(job)

    @abstractmethod
    def run(self, job: Job) -> Outcome:
        """Train and measure one job, resuming from any state in its folder."""

    @abstractmethod
    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        """Make the figures and further tables, by file name, once every job has run."""

    def forecast(self, pending: Sequence[Job]) -> str:
        """Give a sentence on the cost of these jobs, which is logged before they start."""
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
    """The tests, written as the items of a mixture without weights."""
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


def hashes_of(tests: Mapping[Condition, Sequence[Episode]]) -> dict[str, str]:
    """Hash each test's episodes, by its label."""
    return {test.label: content_hash(group) for test, group in tests.items()}


# Study configs, built in or a user's, and the kind of study that each describes.

_FOLDER = "configs/studies"
# By name, since they import torch and `--list` should not wait for that.
_KINDS = {
    "episodes": "mlc_lab.studies.episodes:EpisodesStudy",
    "open_ended": "mlc_lab.studies.open_ended:OpenEndedStudy",
    "splits": "mlc_lab.studies.splits:SplitsStudy",
    "support": "mlc_lab.studies.support.study:SupportStudy",
    "transfer": "mlc_lab.studies.transfer:TransferStudy",
}


def built_in() -> dict[str, str]:
    """Give the `about` text of each built-in study, by its name."""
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


# A study's folder: its record, and the runs in it that still hold.

FORMAT_VERSION = 1
_OUTCOME = "outcome.json"
_CODE = "code_sha256"
_REMEDY = "Remove it, or choose another --out-dir."


def claim(folder: Path, record: Mapping[str, Any], *, overwrite: bool, resume: bool) -> None:
    """Write this study's record into the folder, and remove the runs that do not match it.

    Removing a finished run needs `overwrite`. Without `resume`, no earlier run matches.
    """
    files: list[str] = []
    with _guard(folder):
        if earlier := read_record(folder):
            outdated, files = dict(_outdated(folder, earlier, record)), earlier.get("files", [])
            if not resume and (runs := _runs_in(folder)):
                if not overwrite:
                    raise UserError(
                        f"{folder} holds runs of your own code. Give --resume if that has not "
                        "changed, or --overwrite to replace them."
                    )
                outdated = dict.fromkeys(runs, "")
            _remove(outdated, folder, overwrite)
            if outdated:
                store.remove(folder, files)
                files = []
        # Even --overwrite removes only what a study wrote.
        elif found := [n for n in (STUDY_RUNS, "runs.csv", "summary.csv") if (folder / n).exists()]:
            raise UserError(f"{folder} holds {found[0]}, but no study. Choose another --out-dir.")
        manifest = {"format_version": FORMAT_VERSION, **record, "files": files}
        atomic.write_text(folder / STUDY_RECORD, store.manifest_text(manifest))


def read_record(folder: Path) -> Mapping[str, Any]:
    """Give the record of the study that the folder holds, or an empty one."""
    if not (folder / STUDY_RECORD).is_file():
        return {}
    record = store.read_manifest(
        folder / STUDY_RECORD, FORMAT_VERSION, ["jobs", "versions"], _REMEDY
    )
    return {"begun_by": record["versions"]["mlc-lab"], **record}


def publish(folder: Path, record: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """Write the study's record, tables and figures, and remove those that it no longer makes."""
    with _guard(folder):
        check_still_claimed(folder, record["jobs"])
        earlier = read_record(folder)
        # Another command may have added arms meanwhile, and their runs need their record.
        manifest = {"format_version": FORMAT_VERSION, **record, "jobs": earlier["jobs"]}
        store.publish(folder / STUDY_RECORD, manifest, files, earlier.get("files", ()))


def check_still_claimed(folder: Path, jobs: Mapping[str, Any]) -> None:
    """Refuse to go on if the folder's record no longer has these settings for these series."""
    recorded = read_record(folder).get("jobs", {})
    for series, settings in jobs.items():
        if recorded.get(series) != settings:
            raise UserError(
                f"Another command has changed or dropped {series} in {folder} since this one "
                "began. Give each study its own --out-dir."
            )


def finish_runs(runs: Mapping[Path, Callable[[], Outcome]]) -> dict[Path, Outcome]:
    """Perform the unfinished runs that no other process holds, and then wait for the rest."""
    for waits in (False, True):
        for run, perform in runs.items():
            with suppress(Timeout), run_lock(run).acquire(blocking=waits):
                if not is_finished(run):
                    run.mkdir(exist_ok=True)
                    write_outcome(run, perform())
                    drop_resume_states(run)
    return {run: read_outcome(run) for run in runs}


def drop_resume_states(run: Path) -> None:
    """Delete a finished run's resume states, which are several times the size of its weights."""
    for state in run.rglob("*.state"):
        state.unlink()


def digest(settings: object) -> str:
    """Hash the settings of a run that several others build on, for its folder's name."""
    return hashlib.sha256(repr(as_first_recorded(settings)).encode()).hexdigest()[:12]


def run_lock(run: Path) -> FileLock:
    run.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(run.with_name(f".{run.name}.lock"))


def is_finished(run: Path) -> bool:
    return (run / _OUTCOME).exists()


def write_outcome(run: Path, outcome: Outcome) -> None:
    atomic.write_text(
        run / _OUTCOME, store.manifest_text({**outcome._asdict(), _CODE: own_code_hash()})
    )


def read_outcome(run: Path) -> Outcome:
    stored = store.read_manifest(run / _OUTCOME, None, Outcome._fields, _REMEDY)
    stored.pop(_CODE, None)
    return Outcome(**{**stored, "measurements": [Measurement(*m) for m in stored["measurements"]]})


def code_of(run: Path) -> str | None:
    """Give the hash of the code that finished a run. Release 1.0.0 kept none."""
    if (mark := run / FINISHED_PARENT).exists():
        return mark.read_text()
    code: str | None = store.read_manifest(run / _OUTCOME, None, (), _REMEDY).get(_CODE)
    return code


def notes_on_code(folder: Path, reported: Sequence[Path], code: str) -> Iterator[str]:
    """Say which finished runs are from other code. Hours of training are not dropped unasked."""
    finished = (r for r in _runs_in(folder) if is_finished(r) or (r / FINISHED_PARENT).exists())
    built_on = [run for run in finished if re.match(r"\.parent_|tuning_", run.parent.name)]
    for kind, runs in {"runs": reported, "parents and tuning runs": built_on}.items():
        if others := [run.relative_to(folder / STUDY_RUNS) for run in runs if code_of(run) != code]:
            yield (
                f"{len(others)} of the {len(runs)} {kind}, such as {others[0].as_posix()}, are "
                "reused from other code of mlc-lab. For numbers from this code alone, choose "
                "another --out-dir."
            )


def _runs_in(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / STUDY_RUNS).glob("**/seed_*") if path.is_dir())


def _outdated(
    folder: Path, earlier: Mapping[str, Any], now: Mapping[str, Any]
) -> Iterator[tuple[Path, str]]:
    """Yield each run that the new record changes or lacks, with the reason."""
    seeds = {f"seed_{seed}" for seed in now["config"]["seeds"]}
    for run in _runs_in(folder):
        series = run.parent.relative_to(folder / STUDY_RUNS).as_posix()
        if series not in earlier["jobs"]:
            continue
        if series not in now["jobs"]:
            yield run, f"it has {series}, which this one lacks"
            continue
        # Release 1.0.0 kept no such hash. Its runs get the note on other code instead.
        was = {USER_CODE: now["jobs"][series].get(USER_CODE), **earlier["jobs"][series]}
        was, own = as_first_recorded((was, now["jobs"][series]))
        if changes := differences(was, own, f"{series}: "):
            yield run, "; ".join(changes[:3])
        elif run.name not in seeds:
            yield run, f"it has {run.name.replace('_', ' ')}, which this one lacks"


def _remove(runs: Mapping[Path, str], folder: Path, overwrite: bool) -> None:
    for run, reason in runs.items():
        if is_finished(run) and not overwrite:
            raise UserError(
                f"{folder} holds another study: {reason}. Choose another --out-dir, or give "
                "--overwrite to replace the runs that differ."
            )
    for run in runs:
        try:
            with run_lock(run).acquire(blocking=False):
                shutil.rmtree(run)
        except Timeout:
            raise UserError(f"Another process is writing {run}. Wait for it to end.") from None


def _guard(folder: Path) -> FileLock:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out-dir a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / ".study.lock")
