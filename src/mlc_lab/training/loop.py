"""The one training loop, and the run that it advances, saves and resumes."""

import json
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import differences
from mlc_lab.base.store import as_first_recorded, check_format_version, package_versions
from mlc_lab.base.user_code import WithUserModules
from mlc_lab.core.episodes import Episode
from mlc_lab.core.task import Condition
from mlc_lab.evaluation.identity import stored_episodes
from mlc_lab.evaluation.scoring import score
from mlc_lab.models import checkpoints
from mlc_lab.models.architecture import Architecture
from mlc_lab.models.checkpoints import Checkpoint, all_finite, write_checkpoint
from mlc_lab.models.contract import check_contract, check_size
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.models.devices import keep_recurrent_layers_unmixed
from mlc_lab.tasks.colours.structure import describe_tally
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.corpus import load_corpus
from mlc_lab.training.objectives import Objective, Turn
from mlc_lab.training.plan import Plan
from mlc_lab.training.stream import EpisodeStream, Lookups, levels_of, starts_with_lookups
from mlc_lab.training.trainer import Cluster, DivergedError, Trainer, join_cluster, usual_workers

# The files of a training run: the checkpoint, the state for resuming, and the log.

STATE_FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFiles:
    checkpoint: Path

    def _beside(self, ending: str) -> Path:
        # Not `with_suffix`, under which run.1 and run.2 would share their files.
        return self.checkpoint.with_name(self.checkpoint.name.removesuffix(".pt") + ending)

    @property
    def state(self) -> Path:
        return self._beside(".state")

    @property
    def log(self) -> Path:
        return self._beside(".log.jsonl")

    @property
    def curve(self) -> Path:
        return self._beside(".loss.png")

    @property
    def tensorboard(self) -> Path:
        return self._beside(".tensorboard")

    def earlier_state(self, *, resume: bool) -> dict[str, Any] | None:
        """Read the state to resume from, or give None for a new run. Refuse to overwrite a run."""
        if resume and self.state.exists():
            state = checkpoints.read(self.state)
            check_format_version(state.get("format_version"), STATE_FORMAT_VERSION, self.state)
            return state
        if resume and self.checkpoint.exists():
            raise UserError(
                f"{self.checkpoint} exists, but {self.state}, which --resume needs, does not. To "
                "train these weights further, give them to --init-from with another --fn_out_model."
            )
        for path in (self.checkpoint, self.state):
            if path.exists():
                raise UserError(
                    f"{path} exists. Give --resume to go on with that run, or choose another "
                    "--fn_out_model or --dir_model."
                )
        return None

    def check_unchanged(self, was: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        if changes := differences(as_first_recorded(was), as_first_recorded(now)):
            raise UserError(
                f"Cannot resume {self.checkpoint}: {'; '.join(changes)}. Restore the earlier "
                "setting, or start a new run under another --fn_out_model."
            )

    def write_state(self, state: Mapping[str, Any]) -> None:
        checkpoints.write(self.state, {"format_version": STATE_FORMAT_VERSION, **state})

    def write_log(self, records: Sequence[Mapping[str, float]]) -> None:
        atomic.write_text(self.log, "".join(json.dumps(record) + "\n" for record in records))


# The run

_PARTS_OF_A_RUN = 10
_FEWEST_EPISODES_IN_A_PART = 100
_FAR_ABOVE_FACTOR, _FAR_ABOVE_MARGIN = 1.25, 0.05

_log = logging.getLogger(__name__)


@dataclass
class History:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    records: list[dict[str, float]] = field(default_factory=list)
    unlogged_losses: list[float] = field(default_factory=list)
    unlogged_measures: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Any] | None = None
    """The snapshot that scored highest at the end of an epoch."""


def _accuracy(network: Architecture, episodes: Sequence[Episode]) -> float:
    cap = Condition("training", "held_out").cap_for(episodes)
    predictions = score(NetworkLearner(network), episodes, cap)
    return fmean(prediction.correct for episode in predictions for prediction in episode)


def rise_of_loss(
    records: Sequence[Mapping[str, float]], config: TrainConfig
) -> tuple[float, float] | None:
    """Give the lowest and the last mean loss if the last is far above, and otherwise None."""
    # A curriculum makes the episodes harder, and GRPO's loss does not measure progress.
    logged = [r for r in records if "loss" in r and r["episodes"] > config.curriculum_episodes]
    if config.grpo or not logged:
        return None
    last, size = logged[-1]["episodes"], len(logged) // _PARTS_OF_A_RUN
    size = max(size, sum(r["episodes"] > last - _FEWEST_EPISODES_IN_A_PART for r in logged))
    losses = [record["loss"] for record in reversed(logged)]
    means = [fmean(losses[i : i + size]) for i in range(0, len(losses) - size + 1, size)]
    lowest, final = min(means), means[0]
    is_far = final > max(_FAR_ABOVE_FACTOR * lowest, lowest + _FAR_ABOVE_MARGIN)
    return (lowest, final) if is_far else None


def _check_can_be_shared(train: TrainConfig, processes: int) -> None:
    if train.batch_size < processes:
        raise UserError(
            f"batch_size {train.batch_size} cannot be shared among {processes} processes. "
            "Raise it, or start fewer."
        )
    if train.grpo and processes > 1:
        raise UserError("GRPO runs in one process. Start it without torchrun.")
    if train.length_groups > 1 and processes > 1:
        raise UserError("length_groups is for one process. Drop it, or start without torchrun.")


class Run:
    def __init__(
        self, plan: Plan, files: RunFiles, cluster: Cluster, state: dict[str, Any] | None
    ) -> None:
        self.plan, self.files, self.cluster = plan, files, cluster
        self._user_code = plan.user_code()
        self._was_edited = False
        if state:
            files.check_unchanged(state["identity"], plan.identity())
            is_edited = state.get("user_code", self._user_code) != self._user_code
            self._was_edited = is_edited or state.get("was_edited", False)
            # No refusal, as mending a crash and going on is a fair use of --resume.
            if is_edited:
                _log.warning("Your code was edited since this run stopped. Its scores will say so.")
        _check_can_be_shared(plan.train, cluster.processes)
        check_size(plan.architecture, plan.model)
        known = plan.parent.checkpoint.vocabulary if plan.parent else None
        self.corpus = plan.corpus or load_corpus(
            plan.dataset, plan.train, plan.seed, known, plan.family
        )
        if state:
            files.check_unchanged(state["data"], self._data)
        self._describe_corpus()
        network, self._is_planted = plan.initial_network(self.corpus.vocabulary)
        keep_recurrent_layers_unmixed(network)
        check_contract(network, self.corpus.held_out)
        self.stream = EpisodeStream(
            self.corpus,
            plan.train,
            plan.dataset.condition,
            plan.seed,
            rank=cluster.rank,
            processes=cluster.processes,
        )
        self.objective = plan.objective(network, self.corpus)
        self.trainer = Trainer(network, self.objective, plan.train, cluster, plan.seed)
        self.history = History(**state["history"]) if state else History()
        self.lookups = Lookups(**state.get("lookups", {})) if state else Lookups()
        if state:
            self.trainer.load_state_dict(state["trainer"])
        elif starts_with_lookups(plan, self.corpus, self._is_planted):
            self.lookups = Lookups.within(plan.train.total_steps, levels_of(plan))
        self.trainer.rate_factor = partial(self.lookups.rate_factor, plan.train)
        if cluster.mean(self.step) != [self.step]:
            raise UserError(
                f"The processes do not all see the same {files.state}. "
                "Put --dir_model on a disk that the machines share."
            )

    @property
    def step(self) -> int:
        return self.trainer.steps_done

    @property
    def is_looking_up(self) -> bool:
        return self.step < self.lookups.last_step

    @property
    def _data(self) -> dict[str, str]:
        what = "the task's code or mixture" if self.plan.family.record else "training data"
        return {f"{what} (SHA-256)": self.corpus.sha256}

    def _describe_corpus(self) -> None:
        """Show what a mixture of several items gave, since its weights alone do not tell."""
        if len((came_out := self.corpus.came_out).get("items", ())) > 1:
            heading = f"The first {came_out['episodes']} episodes, before any curriculum:"
            _log.info("\n".join([heading, *describe_tally(came_out)]))

    def _now(self) -> dict[str, float]:
        episodes = self.step * self.plan.train.batch_size
        return {"step": self.step, "episodes": episodes, "seconds": round(self.history.seconds, 1)}

    def warn_if_loss_rose(self) -> None:
        before = self.lookups.last_step * self.plan.train.batch_size
        since = [{**r, "episodes": r["episodes"] - before} for r in self.history.records]
        if rise := rise_of_loss(since, self.plan.train):
            _log.warning(
                "The loss rose from its lowest, %.3f, to %.3f at the end; see %s. Unless the "
                "episodes got harder, lower weight_decay or the learning rates.",
                *rise,
                self.files.log,
            )

    def log_loss(self) -> None:
        history = self.history
        if history.unlogged_losses:
            rate = self.trainer.rate_factor(self.step - 1)
            loss = fmean(history.unlogged_losses)
            steps = history.unlogged_measures
            means = {key: fmean(step[key] for step in steps) for key in self.objective.measures()}
            if self.step <= self.lookups.last_step:
                means["lookup_levels"] = self.lookups.level
            history.records.append({**means, **self._now(), "loss": loss, "rate_factor": rate})
            history.unlogged_losses, history.unlogged_measures = [], []

    def validate(self, *, may_be_best: bool) -> None:
        """Score the dev set. Only scheduled scores may be best, lest a stop change the choice."""
        episodes = self.corpus.held_out
        accuracy = _accuracy(self.trainer.averaged, episodes)
        keys = "held_out_accuracy", *self.corpus.also_logged_as
        self.history.records.append(self._now() | dict.fromkeys(keys, accuracy))
        _log.info(
            "Step %d of %d, %.1f minutes: %.1f%% right on %d %s.",
            self.step,
            self.plan.train.total_steps,
            self.history.seconds / 60,
            100 * accuracy,
            len(episodes),
            self.corpus.held_out_name,
        )
        best = self.history.best
        if may_be_best and (best is None or accuracy >= best["held_out_accuracy"]):
            self.history.best = self._snapshot()

    def save(self) -> None:
        latest = self._snapshot()
        if not all_finite(latest["weights"]):
            raise DivergedError(self.step)
        # The state first: the checkpoint and the log can be written again from it.
        self.files.write_state(
            {
                "identity": self.plan.identity(),
                "user_code": self._user_code,
                "was_edited": self._was_edited,
                "data": self._data,
                "trainer": self.trainer.state_dict(),
                "history": vars(self.history),
                "lookups": vars(self.lookups),
            }
        )
        write_checkpoint(self.files.checkpoint, self._checkpoint(self._chosen(latest)))
        self.files.write_log(self.history.records)

    def _snapshot(self) -> dict[str, Any]:
        now = (record for record in self.history.records if record["step"] == self.step)
        accuracy = next((r["held_out_accuracy"] for r in now if "held_out_accuracy" in r), None)
        return {**self._now(), "held_out_accuracy": accuracy, "weights": self.trainer.weights()}

    def _chosen(self, latest: dict[str, Any]) -> dict[str, Any]:
        best = self.history.best
        if self.plan.train.checkpoint == "last" or best is None:
            return latest
        accuracy = latest["held_out_accuracy"]
        return latest if accuracy is not None and accuracy >= best["held_out_accuracy"] else best

    def _checkpoint(self, snapshot: dict[str, Any]) -> Checkpoint:
        plan, identity = self.plan, self.plan.identity()
        weights: dict[str, Tensor] = snapshot["weights"]
        looked_up = min(snapshot["step"], self.lookups.last_step) * plan.train.batch_size
        training = {
            **{key: value for key, value in snapshot.items() if key != "weights"},
            "finished": self.step == plan.train.total_steps,
            "seed": plan.seed,
            "train_config": identity["train_config"],
            "dataset_config": plan.dataset.record(),
            "distribution": self.corpus.distribution(plan.seed, snapshot["episodes"] - looked_up),
            "came_out": dict(self.corpus.came_out),
            "data_sha256": self.corpus.sha256,
            "planted_heads": self._is_planted,
            **({"lookup_episodes": looked_up} if looked_up else {}),
            **({"reached_rule_levels": True} if self.lookups.has_reached_rules else {}),
            "learned_from_parse": plan.architecture.learns_from_parse,
            "code_was_edited": self._was_edited,
            "hardware": {**self.cluster.describe(), "precision": str(self.trainer.dtype)},
            "versions": package_versions(),
            "parent": plan.parent and plan.parent.record(),
        }
        vocabulary = self.corpus.vocabulary
        return Checkpoint(
            identity["model_name"],
            identity["model_config"],
            vocabulary,
            weights,
            training,
            self._trained_episodes,
        )

    @cached_property
    def _trained_episodes(self) -> Tensor:
        parent = self.plan.parent and self.plan.parent.checkpoint
        earlier = stored_episodes(parent.training, parent.trained_episodes) if parent else ()
        return torch.tensor(sorted({*self.corpus.content_keys, *earlier}), dtype=torch.int64)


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
    """The prepared steps, with a whole pool as one item, so that only one worker builds it."""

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
    """Yield each step's prepared batch. Close the generator to end the workers."""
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
    draws_curve: bool = True,
) -> TrainingOutcome:
    """Train, save and report on a run.

    `max_steps` counts from the run's beginning, and `max_minutes` from this call's first step.
    """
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
            if draws_curve:
                from mlc_lab.reporting.plots import save_training_curve

                save_training_curve(run.history.records, files.curve, title=files.checkpoint.name)
            # Not sooner, as tuning raises the loss until the learning rate has fallen again.
            if run.step == total:
                run.warn_if_loss_rose()
    history = run.history
    return TrainingOutcome(
        run.step,
        run.step == total,
        stopper.signal_number,
        history.records,
        cluster.is_leader,
        history.seconds,
        history.cpu_seconds,
    )


def _batches(run: Run, steps: range, workers: int) -> Generator[Any, None, None]:
    """Yield the look-ups and then the other batches. Look-ups depend on the losses so far, so
    no worker prepares them.
    """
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
