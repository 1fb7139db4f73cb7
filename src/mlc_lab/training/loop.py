"""The one training loop, with its batches and its reasons to stop."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.user_code import WithUserModules
from mlc_lab.training.hardware import Cluster, join_cluster, usual_workers
from mlc_lab.training.objectives import Objective, Turn
from mlc_lab.training.plan import Plan
from mlc_lab.training.run import Run, RunFiles
from mlc_lab.training.stream import EpisodeStream

# Reasons to stop a run before its end.


@dataclass
class Stopper:
    max_minutes: float | None
    signal_number: int | None = None
    _start: float = field(default_factory=time.monotonic)

    @property
    def is_out_of_time(self) -> bool:
        minutes = (time.monotonic() - self._start) / 60
        return self.max_minutes is not None and minutes >= self.max_minutes


@contextmanager
def watching_for_stop(max_minutes: float | None) -> Iterator[Stopper]:
    """Turn Ctrl-C and SIGTERM into a request, which the loop honours between two steps."""
    stopper = Stopper(max_minutes)

    def request_stop(number: int, _frame: object) -> None:
        stopper.signal_number = number

    may_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if may_handle else ()
    former = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield stopper
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)


# Preparing each step's tensors, ahead of time in workers if there are any.

# Named, since the process's own default is spawn inside a study's worker, which is slow to start.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class _Pools(Dataset[list[Any] | UserError]):
    """An item is the steps of a whole pool, or each worker would build every pool."""

    def __init__(self, stream: EpisodeStream, objective: Objective, steps: range) -> None:
        self._stream, self._objective = stream, objective
        size = stream.steps_per_pool
        self._steps = steps
        into_pool = (steps.start - stream.first_step) % size
        self._firsts = range(steps.start - into_pool, steps.stop, size)

    def __getstate__(self) -> object:
        return WithUserModules(vars(self))

    def __len__(self) -> int:
        return len(self._firsts)

    def __getitem__(self, index: int) -> list[Any] | UserError:
        prepare = self._objective.prepare
        first = self._firsts[index]
        pool = (s for s in range(first, first + self._firsts.step) if s in self._steps)
        try:
            return [prepare(self._stream.batch(s), Turn(s)) for s in pool]
        except UserError as error:
            # Raised in a worker, it would come back with a traceback in its message.
            return error


def prepared_batches(
    stream: EpisodeStream, objective: Objective, cluster: Cluster, steps: range, workers: int
) -> Generator[Any, None, None]:
    """Close it, to end the workers."""
    loader = DataLoader(
        _Pools(stream, objective, steps),
        batch_size=None,
        num_workers=workers,
        multiprocessing_context=_START_METHOD if workers else None,
        worker_init_fn=_ignore_stop_signals,
        pin_memory=cluster.device.type == "cuda",
    )
    pools: Any = iter(loader)
    try:
        for pool in pools:
            if isinstance(pool, UserError):
                raise pool
            yield from pool
    finally:
        # A traceback keeps them until Python exits, which sends them SIGTERM and waits for ever.
        if workers:
            pools._shutdown_workers()


def _ignore_stop_signals(_worker: int) -> None:
    # Terminals and schedulers signal every process; the trainer must be the one to react.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


# The one training loop.

_STEPS_PER_RECORD = 25
_SECONDS_BETWEEN_SAVES = 120


@dataclass(frozen=True)
class TrainingOutcome:
    steps: int
    is_finished: bool
    signal_number: int | None
    records: list[dict[str, float]]
    is_leader: bool
    seconds: float
    cpu_seconds: float


def train(
    plan: Plan,
    files: RunFiles,
    device: torch.device,
    *,
    resume: bool = False,
    max_steps: int | None = None,
    max_minutes: float | None = None,
    workers: int | None = None,
    on_record: Callable[[Mapping[str, float]], None] = lambda record: None,
) -> TrainingOutcome:
    """`max_steps` counts from the run's beginning, `max_minutes` from this call's first step."""
    workers = usual_workers(device) if workers is None else workers
    with join_cluster(device) as cluster, ExitStack() as stack:
        if cluster.is_leader:
            stack.enter_context(atomic.sole_writer(files.state))
        run = Run(plan, files, cluster, files.earlier_state(resume=resume))
        total = plan.train.total_steps
        stopper = stack.enter_context(watching_for_stop(max_minutes))
        _run_steps(
            run, range(run.step, min(total, max_steps or total)), stopper, workers, on_record
        )
        if cluster.is_leader:
            run.save()
            # Not sooner, as tuning raises the loss until the learning rate has fallen again.
            if run.step == total:
                run.warn_if_loss_rose()
    history = run.history
    return TrainingOutcome(
        *(run.step, run.step == total, stopper.signal_number, history.records),
        *(cluster.is_leader, history.seconds, history.cpu_seconds),
    )


def _batches(run: Run, steps: range, workers: int) -> Generator[Any, None, None]:
    """A look-up's level depends on the losses so far, so no worker can prepare it ahead."""
    while run.is_looking_up and run.step < steps.stop:
        given = run.stream.places, run.corpus.vocabulary, run.plan.seed
        yield run.objective.prepare(run.lookups.batch(run.step, *given), Turn(run.step))
    run.stream.first_step = run.lookups.last_step
    rest = range(run.step, steps.stop)
    yield from prepared_batches(run.stream, run.objective, run.cluster, rest, workers)


def _run_steps(
    run: Run,
    steps: range,
    stopper: Stopper,
    workers: int,
    on_record: Callable[[Mapping[str, float]], None],
) -> None:
    config, history, cluster = run.plan.train, run.history, run.cluster
    hidden = None if cluster.is_leader else True
    reported = len(history.records)
    last_save = time.monotonic()
    start, cpu_start = last_save - history.seconds, time.process_time() - history.cpu_seconds
    # A GPU works ahead until its losses are read. GRPO must not sample from diverged weights.
    reads_each_loss = cluster.device.type == "cpu" or bool(config.grpo)
    batches = _batches(run, steps, workers)
    bar = tqdm(
        desc="Training", total=config.total_steps, unit=" steps", initial=run.step, disable=hidden
    )
    with bar, closing(batches):
        for prepared in batches:
            is_lookup = run.is_looking_up
            run.trainer.step(prepared)
            bar.update()
            # Processes must agree, or some would wait for ever for a step that others skip.
            signalled, late = cluster.mean(bool(stopper.signal_number), stopper.is_out_of_time)
            is_last = bool(signalled or late) or run.step == steps.stop
            ends_epoch = run.step % config.steps_per_epoch == 0
            is_logged = ends_epoch or is_last or run.step % _STEPS_PER_RECORD == 0
            if not (is_logged or reads_each_loss or is_lookup):
                continue
            losses, measures = run.trainer.read_steps()
            if is_lookup:
                run.lookups.take(losses[-1], run.step)
            history.seconds = time.monotonic() - start
            history.cpu_seconds = time.process_time() - cpu_start
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            if cluster.is_leader:
                history.unlogged_losses += losses
                history.unlogged_measures += measures
                if is_logged:
                    run.log_loss()
                # After a signal, the kill may be seconds away.
                if ends_epoch or (is_last and not signalled):
                    run.validate(may_be_best=ends_epoch)
                for record in history.records[reported:]:
                    on_record(record)
                reported = len(history.records)
                is_due = ends_epoch or time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES
                if is_due and not is_last:
                    run.save()
                    last_save = time.monotonic()
            if is_last:
                break
