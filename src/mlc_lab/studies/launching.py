"""A study's runs side by side: in processes on this machine, or as the jobs of a Slurm cluster."""

import logging
import os
import signal
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from mlc_lab.base.errors import UserError
from mlc_lab.base.workers import worker_pool
from mlc_lab.experiments.standard import start_worker, with_messages
from mlc_lab.studies import folder
from mlc_lab.studies.study import Job, Study, StudyConfig, StudyRequest
from mlc_lab.training.hardware import tune_process

_DAY_IN_MINUTES = 24 * 60
# One for the trainer, and four for the workers that prepare a GPU's batches.
_CPUS_PER_JOB = 5
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """`--jobs`, `--launcher` and `--launcher-set`."""

    jobs: int | None = None
    launcher: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


class Order(NamedTuple):
    """What another process builds the same study from."""

    kind: type[Study]
    config: StudyConfig
    request: StudyRequest

    def study(self) -> Study:
        return self.kind(self.config, self.request)


def check(launch: Launch) -> None:
    """Before the study's folder is touched."""
    if launch.launcher:
        with TemporaryDirectory() as logs:
            _executor(launch, Path(logs))
    elif launch.settings:
        raise UserError("--launcher-set needs --launcher.")


def run_elsewhere(order: Order, pending: Sequence[Job], launch: Launch) -> None:
    """With one job and no launcher, it leaves the runs to this process."""
    if launch.launcher and pending:
        _submit(order, pending, launch)
    elif (count := min(launch.jobs or 1, len(pending))) > 1:
        _in_processes(order, pending, count)


def devices_for(count: int, device: str, gpus: int) -> list[str]:
    """
    >>> devices_for(3, "auto", gpus=2), devices_for(2, "cuda:1", gpus=2)
    (['cuda:0', 'cuda:1', 'cuda:0'], ['cuda:1', 'cuda:1'])
    """
    is_any_gpu = gpus and device in ("auto", "cuda")
    return [f"cuda:{number % gpus}" if is_any_gpu else device for number in range(count)]


def _in_processes(order: Order, pending: Sequence[Job], count: int) -> None:
    devices: SimpleQueue[str] = get_context("spawn").SimpleQueue()
    for device in devices_for(count, order.request.device, torch.cuda.device_count()):
        devices.put(device)
    start = partial(_start, order, devices, max(1, torch.get_num_threads() // count))
    with worker_pool(count, start, "--jobs") as pool:
        futures = {pool.submit(with_messages, partial(_in_worker, job)): job for job in pending}
        for number, future in enumerate(as_completed(futures), start=1):
            for level, message in future.result()[1]:
                if level >= logging.WARNING:
                    _log.log(level, "%s: %s", futures[future], message)
            _log.info("%d of %d done: %s", number, len(pending), futures[future])


_own: dict[str, Any] = {}
"""A worker's order, and its study once that is built."""


def _start(order: Order, devices: "SimpleQueue[str]", threads: int) -> None:
    start_worker(threads)
    _own["order"] = order._replace(request=replace(order.request, device=devices.get()))


def _in_worker(job: Job) -> None:
    if "study" not in _own:
        _own["study"] = _own["order"].study()
    _finish(_own["study"], [job])


def _finish(study: Study, jobs: Sequence[Job]) -> None:
    folder.finish_runs({study.folder_of(job): partial(study.run, job) for job in jobs})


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
    orders = [order._replace(request=replace(order.request, device=own)) for own in devices]
    try:
        submitted = executor.map_array(_OnNode(visible), orders, shares)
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
    """The local launcher hides every GPU from its jobs, and this shows them again."""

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
            _finish(order.study(), jobs)
        except KeyboardInterrupt:
            if not warnings:
                raise
            requeue(signal.SIGUSR2, None)

    def checkpoint(self, order: Order, jobs: Sequence[Job]) -> Any:
        """submitit requeues only what has this method. The runs' own folders hold their state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, order, jobs)
