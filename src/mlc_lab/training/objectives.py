"""What the training loop minimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, pairwise
from random import Random
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode, Task
from mlc_lab.models.architecture import Architecture, TrainingEpisode
from mlc_lab.models.contract import blaming, check_losses
from mlc_lab.tasks.colours.inputs import parses_to_teach
from mlc_lab.training.config import TrainConfig

__all__ = ["Objective", "Setup"]


class Turn(NamedTuple):
    """Where a run stands when a batch is prepared."""

    step: int = 0


class Objective(ABC):
    is_second_order = False
    """Whether its loss holds a gradient, so that the network is differentiated twice."""

    @abstractmethod
    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Any:
        """One process's share of a step's episodes, as CPU tensors. It may run in a worker."""

    @abstractmethod
    def loss(self, network: Any, prepared: Any) -> Float[Tensor, ""]:
        """A mean over the tokens, or whatever else `weight` counts."""

    def weight(self, prepared: Any) -> float:
        """How much this process's loss counts beside the others', as shares differ in size."""
        return 1.0

    def measures(self) -> Mapping[str, float | Tensor]:
        """Give the latest step's numbers for the log. A tensor is read later, to spare a GPU a
        wait.
        """
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027 (most have no state)
        pass


class Setup(NamedTuple):
    """What an objective is made from: `mlc-train` calls `YourObjective(setup)`."""

    network: Architecture
    """Before its first step."""
    encoder: Architecture
    """A copy that stays on the CPU, for workers to make batches with."""
    supervised: Objective
    """The architecture's own losses if it has any, and else the next token's."""
    config: TrainConfig
    seed: int
    primitives: frozenset[str] | None = None


class Supervised(NamedTuple):
    batch: Any
    prefixes: Int[Tensor, "query step"]
    following: Int[Tensor, "query step"]
    tokens: int


class NextTokenLoss(Objective):
    """Cross-entropy, averaged over all target tokens of the step, end marks included."""

    def __init__(self, encoder: Architecture, *, share_support: bool) -> None:
        self._encoder = encoder
        self._share_support = share_support

    def batch_of(self, episodes: Sequence[Episode]) -> Any:
        if self._share_support:
            return self._encoder.make_shared_batch([episode.task for episode in episodes])
        alone = [Task(e.support, (query.input,)) for e in episodes for query in e.queries]
        return self._encoder.make_batch(alone)

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Supervised:
        ids = self._encoder.target.ids
        tokens = sum(
            len(ids(query.output)) + 1 for episode in episodes for query in episode.queries
        )
        outputs = [query.output for episode in episodes for query in episode.queries]
        prefixes, following = self._encoder.target.teacher_forcing(outputs)
        return Supervised(self.batch_of(episodes), prefixes, following, tokens)

    def loss(self, network: Callable[..., Tensor], prepared: Supervised) -> Float[Tensor, ""]:
        total = functional.cross_entropy(
            _at_least_float(network(prepared.batch, prepared.prefixes).flatten(0, 1)),
            prepared.following.flatten(),
            ignore_index=self._encoder.target.pad,
            reduction="sum",
        )
        return total / prepared.tokens

    def weight(self, prepared: Supervised) -> float:
        return prepared.tokens


def _at_least_float(logits: Tensor) -> Tensor:
    return logits.float() if logits.element_size() < 4 else logits


# Running a batch in groups of similar length: the same loss, with less padding.
#
# Sorting whole batches by length saves as much, but each step then sees one length alone, which
# changes what the network learns.


class InLengthGroups(Objective):
    def __init__(self, supervised: NextTokenLoss, groups: int) -> None:
        self._supervised, self._groups = supervised, groups

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> list[Supervised]:
        ordered = sorted(episodes, key=_steps)
        cuts = least_padding([*map(_steps, ordered)], self._groups)
        groups = [self._supervised.prepare(ordered[a:b], turn) for a, b in pairwise(cuts)]
        tokens = sum(group.tokens for group in groups)
        return [group._replace(tokens=tokens) for group in groups]

    def loss(self, network: Any, prepared: list[Supervised]) -> Float[Tensor, ""]:
        return torch.stack([self._supervised.loss(network, group) for group in prepared]).sum()


def least_padding(lengths: Sequence[int], groups: int) -> tuple[int, ...]:
    """Find where to cut ascending lengths into groups with the least padding.

    >>> least_padding([1, 2, 2, 9, 10], 2), least_padding([3, 3], 2)
    ((0, 3, 5), (0, 2))
    """
    rises = [at for at in range(1, len(lengths)) if lengths[at] > lengths[at - 1]]
    ways = ((0, *cuts, len(lengths)) for cuts in combinations(rises, min(groups - 1, len(rises))))
    return min(ways, key=lambda cuts: sum((b - a) * lengths[b - 1] for a, b in pairwise(cuts)))


def _steps(episode: Episode) -> int:
    return max(len(query.output) for query in episode.queries) + 1


# The objective of an architecture that brings its own losses, and may learn from the parse.


class OwnLosses(Objective):
    def __init__(self, encoder: Architecture, free_steps: int, seed: int) -> None:
        self._encoder, self._free_steps, self._seed = encoder, free_steps, seed
        self._name = type(encoder).__name__
        self._latest: dict[str, Tensor] = {}

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Any:
        rng = stream(self._seed, "free steps", turn.step, 0)
        taught = [self._as_taught(episode, rng) for episode in episodes]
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
