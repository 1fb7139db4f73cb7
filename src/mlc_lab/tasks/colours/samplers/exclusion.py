"""The grammars that new episodes must not have."""

from collections.abc import Hashable, Iterable
from typing import Literal, TypeAlias

from mlc_lab.tasks.colours.grammar.grammars import Grammar

Strictness: TypeAlias = Literal["exact", "structure", "none"]


class Exclusion:
    """
    >>> seen = [Grammar.from_rules(["dax -> RED", "u fep -> [u] [u]"])]
    >>> renamed = Grammar.from_rules(["lug -> RED", "u1 zup -> [u1] [u1]"])
    >>> renamed in Exclusion(seen, "exact"), renamed in Exclusion(seen, "structure")
    (False, True)
    """

    def __init__(self, grammars: Iterable[Grammar], strictness: Strictness = "exact") -> None:
        self._strictness = strictness
        self._keys = set() if strictness == "none" else set(map(self._key, grammars))

    def __contains__(self, grammar: object) -> bool:
        return isinstance(grammar, Grammar) and self._key(grammar) in self._keys

    def _key(self, grammar: Grammar) -> Hashable:
        return grammar.structure_key() if self._strictness == "structure" else grammar.exact_key()
