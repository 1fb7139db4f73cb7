"""Search for a short list of rules that derives all the templates, within their brackets."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, islice, pairwise
from typing import NamedTuple

from mlc_lab.induction.chart import (
    EDGE,
    GAP,
    GAP_RULE,
    ChartParser,
    Production,
    Steps,
    renumbered,
    variables,
)

# Find the brackets of outputs from their balance, and the parts that are whole subtrees.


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


# Search for a short list of rules that derives all the templates.
#
# Each template starts as a rule. A rule can be cut into an outer and an inner part, and the search
# keeps adding the part that saves the most length. Costs are counted in symbols.

_RULE_COST = 1
_JOINT_COST = 2
"""For making arguments meet. Without it, `1 after 2` would be cut into `1 after` and `1 2`."""
_CLASH_COST = 2
"""For each rule that has a new part's words and no use for it, and so becomes ambiguous."""
_GAP_COST = 40
"""For allowing gaps at all."""

_BATCH = 40
_NEARLY_BEST = 0.7
_STEPS_OF_A_CUT = 10
_NEW_VARIABLE = chr(ord(GAP) - 1)


class _Saving(NamedTuple):
    """What a new rule would save, and what would be left of each rule that it shortens."""

    symbols: int
    part: Production
    remainders: dict[Production, Production]


def length(rule: Production) -> int:
    return len(rule.input) + len(rule.output) + len(rule.move) + _RULE_COST


class Compressor:
    """Rules that get shorter step by step. They stay valid if the steps run out."""

    def __init__(self, subtrees: Subtrees, steps: Steps) -> None:
        self.subtrees, self.steps = subtrees, steps
        self.rules: dict[Production, None] = {}
        self.novel: list[Production] = []
        """The templates that the rules did not derive when their turn came."""
        self._parser: ChartParser | None = None
        self._cuts: dict[Production, list[tuple[Production, Production, int]]] = {}
        self._verdicts: dict[Production, bool] = {}

    def usable_rules(self) -> list[Production]:
        return [rule for rule in self.rules if rule.is_usable]

    def learn(self, templates: Iterable[Production]) -> None:
        """Take the templates from the shortest up, since short ones show the rules most plainly."""
        templates = sorted(templates, key=lambda t: (not t.is_usable, len(t.input), length(t), t))
        unexplained = (template for template in templates if not self._derives(template))
        while batch := list(islice(unexplained, max(_BATCH, len(self.rules)))):
            self.novel += batch
            self._replace([], batch)
            while self._factor():
                pass
        self._drop_needless([*self.novel, *templates])
        self._add_movement()

    def _derives(self, rule: Production) -> bool:
        self._parser = self._parser or ChartParser(self.usable_rules())
        return self._parser.derive(rule, self.steps, by_others=True) is not None

    def _replace(self, old: Iterable[Production], new: Sequence[Production]) -> None:
        """Swap rules for others that derive them, and drop whatever else has become derivable."""
        self.rules |= dict.fromkeys(new)
        for rule in old:
            del self.rules[rule]
        self._parser = None
        needs = {rule.words for rule in new}

        def is_affected(rule: Production) -> bool:
            return any(map(rule.words.issuperset, needs))

        self._verdicts = {r: yes for r, yes in self._verdicts.items() if yes or not is_affected(r)}
        for rule in sorted(self.rules, key=length, reverse=True):
            if not rule.move and is_affected(rule) and self._derives(rule):
                del self.rules[rule]
                self._parser = None

    def _factor(self) -> bool:
        """Add the parts of rules that save the most. Tell whether any saves something."""
        uses = defaultdict(list)
        for rule in self.rules:
            if rule not in self._cuts:
                self._cuts[rule] = list(self._cut(rule))
            self.steps.spend(_STEPS_OF_A_CUT * len(self._cuts[rule]))
            for outer, inner, cost in self._cuts[rule]:
                uses[outer].append((rule, inner, cost))
                uses[inner].append((rule, outer, cost))
        # A part such as `1 1` can be no rule, but it costs nothing if our rules derive it.
        for part in uses:
            if part not in self._verdicts:
                self._verdicts[part] = not part.is_usable and self._derives(part)
        known = {part for part in uses if self._verdicts[part]}.union(self.rules)
        savings = [self._saving(p, cuts, known) for p, cuts in uses.items() if p not in known]
        savings = [saving for saving in savings if saving.symbols > 0]
        # A part that leaves only known rules is surer than one that leaves new ones too.
        savings = [own for own in savings if known.issuperset(own.remainders.values())] or savings
        savings.sort(key=lambda saving: (-saving.symbols, length(saving.part), saving.part))
        old: set[Production] = set()
        new = []
        for symbols, part, remainders in savings:
            if symbols >= _NEARLY_BEST * savings[0].symbols and old.isdisjoint(remainders):
                old.update(remainders)
                new += [part, *(rest for rest in remainders.values() if rest not in known)]
        if old:
            self._replace(old, new)
        return bool(old)

    def _saving(
        self,
        part: Production,
        cuts: Iterable[tuple[Production, Production, int]],
        known: Collection[Production],
    ) -> _Saving:
        """Weigh a new part. One rule is too little evidence that a part's words mean nothing."""
        saved: dict[Production, int] = {}
        remainders = {}
        for whole, rest, cost in cuts:
            own = length(whole) - cost - (0 if rest in known or rest == part else length(rest))
            if own > saved.get(whole, 0) and (rest in known or not rest.skips):
                saved[whole], remainders[whole] = own, rest
        symbols = 0 if part.skips and len(saved) < 2 else sum(saved.values()) - length(part)
        if symbols > 0 and (words := part.words):
            self.steps.spend(len(self.rules) // _STEPS_OF_A_CUT)
            sharers = [rule for rule in self.rules if words.issubset(rule.input)]
            symbols -= _CLASH_COST * sum(rule.is_usable and rule not in saved for rule in sharers)
        return _Saving(symbols, part, remainders)

    def _runs(self, rule: Production) -> Iterator[tuple[str, str, dict[frozenset[str], list[str]]]]:
        """Yield each run of a rule's input, the rest, and the output's runs by their variables."""
        self.steps.spend(length(rule) ** 3 // _STEPS_OF_A_CUT)
        by_variables = defaultdict(list)
        for tokens in self.subtrees.within(rule.output):
            by_variables[variables(tokens)].append(tokens)
        for start, end in combinations(range(len(rule.input) + 1), 2):
            if end - start < len(rule.input):
                around = rule.input[:start] + _NEW_VARIABLE + rule.input[end:]
                yield rule.input[start:end], around, by_variables

    def _cut(self, rule: Production) -> Iterator[tuple[Production, Production, int]]:
        """Yield each outer and inner rule that together make this one, and the cost of the cut."""
        for words, around, runs in self._runs(rule):
            if len(words) == 1 and variables(words):
                continue
            for tokens in runs[variables(words)]:
                self.steps.spend(length(rule))
                rest = rule.output.replace(tokens, _NEW_VARIABLE)
                if variables(around) == variables(rest):
                    joints = _joints(around) + _joints(words) - _joints(rule.input)
                    inner = renumbered(words, tokens)
                    # Skipping a word within a rule takes a cue from the parser, as a joint does.
                    yield renumbered(around, rest), inner, _JOINT_COST * max(joints, inner.skips)

    def _drop_needless(self, templates: Sequence[Production]) -> None:
        """Drop each rule that an early batch needed, and that later rules have made needless."""
        for rule in sorted(self.usable_rules(), key=length, reverse=True):
            rules, words = self.usable_rules(), rule.words
            before, after = ChartParser(rules), ChartParser([r for r in rules if r != rule])
            if not any(
                not after.derive(template, self.steps) and before.derive(template, self.steps)
                for template in templates
                if words.issubset(template.input)
            ):
                del self.rules[rule]
        self._parser = None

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
        for words, around, runs in self._runs(rule):
            for moved in sorted(variables(rule.input) - variables(words)):
                for tokens in runs[variables(words + moved)]:
                    rest = rule.output.replace(tokens, _NEW_VARIABLE)
                    is_subtree = any(token in self.subtrees.brackets for token in tokens)
                    if is_subtree and variables(around) == variables(rest + moved):
                        for at in range(len(words) + 1):
                            host = renumbered(words[:at] + moved + words[at:], tokens)
                            if host in self.rules and host != rule:
                                yield renumbered(around, rest, moved + _NEW_VARIABLE), host


def _joints(words: str) -> int:
    """Count where arguments meet with no word between, which leaves a parser in doubt."""
    return sum(left < GAP and right < GAP for left, right in pairwise(words))
