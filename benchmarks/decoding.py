"""Greedy decoding of the validation queries: ours against a stock Transformer's plain loop."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.machine import compare, in_fresh_process, save
from benchmarks.stock import StockTransformer
from mlc_lab.loading import load_specs
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.models.transformer import TransformerConfig
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.datasets import load_split

_CAP = 10
_UNCACHED = "transformer_without_cache"


def _decode(name: str) -> dict[str, Any]:
    tasks = [episode.task for episode in load_split(BENCHMARK, "val")]
    item = "transformer" if name in ("baseline", _UNCACHED) else name
    learner = load_specs([item], device="cpu")[0].learner
    assert isinstance(learner, NetworkLearner)
    if name == "baseline":
        stock = StockTransformer(TransformerConfig(), learner.network.vocabulary)
        # A plain loop takes every step up to the cap, so its time does not depend on the weights.
        with torch.no_grad():
            stock.out.bias[0] = 1e3
        learner = NetworkLearner(stock)
    if name == _UNCACHED:
        # Decoding does without the cache while anything is hooked.
        learner.network.register_forward_hook(lambda *_: None)
    start = time.perf_counter()
    answers = learner.answer_tasks(tasks, _CAP)
    return {"queries_per_second": sum(map(len, answers)) / (time.perf_counter() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/decoding.json"))
    args = parser.parse_args()
    shipped = ("transformer", "lstm", "relational", "decoder", "recursive", "recursive_one_reading")
    names = ("baseline", _UNCACHED, *shipped)
    speeds = {name: in_fresh_process(_decode, name) for name in names}
    compare(speeds, "queries_per_second", "baseline")
    save(args.out, {"speeds": speeds})


if __name__ == "__main__":
    main()
