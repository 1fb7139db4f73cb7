"""Choosing an arm's setting on a dev set, by runs that never see the tests."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

from mlc_lab.base.errors import UserError
from mlc_lab.studies.folder import digest, finish_runs, is_finished
from mlc_lab.studies.study import DIVERGED, Job, Outcome
from mlc_lab.studies.training import unless_diverged

_log = logging.getLogger(__name__)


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
        tie = ", the first of several that tie" * ([*self.scores.values()].count(best) > 1)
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
