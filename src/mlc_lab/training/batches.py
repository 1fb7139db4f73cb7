"""Preparing each step's tensors, ahead of time in workers if there are any."""

import signal
import sys
from collections.abc import Generator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from mlc_lab.base.errors import UserError
from mlc_lab.base.user_code import WithUserModules
from mlc_lab.training.hardware import Cluster
from mlc_lab.training.objectives import Objective, Turn
from mlc_lab.training.stream import EpisodeStream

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
