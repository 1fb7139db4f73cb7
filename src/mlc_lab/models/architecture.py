"""What a network must provide, and the symbols by which it reads and writes tokens."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field
from torch import Tensor, nn

from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import Settings
from mlc_lab.core.episodes import Example, Task, Vocabulary, Words
from mlc_lab.core.learner import Answer
from mlc_lab.core.trees import Node
from mlc_lab.models.devices import on_cpu, send
from mlc_lab.models.layers import Site

# The ids that networks use for tokens, laid out as in the published MLC code.

_SEPARATOR = "IO"


class SourceSymbols:
    """Words, colours and `IO` in code point order, then `SOS`, `EOS`, `PAD`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        # The flag keeps a user's token that is spelt IO apart from the separator.
        tokens = {(token, False) for token in vocabulary.words + vocabulary.colours}
        ordered = sorted({*tokens, (_SEPARATOR, True)})
        self.names = (*(token for token, _ in ordered), "SOS", "EOS", "PAD")
        self.separator = ordered.index((_SEPARATOR, True))
        self.start, self.end, self.pad, self.size = range(len(ordered), len(ordered) + 4)
        self._ids = {token: i for i, (token, is_mark) in enumerate(ordered) if not is_mark}

    def ids(self, tokens: Words) -> list[int]:
        return [self._ids[token] for token in tokens]

    def support(self, support: Sequence[Example]) -> list[int]:
        """What follows a query and its `SOS`: `input IO output SOS` for each pair, then `EOS`."""
        ids: list[int] = []
        for pair in support:
            ids += (*self.ids(pair.input), self.separator, *self.ids(pair.output), self.start)
        return [*ids, self.end]


class TargetSymbols:
    """The colours in the vocabulary's order, then `SOS`, `EOS`, `PAD`."""

    has_one_spelling = True
    """Whether just one sequence of symbols gives an output."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        count = len(vocabulary.colours)
        self.names = (*vocabulary.colours, "SOS", "EOS", "PAD")
        self.start, self.end, self.pad, self.size = range(count, count + 4)
        self._ids = {colour: i for i, colour in enumerate(vocabulary.colours)}

    def ids(self, colours: Words) -> list[int]:
        return [self._ids[colour] for colour in colours]

    def tokens(self, symbols: Sequence[int]) -> Words:
        return tuple(self.names[symbol] for symbol in symbols)

    def most_symbols(self, tokens: int) -> int:
        return tokens

    def teacher_forcing(
        self, outputs: Sequence[Words]
    ) -> tuple[Int[Tensor, "query step"], Int[Tensor, "query step"]]:
        """What the decoder reads, and the symbol that should follow at each step."""
        rows = [self.ids(output) for output in outputs]
        prefixes = padded([[self.start, *row] for row in rows], self.pad)
        return prefixes, padded([[*row, self.end] for row in rows], self.pad)


def padded(rows: Sequence[Sequence[int]], fill: int, multiple: int = 1) -> Int[Tensor, "row token"]:
    """Rows of ids as one tensor, filled on the right to a width that `multiple` divides.

    >>> padded([[1, 2, 3], [4]], fill=0).tolist()
    [[1, 2, 3], [4, 0, 0]]
    """
    width = round_up(max([1, *map(len, rows)]), multiple)
    table = np.full((len(rows), width), fill, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


# Laying many short sequences end to end in a few rows, so that little is padding.

# Every new shape makes the CPU's bfloat16 kernels compile again, so widths come in steps.
WIDTH_STEP = 4


class Packing:
    """The place of each present token of each query, in the row that the query belongs to.

    >>> tokens = torch.tensor([[1, 2], [3, 0], [4, 5]])
    >>> packing = Packing(tokens > 0, row_of_query=torch.tensor([0, 0, 1]))
    >>> packing.pack(tokens, fill=0).tolist()
    [[1, 2, 3, 0], [4, 5, 0, 0]]
    """

    def __init__(self, present: Bool[Tensor, "query step"], row_of_query: Int[Tensor, " query"]):
        """The places are worked out on the CPU, so `present` is best given there."""
        self._shape = present.shape
        query, step = on_cpu(present).nonzero(as_tuple=True)
        # A row whose queries are all finished is left out; `rows` names those that remain.
        rows, row, sizes = on_cpu(row_of_query)[query].unique(
            return_inverse=True, return_counts=True
        )
        row_starts = sizes.cumsum(0) - sizes
        column = torch.arange(len(row)) - row_starts[row]
        self._packed_shape = (len(rows), round_up(int(sizes.max()), WIDTH_STEP))
        self.rows, self._row, self._column, self._query, self._step = (
            send(places, row_of_query.device) for places in (rows, row, column, query, step)
        )
        self.query = self._scatter(self._query, fill=-1)
        self.step = self._scatter(self._step, fill=0)

    def pack(self, table: Tensor, fill: int) -> Tensor:
        """Rearrange (query, step, ...) as (row, token, ...)."""
        return self._scatter(table[self._query, self._step], fill)

    def unpack(self, packed: Tensor) -> Tensor:
        """Rearrange (row, token, ...) as (query, step, ...), with zeros where nothing is."""
        table = packed.new_zeros((*self._shape, *packed.shape[2:]))
        return table.index_put((self._query, self._step), packed[self._row, self._column])

    def remaining(self, per_row: Tensor) -> Tensor:
        return per_row if len(per_row) == len(self.rows) else per_row[self.rows]

    def _scatter(self, values: Tensor, fill: int) -> Tensor:
        packed = values.new_full((*self._packed_shape, *values.shape[1:]), fill)
        return packed.index_put((self._row, self._column), values)


# The contract between a network and everything that trains, decodes or saves it.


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
    encodes_each_query_alone = False
    """True lets a task's queries go into different batches, with others of their length."""
    takes_any_words: ClassVar[bool] = False
    takes_any_outputs: ClassVar[bool] = False
    """Whether its output tokens mean nothing by themselves, so that they can stand for others."""
    writes_any_tokens = False
    """Whether it can spell output tokens that its vocabulary lacks."""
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
        """Give the steps behind each query's answer, as text for people."""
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
        """Give logits, or without prefixes its own losses. Torch shares only its gradients."""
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
