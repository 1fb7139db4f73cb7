"""What every benchmark needs: a fresh process to measure, and a record of the machine."""

import json
import os
import platform
import resource
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from mlc_lab.base import atomic
from mlc_lab.base.store import package_versions


def in_fresh_process(job: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    """The job's result, with its peak memory."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(_with_peak_memory, job, *arguments).result()


def _with_peak_memory(job: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    return {**job(*arguments), "peak_megabytes": peak_megabytes()}


def peak_megabytes() -> int:
    """So far, of this process or its largest child."""
    everyone = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(who).ru_maxrss for who in everyone)
    unit = 1 if sys.platform == "darwin" else 1024
    return round(peak * unit / 1e6)


def compare(speeds: Mapping[str, dict[str, Any]], measure: str, baseline: str) -> None:
    """Add to each row its ratio to the baseline's, and print it."""
    for name, speed in speeds.items():
        speed["ratio"] = speed[measure] / speeds[baseline][measure]
        print(f"{name}: " + ", ".join(f"{key} {value:.1f}" for key, value in speed.items()))


def save(path: Path, results: Mapping[str, object]) -> None:
    machine = {"cores": os.cpu_count(), "processor": platform.machine(), **package_versions()}
    atomic.write_text(path, json.dumps({"machine": machine, **results}, indent=1) + "\n")
    print(f"Wrote {path}")
