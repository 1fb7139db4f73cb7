"""The pairs that a learner sees."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mlc_lab.base.errors import UserError

Words: TypeAlias = tuple[str, ...]
Span: TypeAlias = tuple[int, int]
"""Token positions from a start up to, but not including, an end."""

ARROW = re.compile("--?>|→")
MAX_INPUT_TOKENS = 256
MAX_OUTPUT_TOKENS = 4096

# Controls, halves of characters and spaces of no width. Joiners are part of many scripts' words.
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\u2060\ufeff\ud800-\udfff]")


def split_tokens(text: str) -> Words:
    """So that tokens which look the same are the same.

    >>> split_tokens("zoe\\N{COMBINING DIAERESIS}\\N{NO-BREAK SPACE} fep") == ("zoë", "fep")
    True
    """
    if not text.isprintable() and (found := _INVISIBLE.search(text)):
        raise UserError(
            f"A token has the invisible character U+{ord(found[0]):04X}. "
            "Delete it, or save the file as UTF-8."
        )
    return tuple(unicodedata.normalize("NFC", text).split())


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


def shortest_first(pairs: Sequence[Example]) -> list[int]:
    """The pairs' indices, by the length of their input. Ties keep their order."""
    return sorted(range(len(pairs)), key=lambda index: len(pairs[index].input))


def make_example(input_text: str, output_text: str) -> Example:
    words, colours = split_tokens(input_text), split_tokens(output_text)
    if not words or not colours:
        raise UserError(f"The {'output' if words else 'input'} is empty. Give it a token or more.")
    if len(words) > MAX_INPUT_TOKENS or len(colours) > MAX_OUTPUT_TOKENS:
        raise UserError(
            f"The pair passes the limit of {MAX_INPUT_TOKENS} input or {MAX_OUTPUT_TOKENS} "
            "output tokens. Shorten it."
        )
    return Example(words, colours)
