"""Templates: the forms of a probe's queries, as frames to fill and as tests of a parse."""

from collections.abc import Collection, Iterator, Sequence
from random import Random

from mlc_lab.core.examples import Words
from mlc_lab.core.trees import Node
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.grammar.prior import ANY_INPUT, ANY_PRIMITIVE, as_frame
from mlc_lab.tasks.colours.grammar.rules import Rule

_MOST_FRAMES = 64


def frames(
    templates: Sequence[Words],
    depth: int,
    grammar: Grammar,
    planted: Collection[Rule],
    longest: int,
    rng: Random,
) -> list[Words]:
    """The templates inside `depth` other rules. Precedence can still move them in the parse."""
    wrappers = [as_frame(r.pattern) for r in grammar.rules if r.variables and r not in planted]
    found = list(map(as_frame, templates))
    for _ in range(depth):
        wrapped = (
            (*wrapper[:at], *inner, *wrapper[at + 1 :])
            for inner in found
            for wrapper in wrappers
            for at, symbol in enumerate(wrapper)
            if symbol is ANY_INPUT or (symbol is ANY_PRIMITIVE and len(inner) == 1)
        )
        found = [frame for frame in dict.fromkeys(wrapped) if len(frame) <= longest]
        if len(found) > _MOST_FRAMES:
            found = rng.sample(found, _MOST_FRAMES)
    return [frame for frame in found if len(frame) <= longest]


def levels(tree: Node) -> Iterator[list[Node]]:
    """The nodes at depth 0, 1 and so on."""
    level = [tree]
    while level:
        yield level
        level = [child for node in level for child in node.children]


def shallowest_use(tree: Node, rules: Collection[Rule]) -> int | None:
    depths = (d for d, level in enumerate(levels(tree)) if any(n.rule in rules for n in level))
    return next(depths, None)


def fits(node: Node, words: Words, template: Words) -> bool:
    """The node's span has the template's form, and the node's own words are the template's.

    >>> grammar = Grammar.from_rules(["a -> A", "x1 f x2 -> [x2] [x1]"])
    >>> words = ("a", "f", "a", "f", "a")
    >>> [fits(grammar.parse(words), words, t) for t in [("x1", "f", "u1"), ("u1", "f", "x1")]]
    [True, False]
    """
    start, end = node.input_span
    if len(template) == 1 and as_frame(template) != template:
        return template[0][0] == "x" or end - start == 1
    spans = Rule(template, ("",)).match(words[start:end])
    if spans is None:
        return False
    filled = {start + at for left, right in spans for at in range(left, right)}
    below = {at for child in node.children for at in range(*child.input_span)}
    return filled <= below
