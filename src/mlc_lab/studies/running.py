"""Running a study's jobs into a folder, from where an earlier start stopped."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.provenance import own_code_hash, package_versions
from mlc_lab.base.user_code import USER_CODE, names_a_class
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.studies import folder, launching
from mlc_lab.studies.kinds import as_begun, read_study
from mlc_lab.studies.study import Job, Mean, Outcome, Request, Study
from mlc_lab.studies.summary import run_rows, summarise

_log = logging.getLogger(__name__)


class Findings(NamedTuple):
    headlines: list[Mean]
    notes: list[str]


def run_study(
    name: str | Path,
    request: Request,
    *,
    arms: Sequence[str] = (),
    seeds: Sequence[int] = (),
    quick: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    command: Sequence[str] = (),
    launch: launching.Launch | None = None,
) -> Findings:
    """Several processes may be given the same study and folder, and then share its jobs."""
    if earlier := as_begun(name, folder.recorded_config(request.out_dir)):
        _log.warning(
            "%s was begun with release 1.0's settings of %s, and keeps them. For today's, choose "
            "another --out-dir.",
            *(request.out_dir, earlier.stem),
        )
    changes = {"seeds": [*seeds]} if seeds else None
    kind, config = read_study(earlier or name, quick=quick, changes=changes)
    _check_flags(kind, request)
    config = config.model_copy(update={"arms": _chosen_arms(config.arms, arms)})
    launch = launch or launching.Launch()
    launching.check(launch)
    study = kind(config, request)
    jobs = [
        Job(task, arm, seed)
        for task in study.tasks()
        for seed in dict.fromkeys(config.seeds)
        for arm in config.arms
    ]
    notes = ["--quick only shows that the study runs: its numbers mean nothing."] * quick
    record = {
        "command": list(command),
        "config": config.model_dump(mode="json", exclude={"quick"}),
        "notes": notes + study.notes(),
        "versions": package_versions(),
        "jobs": {job.series: study.identity(job) for job in jobs},
    }
    record = json.loads(json.dumps(record))
    task = request.task or getattr(config, "task", None) or ""
    is_users = USER_CODE in json.dumps(record["jobs"]) or names_a_class(task)
    folder.claim(request.out_dir, record, overwrite=overwrite, resume=resume or not is_users)
    code = own_code_hash()  # Before the runs, as the files may be edited while they go on.
    if pending := [job for job in jobs if not folder.is_finished(study.folder_of(job))]:
        _log.info("%d of %d runs are to do. %s", len(pending), len(jobs), study.forecast(pending))
    launching.run_elsewhere(launching.Order(kind, config, request), pending, launch)
    outcomes = _run_jobs(study, jobs)
    record["notes"] += study.notes_on(outcomes)
    if others := [str(job) for job in jobs if folder.code_of(study.folder_of(job)) != code]:
        # Hours of training are not thrown away unasked.
        record["notes"].append(
            f"{len(others)} of the {len(jobs)} runs, such as {others[0]}, are reused from other "
            "code of mlc-lab. For numbers from this code alone, choose another --out-dir."
        )
    means = summarise(outcomes, config)
    files = {
        "runs.csv": as_csv(run_rows(outcomes)),
        "summary.csv": as_csv([mean._asdict() for mean in means]),
        **study.files(outcomes, means),
    }
    folder.publish(request.out_dir, record, files)
    return Findings(list(filter(study.is_headline, means)), record["notes"])


def _check_flags(kind: type[Study], request: Request) -> None:
    for field in fields(request):
        is_general = field.name in ("out_dir", "device")
        if not is_general and field.name not in kind.flags and getattr(request, field.name):
            raise UserError(f"--{field.name.replace('_', '-')} is not for this study. Drop it.")


def _chosen_arms(known: Mapping[str, Any], chosen: Sequence[str]) -> dict[str, Any]:
    for arm in chosen:
        if arm not in known:
            raise UserError(f"This study has no arm {arm!r}. {suggest(arm, known)}")
    for arm in known:
        # Each has a folder, and some file systems do not tell letter cases apart.
        if (
            not re.fullmatch(r"\w[\w.+-]{0,59}", arm)
            or sum(a.lower() == arm.lower() for a in known) > 1
        ):
            raise UserError(
                f"{arm!r} cannot name an arm. Give each its own name, of up to 60 letters, "
                "digits and the signs _ . + -"
            )
    return {arm: settings for arm, settings in known.items() if not chosen or arm in chosen}


def _run_jobs(study: Study, jobs: Sequence[Job]) -> dict[Job, Outcome]:
    def run(number: int, job: Job) -> Outcome:
        _log.info("Run %d of %d: %s", number, len(jobs), job)
        return study.run(job)

    runs = {study.folder_of(job): partial(run, n, job) for n, job in enumerate(jobs, start=1)}
    outcomes = folder.finish_runs(runs)
    return {job: outcomes[study.folder_of(job)] for job in jobs}
