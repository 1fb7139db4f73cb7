"""The contract between a network and everything that trains, decodes or saves it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Float, Int
from pydantic import Field
from torch import Tensor, nn

from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import Settings
from mlc_lab.core.episodes import Task, Vocabulary
from mlc_lab.core.examples import Example, Words
from mlc_lab.core.learner import Answer
from mlc_lab.core.trees import Node
from mlc_lab.models.devices import send
from mlc_lab.models.layers import Site
from mlc_lab.models.symbols import SourceSymbols, TargetSymbols


class ModelConfig(Settings):
    """Subclass it to add a network's own keys."""

    additional_context: bool = True
    """Whether the support is part of the encoder's input."""
    dropout: float = Field(default=0.0, ge=0, lt=1)


class TrainingEpisode(NamedTuple):
    """What a network's own losses may learn from."""

    support: tuple[Example, ...]
    queries: tuple[Example, ...]
    parses: Mapping[Words, Node]
    """Of each input, and of those that `free_steps` adds. Empty unless `learns_from_parse`."""


class Architecture(nn.Module, ABC):
    """A network that answers queries from a support.

    A subclass gives `make_batch` and `next_token_logits`, which serves both training and decoding.
    `losses` takes its place in the one, and `decode` in the other. The rest is optional.
    """

    Config: ClassVar[type[ModelConfig]] = ModelConfig
    takes_any_words: ClassVar[bool] = False
    takes_any_outputs: ClassVar[bool] = False
    """Whether its output tokens mean nothing by themselves, so that they can stand for others."""
    learns_from_parse: ClassVar[bool] = False
    has_lookup_built_in: ClassVar[bool] = False

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config = config
        self.vocabulary = vocabulary
        self.source = SourceSymbols(vocabulary)
        self.target = TargetSymbols(vocabulary)

    @abstractmethod
    def make_batch(self, tasks: Sequence[Task]) -> Any:
        """The tasks as CPU tensors, alone or in tuples, lists or dicts. It uses no weights."""

    def make_shared_batch(self, tasks: Sequence[Task]) -> Any:
        """A cheaper batch for training alone, in which a task's queries share its support."""
        return self.make_batch(tasks)

    def encode(self, batch: Any) -> Any:
        """The work that does not depend on the answers, which decoding then does only once."""
        return batch

    def next_token_logits(
        self, encoded: Any, prefixes: Int[Tensor, "query step"]
    ) -> Float[Tensor, "query step symbol"]:
        """Scores for the symbol after each step, which may not depend on later steps.

        `prefixes` has a row for each query of each task, in order: `SOS`, colours, then `PAD`.
        Scores at `PAD` are ignored, and a query that decoding has finished is all `PAD`.
        """
        raise UserError(
            f"{type(self).__name__} does not answer token by token, so it has no scores for the "
            "next token, which this needs. Use another architecture."
        )

    def make_training_batch(self, episodes: Sequence[TrainingEpisode]) -> Any:
        """What `losses` needs, as CPU tensors. It uses no weights."""
        raise NotImplementedError

    def losses(self, batch: Any) -> dict[str, Float[Tensor, ""]]:
        """Training minimises their sum, and logs each by its name."""
        raise NotImplementedError

    def decode(self, batch: Any, cap: int) -> list[Answer]:
        """An answer of at most `cap` tokens for each query, from what `make_batch` gave."""
        raise NotImplementedError

    def explain(self, task: Task, cap: int) -> list[str]:
        """For each query, the steps behind its answer, as text for people."""
        raise NotImplementedError

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Architecture, method)

    def continue_decoding(
        self, encoded: Any, prefixes: Int[Tensor, "query step"], state: Any
    ) -> tuple[Float[Tensor, "query symbol"], Any]:
        """The scores after the last step. To decode faster, return a state for the next call."""
        return self.next_token_logits(encoded, prefixes)[:, -1], None

    def plant_heads(self, *, carry_tokens: bool) -> bool:
        """Start attention heads where training would take them. True if there were any."""
        return False

    def keep_to_trained_positions(self, initial: Mapping[str, Tensor]) -> None:
        """Stop reading the position embeddings that still have these initial weights."""

    def sites(self) -> dict[str, Site]:
        """The activations that `mlc-inspect` may read and replace, by name, earliest first."""
        return {}

    def as_inspected(self) -> "Architecture":
        """The network whose activations are analysed, if its decoding must be simpler for that."""
        return self

    def forward(self, batch: Any, prefixes: Int[Tensor, "query step"] | None = None) -> Any:
        """Without prefixes, its own losses: torch shares gradients only for calls of `forward`."""
        if prefixes is None:
            return self.losses(batch)
        return self.next_token_logits(self.encode(batch), prefixes)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return send(batch, device)
    if isinstance(batch, dict):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        moved = [to_device(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(moved)
    return batch
