"""Search for a short list of rules that derives all the templates."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from mlc_lab.induction.brackets import Subtrees
from mlc_lab.induction.chart import ChartParser, Steps
from mlc_lab.induction.productions import (
    GAP,
    GAP_RULE,
    Production,
    renumbered,
    variables,
)

_BATCH = 40
_RULE_COST = 1
_JOINT_COST = 2
_CLASH_COST = 2
_GAP_COST = 40
_STEPS_OF_A_DIVISION = 10
_NEARLY_BEST = 0.7
_NEW_VARIABLE = chr(ord(GAP) - 1)


class _Division(NamedTuple):
    """A way to derive a rule from two others, as seen from one of them."""

    whole: Production
    other: Production
    cost: int


def length(rule: Production) -> int:
    return len(rule.input) + len(rule.output) + len(rule.move) + _RULE_COST


class Compressor:
    """Rules that get shorter step by step, and that never lose a template which they derived."""

    def __init__(self, subtrees: Subtrees, steps: Steps) -> None:
        self.subtrees, self.steps = subtrees, steps
        self.rules: dict[Production, None] = {}
        self.novel: list[Production] = []
        """The templates that the rules did not derive when their turn came."""
        self.is_done = False
        self._divisions: dict[Production, list[tuple[Production, Production, int]]] = {}
        self._parser: ChartParser | None = None

    def usable_rules(self) -> list[Production]:
        return [rule for rule in self.rules if rule.is_usable]

    def learn(self, templates: Iterable[Production]) -> None:
        """Take the templates from the shortest up, since short ones show the rules most plainly."""
        batch = []
        templates = sorted(templates, key=lambda t: (not t.is_usable, len(t.input), length(t), t))
        for template in templates:
            if len(template.input) > 1 and not self._derives(template):
                batch.append(template)
            elif len(template.input) == 1 and not template.arity:
                batch.append(template)
            if len(batch) >= max(_BATCH, len(self.rules)):
                self._absorb(batch)
                batch = []
        self._absorb(batch)
        self._drop_needless(templates)
        self._add_movement()
        self.is_done = True

    def _drop_needless(self, templates: Sequence[Production]) -> None:
        """Drop each rule that an early batch needed, and that later rules have made needless."""
        templates = list(dict.fromkeys([*self.novel, *templates]))
        for rule in sorted(self.usable_rules(), key=length, reverse=True):
            rules = self.usable_rules()
            before, after = ChartParser(rules), ChartParser([r for r in rules if r != rule])
            words = set(rule.input) - variables(rule.input)
            if not any(
                not after.derive(template, self.steps) and before.derive(template, self.steps)
                for template in templates
                if words.issubset(template.input)
            ):
                del self.rules[rule]

    def _absorb(self, templates: Sequence[Production]) -> None:
        self.novel += templates
        self._replace([], templates)
        while self._factor():
            pass

    def _derives(self, rule: Production) -> bool:
        self._parser = self._parser or ChartParser(self.usable_rules())
        return self._parser.derive(rule, self.steps, by_others=True) is not None

    def _replace(self, old: Iterable[Production], new: Sequence[Production]) -> None:
        """Swap rules for others that derive them, and drop whatever else has become derivable."""
        self.rules |= dict.fromkeys(new)
        for rule in old:
            del self.rules[rule]
        self._parser = None
        needs = {frozenset(rule.input) - variables(rule.input) for rule in new}
        for rule in sorted(self.rules, key=length, reverse=True):
            words = set(rule.input)
            if not rule.move and any(own <= words for own in needs) and self._derives(rule):
                del self.rules[rule]
                self._parser = None

    def _factor(self) -> bool:
        """Add the parts of rules that save the most. Tell whether any saves something."""
        uses = defaultdict(list)
        for rule in self.rules:
            if rule not in self._divisions:
                self._divisions[rule] = list(self._divide(rule))
            self.steps.spend(_STEPS_OF_A_DIVISION * len(self._divisions[rule]))
            for outer, inner, cost in self._divisions[rule]:
                uses[outer].append(_Division(rule, inner, cost))
                uses[inner].append(_Division(rule, outer, cost))
        # A part such as `1 1` is no rule, but rules that we have may derive it.
        known = {part for part in uses if not part.is_usable and self._derives(part)}
        known.update(self.rules)
        plans = []
        for part, own in uses.items():
            saving, others = _plan(part, own, known) if part not in known else (0, {})
            if saving > 0 and (words := set(part.input) - variables(part.input)):
                self.steps.spend(len(self.rules) // _STEPS_OF_A_DIVISION)
                clashes = sum(words.issubset(r.input) for r in self.rules if r not in others)
                saving -= _CLASH_COST * clashes
            plans.append((saving, others, part))
        plans = sorted((p for p in plans if p[0] > 0), key=lambda p: (-p[0], length(p[2]), p[2]))
        plans = [plan for plan in plans if known.issuperset(plan[1].values())] or plans
        old: dict[Production, Production] = {}
        new = []
        for saving, others, part in plans:
            if saving >= _NEARLY_BEST * plans[0][0] and old.keys().isdisjoint(others):
                old |= others
                new += [part, *(other for other in others.values() if other not in known)]
        if old:
            self._replace(old, new)
        return bool(old)

    def _parts(
        self, rule: Production
    ) -> Iterator[tuple[str, str, dict[frozenset[str], list[str]]]]:
        """Yield each run of a rule's input, the input without it, and the runs of the output."""
        self.steps.spend(length(rule) ** 3 // _STEPS_OF_A_DIVISION)
        by_variables = defaultdict(list)
        for tokens in self.subtrees.within(rule.output):
            by_variables[variables(tokens)].append(tokens)
        for start, end in combinations(range(len(rule.input) + 1), 2):
            if end - start < len(rule.input):
                around = rule.input[:start] + _NEW_VARIABLE + rule.input[end:]
                yield rule.input[start:end], around, by_variables

    def _divide(self, rule: Production) -> Iterator[tuple[Production, Production, int]]:
        """Yield each outer and inner rule that together make this one, and the cost of the cut."""
        for words, around, runs in self._parts(rule):
            if len(words) == 1 and variables(words):
                continue
            for tokens in runs[variables(words)]:
                self.steps.spend(length(rule))
                rest = rule.output.replace(tokens, _NEW_VARIABLE)
                if variables(around) == variables(rest):
                    joints = _joints(around) + _joints(words) - _joints(rule.input)
                    inner = renumbered(words, tokens)
                    yield renumbered(around, rest), inner, _JOINT_COST * max(joints, inner.skips)

    def _add_movement(self) -> None:
        """Replace rules by ones that move a phrase out of a subtree, while that saves length."""
        hosts: set[Production] = set()
        while True:
            uses: dict[Production, dict[Production, Production]] = defaultdict(dict)
            for rule in self.usable_rules():
                # A moved phrase cannot be a gap itself, so a rule that holds gaps has to stay.
                for mover, host in () if rule.move or rule in hosts else self._movers(rule):
                    uses[mover][rule] = host
            savings = {mover: sum(map(length, old)) - length(mover) for mover, old in uses.items()}
            best = max(savings, key=savings.__getitem__, default=None)
            if best is None or savings[best] <= (0 if hosts else _GAP_COST):
                return
            hosts.update(uses[best].values())
            self._replace(uses[best], [GAP_RULE, best])

    def _movers(self, rule: Production) -> Iterator[tuple[Production, Production]]:
        """Yield each rule that makes this one by moving an argument out of a host, and the host."""
        for words, around, runs in self._parts(rule):
            for moved in sorted(variables(rule.input) - variables(words)):
                for tokens in runs[variables(words + moved)]:
                    rest = rule.output.replace(tokens, _NEW_VARIABLE)
                    is_subtree = any(token in self.subtrees.brackets for token in tokens)
                    if is_subtree and variables(around) == variables(rest + moved):
                        for at in range(len(words) + 1):
                            host = renumbered(words[:at] + moved + words[at:], tokens)
                            if host in self.rules and host != rule:
                                yield renumbered(around, rest, moved + _NEW_VARIABLE), host


def _plan(
    part: Production, divisions: Sequence[_Division], known: set[Production]
) -> tuple[int, dict[Production, Production]]:
    """Give what a new rule would save, and what would be left of each rule that it shortens."""
    savings: dict[Production, int] = {}
    others = {}
    for whole, other, cost in divisions:
        saving = length(whole) - cost - (0 if other in known or other == part else length(other))
        if saving > savings.get(whole, 0) and (other in known or not other.skips):
            savings[whole], others[whole] = saving, other
    # One rule is too little evidence that a word means nothing.
    if len(others) < 2 and part.skips:
        return 0, {}
    return sum(savings.values()) - length(part), others


def _joints(words: str) -> int:
    """Count where arguments meet with no word between, which leaves a parser in doubt."""
    return sum(left < GAP and right < GAP for left, right in pairwise(words))
