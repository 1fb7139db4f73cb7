"""The logical forms of COGS (Kim & Linzen, 2020)."""

import re
from collections import defaultdict

from mlc_lab.data.item_trees import Tree
from mlc_lab.grammar.examples import Words

STRUCTURAL_CASES = frozenset({"obj_pp_to_subj_pp", "cp_recursion", "pp_recursion"})

_NOTATION = frozenset(
    "( ) , . ; * _ x a b e AND LAMBDA agent theme recipient ccomp xcomp nmod".split()  # noqa: SIM905
)
_ARGUMENT = r"(x _ \d+|\w+)"
_TERM = re.compile(rf"(\* )?(\w+)((?: \. \w+)*) \( {_ARGUMENT}(?: , {_ARGUMENT})? \)")
_MOST_NODES = 1000


def is_lexical(token: str) -> bool:
    return token not in _NOTATION and not token.isdecimal()


def dependency_tree(form: Words) -> Tree | None:
    """Words, with each role as a node between a head and its dependent. None if it is no form.

    >>> tree = dependency_tree(tuple("* cat ( x _ 1 ) ; run . agent ( x _ 2 , x _ 1 )".split()))
    >>> tree == Tree("run", (Tree("agent", (Tree("cat", (Tree("*"),)),)),))
    True
    """
    text = re.sub(r"^(LAMBDA \w \. )*", "", " ".join(form))
    if re.fullmatch(r"\w+", text):
        return Tree(text)
    labels: dict[str, str] = {}
    definite: set[str] = set()
    edges: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for term in re.split(" AND | ; ", text):
        if not (match := _TERM.fullmatch(term)):
            return None
        star, word, role, head, dependent = match.groups()
        labels[head] = word
        if star:
            definite.add(head)
        if dependent:
            edges[head].append((role.replace(" ", "")[1:], dependent))
    dependents = {dependent for own in edges.values() for _, dependent in own}
    budget = iter(range(_MOST_NODES))

    def grow(variable: str, depth: int) -> Tree:
        # An argument of two verbs stands under both, so a malformed form could grow without end.
        if next(budget, None) is None or depth > len(labels):
            raise RecursionError
        roles = [Tree(role, (grow(below, depth + 1),)) for role, below in edges.get(variable, ())]
        return Tree(labels.get(variable, variable), (*[Tree("*")] * (variable in definite), *roles))

    try:
        roots = tuple(grow(variable, 0) for variable in labels if variable not in dependents)
    except RecursionError:
        return None
    return (roots[0] if len(roots) == 1 else Tree("AND", roots)) if roots else None


def depth_of(tree: Tree) -> int:
    """How many roles lie on its longest path."""
    if tree.label == "AND":  # It joins several trees, and its children are no roles.
        return max(map(depth_of, tree.children), default=0)
    roles = [child for child in tree.children if child.children]
    return max((1 + depth_of(role.children[0]) for role in roles), default=0)
