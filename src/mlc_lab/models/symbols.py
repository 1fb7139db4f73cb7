"""The ids that networks use for tokens, laid out as in the published MLC code."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mlc_lab.core.examples import Example, Words
from mlc_lab.core.vocabulary import Vocabulary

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
