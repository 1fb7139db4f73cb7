"""Experiments side by side. Much of one is plain Python, which leaves the other cores idle."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TypeVar

from mlc_lab.base.errors import UserError
from mlc_lab.base.user_code import names_a_class
from mlc_lab.base.workers import worker_pool
from mlc_lab.experiments.result import Result
from mlc_lab.learners.language.settings import LanguageOptions
from mlc_lab.loading.language_models import language_settings
from mlc_lab.loading.registered import registered_models

# Each holds a network, the training grammars and its episodes: about a gigabyte.
_MOST_JOBS_UNASKED = 4
_T = TypeVar("_T")
_log = logging.getLogger("mlc_lab")


def can_be_shared_out(models: Mapping[str, object]) -> bool:
    """Not objects in memory, nor language models, whose requests have one limit for the run."""
    registry, options = registered_models(), LanguageOptions()
    return all(
        isinstance(item, str) and not language_settings(item, options, registry)
        for item in models.values()
    )


def usual_jobs(models: Mapping[str, object], device: str) -> int:
    """One for a user's class, which may be large or write files of its own."""
    if not can_be_shared_out(models) or any(names_a_class(str(m)) for m in models.values()):
        return 1
    import torch

    from mlc_lab.models.devices import choose_device

    is_cpu = choose_device(device).type == "cpu"
    return min(torch.get_num_threads(), _MOST_JOBS_UNASKED) if is_cpu else 1


def run_side_by_side(steps: Sequence[Callable[[], Result]], jobs: int) -> Iterator[Result]:
    """In their order."""
    import torch

    start = partial(start_worker, max(1, torch.get_num_threads() // jobs))
    with worker_pool(min(jobs, len(steps)), start, "--jobs") as pool:
        for path, messages in pool.map(with_messages, [partial(_path_of, s) for s in steps]):
            for level, message in messages:
                _log.log(level, "%s", message)
            yield Result(path)


def start_worker(threads: int) -> None:
    import torch

    from mlc_lab.training.hardware import tune_process

    torch.set_num_threads(threads)
    tune_process()
    gc.set_threshold(100_000)
    _log.setLevel(logging.INFO)
    # Progress bars show only on a terminal, where those of several workers would garble each other.
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115


def _path_of(step: Callable[[], Result]) -> Path:
    return step().path


def with_messages(step: Callable[[], _T]) -> tuple[_T, list[tuple[int, str]]]:
    """In a worker. Its parent logs them, each with its level."""
    _log.handlers = [said := BufferingHandler(sys.maxsize)]
    try:
        done = step()
    except UserError as error:  # Its subclasses take arguments that unpickling would not give.
        raise UserError(str(error)) from None
    return done, [(record.levelno, record.getMessage()) for record in said.buffer]
