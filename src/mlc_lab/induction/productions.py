"""Rules that read words and write tokens, and the compact form in which they are searched.

A sequence is a `str` with one character for each symbol, so that slicing, hashing and searching
run in C. The lowest characters are a rule's variables. Words and tokens are numbered as they
first appear, so nothing that follows can depend on how they are spelled.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from mlc_lab.core.episodes import Words

GAP = chr(256)
"""Stands in an output for a phrase that was moved away. Every character below it is a variable."""
EDGE = chr(257)
"""Stands before and after a whole output."""
VARIABLE = re.compile("[\x00-\xff]")

_FIRST_SYMBOL = 258
_LOOKS_LIKE_NOTATION = re.compile(r"\d+(\[\d+\])?|->|['\"].*")


class Production(NamedTuple):
    """A rule. Its variables are numbered as they stand in its input. A pair is a rule with none."""

    input: str
    output: str
    move: tuple[int, ...] = ()
    """Empty, or the argument that was moved and the argument whose gap it fills."""

    @property
    def arity(self) -> int:
        return len(VARIABLE.findall(self.input))

    @property
    def words(self) -> frozenset[str]:
        return frozenset(VARIABLE.sub("", self.input))

    @property
    def is_usable(self) -> bool:
        """Tell whether it reads each variable once. If not, which copy goes where is unknown."""
        return self.arity == len(variables(self.input))

    @property
    def skips(self) -> bool:
        """Tell whether it only passes its one argument on, so that its words mean nothing."""
        return self.output == chr(0) and not self.move

    def filled(self, argument: int, filler: "Production") -> "Production":
        """Give the rule that does the work of this one with another as one of its arguments."""
        fresh = {own: self.arity + own for own in range(filler.arity)}
        return renumbered(
            self.input.replace(chr(argument), filler.input.translate(fresh)),
            self.output.replace(chr(argument), filler.output.translate(fresh)),
        )


GAP_RULE = Production("", GAP)


def variables(side: str) -> frozenset[str]:
    return frozenset(VARIABLE.findall(side))


def renumbered(words: str, tokens: str, move: str = "") -> Production:
    """Make a rule, with its variables numbered from the left."""
    numbers = {ord(old): new for new, old in enumerate(dict.fromkeys(VARIABLE.findall(words)))}
    moved = tuple(numbers[ord(variable)] for variable in move)
    return Production(words.translate(numbers), tokens.translate(numbers), moved)


def as_format(side: str) -> str:
    """Turn a side of a rule into a format string that takes its arguments."""
    return VARIABLE.sub(lambda variable: f"{{{ord(variable[0])}}}", side)


class Alphabet:
    """The characters that stand for the words, or for the tokens."""

    def __init__(self, sequences: Iterable[Words]) -> None:
        self._names = list(dict.fromkeys(name for sequence in sequences for name in sequence))
        self._codes = {name: chr(code) for code, name in enumerate(self._names, _FIRST_SYMBOL)}

    def knows(self, sequence: Words) -> bool:
        return all(name in self._codes for name in sequence)

    def encode(self, sequence: Words) -> str:
        return "".join(map(self._codes.__getitem__, sequence))

    def decode(self, symbols: str) -> Words:
        return tuple(self._names[ord(symbol) - _FIRST_SYMBOL] for symbol in symbols)

    def show(self, side: str, move: tuple[int, ...] = ()) -> str:
        """Write a side of a rule, with quotes around any name that could pass for notation."""

        def shown(symbol: str) -> str:
            if symbol >= GAP:
                (name,) = self.decode(symbol)
                return repr(name) if _LOOKS_LIKE_NOTATION.fullmatch(name) else name
            filler = f"[{move[0] + 1}]" if move and ord(symbol) == move[1] else ""
            return f"{ord(symbol) + 1}{filler}"

        return " ".join(map(shown, side))
