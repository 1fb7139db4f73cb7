"""The pairs that a learner sees."""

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

    def __str__(self) -> str:
        return f"IN: {' '.join(self.input)} OUT: {' '.join(self.output)}"
