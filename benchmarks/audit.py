"""CPU seconds of mlc-audit on random pairs, on ten times as many, and on files that you name."""

import argparse
import os
import resource
import subprocess
import sys
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks.machine import compare, save

_SIZES = 3_000, 30_000


def _seconds(train: Path, test: Path) -> dict[str, float]:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = spent()
    command = [sys.executable, "-m", "mlc_lab.scripts.audit", f"--train={train}", f"--test={test}"]
    with TemporaryDirectory() as cache:
        environment = os.environ | {"MLC_CACHE": cache}
        subprocess.run(command, env=environment, check=True, capture_output=True)
    return {"cpu_seconds": spent() - before}


def _write_reversals(path: Path, count: int) -> Path:
    """Nearly every run of three words is new, which is the costliest case."""
    rng, words = Random(path.stem), [f"w{number}" for number in range(400)]
    inputs = (rng.choices(words, k=12) for _ in range(count))
    path.write_text("".join(f"{' '.join(own)}\t{' '.join(own[::-1])}\n" for own in inputs))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="TRAIN TEST")
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/audit.json"))
    args = parser.parse_args()
    times = {}
    with TemporaryDirectory() as folder:
        for size in _SIZES:
            files = (_write_reversals(Path(folder, f"{n}.tsv"), size) for n in ("train", "test"))
            times[f"{size} pairs"] = _seconds(*files)
    if args.files:
        times["your files"] = _seconds(*args.files)
    compare(times, "cpu_seconds", f"{_SIZES[0]} pairs")
    save(args.out, {"times": times})


if __name__ == "__main__":
    main()
