"""A local language model: the cached prefix and batching, against a `generate` call a query."""

import argparse
import time
from pathlib import Path

import torch

from benchmarks.machine import compare, save
from mlc_lab.learners.language import Request
from mlc_lab.learners.prompts import DEFAULT_TEMPLATE, LanguageSettings, make_prompt
from mlc_lab.models.pretrained import LocalModel
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.datasets import load_split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/language.json"))
    args = parser.parse_args()
    settings = LanguageSettings(model=args.model, max_tokens=32)
    local = LocalModel(settings, torch.device("cpu"), batch_size=None, seed=0)
    groups = [
        [
            Request("0", make_prompt(DEFAULT_TEMPLATE, e.support, q, "given"), ())
            for q in e.task.queries
        ]
        for e in load_split(BENCHMARK, "val")[:3]
    ]
    local.ask([groups[0][:1]], lambda request, reply: None)

    start, plain = time.perf_counter(), []
    for request in (request for group in groups for request in group):
        ids = torch.tensor([local.encode(request.prompt)])
        given = local.network.generate(ids, attention_mask=torch.ones_like(ids))
        plain.append(local.tokenizer.decode(given[0, ids.shape[1] :], skip_special_tokens=True))
    middle, ours = time.perf_counter(), list[str]()
    local.ask(groups, lambda request, reply: ours.append(reply.text))
    seconds = {"plain": middle - start, "cached and batched": time.perf_counter() - middle}
    speeds = {name: {"queries_per_second": len(plain) / taken} for name, taken in seconds.items()}
    compare(speeds, "queries_per_second", baseline="plain")
    same = sum(one == other for one, other in zip(plain, ours, strict=True))
    print(f"{same} of {len(plain)} replies are the same.")
    save(
        args.out,
        {"model": args.model, "speeds": speeds, "same_replies": same, "queries": len(plain)},
    )


if __name__ == "__main__":
    main()
