"""Similarity-driven meta-learning (Conklin et al., 2021), with exact second derivatives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import exp
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from pydantic import Field
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings
from mlc_lab.core.episodes import Episode, Example
from mlc_lab.training.objectives import Objective, Turn


class Batches(NamedTuple):
    members: Any
    neighbours: Any
    inner_rate: float
    """For a loss that is a mean over tokens."""


class MetaLoss(Objective):
    """The loss on a batch, plus that on its neighbours after one SGD step on the batch."""

    def __init__(
        self,
        supervised: Objective,
        neighbour: Callable[[Example, Random], Example],
        inner_rate: float,
        seed: int,
        *,
        per_pair: bool = False,
    ) -> None:
        self._supervised, self._neighbour = supervised, neighbour
        self._inner_rate, self._seed, self._per_pair = inner_rate, seed, per_pair
        self.is_second_order = bool(inner_rate)

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Batches:
        rng = stream(self._seed, "neighbours", turn.step)
        similar = [
            replace(episode, queries=tuple(self._neighbour(q, rng) for q in episode.queries))
            for episode in episodes
        ]
        return self._batches(episodes, similar, turn)

    def _batches(self, own: Sequence[Episode], near: Sequence[Episode], turn: Turn) -> Batches:
        members, neighbours = (self._supervised.prepare(group, turn) for group in (own, near))
        tokens = fmean(len(query.output) + 1 for episode in own for query in episode.queries)
        return Batches(members, neighbours, self._inner_rate * (tokens if self._per_pair else 1))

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
            name: weight - prepared.inner_rate * gradient
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        after = loss_of(lambda *x: functional_call(network, stepped, x), prepared.neighbours)
        return before + after


def _itself(query: Example, _rng: Random) -> Example:
    return query


class MetaOptions(Settings):
    inner_rate: float = Field(default=1e-3, ge=0)
    temperature: float = Field(default=1.0, gt=0)


class MetaLossOnEpisodes(MetaLoss):
    """Half of an episode's queries give the inner step, and their neighbours are among the rest."""

    def __init__(self, supervised: Objective, options: MetaOptions, seed: int) -> None:
        super().__init__(supervised, _itself, options.inner_rate, seed)
        self._temperature = options.temperature

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Batches:
        rng = stream(self._seed, "neighbours", turn.step, turn.rank)
        members, neighbours = [], []
        for episode in episodes:
            own, others = episode.queries[::2], episode.queries[1::2] or episode.queries
            near = tuple(self._near(query, others, rng) for query in own)
            members.append(replace(episode, queries=own, tags=()))
            neighbours.append(replace(episode, queries=near, tags=()))
        return self._batches(members, neighbours, turn)

    def _near(self, query: Example, others: Sequence[Example], rng: Random) -> Example:
        distances = [Levenshtein.distance(query.input, other.input) for other in others]
        weights = [exp((min(distances) - d) / self._temperature) for d in distances]
        return rng.choices(others, weights)[0]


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
