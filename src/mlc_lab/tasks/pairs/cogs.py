"""The logical forms of COGS (Kim & Linzen, 2020), ReCOGS and SLOG."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from mlc_lab.core.episodes import Words
from mlc_lab.core.trees import Node

STRUCTURAL_CASES = frozenset({"obj_pp_to_subj_pp", "cp_recursion", "pp_recursion"})

_ROLES = ("agent", "theme", "recipient", "ccomp", "xcomp", "nmod")
_SUBJECTS = ("agent", "theme", "recipient")
_RELATIVE_CLAUSE = "nmod"  # With a preposition after it, it is a prepositional phrase.
_NOTATION = frozenset({*"(),.;*_?=xabe", "AND", "LAMBDA", *_ROLES})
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
        """Build a variable's subtree. `above` maps each ancestor to the role that leads here."""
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


def notation_of(forms: Sequence[Words]) -> Literal["cogs", "cogs_varfree", "recogs"]:
    """Tell the notation of these forms.

    ReCOGS writes `run ( 2 ) AND agent ( 2 , 1 )` for COGS's `run . agent ( x _ 2 , x _ 1 )`.
    """
    if any("=" in form for form in forms):
        return "cogs_varfree"
    terms = {term for form in forms for term in _terms(form)}
    return "recogs" if any(map(_BARE_ROLE.fullmatch, terms)) else "cogs"


@lru_cache(maxsize=2**17)  # More than the forms of COGS or SLOG, each of which is needed often.
def dependency_tree(form: Words) -> Node[str] | None:
    """Parse a form into words, with a role's node between head and dependent. None if it fails.

    Within its own relative clause, a noun is a leaf.

    >>> tree = dependency_tree(tuple("* cat ( x _ 1 ) ; run . agent ( x _ 2 , x _ 1 )".split()))
    >>> tree == Node("run", (Node("agent", (Node("cat", (Node("*"),)),)),))
    True
    """
    if "=" in form:
        return _tree_without_variables(form)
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
    """Count the roles on the tree's longest path."""
    if tree.rule == "AND":  # It joins several trees, and its children are no roles.
        return max(map(depth_of, tree.children), default=0)
    roles = [child for child in tree.children if child.children]
    return max((1 + depth_of(role.children[0]) for role in roles), default=0)


def as_rules(tree: Node[str]) -> Node[str]:
    """Turn a dependency tree into one whose leaves are the words, and whose rules are frames.

    A frame is a head's roles in their order, which tells an active verb from a passive. A head's
    first role is its subject.

    >>> tree = as_rules(Node("run", (Node("agent", (Node("cat", (Node("*"),)),)),)))
    >>> [node.rule for node in tree.walk()]
    ['frame agent', 'run', 'agent as subject', 'cat']
    """
    if tree.rule == "AND":
        return Node("AND", tuple(map(as_rules, tree.children)))
    roles = [child for child in tree.children if child.children]
    names = [role.rule.replace("nmod.", "preposition.").partition(".")[0] for role in roles]
    below = (
        Node(f"{name} as subject" if not at and name in _SUBJECTS else name, (as_rules(child),))
        for at, (name, role) in enumerate(zip(names, roles, strict=True))
        for child in role.children
    )
    return (
        Node(" ".join(["frame", *names]), (Node(tree.rule), *below)) if roles else Node(tree.rule)
    )


# Forms without variables, as in `see ( agent = * dog , theme = Emma )` (Qiu et al., 2022).


def without_variables(form: Words) -> Words | None:
    """Convert a form of COGS, or give None if it is none.

    >>> form = "* cat ( x _ 1 ) ; run . agent ( x _ 2 , x _ 1 )"
    >>> " ".join(without_variables(tuple(form.split())))
    'run ( agent = * cat )'
    """

    def spelt(node: Node[str]) -> str:
        roles = [
            f"{role.rule.replace('.', ' . ')} = {spelt(role.children[0])}"
            for role in node.children
            if role.children
        ]
        head = f"* {node.rule}" if len(roles) < len(node.children) else node.rule
        return f"{head} ( {' , '.join(roles)} )" if roles else head

    if not (tree := dependency_tree(form)):
        return None
    return (tree.rule,) if form[0] == "LAMBDA" else tuple(spelt(tree).split())


def _tree_without_variables(form: Words) -> Node[str] | None:
    waiting = ["", *reversed(form)]

    def take(token: str) -> bool:
        return waiting[-1] == token and bool(waiting.pop())

    def word() -> str:
        if waiting[-1] in ("", *"(),=*."):
            raise _NoTreeError
        return waiting.pop()

    def term(depth: int) -> Node[str]:
        children = [Node("*")] if take("*") else []
        head, has_more = word(), take("(")
        while has_more:
            role = word()
            role += f".{word()}" if take(".") else ""
            if depth > _MOST_DEPTH or not take("="):
                raise _NoTreeError
            children.append(Node(role, (term(depth + 1),)))
            if not ((has_more := take(",")) or take(")")):
                raise _NoTreeError
        return Node(head, tuple(children))

    try:
        tree = term(0)
    except _NoTreeError:
        return None
    return None if waiting[1:] else tree


# The looser matches by which the authors of SLOG and of ReCOGS score.


def differ_only_in_order(one: Words, other: Words) -> bool:
    """Tell whether two forms without variables are the same but for the order of their roles."""

    def unordered(node: Node[str]) -> tuple[str, list[Any]]:
        return node.rule, sorted(map(unordered, node.children))

    if sorted(one) != sorted(other):
        return False
    ours, theirs = map(_tree_without_variables, (one, other))
    return bool(ours and theirs and unordered(ours) == unordered(theirs))


def are_the_same_graph(one: Words, other: Words) -> bool:
    """Tell whether two forms have the same terms, under some one-to-one renaming of variables.

    That is the semantic exact match of ReCOGS (Wu et al., 2023).
    """
    import networkx

    def graph_of(form: Words) -> Any:
        graph = networkx.DiGraph()
        for term in {*re.split(" AND | ; ", " ".join(form))}:
            variables = [token for token in term.split() if token.isdecimal()]
            graph.add_node(
                (term,), label=" ".join("" if t.isdecimal() else t for t in term.split())
            )
            # The order of a term's variables shows in the labels between it and them.
            for place, variable in enumerate(variables):
                graph.add_node((term, place), label=str(place))
                networkx.add_path(graph, [(term,), (term, place), variable])
        return graph

    graphs = graph_of(one), graph_of(other)
    return bool(networkx.vf2pp_is_isomorphic(*graphs, node_label="label", default_label=""))
