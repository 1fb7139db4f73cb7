"""The ids that networks use for tokens, and how sequences of them are laid out in rows."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mlc_lab.core.episodes import Vocabulary
from mlc_lab.core.examples import Example, Words
from mlc_lab.models.devices import on_cpu, send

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

    def __init__(self, vocabulary: Vocabulary) -> None:
        count = len(vocabulary.colours)
        self.names = (*vocabulary.colours, "SOS", "EOS", "PAD")
        self.start, self.end, self.pad, self.size = range(count, count + 4)
        self._ids = {colour: i for i, colour in enumerate(vocabulary.colours)}

    def ids(self, colours: Words) -> list[int]:
        return [self._ids[colour] for colour in colours]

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
    """Where each present token of each query lies, given the row that the query belongs to.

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
        """From (query, step, ...) to (row, token, ...)."""
        return self._scatter(table[self._query, self._step], fill)

    def unpack(self, packed: Tensor) -> Tensor:
        """From (row, token, ...) back to (query, step, ...), with zeros where nothing is."""
        table = packed.new_zeros((*self._shape, *packed.shape[2:]))
        return table.index_put((self._query, self._step), packed[self._row, self._column])

    def remaining(self, per_row: Tensor) -> Tensor:
        return per_row if len(per_row) == len(self.rows) else per_row[self.rows]

    def _scatter(self, values: Tensor, fill: int) -> Tensor:
        packed = values.new_full((*self._packed_shape, *values.shape[1:]), fill)
        return packed.index_put((self._row, self._column), values)
