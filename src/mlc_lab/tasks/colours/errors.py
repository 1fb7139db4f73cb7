"""What kind of mistake a wrong answer is: the smallest change to the true parse that gives it.

Outputs are strings here, with a character for each colour.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, groupby, product

from mlc_lab.core.episodes import Words
from mlc_lab.core.learner import OK, Answer, plain_error_type
from mlc_lab.core.trees import Node
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Rule, is_variable
from mlc_lab.tasks.colours.grammar.hypotheses import Template

ERROR_TYPES = (
    *("swapped_arguments", "wrong_primitive", "rule_ignored", "wrong_repeat_count"),
    *("wrong_scope", "stopped_early", "ran_on", "other", "no_answer"),
)
"""Where several changes give an answer, the first counts."""

_HOLE = "\0"
_MOST_COPIES = 16
_MOST_SLOTS_RECOUNTED = 256
_LONGEST_INPUT_FOR_SCOPE = 24


def error_type(
    answer: Answer, target: Words, words: Words, grammar: Grammar | None, tree: Node | None
) -> str:
    if answer.status == OK and answer.words and grammar and tree:
        kind = _Changes(grammar, tree, target, answer.words).smallest(words)
        return kind or plain_error_type(answer, target)
    return plain_error_type(answer, target)


class _Changes:
    def __init__(self, grammar: Grammar, tree: Node, target: Words, answer: Words) -> None:
        colours = dict.fromkeys([*answer, *(c for rule in grammar.rules for c in rule.colours)])
        self._characters = {colour: chr(index + 1) for index, colour in enumerate(colours)}
        self._grammar, self._tree = grammar, tree
        self._answer = "".join(map(self._characters.__getitem__, answer))
        self._target = "".join(map(self._characters.__getitem__, target))
        self._nodes = [node for node in tree.walk() if node.output_spans]

    def smallest(self, words: Words) -> str | None:
        if self._by_right_side(_swapped):
            return "swapped_arguments"
        if self._by_primitive():
            return "wrong_primitive"
        if self._by_right_side(_ignored):
            return "rule_ignored"
        if self._by_right_side(_recounted):
            return "wrong_repeat_count"
        if len(words) <= _LONGEST_INPUT_FOR_SCOPE and self._by_scope(words):
            return "wrong_scope"
        return None

    def _by_primitive(self) -> bool:
        """Tell whether other colours for one use of a primitive, or for all, give the answer."""
        leaves = [node for node in self._nodes if node.rule.is_primitive]
        uses = [[n for n in leaves if n.rule == rule] for rule in {n.rule for n in leaves}]
        for nodes in [[leaf] for leaf in leaves] + [group for group in uses if len(group) > 1]:
            filler = self._filler(nodes)
            if filler and len(filler) <= len(nodes[0].rule.template):
                return True
        return False

    def _by_right_side(self, changed: Callable[[Rule], Sequence[Template]]) -> bool:
        """Tell whether a changed right side in one use of a rule, or in all, gives the answer."""
        inner = [node for node in self._nodes if node.children]
        for node in inner:
            if (templates := changed(node.rule)) and (filler := self._filler([node])):
                parts = [self._render(child) for child in node.children]
                if any(self._fill(template, parts) == filler for template in templates):
                    return True
        for rule in dict.fromkeys(node.rule for node in inner):
            uses = [node for node in inner if node.rule is rule]
            if uses[1:] and (templates := changed(rule)):
                if all(index in rule.slots for index in range(len(rule.variables))):
                    # The innermost use alone rules out most, unless a change could drop it.
                    parts = [self._render(child) for child in uses[-1].children]
                    templates = [t for t in templates if self._fill(t, parts) in self._answer]
                if any(self._render(self._tree, rule, t) == self._answer for t in templates):
                    return True
        return False

    def _filler(self, nodes: Sequence[Node]) -> str | None:
        """Find the output that these nodes would need for the whole to be the answer."""
        spans = sorted(span for node in nodes for span in node.output_spans)
        ends = [0, *(at for span in spans for at in span), len(self._target)]
        context = _HOLE.join(self._target[a:b] for a, b in zip(ends[::2], ends[1::2], strict=True))
        holes = len(spans)
        start = context.index(_HOLE)
        size = (len(self._answer) - len(context)) // holes + 1
        filler = self._answer[start : start + max(0, size)]
        return filler if context.replace(_HOLE, filler) == self._answer else None

    def _render(self, node: Node, rule: Rule | None = None, template: Template = ()) -> str:
        parts = [self._render(child, rule, template) for child in node.children]
        output = self._fill(template if node.rule is rule else node.rule.slots, parts)
        # What is longer than the answer cannot be part of it, and must not grow without bound.
        return output[: len(self._answer) + 1]

    def _fill(self, template: Template, parts: Sequence[str]) -> str:
        return "".join([parts[s] if isinstance(s, int) else self._characters[s] for s in template])

    def _by_scope(self, words: Words) -> bool:
        """Tell whether any bracketing gives the answer, with any rule first and spans anywhere."""
        rules = [rule for rule in self._grammar.rules if {*words}.issuperset(rule.words)]
        growing = [rule for rule in rules if is_variable(rule.pattern[0]) and 0 in rule.slots]
        seeding = [rule for rule in rules if rule not in growing]
        # For each start, the spans' ends and outputs. Only those within the answer are kept.
        chart: list[set[tuple[int, str]]] = [set() for _ in range(len(words) + 1)]

        def match(rule: Rule, place: int, start: int, at: int, parts: Words) -> None:
            """Go on from that place of the pattern, which has matched from `start` up to `at`."""
            if place == len(rule.pattern):
                output = self._fill(rule.slots, parts)
                if output in self._answer and (at, output) not in chart[start]:
                    chart[start].add((at, output))
                    for outer in growing:
                        match(outer, 1, start, at, (output,))
            elif rule.pattern[place] not in rule.variables:
                if at < len(words) and words[at] == rule.pattern[place]:
                    match(rule, place + 1, start, at + 1, parts)
            elif len(parts) in rule.slots:
                for end, output in chart[at]:
                    match(rule, place + 1, start, end, (*parts, output))
            else:  # A dropped argument may be any span.
                for end in range(at + 1, len(words) + 1):
                    match(rule, place + 1, start, end, (*parts, ""))

        for start, rule in product(reversed(range(len(words))), seeding):
            match(rule, 0, start, start, ())
        return (len(words), self._answer) in chart[0]


@cache
def _swapped(rule: Rule) -> list[Template]:
    swaps: Iterator[dict[int | str, int]] = (
        {a: b, b: a} for a, b in combinations(range(len(rule.variables)), 2)
    )
    return [tuple(swap.get(slot, slot) for slot in rule.slots) for swap in swaps]


def _ignored(rule: Rule) -> list[Template]:
    return [tuple(range(len(rule.variables)))] if rule.is_operator else []


@cache
def _recounted(rule: Rule) -> list[Template]:
    """List the right sides with one run of copies resized, one copy added, or all doubled."""
    if not rule.is_operator or len(rule.slots) > _MOST_SLOTS_RECOUNTED:
        return []
    slots, found, start = rule.slots, [], 0
    for slot, run in groupby(slots):
        end = start + len(list(run))
        fewest = int(slot not in slots[:start] + slots[end:])
        found += [
            slots[:start] + (slot,) * n + slots[end:] for n in range(fewest, _MOST_COPIES + 1)
        ]
        start = end
    found += [
        (*slots[:at], slot, *slots[at:]) for at in range(len(slots) + 1) for slot in set(slots)
    ]
    return [template for template in {*found, slots * 2} if template != slots]
