"""Laying many short sequences end to end in a few rows, so that little is padding."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mlc_lab.models.devices import on_cpu, send
from mlc_lab.models.symbols import round_up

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
