"""Rewrite rules, and how one matches an input."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from mlc_lab.base.errors import UserError
from mlc_lab.core.examples import (
    ARROW,
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    Span,
    Words,
    split_tokens,
)

_VARIABLE = re.compile(r"[ux][0-9]*")
SLOT = re.compile(r"\[\s*+([^\[\]\s]*+)\s*+\]")


def is_variable(token: str) -> bool:
    return _VARIABLE.fullmatch(token) is not None


def number_variables(variables: Sequence[str]) -> list[str]:
    """
    >>> number_variables(["x", "u7", "x"])
    ['x1', 'u1', 'x2']
    """
    kinds = [variable[0] for variable in variables]
    return [f"{kind}{kinds[: i + 1].count(kind)}" for i, kind in enumerate(kinds)]


@dataclass(frozen=True, slots=True)
class Rule:
    """A rewrite from a pattern of words to an output template.

    >>> rule = Rule.parse("u1 fep x1 -> [x1] RED [u1]")
    >>> rule.pattern, rule.variables, rule.slots
    (('u1', 'fep', 'x1'), ('u1', 'x1'), (1, 'RED', 0))
    """

    pattern: Words
    template: Words
    variables: Words = field(init=False, compare=False, repr=False)
    words: Words = field(init=False, compare=False, repr=False)
    """The pattern's literal words: a primitive, or operators."""
    slots: tuple[int | str, ...] = field(init=False, compare=False, repr=False)
    """The template, with each variable as its index in `variables`."""

    def __post_init__(self) -> None:
        variables = tuple(filter(is_variable, self.pattern))
        if not self.pattern or not self.template:
            raise self._invalid("needs something on both sides of the arrow")
        if len(self.pattern) > MAX_INPUT_TOKENS or len(self.template) > MAX_OUTPUT_TOKENS:
            raise self._invalid(
                f"passes the limit of {MAX_INPUT_TOKENS} tokens on its left or "
                f"{MAX_OUTPUT_TOKENS} on its right"
            )
        if len(set(variables)) < len(variables):
            raise self._invalid("repeats a variable on its left; number them apart, as in u1, u2")
        if len(self.pattern) == len(variables) == 1:
            raise self._invalid("would apply to itself for ever; add a word to its left side")
        object.__setattr__(self, "variables", variables)
        object.__setattr__(self, "words", tuple(t for t in self.pattern if t not in variables))
        object.__setattr__(self, "slots", tuple(map(self._slot, self.template)))

    def _slot(self, token: str) -> int | str:
        if token in self.variables:
            raise self._invalid(f"has a bare {token} on its right; write [{token}]")
        if "[" not in token and "]" not in token:
            return token
        if token != f"[{token[1:-1]}]" or token[1:-1] not in self.variables:
            raise self._invalid(f"has {token} on its right, which is no variable of its left side")
        return self.variables.index(token[1:-1])

    def _invalid(self, reason: str) -> UserError:
        return UserError(f"The rule '{str(self)[:200]}' {reason}.")

    @staticmethod
    @lru_cache(maxsize=2**14)  # A dataset repeats a few thousand rules.
    def parse(text: str) -> "Rule":
        sides = ARROW.split(text)
        if len(sides) != 2:
            shown = text.strip()[:200]
            raise UserError(f"The rule {shown!r} needs one arrow, as in 'dax -> RED'.")
        return Rule(split_tokens(sides[0]), split_tokens(SLOT.sub(r" [\1] ", sides[1])))

    def __str__(self) -> str:
        return f"{' '.join(self.pattern)} -> {' '.join(self.template)}"

    @property
    def is_primitive(self) -> bool:
        return not self.variables

    @property
    def is_operator(self) -> bool:
        return bool(self.variables and self.words)

    @property
    def is_concatenation(self) -> bool:
        return not self.words

    @property
    def colours(self) -> Words:
        return tuple(slot for slot in self.slots if isinstance(slot, str))

    def match(self, words: Words) -> list[Span] | None:
        """What each variable takes, if the pattern covers all of `words`.

        >>> Rule.parse("x1 f x2 -> [x2] [x1]").match(("a", "f", "b", "f", "c"))
        [(0, 3), (4, 5)]
        """
        spare = len(words) - len(self.pattern)
        if spare < 0:
            return None
        # Placing each run of words as far right as it fits gives the leftmost x the longest
        # span, with no backtracking. `shift` is how many spare tokens lie left of the run.
        spans: list[Span] = []
        shift = spare
        for literals, singles, closing_x, is_first in _runs(self.pattern):
            next_shift = shift
            if is_first:
                if shift and closing_x is None:
                    return None
                shift = 0
            while not _stand_at(literals, words, shift):
                if not shift or closing_x is None:
                    return None
                shift -= 1
            if closing_x is not None:
                spans.append((closing_x + shift, closing_x + next_shift + 1))
            for position in singles:
                spans.append((position + shift, position + shift + 1))
        spans.reverse()
        return spans

    def rename(self, words: Mapping[str, str], colours: Mapping[str, str]) -> "Rule":
        left = (t if t in self.variables else words.get(t, t) for t in self.pattern)
        right = (
            colours.get(token, token) if isinstance(slot, str) else token
            for token, slot in zip(self.template, self.slots, strict=True)
        )
        return Rule.parse(f"{' '.join(left)} -> {' '.join(right)}")


class _Run(NamedTuple):
    """A stretch of a pattern up to an x, or to the pattern's end."""

    literals: list[tuple[int, str]]
    singles: list[int]
    closing_x: int | None
    is_first: bool


@lru_cache(maxsize=2**12)
def _runs(pattern: Words) -> list[_Run]:
    """The pattern cut after each x, from right to left."""
    runs: list[_Run] = []
    literals: list[tuple[int, str]] = []
    singles: list[int] = []
    for position, token in enumerate(pattern):
        if not is_variable(token):
            literals.append((position, token))
        elif token[0] == "u":
            singles.insert(0, position)
        else:
            runs.append(_Run(literals, singles, position, is_first=not runs))
            literals, singles = [], []
    runs.append(_Run(literals, singles, None, is_first=not runs))
    return runs[::-1]


def _stand_at(literals: list[tuple[int, str]], words: Words, shift: int) -> bool:
    for position, word in literals:  # noqa: SIM110 (a generator here slows sampling markedly)
        if words[position + shift] != word:
            return False
    return True
