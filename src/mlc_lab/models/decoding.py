"""Greedy decoding, sampling and log-likelihoods, for any architecture."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mlc_lab.core.episodes import Episode, Task
from mlc_lab.core.examples import Words
from mlc_lab.core.learner import CAPPED, OK, Answer
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.models.contract import checked_answers

NOTHING = -1
"""Stands after the last symbol of a sample. A network may well emit `PAD`."""
_SAMPLING_MARGIN = 2


class Decoded(NamedTuple):
    """One sample for each query."""

    answers: list[Answer]
    symbols: Int[Tensor, "query step"]
    log_probabilities: Float[Tensor, "query step"]


@torch.no_grad()
def greedy(network: Architecture, tasks: Sequence[Task], cap: int) -> list[Answer]:
    """An answer for each query of each task."""
    target, device = network.target, network.device
    batch = to_device(network.make_batch(tasks), device)
    count = sum(len(task.queries) for task in tasks)
    if network.defines("decode"):
        return decode_batch(network, batch, count, cap)
    encoded = network.encode(batch)
    emitted = torch.full((count, 1), target.start, device=device)
    going = torch.ones(count, 1, dtype=torch.bool, device=device)
    go_on, state = _stepper(network), None
    # One step more than the cap, to see whether an answer of just that length ends there.
    for _ in range(cap + 1):
        logits, state = go_on(encoded, emitted.where(going, target.pad), state)
        choice = logits.argmax(-1, keepdim=True)
        emitted = torch.cat([emitted, choice], dim=1)
        going &= choice < target.start
        if not going.any():
            break
    return [_read(network, row, cap) for row in emitted[:, 1:].tolist()]


def _stepper(network: Architecture) -> Callable[[Any, Tensor, Any], tuple[Tensor, Any]]:
    """`continue_decoding`, unless it would pass by a hook or a subclass's own scores."""
    names = {"continue_decoding", "next_token_logits"}
    latest = next(vars(kind) for kind in type(network).__mro__ if names & vars(kind).keys())
    is_hooked = any(part._forward_hooks or part._forward_pre_hooks for part in network.modules())
    if "continue_decoding" in latest and not is_hooked:
        return network.continue_decoding
    return partial(Architecture.continue_decoding, network)


def decode_batch(network: Architecture, batch: Any, count: int, cap: int) -> list[Answer]:
    """By the network's own decoding."""
    return checked_answers(type(network).__name__, network.decode(batch, cap), count, cap)


@torch.no_grad()
def sample_groups(
    network: Architecture, batch: Any, episodes: Sequence[Episode], size: int
) -> list[Decoded]:
    """Several samples at temperature 1. `batch` is of these episodes, on the network's device."""
    lengths = [len(query.output) for episode in episodes for query in episode.queries]
    encoded = network.encode(batch)
    return [
        _sample(network, encoded, len(lengths), max(lengths) + _SAMPLING_MARGIN)
        for _ in range(size)
    ]


@torch.no_grad()
def sample(network: Architecture, batch: Any, count: int, cap: int) -> Decoded:
    """One sample at temperature 1 for each of the batch's `count` queries."""
    return _sample(network, network.encode(batch), count, cap)


def _sample(network: Architecture, encoded: Any, count: int, cap: int) -> Decoded:
    target = network.target
    emitted = torch.full((count, 1), target.start, device=network.device)
    going = torch.ones_like(emitted, dtype=torch.bool)
    go_on, state, chances = _stepper(network), None, []
    for _ in range(cap + 1):
        logits, state = go_on(encoded, emitted.where(going, target.pad), state)
        scores = logits.float().where(going, 0).log_softmax(-1)
        choice = scores.exp().multinomial(1)
        chances.append(scores.gather(1, choice))
        emitted = torch.cat([emitted, choice.where(going, NOTHING)], dim=1)
        going &= choice < target.start
        if not going.any():
            break
    answers = [_read(network, row, cap) for row in emitted[:, 1:].tolist()]
    return Decoded(answers, emitted[:, 1:], torch.cat(chances, dim=1))


def symbol_scores(
    network: Architecture, encoded: Any, symbols: Int[Tensor, "query step"]
) -> Float[Tensor, "query step"]:
    """The log-probability of each sampled symbol, with its gradient."""
    before = torch.cat([torch.full_like(symbols[:, :1], network.target.start), symbols[:, :-1]], 1)
    logits = network.next_token_logits(
        encoded, before.where(symbols != NOTHING, network.target.pad)
    )
    return logits.float().log_softmax(-1).gather(-1, symbols.clamp(min=0)[..., None])[..., 0]


def _read(network: Architecture, symbols: list[int], cap: int) -> Answer:
    target = network.target
    length = next((i for i, symbol in enumerate(symbols) if symbol >= target.start), len(symbols))
    words = tuple(target.names[symbol] for symbol in symbols[:length])
    if length > cap:
        return Answer(words[:cap], CAPPED)
    return Answer(words, OK if symbols[length] == target.end else "special_token")


def symbol_log_likelihoods(
    network: Architecture, tasks: Sequence[Task], outputs: Sequence[Words]
) -> list[list[float]]:
    """For an output to each query of each task, with its end mark as the last symbol."""
    chosen, _ = _teacher_forced(network, tasks, outputs)
    return [row[: len(output) + 1] for row, output in zip(chosen.tolist(), outputs, strict=True)]


def chances_of(
    network: Architecture, tasks: Sequence[Task], outputs: Sequence[Words]
) -> list[tuple[bool, float]]:
    """Whether greedy decoding gives each output, and the chance that a sample does.

    One pass tells both: greedy decoding gives an output if each of its symbols scores highest.
    A network's own decoding has no chances, so its answer counts as certain.
    """
    if network.defines("decode"):
        answers = greedy(network, tasks, max(map(len, outputs)))
        right = map(Answer.is_right, answers, outputs)
        return [(is_right, float(is_right)) for is_right in right]
    chosen, is_highest = _teacher_forced(network, tasks, outputs)
    return list(
        zip(is_highest.all(1).tolist(), chosen.cpu().double().sum(1).exp().tolist(), strict=True)
    )


@torch.no_grad()
def _teacher_forced(
    network: Architecture, tasks: Sequence[Task], outputs: Sequence[Words]
) -> tuple[Tensor, Tensor]:
    inputs = (network.make_batch(tasks), *network.target.teacher_forcing(outputs))
    batch, prefixes, following = to_device(inputs, network.device)
    return judge_steps(network(batch, prefixes), following, network.target.pad)


def judge_steps(
    logits: Float[Tensor, "query step symbol"], following: Int[Tensor, "query step"], pad: int
) -> tuple[Float[Tensor, "query step"], Bool[Tensor, "query step"]]:
    """Each following symbol's log-probability, and whether it leads. At padding, 0 and True."""
    is_padding = following == pad
    chosen = logits.log_softmax(-1).gather(-1, following[..., None])[..., 0]
    return chosen.where(~is_padding, 0), (logits.argmax(-1) == following) | is_padding
