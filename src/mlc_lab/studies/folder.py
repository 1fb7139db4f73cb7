"""A study's folder: its record, and the runs in it that still hold."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mlc_lab.base import atomic, store
from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import differences
from mlc_lab.base.store import as_first_recorded, own_code_hash
from mlc_lab.base.user_code import USER_CODE
from mlc_lab.evaluation.results import STUDY_RECORD
from mlc_lab.studies.study import RUNS, Measurement, Outcome

FORMAT_VERSION = 1
_RECORD, _OUTCOME = STUDY_RECORD, "outcome.json"
_CODE = "code_sha256"
_REMEDY = "Remove it, or choose another --out-dir."


def claim(folder: Path, record: Mapping[str, Any], *, overwrite: bool, resume: bool) -> None:
    """Remove the runs that are not this study's. For finished ones, that takes `overwrite`.

    Without `resume`, no run counts as this study's.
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
        elif found := [n for n in (RUNS, "runs.csv", "summary.csv") if (folder / n).exists()]:
            raise UserError(f"{folder} holds {found[0]}, but no study. Choose another --out-dir.")
        manifest = {"format_version": FORMAT_VERSION, **record, "files": files}
        atomic.write_text(folder / _RECORD, store.manifest_text(manifest))


def read_record(folder: Path) -> Mapping[str, Any]:
    """Give the record of the study that the folder holds, or an empty one."""
    if not (folder / _RECORD).is_file():
        return {}
    record = store.read_manifest(folder / _RECORD, FORMAT_VERSION, ["jobs", "versions"], _REMEDY)
    return {"begun_by": record["versions"]["mlc-lab"], **record}


def publish(folder: Path, record: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    with _guard(folder):
        store.publish(folder / _RECORD, {"format_version": FORMAT_VERSION, **record}, files)


def finish_runs(runs: Mapping[Path, Callable[[], Outcome]]) -> dict[Path, Outcome]:
    """First those that no other process has taken, then waiting for the rest."""
    for waits in (False, True):
        for run, perform in runs.items():
            with suppress(Timeout), run_lock(run).acquire(blocking=waits):
                if not is_finished(run):
                    run.mkdir(exist_ok=True)
                    write_outcome(run, perform())
    return {run: read_outcome(run) for run in runs}


def digest(settings: object) -> str:
    """For the name of a run that several others build on."""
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
    """The hash of the code that finished a run. Release 1.0.0 kept none."""
    code: str | None = store.read_manifest(run / _OUTCOME, None, (), _REMEDY).get(_CODE)
    return code


def _runs_in(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / RUNS).glob("**/seed_*") if path.is_dir())


def _outdated(
    folder: Path, earlier: Mapping[str, Any], now: Mapping[str, Any]
) -> Iterator[tuple[Path, str]]:
    """Each such run, with the reason."""
    seeds = {f"seed_{seed}" for seed in now["config"]["seeds"]}
    for run in _runs_in(folder):
        series = run.parent.relative_to(folder / RUNS).as_posix()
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
