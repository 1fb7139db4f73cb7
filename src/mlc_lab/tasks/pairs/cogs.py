"""The logical forms of COGS (Kim & Linzen, 2020), ReCOGS and SLOG."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from mlc_lab.core.episodes import Words
from mlc_lab.core.trees import Node

STRUCTURAL_CASES = frozenset({"obj_pp_to_subj_pp", "cp_recursion", "pp_recursion"})

_ROLES = ("agent", "theme", "recipient", "ccomp", "xcomp", "nmod")
_RELATIVE_CLAUSE = "nmod"  # With a preposition after it, it is a prepositional phrase.
_NOTATION = frozenset({*"(),.;*_?xabe", "AND", "LAMBDA", *_ROLES})
_ARGUMENT = r"(x _ \d+|\w+|\?)"
_NAMING = re.compile(rf"(\* )?(\w+|\?) \( {_ARGUMENT} \)")
_LINK = rf" \( {_ARGUMENT} , {_ARGUMENT} \)"
_BARE_ROLE = re.compile(rf"(nmod \. \w+|{'|'.join(_ROLES)}){_LINK}")
_WORD_AND_ROLE = re.compile(rf"(\w+) \. (\w+(?: \. \w+)*){_LINK}")
_MOST_NODES = 1000
_MOST_DEPTH = 100


class _NoTreeError(Exception):
    """A logical form that says more than a tree would hold."""


@dataclass
class _Graph:
    words: dict[str, str] = field(default_factory=dict)
    definite: set[str] = field(default_factory=set)
    roles: dict[str, list[tuple[str, str]]] = field(default_factory=lambda: defaultdict(list))

    def add(self, term: str) -> None:
        if match := _NAMING.fullmatch(term):
            star, word, head = match.groups()
            if star:
                self.definite.add(head)
        elif match := _BARE_ROLE.fullmatch(term):
            role, head, dependent = match.groups()
            self.roles[head].append((role.replace(" ", ""), dependent))
            return
        elif match := _WORD_AND_ROLE.fullmatch(term):
            word, role, head, dependent = match.groups()
            self.roles[head].append((role.replace(" ", ""), dependent))
        else:
            raise _NoTreeError
        if self.words.setdefault(head, word) != word:
            raise _NoTreeError

    def tree(self) -> Node[str]:
        if not self.roles.keys() <= self.words.keys():
            raise _NoTreeError
        dependents = {dependent for own in self.roles.values() for _, dependent in own}
        free = [variable for variable in self.words if variable not in dependents]
        # In a noun phrase that stands alone, the noun is a dependent of its own relative clause.
        nouns = [[noun] for noun, own in self.roles.items() if _RELATIVE_CLAUSE in dict(own)]
        for roots in [free] if free else nouns:
            reached: list[str] = []
            trees = tuple(self._grow(root, {}, reached) for root in roots)
            if self.words.keys() <= set(reached):
                return Node("AND", trees) if trees[1:] else trees[0]
        raise _NoTreeError

    def _grow(self, variable: str, above: dict[str, str], reached: list[str]) -> Node[str]:
        """`above` has each ancestor, with the role that leads here from it."""
        reached.append(variable)
        # An argument of two verbs stands under both, so a short form could have a huge tree.
        if len(reached) > _MOST_NODES or len(above) > _MOST_DEPTH:
            raise _NoTreeError
        word = self.words.get(variable, variable)
        if variable in above:
            if above[variable] != _RELATIVE_CLAUSE:
                raise _NoTreeError
            return Node(word)
        roles = [
            Node(role, (self._grow(below, {**above, variable: role}, reached),))
            for role, below in self.roles.get(variable, ())
        ]
        return Node(word, (*[Node("*")] * (variable in self.definite), *roles))


def is_lexical(token: str) -> bool:
    return token not in _NOTATION and not token.isdecimal()


def has_bare_roles(form: Words) -> bool:
    """ReCOGS writes `run ( 2 ) AND agent ( 2 , 1 )` for COGS's `run . agent ( x _ 2 , x _ 1 )`."""
    return any(map(_BARE_ROLE.fullmatch, _terms(form)))


def dependency_tree(form: Words) -> Node[str] | None:
    """Words, with each role as a node between a head and its dependent. None if it is no form.

    Within its own relative clause, a noun is a leaf.

    >>> tree = dependency_tree(tuple("* cat ( x _ 1 ) ; run . agent ( x _ 2 , x _ 1 )".split()))
    >>> tree == Node("run", (Node("agent", (Node("cat", (Node("*"),)),)),))
    True
    """
    terms, graph = _terms(form), _Graph()
    if not terms[1:] and re.fullmatch(r"\w+", terms[0]):
        return Node(terms[0])
    try:
        for term in terms:
            graph.add(term)
        return graph.tree()
    except _NoTreeError:
        return None


def _terms(form: Words) -> list[str]:
    return re.split(" AND | ; ", re.sub(r"^(LAMBDA \w \. )*", "", " ".join(form)))


def depth_of(tree: Node[str]) -> int:
    """How many roles lie on its longest path."""
    if tree.rule == "AND":  # It joins several trees, and its children are no roles.
        return max(map(depth_of, tree.children), default=0)
    roles = [child for child in tree.children if child.children]
    return max((1 + depth_of(role.children[0]) for role in roles), default=0)
