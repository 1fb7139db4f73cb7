"""Reasons to stop a run before its end."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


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
