"""Fitting a run to its machine, and to the other processes that `torchrun` started."""

import ctypes
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import distributed

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_WORKERS_FOR_A_GPU = 4

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    rank: int = 0
    processes: int = 1

    @property
    def is_leader(self) -> bool:
        """The one process that validates, reports and writes."""
        return self.rank == 0

    def mean(self, *values: float) -> list[float]:
        """Over all processes, each of which must call this at the same point.

        It is taken on the CPU, so that nothing waits for a GPU.
        """
        if self.processes == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(totals)
        means: list[float] = (totals / self.processes).tolist()
        return means

    def describe(self) -> dict[str, object]:
        is_cuda = self.device.type == "cuda"
        cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return {
            "device": self.device.type,
            "name": torch.cuda.get_device_name(self.device) if is_cuda else cpu,
            "processes": self.processes,
            "threads": torch.get_num_threads(),
        }


@contextmanager
def join_cluster(device: torch.device) -> Iterator[Cluster]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Cluster(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield Cluster(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` takes bfloat16 only where the hardware has it, as emulating it is slow."""
    if precision != "auto":
        is_half = precision == "bfloat16"
    elif device.type == "cuda":
        is_half = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_half = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if is_half else torch.float32


@cache
def can_compile() -> bool:
    """Whether `torch.compile` works on this CPU, for which it needs a C++ compiler."""
    try:
        torch.compile(torch.sin)(torch.ones(1))
    except Exception as error:  # Each kind of missing tool has an error of its own.
        cause = str(error).strip().splitlines()[0]
        _log.warning("torch.compile does not work here, so training will be slower: %s", cause)
        return False
    return True


def usual_workers(device: torch.device) -> int:
    """A GPU would stand idle while the trainer made its batches. Linux starts workers cheaply."""
    return _WORKERS_FOR_A_GPU if device.type == "cuda" and sys.platform == "linux" else 0


def tune_process() -> None:
    """Settings for the whole process, so a command makes them and a library call does not."""
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each large freed tensor back to the kernel, and every step faults it in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
