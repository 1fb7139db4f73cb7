"""What the training loop minimises."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.data.episodes import Episode, Task
from mlc_lab.models.architecture import Architecture


class Objective(Protocol):
    def prepare(self, episodes: Sequence[Episode], rank: int, processes: int) -> Any:
        """One process's share of a step's episodes, as CPU tensors. It may run in a worker."""

    def loss(self, network: nn.Module, prepared: Any) -> Float[Tensor, ""]:
        """Scaled so that its mean over processes is the loss of the whole step."""


class Supervised(NamedTuple):
    batch: Any
    prefixes: Int[Tensor, "query step"]
    following: Int[Tensor, "query step"]
    tokens_per_process: float


class NextTokenLoss:
    """Cross-entropy, averaged over all target tokens of the step, end marks included."""

    def __init__(self, encoder: Architecture, *, share_support: bool) -> None:
        self._encoder = encoder
        self._share_support = share_support

    def prepare(self, episodes: Sequence[Episode], rank: int, processes: int) -> Supervised:
        tokens = sum(len(query.output) + 1 for episode in episodes for query in episode.queries)
        own = episodes[rank::processes]
        if self._share_support:
            batch = self._encoder.make_shared_batch([episode.task for episode in own])
        else:
            alone = [Task(e.support, (query.input,)) for e in own for query in e.queries]
            batch = self._encoder.make_batch(alone)
        outputs = [query.output for episode in own for query in episode.queries]
        return Supervised(batch, *self._encoder.target.teacher_forcing(outputs), tokens / processes)

    def loss(self, network: nn.Module, prepared: Supervised) -> Float[Tensor, ""]:
        total = functional.cross_entropy(
            network(prepared.batch, prepared.prefixes).flatten(0, 1).float(),
            prepared.following.flatten(),
            ignore_index=self._encoder.target.pad,
            reduction="sum",
        )
        return total / prepared.tokens_per_process
