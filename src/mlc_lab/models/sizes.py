"""Refusing a network that is too large, before it fills the memory."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mlc_lab.base.errors import UserError
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.models.architecture import Architecture, ModelConfig
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY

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
    """For its shapes, or to load weights into: it leaves the caller's random stream alone."""
    with torch.random.fork_rng(devices=[]), _Budget(config):
        return kind(config, vocabulary)


def check_size(kind: type[Architecture], config: ModelConfig) -> None:
    """Without the data, which may take minutes to read."""
    try:
        build_within_limits(kind, config, DEFAULT_VOCABULARY)
    except _TooLargeError:
        raise
    except Exception:
        return  # It may need the data's own tokens. Any other fault is named when it has them.
