"""The one training loop."""

import time
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from mlc_lab.base import atomic
from mlc_lab.training.batches import prepared_batches
from mlc_lab.training.hardware import join_cluster, usual_workers
from mlc_lab.training.objectives import Turn
from mlc_lab.training.plan import Plan
from mlc_lab.training.run import Run
from mlc_lab.training.run_files import RunFiles
from mlc_lab.training.stopping import Stopper, watching_for_stop

_STEPS_PER_RECORD = 25
_SECONDS_BETWEEN_SAVES = 120


@dataclass(frozen=True)
class Outcome:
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
) -> Outcome:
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
    return Outcome(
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
