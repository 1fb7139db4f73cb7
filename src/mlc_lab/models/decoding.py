"""Greedy decoding and log-likelihoods, for any architecture."""

from collections.abc import Sequence

import torch

from mlc_lab.data.episodes import Task
from mlc_lab.grammar.examples import Words
from mlc_lab.learners.protocol import CAPPED, OK, Answer
from mlc_lab.models.architecture import Architecture, to_device


@torch.no_grad()
def greedy(network: Architecture, tasks: Sequence[Task], cap: int) -> list[Answer]:
    """An answer for each query of each task."""
    target, device = network.target, network.device
    encoded = network.encode(to_device(network.make_batch(tasks), device))
    count = sum(len(task.queries) for task in tasks)
    emitted = torch.full((count, 1), target.start, device=device)
    going = torch.ones(count, 1, dtype=torch.bool, device=device)
    # One step more than the cap, to see whether an answer of just that length ends there.
    for _ in range(cap + 1):
        logits = network.next_token_logits(encoded, emitted.where(going, target.pad))
        choice = logits[:, -1:].argmax(-1)
        emitted = torch.cat([emitted, choice], dim=1)
        going &= choice < target.start
        if not going.any():
            break
    return [_read(network, row, cap) for row in emitted[:, 1:].tolist()]


def _read(network: Architecture, symbols: list[int], cap: int) -> Answer:
    target = network.target
    length = next((i for i, symbol in enumerate(symbols) if symbol >= target.start), len(symbols))
    words = tuple(target.names[symbol] for symbol in symbols[:length])
    if length > cap:
        return Answer(words[:cap], CAPPED)
    return Answer(words, OK if symbols[length] == target.end else "special_token")


def log_likelihoods(
    network: Architecture, tasks: Sequence[Task], outputs: Sequence[Words]
) -> list[float]:
    """Of an output for each query of each task, its end mark included."""
    return [sum(row) for row in symbol_log_likelihoods(network, tasks, outputs)]


@torch.no_grad()
def symbol_log_likelihoods(
    network: Architecture, tasks: Sequence[Task], outputs: Sequence[Words]
) -> list[list[float]]:
    inputs = (network.make_batch(tasks), *network.target.teacher_forcing(outputs))
    batch, prefixes, following = to_device(inputs, network.device)
    chosen = network(batch, prefixes).log_softmax(-1).gather(-1, following[..., None])[..., 0]
    return [row[: len(output) + 1] for row, output in zip(chosen.tolist(), outputs, strict=True)]
