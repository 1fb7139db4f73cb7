"""CPU seconds and memory of a report on a folder of pairs, and on ten times as many."""

import argparse
import os
import time
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.machine import compare, in_fresh_process, save

_SIZES = 2_000, 20_000
_NOUNS, _MODIFIERS = 200, 12


def _pair(rng: Random, depth: int) -> tuple[str, str]:
    """Draw from a language without brackets, so that its trees must be induced."""
    if not depth:
        number = rng.randrange(_NOUNS)
        return f"n{number}", f"N{number}"
    (words, output), number = _pair(rng, depth - 1), rng.randrange(_MODIFIERS)
    noun, token = _pair(rng, 0)
    outputs = f"{token} {output}", f"{output} {token}", f"{token} {output} {token}"
    return f"{words} m{number} {noun}", outputs[number % 3]


def _report(size: int) -> dict[str, Any]:
    with TemporaryDirectory() as name:
        os.environ["MLC_CACHE"], rng = name, Random(0)
        for part, count, depths in (("train", size, (0, 1, 2, 3)), ("test", size // 4, (2, 3, 4))):
            pairs = (_pair(rng, rng.choice(depths)) for _ in range(count))
            Path(name, f"{part}.tsv").write_text("".join(f"{i}\t{o}\n" for i, o in pairs))
        start = time.process_time()
        from mlc_lab import experiments, report

        made = report(
            experiments.suite(["induced"], Path(name, "suite"), task=name), Path(name, "page")
        )
        scores = made.profile.set_index(["model", "ability"])["accuracy"]
        return {
            "cpu_seconds": time.process_time() - start,
            "percent": 100 * scores["induced", "Benchmark"],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/splits.json"))
    args = parser.parse_args()
    times = {f"{size} pairs": in_fresh_process(_report, size) for size in _SIZES}
    compare(times, "cpu_seconds", f"{_SIZES[0]} pairs")
    save(args.out, {"times": times})


if __name__ == "__main__":
    main()
