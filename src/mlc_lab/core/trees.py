"""The one kind of tree, and what a parse of the colours measures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeAlias

from typing_extensions import TypeVar

if TYPE_CHECKING:
    from mlc_lab.tasks.colours.grammar.grammars import Rule

Span: TypeAlias = tuple[int, int]
"""Token positions from a start up to, but not including, an end."""
RuleT = TypeVar("RuleT", default="Rule", covariant=True)


@dataclass(frozen=True, slots=True)
class Node(Generic[RuleT]):
    """One application of a rule, with a child for each of its arguments."""

    rule: RuleT
    """A rule of the task's grammar, or only a text. `str(rule)` is the node's label."""
    children: tuple["Node[RuleT]", ...] = ()
    input_span: Span = (0, 0)
    """Empty where the task cannot place the node in the input."""
    output_spans: tuple[Span, ...] = ()
    """Where its output stands in the whole: several times if copied, nowhere if dropped."""

    def walk(self) -> Iterator["Node[RuleT]"]:
        """Yield this node and all below it, parents first, from left to right."""
        waiting = [self]
        while waiting:
            node = waiting.pop()
            yield node
            waiting += reversed(node.children)

    def with_depths(self, depth: int = 0) -> Iterator[tuple[int, "Node[RuleT]"]]:
        """Yield the nodes in the order of `walk`, each after its depth."""
        yield depth, self
        for child in self.children:
            yield from child.with_depths(depth + 1)


class Measures(NamedTuple):
    """Counts over a parse. An argument counts once, whether it is copied or dropped."""

    func_count: int
    concat_count: int
    distinct_func_count: int
    distinct_unary_count: int
    distinct_binary_count: int
    nesting: int


def measure(tree: Node) -> Measures:
    rules = [node.rule for node in tree.walk()]
    operators = [rule for rule in rules if rule.is_operator]
    arities = [len(rule.variables) for rule in set(operators)]
    return Measures(
        func_count=len(operators),
        concat_count=sum(rule.is_concatenation for rule in rules),
        distinct_func_count=len(arities),
        distinct_unary_count=arities.count(1),
        distinct_binary_count=arities.count(2),
        nesting=_nesting(tree),
    )


def _nesting(node: Node) -> int:
    return node.rule.is_operator + max(map(_nesting, node.children), default=0)


def constituent_score(answer: Sequence[str], target: Sequence[str], tree: Node) -> float:
    """Give the share of the parse's nodes whose output stands in every place where it should."""
    parts = [node for node in tree.walk() if node.output_spans][1:]
    placed = (all(answer[a:b] == target[a:b] for a, b in node.output_spans) for node in parts)
    return ((answer == target) + sum(placed)) / (1 + len(parts))
