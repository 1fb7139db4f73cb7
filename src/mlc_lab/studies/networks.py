"""The study of networks: it chooses each arm's setting on a dev set, trains it, and measures it."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import file_hash
from mlc_lab.core.episodes import Episode
from mlc_lab.core.task import VALIDATION, Condition
from mlc_lab.evaluation.results import STUDY_RESULT, Result
from mlc_lab.evaluation.runner import Experiment, evaluate
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.loading import load_network
from mlc_lab.models.architecture import Architecture
from mlc_lab.models.checkpoints import read_checkpoint, with_weights
from mlc_lab.models.devices import choose_device
from mlc_lab.studies.study import (
    DIVERGED,
    Job,
    Mean,
    Measurement,
    Outcome,
    Study,
    StudyConfig,
    StudyRequest,
    digest,
    finish_runs,
    is_finished,
)
from mlc_lab.training import loop
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.loop import RunFiles
from mlc_lab.training.plan import Plan
from mlc_lab.training.trainer import DivergedError

# A study's training run, by the one loop.

CHECKPOINT = "net.pt"
ONE_STEP = TrainConfig(epochs=1, episodes_per_epoch=1, batch_size=1, held_out_episodes=1)
"""A recipe under which an arm's data are loaded, and so checked, at the least cost."""

_log = logging.getLogger(__name__)


def train_to_the_end(plan: Plan, folder: Path, device: torch.device) -> loop.TrainingOutcome:
    """Train a run to its end, resuming it if it was stopped."""
    files = RunFiles(folder / CHECKPOINT)
    outcome = loop.train(plan, files, device, resume=True, draws_curve=False)
    if outcome.signal_number:
        raise KeyboardInterrupt
    return outcome


def unless_diverged(name: str, run: Callable[[], Outcome]) -> Outcome:
    try:
        return run()
    except DivergedError as error:
        _log.warning("%s diverged at step %d.", name, error.step)
        return Outcome([DIVERGED], error.step, 0.0, 0.0)


def trained_network(plan: Plan, path: Path, device: torch.device) -> Architecture:
    return (
        with_weights(plan.architecture, plan.model, read_checkpoint(path), path).to(device).eval()
    )


class Setting(NamedTuple):
    """One point of an arm's grid. An arm without a grid has one, whose label is empty."""

    task: str
    arm: str
    label: str


class Trained(NamedTuple):
    """A run whose training has ended."""

    setting: Setting
    plan: Plan
    folder: Path
    checkpoint: Path
    device: torch.device
    log: Sequence[Mapping[str, float]] = ()

    def network(self) -> Architecture:
        return trained_network(self.plan, self.checkpoint, self.device)

    def write_result(
        self,
        label: str,
        tests: Mapping[Condition, Sequence[Episode]],
        also_scored: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> Result:
        """Write its answers as a result folder. `also_scored` changes the model config."""
        identity = {"sha256": file_hash(self.checkpoint)}
        specs = [
            load_network(
                f"{name}@{self.plan.seed}",
                self.checkpoint,
                identity | ({"answer_with": own} if own else {}),
                str(self.device),
                batch_size=None,
                architecture=self.plan.model_name,
            )
            for name, own in {label: {}, **(also_scored or {})}.items()
        ]
        groups = {replace(test, experiment=VALIDATION): own for test, own in tests.items()}
        records = {test: test.design.record() for test in groups if test.design}
        experiment = Experiment(groups, records=records, family=self.plan.family)
        return evaluate(specs, experiment, self.folder / STUDY_RESULT, overwrite=True)


# Choosing an arm's setting on a dev set, by runs that never see the tests.


def check_seeds_apart(seeds: Iterable[int], tuning_seeds: Iterable[int]) -> None:
    if shared := {*seeds} & {*tuning_seeds}:
        raise UserError(
            f"Seed {min(shared)} would both choose the settings and be reported, which "
            "flatters the choice. Change the seeds or tuning_seeds."
        )


@dataclass
class Tuning:
    task: str
    arm: str
    identities: Mapping[str, object]
    """All that each setting's runs depend on, by the setting's label."""
    seeds: Sequence[int]
    folder_of: Callable[[Job], Path]
    attempt: Callable[[Job, str], Outcome]
    """The function that trains a setting. Its first measurement decides, and others break ties."""

    def jobs(self, label: str) -> list[Job]:
        # Named by what they depend on, so that a wider grid finds the runs of a narrower.
        name = f"{self.arm}/tuning_{digest(self.identities[label])}"
        return [Job(self.task, name, seed) for seed in self.seeds]

    def runs_left(self, label: str) -> int:
        return sum(not is_finished(self.folder_of(job)) for job in self.jobs(label))

    @cached_property
    def scores(self) -> dict[str, tuple[float, ...]]:
        """Each setting's mean dev scores. A setting that diverged has none, and so ranks last."""
        labels = {job: label for label in self.identities for job in self.jobs(label)}
        done = finish_runs({self.folder_of(j): partial(self._try, j, labels[j]) for j in labels})

        def means(label: str) -> tuple[float, ...]:
            runs = [done[self.folder_of(job)].measurements for job in self.jobs(label)]
            if any(DIVERGED in run for run in runs):
                return ()
            return tuple(fmean(m.value for m in alike) for alike in zip(*runs, strict=True))

        return {label: means(label) for label in self.identities}

    @property
    def chosen(self) -> str:
        return max(self.scores, key=self.scores.__getitem__)

    def note(self) -> str:
        name, best = Job(self.task, self.arm, 0).series, self.scores[self.chosen]
        if not best:
            return f"Every setting of {name} diverged, so it takes the first. Lower its rates."
        is_tied = [*self.scores.values()].count(best) > 1
        tie = ", the first of several that tie" if is_tied else ""
        return f"The dev set chose {self.chosen} for {name}{tie}."

    def rows(self, *metrics: str) -> list[dict[str, object]]:
        return [
            {
                **({"split": self.task} if self.task else {}),
                "arm": self.arm,
                "settings": label,
                **{f"dev_{m}": round(own[i], 4) if own else None for i, m in enumerate(metrics)},
                "chosen": int(label == self.chosen),
                "diverged": int(not own),
            }
            for label, own in self.scores.items()
        ]

    def _try(self, job: Job, label: str) -> Outcome:
        _log.info("Tuning %s with %s, seed %d", job.series.rpartition("/")[0], label, job.seed)
        return unless_diverged(f"{self.arm} with {label}", partial(self.attempt, job, label))


# The study


class NetworkStudy(Study):
    """The base of the kinds `episodes`, `splits` and `transfer`: tune, train, then measure."""

    dev_metrics: tuple[str, ...] = ("accuracy",)
    """The names of a tuning run's measurements, in order."""

    def __init__(self, config: StudyConfig, request: StudyRequest) -> None:
        super().__init__(config, request)
        self.device = choose_device(request.device)
        self.tunings: dict[tuple[str, str], Tuning] = {}

    @abstractmethod
    def plan(self, setting: Setting, seed: int) -> Plan: ...

    @abstractmethod
    def measure(self, run: Trained) -> list[Measurement]: ...

    @abstractmethod
    def draw(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> dict[str, bytes]:
        """Make the figures and tables, if any run did not diverge."""

    def labels(self, task: str, arm: str) -> Iterable[str]:
        return [""]

    def is_only_its_parent(self, setting: Setting) -> bool:
        return False

    def tune(
        self,
        task: str,
        arm: str,
        identities: Mapping[str, object],
        seeds: Sequence[int],
        measure: Callable[[Trained], list[Measurement]],
    ) -> None:
        """Register an arm's grid. The tuning runs start when the arm's first run needs them."""

        def attempt(job: Job, label: str) -> Outcome:
            return self._perform(job, Setting(task, arm, label), measure)

        self.tunings[task, arm] = Tuning(task, arm, identities, seeds, self.folder_of, attempt)

    def run(self, job: Job) -> Outcome:
        tuning = self.tunings.get((job.task, job.arm))
        label = tuning.chosen if tuning else next(iter(self.labels(job.task, job.arm)))
        setting = Setting(job.task, job.arm, label)
        return unless_diverged(str(job), partial(self._perform, job, setting, self.measure))

    def forecast(self, pending: Sequence[Job]) -> str:
        tunings = self.tunings.values()
        left = sum(own.runs_left(label) for own in tunings for label in own.identities)
        return f"Before them, {left} more choose the settings. " if left else ""

    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        rows = [row for own in self.tunings.values() for row in own.rows(*self.dev_metrics)]
        means = [mean for mean in means if mean.metric != DIVERGED.metric]
        files = self.draw(outcomes, means) if means else {}
        return files | ({"tuning.csv": as_csv(rows)} if rows else {})

    def notes_on(self, outcomes: Mapping[Job, Outcome]) -> list[str]:
        return [tuning.note() for tuning in self.tunings.values()] + divergences(outcomes)

    def _perform(
        self, job: Job, setting: Setting, measure: Callable[[Trained], list[Measurement]]
    ) -> Outcome:
        plan, folder = self.plan(setting, job.seed), self.folder_of(job)
        run = Trained(setting, plan, folder, folder / CHECKPOINT, self.device)
        if plan.parent and self.is_only_its_parent(setting):
            return Outcome(measure(run._replace(checkpoint=plan.parent.path)), 0, 0.0, 0.0)
        done = train_to_the_end(plan, folder, self.device)
        found = measure(run._replace(log=done.records))
        return Outcome(found, done.steps, done.seconds, done.cpu_seconds)


def without_diverged(outcomes: Mapping[Job, Outcome]) -> dict[Job, Outcome]:
    return {job: own for job, own in outcomes.items() if DIVERGED not in own.measurements}


def divergences(outcomes: Mapping[Job, Outcome]) -> list[str]:
    lost = [
        f"{job.series} diverged with seed {job.seed}, at step {outcome.steps}."
        for job, outcome in outcomes.items()
        if DIVERGED in outcome.measurements
    ]
    return [*lost, "Leaving out the runs that diverged flatters their arms."] if lost else []
