"""Running a study's jobs, here or elsewhere, and summarising them over seeds."""

import json
import logging
import os
import re
import signal
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from scipy import optimize, stats

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.settings import validate
from mlc_lab.base.store import own_code_hash, package_versions
from mlc_lab.base.user_code import USER_CODE, names_a_class
from mlc_lab.base.workers import worker_pool
from mlc_lab.evaluation.kinds import STORED_DIGITS
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.experiments.standard import start_worker, with_messages
from mlc_lab.studies.study import (
    DIVERGED,
    Job,
    Mean,
    Outcome,
    Study,
    StudyConfig,
    StudyRequest,
    built_in,
    check_still_claimed,
    claim,
    finish_runs,
    is_finished,
    notes_on_code,
    publish,
    read_record,
    read_study,
)
from mlc_lab.training.trainer import tune_process

# A study's runs side by side: in processes on this machine, or as the jobs of a Slurm cluster.

_DAY_IN_MINUTES = 24 * 60
# One for the trainer, and four for the workers that prepare a GPU's batches.
_CPUS_PER_JOB = 5
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """The values of `--jobs`, `--launcher` and `--launcher-set`."""

    jobs: int | None = None
    launcher: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


class Order(NamedTuple):
    """All that another process needs to build and run the same study."""

    kind: type[Study]
    config: StudyConfig
    request: StudyRequest
    claimed: Mapping[str, Any]
    """The settings of each series, as this command wrote them into the folder's record."""

    def study(self) -> Study:
        return self.kind(self.config, self.request)

    def on(self, device: str) -> "Order":
        return self._replace(request=replace(self.request, device=device))


def _check_launch(launch: Launch) -> None:
    """Refuse bad settings of the launcher before the study's folder is touched."""
    if launch.launcher:
        with TemporaryDirectory() as logs:
            _executor(launch, Path(logs))
    elif launch.settings:
        raise UserError("--launcher-set needs --launcher.")


def run_elsewhere(order: Order, pending: Sequence[Job], launch: Launch) -> None:
    """Hand the runs to a launcher or to several processes, if either was asked for."""
    if launch.launcher and pending:
        _submit(order, pending, launch)
    elif (count := min(launch.jobs or 1, len(pending))) > 1:
        _in_processes(order, pending, count)


def devices_for(count: int, device: str, gpus: int) -> list[str]:
    """Give each of so many workers a device, taking the GPUs in turn.

    >>> devices_for(3, "auto", gpus=2), devices_for(2, "cuda:1", gpus=2)
    (['cuda:0', 'cuda:1', 'cuda:0'], ['cuda:1', 'cuda:1'])
    """
    is_any_gpu = gpus and device in ("auto", "cuda")
    return [f"cuda:{number % gpus}" if is_any_gpu else device for number in range(count)]


def _in_processes(order: Order, pending: Sequence[Job], count: int) -> None:
    devices: SimpleQueue[str] = get_context("spawn").SimpleQueue()
    for device in devices_for(count, order.request.device, torch.cuda.device_count()):
        devices.put(device)
    start = partial(_set_up_worker, order, devices, max(1, torch.get_num_threads() // count))
    with worker_pool(count, start, "--jobs") as pool:
        futures = {pool.submit(with_messages, partial(_in_worker, job)): job for job in pending}
        for number, future in enumerate(as_completed(futures), start=1):
            for level, message in future.result()[1]:
                if level >= logging.WARNING:
                    _log.log(level, "%s: %s", futures[future], message)
            _log.info("%d of %d done: %s", number, len(pending), futures[future])


_worker_state: dict[str, Any] = {}
"""A worker's order, and its study once that is built."""


def _set_up_worker(order: Order, devices: "SimpleQueue[str]", threads: int) -> None:
    start_worker(threads)
    _worker_state["order"] = order.on(devices.get())


def _in_worker(job: Job) -> None:
    if "study" not in _worker_state:
        _worker_state["study"] = _worker_state["order"].study()
    _finish(_worker_state["study"], [job], _worker_state["order"].claimed)


def _finish(study: Study, jobs: Sequence[Job], claimed: Mapping[str, Any]) -> dict[Job, Outcome]:
    """Run the jobs that are not finished, and give the outcomes of all."""

    def run(number: int, job: Job) -> Outcome:
        check_still_claimed(study.request.out_dir, {job.series: claimed[job.series]})
        _log.info("Run %d of %d: %s", number, len(jobs), job)
        return study.run(job)

    runs = {study.folder_of(job): partial(run, n, job) for n, job in enumerate(jobs, start=1)}
    outcomes = finish_runs(runs)
    return {job: outcomes[study.folder_of(job)] for job in jobs}


def _executor(launch: Launch, logs: Path) -> Any:
    try:
        import submitit
    except ImportError:
        raise UserError("--launcher needs submitit: pip install 'mlc-lab[slurm]'.") from None
    try:
        executor = submitit.AutoExecutor(logs, cluster=launch.launcher)
        usual = {"timeout_min": _DAY_IN_MINUTES, "cpus_per_task": _CPUS_PER_JOB}
        executor.update_parameters(**usual | dict(launch.settings))
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UserError(f"--launcher {launch.launcher}: {error}") from None
    return executor


def _submit(order: Order, pending: Sequence[Job], launch: Launch) -> None:
    from submitit.core.utils import FailedJobError

    count = min(len(pending), launch.jobs or (len(pending) if launch.launcher == "slurm" else 1))
    shares = [pending[first::count] for first in range(count)]
    executor = _executor(launch, order.request.out_dir / "launcher")
    device, visible = order.request.device, None
    if launch.launcher == "local" and "gpus_per_node" not in launch.settings:
        visible = os.environ.get(
            _VISIBLE_GPUS, ",".join(map(str, range(torch.cuda.device_count())))
        )
    devices = devices_for(count, device, 0 if visible is None else torch.cuda.device_count())
    try:
        submitted = executor.map_array(_OnNode(visible), [*map(order.on, devices)], shares)
    except FailedJobError as error:
        raise UserError(
            f"--launcher {launch.launcher} refused the jobs: {error} Mend --launcher-set."
        ) from None
    _log.info("Submitted %d jobs. Their logs are in %s.", count, submitted[0].paths.folder)
    try:
        failed = [job for job in submitted if job.exception()]
    except KeyboardInterrupt:
        for job in submitted:
            job.cancel(check=False)
        raise
    if failed:
        raise UserError(
            f"{len(failed)} of the {count} jobs did not finish; see {failed[0].paths.stderr}. "
            "The same command goes on from what they saved."
        )


@dataclass(frozen=True)
class _OnNode:
    """A launcher's job. Near its time limit it saves, and is then queued again."""

    visible_gpus: str | None
    """The job's `CUDA_VISIBLE_DEVICES`, since the local launcher hides every GPU from its jobs."""

    def __call__(self, order: Order, jobs: Sequence[Job]) -> None:
        if self.visible_gpus is not None:
            os.environ[_VISIBLE_GPUS] = self.visible_gpus
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        tune_process()
        warnings = []

        def stop(number: int, _frame: object) -> None:
            warnings.append(number)
            signal.raise_signal(signal.SIGINT)

        # A job may have been started with Ctrl-C ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        requeue: Any = signal.signal(signal.SIGUSR2, stop)
        try:
            _finish(order.study(), jobs, order.claimed)
        except KeyboardInterrupt:
            if not warnings:
                raise
            requeue(signal.SIGUSR2, None)

    def checkpoint(self, order: Order, jobs: Sequence[Job]) -> Any:
        """submitit requeues only what has this method. The runs' own folders hold their state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, order, jobs)


# From each seed's measurements to means, with intervals that take the seed as the unit.

_POWER = 0.8


def run_rows(outcomes: Mapping[Job, Outcome]) -> list[dict[str, object]]:
    return [
        {
            "arm": job.arm,
            "seed": job.seed,
            "split": split,
            "metric": metric,
            "value": round(value, STORED_DIGITS),
            "steps": outcome.steps,
            "seconds": round(outcome.seconds, 1),
            "cpu_seconds": round(outcome.cpu_seconds, 1),
        }
        for job, outcome in outcomes.items()
        for split, metric, value in outcome.measurements
    ]


def summarise(outcomes: Mapping[Job, Outcome], config: StudyConfig) -> list[Mean]:
    values: dict[tuple[str, str], dict[str, dict[Job, float]]] = defaultdict(dict)
    for job, outcome in outcomes.items():
        for split, metric, value in outcome.measurements:
            values[split, metric].setdefault(job.arm, {})[job] = value
    published = {(p.arm, p.split, p.metric): p.value for p in config.published}
    means = []
    for (split, metric), by_arm in values.items():
        for arm, by_job in by_arm.items():
            other = config.baselines.get(arm, config.baseline)
            baseline = {job.seed: v for job, v in by_arm.get(other or "", {}).items()}
            own = list(by_job.values())
            leads = [v - baseline[job.seed] for job, v in by_job.items() if job.seed in baseline]
            is_compared = bool(leads) and arm != other and metric != DIVERGED.metric
            low, high = seed_interval(own)
            lead_low, lead_high = seed_interval(leads) if is_compared else (None, None)
            means.append(
                Mean(
                    arm,
                    split,
                    metric,
                    seeds=len(own),
                    mean=round(fmean(own), STORED_DIGITS),
                    sd=round(stdev(own), STORED_DIGITS) if own[1:] else None,
                    ci_low=low,
                    ci_high=high,
                    lead=round(fmean(leads), STORED_DIGITS) if is_compared else None,
                    lead_ci_low=lead_low,
                    lead_ci_high=lead_high,
                    published=published.get((arm, split, metric)),
                    steps=round(fmean(outcomes[job].steps for job in by_job)),
                    cpu_seconds=round(fmean(outcomes[job].cpu_seconds for job in by_job), 1),
                    baseline=other if is_compared else None,
                    detectable_lead=detectable_lead(leads) if is_compared else None,
                )
            )
    return means


def seed_interval(values: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Give Student's 95% interval for the mean. It is not clipped, so it may pass 0 or 1.

    >>> seed_interval([0.1, 0.2, 0.3]), seed_interval([0.5])
    ((-0.048414, 0.448414), (None, None))
    """
    if len(values) < 2:
        return None, None
    reach = float(stats.t.ppf(0.975, len(values) - 1)) * stdev(values) / len(values) ** 0.5
    return round(fmean(values) - reach, STORED_DIGITS), round(fmean(values) + reach, STORED_DIGITS)


def detectable_lead(leads: Sequence[float]) -> float | None:
    """Give the true lead whose interval lies above 0 in 80% of studies of this size and spread.

    Leads that all agree, as when every run scores 0, tell nothing of the spread.

    >>> detectable_lead([-0.1, -0.1, 0, 0.1, 0.1]), detectable_lead([0.5]), detectable_lead([0, 0])
    (0.1682, None, None)
    >>> detectable_lead([0.3 - 0.2, 0.1]) is None
    True
    """
    if len({round(lead, STORED_DIGITS) for lead in leads}) < 2:
        return None
    freedom = len(leads) - 1
    critical = stats.t.ppf(0.975, freedom)
    shift = optimize.brentq(lambda s: stats.nct.sf(critical, freedom, s) - _POWER, 0, 20)
    return round(float(shift * stdev(leads) / len(leads) ** 0.5), STORED_DIGITS)


# Running a study's jobs into a folder, from where an earlier start stopped.


class StudyFindings(NamedTuple):
    headlines: list[Mean]
    notes: list[str]


def run_study(
    name: str | Path,
    request: StudyRequest,
    *,
    arms: Sequence[str] = (),
    seeds: Sequence[int] = (),
    quick: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    command: Sequence[str] = (),
    launch: Launch | None = None,
) -> StudyFindings:
    """Run a study and write its tables. Processes given the same folder share its jobs."""
    changes = {"seeds": [*seeds]} if seeds else None
    kind, config = read_study(name, quick=quick, changes=changes)
    earlier, versions = read_record(request.out_dir), package_versions()
    # A release may change a built-in study, but the command that began a folder must finish it.
    is_again = earlier.get("command") == [*command] and not overwrite and str(name) in built_in()
    begun_by = earlier["begun_by"] if is_again else versions["mlc-lab"]
    if begun_by != versions["mlc-lab"]:
        _log.warning("%s keeps the settings that release %s gave it.", request.out_dir, begun_by)
        config = validate(kind.Config, earlier["config"], request.out_dir)
    _check_flags(kind, request)
    config = config.model_copy(update={"arms": _chosen_arms(config.arms, arms)})
    launch = launch or Launch()
    _check_launch(launch)
    study = kind(config, request)
    jobs = [
        Job(task, arm, seed)
        for task in study.tasks()
        for seed in dict.fromkeys(config.seeds)
        for arm in config.arms
    ]
    notes = ["--quick only shows that the study runs: its numbers mean nothing."] if quick else []
    record: dict[str, Any] = {
        "command": list(command),
        "config": config.model_dump(mode="json", exclude={"quick"}),
        "notes": notes + study.notes(),
        "versions": versions,
        "begun_by": begun_by,
        "jobs": {job.series: study.identity(job) for job in jobs},
    }
    record = json.loads(json.dumps(record))
    task = request.task or getattr(config, "task", None) or ""
    is_users = USER_CODE in json.dumps(record["jobs"]) or names_a_class(task)
    claim(request.out_dir, record, overwrite=overwrite, resume=resume or not is_users)
    code = own_code_hash()  # Before the runs, as the files may be edited while they go on.
    if pending := [job for job in jobs if not is_finished(study.folder_of(job))]:
        _log.info("%d of %d runs are to do. %s", len(pending), len(jobs), study.forecast(pending))
    run_elsewhere(Order(kind, config, request, record["jobs"]), pending, launch)
    outcomes = _finish(study, jobs, record["jobs"])
    record["notes"] += study.notes_on(outcomes)
    record["notes"] += notes_on_code(request.out_dir, [*map(study.folder_of, jobs)], code)
    means = summarise(outcomes, config)
    files = {
        "runs.csv": as_csv(run_rows(outcomes)),
        "summary.csv": as_csv(means),
        **study.files(outcomes, means),
    }
    publish(request.out_dir, record, files)
    return StudyFindings(list(filter(study.is_headline, means)), record["notes"])


def _check_flags(kind: type[Study], request: StudyRequest) -> None:
    for name, value in vars(request).items():
        if value and name not in ("out_dir", "device", *kind.flags):
            raise UserError(f"--{name.replace('_', '-')} is not for this study. Drop it.")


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
