"""The contract between a network and everything that trains, decodes or saves it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from jaxtyping import Float, Int
from pydantic import Field
from torch import Tensor, nn

from mlc_lab.base.settings import Settings
from mlc_lab.data.episodes import Task
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.models.devices import send
from mlc_lab.models.sites import Site
from mlc_lab.models.symbols import SourceSymbols, TargetSymbols


class ModelConfig(Settings):
    """Subclass it to add a network's own keys."""

    additional_context: bool = True
    """Whether the support is part of the encoder's input."""
    dropout: float = Field(default=0.0, ge=0, lt=1)


class Architecture(nn.Module, ABC):
    """A network that answers queries from a support, one colour after another.

    A subclass gives `make_batch` and `next_token_logits`. The rest is optional.
    """

    Config: ClassVar[type[ModelConfig]] = ModelConfig
    takes_any_words: ClassVar[bool] = False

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

    @abstractmethod
    def next_token_logits(
        self, encoded: Any, prefixes: Int[Tensor, "query step"]
    ) -> Float[Tensor, "query step symbol"]:
        """Scores for the symbol after each step, which may not depend on later steps.

        `prefixes` has a row for each query of each task, in order: `SOS`, colours, then `PAD`.
        Scores at `PAD` are ignored, and a query that decoding has finished is all `PAD`.
        """

    def continue_decoding(
        self, encoded: Any, prefixes: Int[Tensor, "query step"], state: Any
    ) -> tuple[Float[Tensor, "query symbol"], Any]:
        """The scores after the last step. To sample faster, return a state for the next call."""
        return self.next_token_logits(encoded, prefixes)[:, -1], None

    def plant_heads(self, *, carry_tokens: bool) -> bool:
        """Start attention heads where training would take them. True if there were any."""
        return False

    def sites(self) -> dict[str, Site]:
        """The activations that `mlc-inspect` may read and replace, by name, earliest first."""
        return {}

    def forward(
        self, batch: Any, prefixes: Int[Tensor, "query step"]
    ) -> Float[Tensor, "query step symbol"]:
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
