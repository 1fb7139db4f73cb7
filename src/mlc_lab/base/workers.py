"""Processes: their use of memory, and workers that never outlive their work."""

import atexit
import ctypes
import gc
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from operator import call
from tempfile import gettempdir
from typing import TypeVar

from mlc_lab.base.errors import UserError
from mlc_lab.base.user_code import was_imported

_T = TypeVar("_T")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# The server's socket lies in the temporary folder, and its whole path may have 107 bytes.
_LONGEST_TEMPORARY_FOLDER = 70
_imported_for_workers: list[str] = []


def keep_freed_memory() -> None:
    """Stop glibc from handing back each large tensor, which the next batch would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def end_without_collecting() -> None:
    """Spare this process the second that Python takes at exit to pull torch's modules apart."""

    @atexit.register
    def freeze() -> None:
        # A user's class may rely on that to close a file, and Triton would print pages of "leaks".
        if not was_imported() and "triton" not in sys.modules:
            gc.freeze()


def import_for_workers(module: str) -> None:
    """Start a fork server that imports this module in the background, for later workers."""
    # On macOS, system libraries do not survive a fork.
    if sys.platform == "linux" and len(os.fsencode(gettempdir())) <= _LONGEST_TEMPORARY_FOLDER:
        from multiprocessing import forkserver

        _imported_for_workers[:] = [module]
        forkserver.set_forkserver_preload([module])
        forkserver.ensure_running()


@contextmanager
def worker_pool(
    count: int, start: Callable[[], object], flag: str
) -> Iterator[ProcessPoolExecutor]:
    """Open a pool whose workers call `start` first. `flag` is how a user asks for fewer."""
    context = get_context("forkserver") if _imported_for_workers else get_context("spawn")
    watched, held = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(count, context, _start, (watched, start, dict(os.environ)))
    try:
        yield pool
        pool.shutdown()
    except BrokenProcessPool:
        raise UserError(
            f"A worker was killed, perhaps for want of memory. Try again with fewer {flag}."
        ) from None
    finally:
        held.close()
        pool.shutdown(cancel_futures=True)
        watched.close()


def parallel_map(
    work: Sequence[Callable[[], _T]], jobs: int, flag: str, start: Callable[[], object] = tuple
) -> Iterator[_T]:
    """Yield each call's result in order. With one job, all run in this process."""
    if jobs == 1:
        yield from map(call, work)
        return
    with worker_pool(min(jobs, len(work)), start, flag) as pool:
        yield from pool.map(call, work)


def _start(
    watched: Connection, start: Callable[[], object], environment: Mapping[str, str]
) -> None:
    # A server's forks have the environment of the time when it started.
    os.environ.clear()
    os.environ.update(environment)
    # Ctrl-C reaches the workers too, and their parent is the one to clear up.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_when_closed, args=[watched], daemon=True).start()
    gc.set_threshold(100_000)
    end_without_collecting()
    start()


def _end_when_closed(watched: Connection) -> None:
    """End this worker with its parent, lest it write on into the next run's folder."""
    with suppress(EOFError, OSError):
        watched.recv()
    os._exit(1)
