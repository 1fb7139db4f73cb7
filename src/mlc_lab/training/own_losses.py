"""The objective of an architecture that brings its own losses, and may learn from the parse."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode
from mlc_lab.models.architecture import Architecture, TrainingEpisode
from mlc_lab.models.contract import blaming, check_losses
from mlc_lab.tasks.colours.samplers.inputs import parses_to_teach
from mlc_lab.training.objectives import Objective, Turn


class OwnLosses(Objective):
    def __init__(self, encoder: Architecture, free_steps: int, seed: int) -> None:
        self._encoder, self._free_steps, self._seed = encoder, free_steps, seed
        self._name = type(encoder).__name__
        self._latest: dict[str, Tensor] = {}

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Any:
        rng = stream(self._seed, "free steps", turn.step, turn.rank)
        own = episodes[turn.rank :: turn.processes]
        taught = [self._as_taught(episode, rng) for episode in own]
        with blaming(f"{self._name}.make_training_batch"):
            return self._encoder.make_training_batch(taught)

    def loss(self, network: Callable[..., Any], prepared: Any) -> Float[Tensor, ""]:
        with blaming(f"{self._name}.losses"):
            losses: dict[str, Tensor] = network(prepared)
        check_losses(self._name, losses)
        self._latest = {name: loss.detach() for name, loss in losses.items()}
        return torch.stack(list(losses.values())).sum()

    def measures(self) -> dict[str, Tensor]:
        return self._latest

    def _as_taught(self, episode: Episode, rng: Random) -> TrainingEpisode:
        if not self._encoder.learns_from_parse:
            return TrainingEpisode(episode.support, episode.queries, {})
        pairs, grammar = episode.support + episode.queries, episode.grammar
        if grammar is None or not grammar.gives(pairs):
            raise UserError(
                f"{self._name} learns from the parse, and {episode.where} has "
                "no grammar that gives its pairs. Train on episodes with their grammars, under the "
                'condition "algebraic".'
            )
        parses = parses_to_teach(grammar, pairs, self._free_steps, rng)
        return TrainingEpisode(episode.support, episode.queries, parses)
