"""A study's training runs, and the choice of an arm's setting on a dev set."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import file_hash
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import DEFAULT_BATCH_SIZE
from mlc_lab.core.task import VALIDATION, Condition
from mlc_lab.evaluation.results import STUDY_RESULT, Result
from mlc_lab.evaluation.runner import Experiment, evaluate
from mlc_lab.loading import load_network
from mlc_lab.models.architecture import Architecture
from mlc_lab.models.checkpoints import read_checkpoint, with_weights
from mlc_lab.studies.study import DIVERGED, Job, Outcome, digest, finish_runs, is_finished
from mlc_lab.training import loop
from mlc_lab.training.loop import RunFiles
from mlc_lab.training.plan import Plan
from mlc_lab.training.trainer import DivergedError

# A study's training run, by the one loop.

CHECKPOINT = "net.pt"

_log = logging.getLogger(__name__)


def train_to_the_end(plan: Plan, folder: Path, device: torch.device) -> loop.TrainingOutcome:
    """Train a run to its end, from where it stopped if it did."""
    outcome = loop.train(plan, RunFiles(folder / CHECKPOINT), device, resume=True)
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


def write_result(
    folder: Path,
    plan: Plan,
    label: str,
    tests: Mapping[Condition, Sequence[Episode]],
    device: torch.device,
    checkpoint: Path | None = None,
    also_scored: Mapping[str, Mapping[str, Any]] | None = None,
) -> Result:
    """A run's answers, as an ordinary result folder. `also_scored` changes the model config."""
    path, changes = checkpoint or folder / CHECKPOINT, {label: {}, **(also_scored or {})}
    identity = {"sha256": file_hash(path)}
    specs = [
        load_network(
            f"{name}@{plan.seed}",
            path,
            identity | ({"answer_with": own} if own else {}),
            str(device),
            DEFAULT_BATCH_SIZE,
            plan.model_name,
        )
        for name, own in changes.items()
    ]
    groups = {replace(test, experiment=VALIDATION): episodes for test, episodes in tests.items()}
    records = {test: test.design.record() for test in groups if test.design}
    experiment = Experiment(groups, records=records, family=plan.family)
    return evaluate(specs, experiment, folder / STUDY_RESULT, overwrite=True)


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
    """By each setting's label, all that its runs depend on."""
    seeds: Sequence[int]
    folder_of: Callable[[Job], Path]
    attempt: Callable[[Job, str], Outcome]
    """Trains a setting. Its first measurement decides, and later ones break ties."""

    def jobs(self, label: str) -> list[Job]:
        # Named by what they depend on, so that a wider grid finds the runs of a narrower.
        name = f"{self.arm}/tuning_{digest(self.identities[label])}"
        return [Job(self.task, name, seed) for seed in self.seeds]

    def runs_left(self, label: str) -> int:
        return sum(not is_finished(self.folder_of(job)) for job in self.jobs(label))

    @cached_property
    def scores(self) -> dict[str, tuple[float, ...]]:
        """Each setting's means over the seeds. One that diverged has none, and so ranks last."""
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
                **{"arm": self.arm, "settings": label},
                **{f"dev_{m}": round(own[i], 4) if own else None for i, m in enumerate(metrics)},
                **{"chosen": int(label == self.chosen), "diverged": int(not own)},
            }
            for label, own in self.scores.items()
        ]

    def _try(self, job: Job, label: str) -> Outcome:
        _log.info("Tuning %s with %s, seed %d", job.series.rpartition("/")[0], label, job.seed)
        return unless_diverged(f"{self.arm} with {label}", partial(self.attempt, job, label))
