"""Similarity-driven meta-learning (Conklin et al., 2021), with exact second derivatives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from mlc_lab.base.randomness import stream
from mlc_lab.data.episodes import Episode
from mlc_lab.grammar.examples import Example
from mlc_lab.training.objectives import NextTokenLoss, Objective, Supervised, Turn


class Batches(NamedTuple):
    members: Supervised
    neighbours: Supervised


class MetaLoss(Objective):
    """The loss on a batch, plus that on its neighbours after one SGD step on the batch."""

    def __init__(
        self,
        supervised: NextTokenLoss,
        neighbour: Callable[[Example, Random], Example],
        inner_rate: float,
        seed: int,
    ) -> None:
        self._supervised, self._neighbour = supervised, neighbour
        self._inner_rate, self._seed = inner_rate, seed
        self.is_second_order = bool(inner_rate)

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Batches:
        rng = stream(self._seed, "neighbours", turn.step)
        similar = [
            replace(episode, queries=tuple(self._neighbour(q, rng) for q in episode.queries))
            for episode in episodes
        ]
        return Batches(*(self._supervised.prepare(group, turn) for group in (episodes, similar)))

    def loss(self, network: nn.Module, prepared: Batches) -> Float[Tensor, ""]:
        loss_of = self._supervised.loss
        if not self.is_second_order:
            return loss_of(network, prepared.members) + loss_of(network, prepared.neighbours)
        weights = {name: w for name, w in network.named_parameters() if w.requires_grad}
        # Only this pass is differentiated twice, so the other may use the fused kernels.
        with _twice_differentiable():
            before = loss_of(network, prepared.members)
            gradients = torch.autograd.grad(
                before, list(weights.values()), create_graph=True, materialize_grads=True
            )
        stepped = {
            name: weight - self._inner_rate * gradient
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        after = loss_of(lambda *x: functional_call(network, stepped, x), prepared.neighbours)
        return before + after


@contextmanager
def _twice_differentiable() -> Iterator[None]:
    """Fused attention and LSTM kernels lack a second derivative."""
    backends: tuple[Any, ...] = torch.backends.mkldnn, torch.backends.cudnn
    were_enabled = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for backend, was_enabled in zip(backends, were_enabled, strict=True):
            backend.enabled = was_enabled
