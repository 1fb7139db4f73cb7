"""Time and peak memory of finding MAML's neighbours, each in a process of its own."""

import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from mlc_lab.tasks.pairs.fixed_splits import load_fixed_split
from mlc_lab.training.maml import MAMLConfig, Neighbours

_NEIGHBOURS = {"mcd1": 100, "cogs": 1000}


def _measure(name: str, similarity: str, data: Path) -> str:
    split = load_fixed_split(name, data)
    if split is None:
        return f"{name}: its files are not in {data}"
    config = MAMLConfig.model_validate({"similarity": similarity, "neighbours": _NEIGHBOURS[name]})
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MLC_CACHE"] = cache
        for _ in range(2):
            start = time.process_time()
            Neighbours(split, config)
            seconds.append(time.process_time() - start)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return (
        f"{name}, {len(split.train)} pairs, {similarity}: {seconds[0]:.1f} CPU s, "
        f"{seconds[0] / seconds[1]:.0f}x the cached time, {megabytes} MB"
    )


def main() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in _NEIGHBOURS:
            for similarity in ("levenshtein", "string", "tree"):
                print(
                    pool.submit(_measure, name, similarity, Path(sys.argv[1])).result(), flush=True
                )


if __name__ == "__main__":
    main()
