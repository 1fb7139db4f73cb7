"""The pairs that a learner sees."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

Words: TypeAlias = tuple[str, ...]

MAX_INPUT_TOKENS = 256
MAX_OUTPUT_TOKENS = 4096


class Example(NamedTuple):
    """An input and its output.

    >>> print(Example(("dax", "fep"), ("RED", "RED")))
    IN: dax fep OUT: RED RED
    """

    input: Words
    output: Words

    def rename(self, words: Mapping[str, str], colours: Mapping[str, str]) -> "Example":
        return Example(
            tuple(map(words.get, self.input, self.input)),
            tuple(map(colours.get, self.output, self.output)),
        )

    def __str__(self) -> str:
        return f"IN: {' '.join(self.input)} OUT: {' '.join(self.output)}"
