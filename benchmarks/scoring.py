"""Scoring against an earlier commit, and the cost of summarising a million predictions."""

import argparse
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from os import environ
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from mlc_lab.base.text import read_text
from mlc_lab.evaluation.scoring import COLUMNS, parse_predictions
from mlc_lab.evaluation.summaries import summarise
from mlc_lab.evaluation.tables import format_csv

_RELEASE = "96c5357"
_ROUNDS = 3
_MODELS, _CONDITIONS, _EPISODES, _QUERIES = 5, 20, 1000, 10
_SCORED = {
    "validation, four controls": "score validation --models oracle word_by_word nearest ideal",
    "validation, lstm": "score validation --models lstm",
    "battery, lstm": "battery --episodes 50 --models lstm",
}


def _install(commit: str, folder: Path) -> None:
    """As a wheel lays it out."""
    (source := folder / "source").mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit], check=True, capture_output=True).stdout
    subprocess.run(["tar", "x", "-C", source], input=archive, check=True)
    shutil.move(source / "src/mlc_lab", folder)
    for name in ("scripts", "configs", "datasets", "out_models"):
        shutil.move(source / name, folder / "mlc_lab")


def _cpu_seconds(folder: Path, arguments: str) -> float:
    command = [sys.executable, "-m", *f"mlc_lab.scripts.eval.{arguments}".split()]
    shutil.rmtree(folder / "out", ignore_errors=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [*command, "--out-dir", "out"],
        cwd=folder,
        env={**environ, "OMP_NUM_THREADS": "1"},
        check=True,
        capture_output=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _write_million(path: Path) -> None:
    rng = Random(0)
    rows = (
        dict.fromkeys(COLUMNS, 1)
        | {"original_episode": ""}
        | {"model": f"m{model}", "condition": condition, "episode": f"{condition}_{episode}"}
        | {"correct": rng.randrange(2), "edit_similarity": round(rng.random(), 4), "status": "ok"}
        | {key: " ".join(rng.choices("abcdefgh", k=6)) for key in ("input", "target", "prediction")}
        for model in range(_MODELS)
        for condition in range(_CONDITIONS)
        for episode in range(_EPISODES)
        for _ in range(_QUERIES)
    )
    path.write_text(format_csv(COLUMNS, rows))


def _summarise(path: Path) -> str:
    start = time.perf_counter()
    queries = sum(row.queries for row in summarise(parse_predictions(read_text(path), {})))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return f"{queries:,} predictions: {time.perf_counter() - start:.1f} s, {megabytes:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=_RELEASE, help="a commit (default: release 1.0.0)")
    with TemporaryDirectory() as temporary:
        then, now, table = (Path(temporary, name) for name in ("then", "now", "predictions.csv"))
        _install(parser.parse_args().against, then)
        _install("HEAD", now)
        for name, command in _SCORED.items():
            rounds = [[_cpu_seconds(f, command) for f in (then, now)] for _ in range(_ROUNDS)]
            was, best = map(min, zip(*rounds, strict=True))
            print(f"{name}: {was:.1f} CPU s then, {best:.1f} now, ratio {best / was:.2f}")
        # Each in a new process, so that the peak of memory is that of reading and summarising.
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            pool.submit(_write_million, table).result()
            print(pool.submit(_summarise, table).result())


if __name__ == "__main__":
    main()
