"""Refusing an architecture that is broken or too large, before any training."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode, Vocabulary
from mlc_lab.core.learner import Answer
from mlc_lab.models.architecture import Architecture, ModelConfig
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY

# Trying an architecture on two episodes, so that a broken one fails before it trains.

_SMALL_CAP = 6


@contextmanager
def blaming(part: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{part} raised {type(error).__name__}: {error}. See "
            "docs/reference/own-architecture.md for what it is given; "
            "MLC_LAB_TRACEBACK=1 shows where this happened."
        ) from error


def check_contract(network: Architecture, episodes: Sequence[Episode]) -> None:
    name = type(network).__name__
    if not hasattr(network, "target"):
        raise UserError(f"{name}.__init__ must call super().__init__(config, vocabulary).")
    # Short and long side by side, so that there is padding to get wrong.
    first, second = episodes[0], episodes[-1]
    half = len(first.support) // 2
    short, long = (tuple(sorted(e.queries, key=lambda q: len(q.input))) for e in (first, second))
    first = replace(first, support=first.support[:half], queries=short[:3], tags=())
    second = replace(second, queries=long[-4:], tags=())
    network.eval()
    if network.defines("next_token_logits"):
        _check_logits(network, first, second)
    if network.defines("decode"):
        _check_decoding(network, first, second)


def check_losses(name: str, losses: object) -> None:
    if not (
        isinstance(losses, dict)
        and all(isinstance(loss, Tensor) and loss.dim() == 0 for loss in losses.values())
        and any(loss.requires_grad for loss in losses.values())
    ):
        raise UserError(
            f"{name}.losses must return a dict from names to tensors of one number each, "
            "and some must have a gradient."
        )


@torch.no_grad()
def _check_decoding(network: Architecture, first: Episode, second: Episode) -> None:
    name = type(network).__name__

    def decode(*episodes: Episode) -> list[Answer]:
        with blaming(f"{name}.make_batch"):
            batch = network.make_batch([episode.task for episode in episodes])
        with blaming(f"{name}.decode"):
            answers: object = network.decode(batch, _SMALL_CAP)
        return checked_answers(name, answers, sum(len(e.queries) for e in episodes), _SMALL_CAP)

    if decode(first, second) != decode(first) + decode(second):
        raise UserError(
            f"{name} answers a task differently beside another task, so its answers would depend "
            "on the batch size. Keep padding and randomness out of decode."
        )


def checked_answers(name: str, answers: object, count: int, cap: int) -> list[Answer]:
    """One answer too few would shift all later ones to other queries."""
    if not (
        isinstance(answers, list)
        and len(answers) == count
        and all(isinstance(answer, Answer) and len(answer.words) <= cap for answer in answers)
    ):
        raise UserError(
            f"{name}.decode must return a list with an Answer of at most {cap} tokens for each "
            f"of the {count} queries, but returned {shorten(repr(answers), 100)}."
        )
    return [Answer(tuple(answer.words), answer.status) for answer in answers]


def _check_logits(network: Architecture, first: Episode, second: Episode) -> None:
    name = type(network).__name__
    outputs = [query.output for query in first.queries + second.queries]
    prefixes, _ = network.target.teacher_forcing(outputs)
    present = prefixes != network.target.pad
    logits = _logits(network, [first, second], prefixes)
    if not logits.requires_grad:
        raise UserError(f"{name}.next_token_logits has no gradient. It must use trainable weights.")
    if not logits[present].isfinite().all():
        raise UserError(f"{name}.next_token_logits gave scores that are not finite. Check masks.")
    for steps in (1, 2):
        early = _logits(network, [first, second], prefixes[:, :steps])
        if not _agree(early, logits[:, :steps], present[:, :steps]):
            raise UserError(
                f"{name}.next_token_logits changes with later steps of the prefix, so training "
                "would show it the answer. Mask them, and use no randomness in evaluation mode."
            )
    alone = _logits(network, [first], prefixes[: len(first.queries)])
    if not _agree(alone, logits[: len(alone)], present[: len(alone)]):
        raise UserError(
            f"{name} scores a task differently beside another task, so its answers would depend "
            "on the batch size. Keep the padding of make_batch from reaching the scores."
        )


def _logits(network: Architecture, episodes: Sequence[Episode], prefixes: Tensor) -> Tensor:
    name = type(network).__name__
    with blaming(f"{name}.make_batch"):
        batch = network.make_batch([episode.task for episode in episodes])
    with blaming(f"{name}.encode"):
        encoded = network.encode(batch)
    with blaming(f"{name}.next_token_logits"):
        logits: object = network.next_token_logits(encoded, prefixes)
    expected = (*prefixes.shape, network.target.size)
    if not isinstance(logits, Tensor) or logits.shape != expected:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(
            f"{name}.next_token_logits must return a tensor of shape (query, step, symbol), "
            f"here {expected}, but returned {found}."
        )
    return logits


def _agree(one: Tensor, other: Tensor, present: Tensor) -> bool:
    return torch.allclose(one[present], other[present], rtol=1e-3, atol=1e-4)


# Refusing a network that is too large, before it fills the memory.

MAX_TENSORS = 5000
MAX_WEIGHTS = 10**9

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class _TooLargeError(UserError):
    pass


class _Budget(TorchFunctionMode):
    """Counts tensors before they are made, since any key of any config might be a size."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._config, self._tensors, self._weights = config, 0, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            size = args[0] if args and isinstance(args[0], Sequence) else args
            self._count(math.prod(kwargs.get("size", size)))
        elif func is torch.Tensor.clone:  # As in layers that are copies of a first.
            self._count(args[0].numel())
        return func(*args, **kwargs)

    def _count(self, weights: int) -> None:
        self._tensors, self._weights = self._tensors + 1, self._weights + weights
        for what, count, most in (
            ("tensors", self._tensors, MAX_TENSORS),
            ("weights", self._weights, MAX_WEIGHTS),
        ):
            if count > most:
                raise _TooLargeError(
                    f"The network passes the limit of {most:,} {what}. Lower the sizes in its "
                    f"model config: {json.dumps(self._config.model_dump(mode='json'))}."
                )


def build_within_limits(
    kind: type[Architecture], config: ModelConfig, vocabulary: Vocabulary
) -> Architecture:
    """Build a network that is not too large, and leave the caller's random stream alone."""
    with torch.random.fork_rng(devices=[]), _Budget(config):
        return kind(config, vocabulary)


def check_size(kind: type[Architecture], config: ModelConfig) -> None:
    """Refuse too large a network without waiting for the data, which may take minutes to read."""
    try:
        build_within_limits(kind, config, DEFAULT_VOCABULARY)
    except _TooLargeError:
        raise
    except Exception:
        return  # It may need the data's own tokens. Any other fault is named when it has them.
