"""Find the brackets of outputs from their balance, and the parts that are whole subtrees."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from mlc_lab.induction.productions import EDGE, GAP


def find_brackets(outputs: Sequence[str]) -> dict[str, int]:
    """Give each opening bracket with 1 and each closing one with -1: its change to the depth."""
    counts = defaultdict(list)
    for index, output in enumerate(outputs):
        for token, count in Counter(output).items():
            counts[token].append((index, count))
    together = defaultdict(list)
    for token, own in counts.items():
        together[tuple(own)].append(token)
    brackets: dict[str, int] = {}
    for places, tokens in together.items():
        holders = [outputs[index] for index, _ in places]
        closing = max(tokens, key=holders[0].rindex)
        # Where a name always comes with its brackets, as in `f ( x )`, it may pass for the opening.
        if opening := next((t for t in tokens if t != closing and _nest(t, closing, holders)), ""):
            brackets |= {opening: 1, closing: -1}
    return brackets


def _nest(opening: str, closing: str, outputs: Sequence[str]) -> bool:
    """Tell whether two tokens are balanced throughout, and enclose themselves and more."""
    nested = False
    for output in outputs:
        depth = 0
        for token in output:
            depth += (token == opening) - (token == closing)
            nested |= depth > 1 and token not in (opening, closing)
            if depth < 0:
                return False
    return nested


class Subtrees:
    """Tells which runs of a template's output could be an output by themselves.

    Such a run cuts no brackets. Outside its own brackets it has no glue, such as a comma or the
    name of a role: a token that no template has outside brackets, or at the head of them.
    """

    def __init__(self, brackets: Mapping[str, int], outputs: Iterable[str]) -> None:
        self.brackets = brackets
        self._free: set[str] = set()
        self._first: set[str] = set()
        for output in outputs:
            self._first.add(output[:1])
            depth = 0
            for token, following in pairwise(output + EDGE):
                if depth == 0 or brackets.get(following, 0) > 0:
                    self._free.add(token)
                depth += brackets.get(token, 0)

    def within(self, output: str) -> list[str]:
        runs: dict[str, None] = {}
        for start, first in enumerate(output):
            if first in self.brackets and first not in self._first:
                continue
            depth = 0
            for end, token in enumerate(output[start:], start + 1):
                is_glue = token > GAP and token not in self._free and token not in self.brackets
                depth += self.brackets.get(token, 0)
                if depth < 0 or (depth == 0 and is_glue):
                    break
                if depth == 0:
                    runs[output[start:end]] = None
        return list(runs)
