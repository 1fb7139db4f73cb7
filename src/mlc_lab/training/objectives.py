"""What the training loop minimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mlc_lab.core.episodes import Episode, Task
from mlc_lab.models.architecture import Architecture
from mlc_lab.training.config import TrainConfig

__all__ = ["Objective", "Setup"]


class Turn(NamedTuple):
    """A step, and which share of the episodes to take. The loop hands over only a process's own."""

    step: int = 0
    rank: int = 0
    processes: int = 1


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
        """Of the latest step, for the log. A tensor is read later, which spares a GPU a wait."""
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
    tokens_per_process: float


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
        tokens = sum(len(query.output) + 1 for episode in episodes for query in episode.queries)
        own = episodes[turn.rank :: turn.processes]
        outputs = [query.output for episode in own for query in episode.queries]
        prefixes, following = self._encoder.target.teacher_forcing(outputs)
        return Supervised(self.batch_of(own), prefixes, following, tokens / turn.processes)

    def loss(self, network: Callable[..., Tensor], prepared: Supervised) -> Float[Tensor, ""]:
        total = functional.cross_entropy(
            _at_least_float(network(prepared.batch, prepared.prefixes).flatten(0, 1)),
            prepared.following.flatten(),
            ignore_index=self._encoder.target.pad,
            reduction="sum",
        )
        return total / prepared.tokens_per_process

    def weight(self, prepared: Supervised) -> float:
        return prepared.tokens_per_process


def _at_least_float(logits: Tensor) -> Tensor:
    return logits.float() if logits.element_size() < 4 else logits
