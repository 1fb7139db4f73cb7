"""Running a study's jobs into a folder, from where an earlier start stopped."""

import json
import logging
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.provenance import check_format_version, package_versions
from mlc_lab.base.settings import differences
from mlc_lab.base.text import read_text
from mlc_lab.evidence.tables import as_csv
from mlc_lab.studies.kinds import read_study
from mlc_lab.studies.study import Job, Mean, Measurement, Outcome, Request, Study
from mlc_lab.studies.summary import run_rows, summarise

FORMAT_VERSION = 1
_RECORD, _OUTCOME = "study.json", "outcome.json"
_REMEDY = "Choose another --out-dir, or give --overwrite to replace it."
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
    command: Sequence[str] = (),
) -> Findings:
    """Several processes may be given the same study and folder, and then share its jobs."""
    kind, config = read_study(name, quick=quick, changes={"seeds": [*seeds]} if seeds else None)
    _check_flags(kind, request)
    config = config.model_copy(update={"arms": _chosen_arms(config.arms, arms)})
    study = kind(config, request)
    jobs = [
        Job(task, arm, seed)
        for task in study.tasks()
        for seed in dict.fromkeys(config.seeds)
        for arm in config.arms
    ]
    notes = ["--quick only shows that the study runs: its numbers mean nothing."] * quick
    record = {
        "format_version": FORMAT_VERSION,
        "command": list(command),
        "config": config.model_dump(mode="json", exclude={"quick"}),
        "notes": notes + study.notes(),
        "versions": package_versions(),
        "jobs": {job.series: study.identity(job) for job in jobs},
    }
    record = json.loads(json.dumps(record))
    with _guard(request.out_dir):
        _claim(request.out_dir, record, overwrite)
    outcomes = _run_jobs(study, jobs)
    means = summarise(outcomes, config)
    files = {
        "runs.csv": as_csv(run_rows(outcomes)),
        "summary.csv": as_csv([mean._asdict() for mean in means]),
        **study.files(outcomes, means),
    }
    with _guard(request.out_dir):
        for file, content in files.items():
            atomic.write_bytes(request.out_dir / file, content)
        _write_json(request.out_dir / _RECORD, {**record, "files": sorted(files)})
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


def _guard(folder: Path) -> FileLock:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out-dir a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / ".study.lock")


def _claim(folder: Path, record: Mapping[str, Any], overwrite: bool) -> None:
    """Refuse a folder that holds anything but this study, perhaps with fewer arms or seeds."""
    if not (folder / _RECORD).exists():
        # Even --overwrite removes only what a study wrote.
        for name in ("runs", "runs.csv", "summary.csv"):
            if (folder / name).exists():
                raise UserError(f"{folder} holds {name}, but no study. Choose another --out-dir.")
        earlier: dict[str, Any] = {}
    else:
        earlier = _read_json(folder / _RECORD)
        check_format_version(earlier.get("format_version"), FORMAT_VERSION, folder / _RECORD)
    if earlier and overwrite:
        shutil.rmtree(folder / "runs", ignore_errors=True)
        for name in earlier.pop("files", ()):
            (folder / Path(name).name).unlink(missing_ok=True)
    elif earlier and (conflicts := _conflicts(earlier, record)):
        raise UserError(f"{folder} holds another study: {'; '.join(conflicts[:3])}. {_REMEDY}")
    _write_json(folder / _RECORD, {**record, "files": earlier.get("files", [])})


def _conflicts(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    dropped = [name for name in earlier["jobs"] if name not in now["jobs"]]
    dropped += [f"seed {s}" for s in earlier["config"]["seeds"] if s not in now["config"]["seeds"]]
    if dropped:
        return [f"it has {name}, which this one lacks" for name in dropped]
    return differences(earlier["jobs"], {name: now["jobs"][name] for name in earlier["jobs"]})


def _run_jobs(study: Study, jobs: Sequence[Job]) -> dict[Job, Outcome]:
    # First those that no other process has taken, then waiting for the rest.
    for waits in (False, True):
        for number, job in enumerate(jobs, start=1):
            folder = study.folder_of(job)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with FileLock(folder / ".job.lock").acquire(blocking=waits):
                    if not (folder / _OUTCOME).exists():
                        _log.info("Run %d of %d: %s", number, len(jobs), job)
                        _write_json(folder / _OUTCOME, study.run(job)._asdict())
            except Timeout:
                continue
    return {job: _read_outcome(study.folder_of(job) / _OUTCOME) for job in jobs}


def _read_outcome(path: Path) -> Outcome:
    stored = _read_json(path)
    return Outcome(**{**stored, "measurements": [Measurement(*m) for m in stored["measurements"]]})


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged. Remove it, or choose another --out-dir.") from None


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    atomic.write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")
