"""Rules that read words and write tokens, and the chart of their derivations."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from math import inf
from typing import NamedTuple, TypeAlias

from mlc_lab.core.episodes import MAX_OUTPUT_TOKENS, Words

# The compact form in which rules are searched.
#
# A sequence is a `str` with one character for each symbol, so that slicing, hashing and searching
# run in C. The lowest characters are a rule's variables. Words and tokens are numbered as they
# first appear, so nothing that follows can depend on how they are spelled.

GAP = chr(256)
"""Stands in an output for a phrase that was moved away. Every character below it is a variable."""
EDGE = chr(257)
"""Stands before and after a whole output."""
VARIABLE = re.compile("[\x00-\xff]")

_FIRST_SYMBOL = 258
_LOOKS_LIKE_NOTATION = re.compile(r"\d+(\[\d+\])?|->|['\"].*")


class Production(NamedTuple):
    """A rule. Its variables are numbered as they stand in its input. A pair is a rule with none."""

    input: str
    output: str
    move: tuple[int, ...] = ()
    """Empty, or the argument that was moved and the argument whose gap it fills."""

    @property
    def arity(self) -> int:
        return len(VARIABLE.findall(self.input))

    @property
    def words(self) -> frozenset[str]:
        return frozenset(VARIABLE.sub("", self.input))

    @property
    def is_usable(self) -> bool:
        """Tell whether it reads each variable once. If not, which copy goes where is unknown."""
        return self.arity == len(variables(self.input))

    @property
    def skips(self) -> bool:
        """Tell whether it only passes its one argument on, so that its words mean nothing."""
        return self.output == chr(0) and not self.move

    def filled(self, argument: int, filler: "Production") -> "Production":
        """Give the rule that does the work of this one with another as one of its arguments."""
        fresh = {own: self.arity + own for own in range(filler.arity)}
        return renumbered(
            self.input.replace(chr(argument), filler.input.translate(fresh)),
            self.output.replace(chr(argument), filler.output.translate(fresh)),
        )


GAP_RULE = Production("", GAP)


def variables(side: str) -> frozenset[str]:
    return frozenset(VARIABLE.findall(side))


def renumbered(words: str, tokens: str, move: str = "") -> Production:
    """Make a rule, with its variables numbered from the left."""
    numbers = {ord(old): new for new, old in enumerate(dict.fromkeys(VARIABLE.findall(words)))}
    moved = tuple(numbers[ord(variable)] for variable in move)
    return Production(words.translate(numbers), tokens.translate(numbers), moved)


def as_format(side: str) -> str:
    """Turn a side of a rule into a format string that takes its arguments."""
    return VARIABLE.sub(lambda variable: f"{{{ord(variable[0])}}}", side)


class Alphabet:
    """The characters that stand for the words, or for the tokens."""

    def __init__(self, sequences: Iterable[Words]) -> None:
        self._names = list(dict.fromkeys(name for sequence in sequences for name in sequence))
        self._codes = {name: chr(code) for code, name in enumerate(self._names, _FIRST_SYMBOL)}

    def knows(self, sequence: Words) -> bool:
        return all(name in self._codes for name in sequence)

    def encode(self, sequence: Words) -> str:
        return "".join(map(self._codes.__getitem__, sequence))

    def decode(self, symbols: str) -> Words:
        return tuple(self._names[ord(symbol) - _FIRST_SYMBOL] for symbol in symbols)

    def show(self, side: str, move: tuple[int, ...] = ()) -> str:
        """Write a side of a rule, with quotes around any name that could pass for notation."""

        def shown(symbol: str) -> str:
            if symbol >= GAP:
                (name,) = self.decode(symbol)
                return repr(name) if _LOOKS_LIKE_NOTATION.fullmatch(name) else name
            filler = f"[{move[0] + 1}]" if move and ord(symbol) == move[1] else ""
            return f"{ord(symbol) + 1}{filler}"

        return " ".join(map(shown, side))


# A chart parser that finds the derivations of a pair, or the likely outputs of an input.

ROOT = 0
"""The slot that a whole input fills. Each argument of each rule is another slot."""

_Way: TypeAlias = tuple[int, tuple["Phrase", ...], float]
"""A rule's number, its arguments, and the score of the best such derivation."""

_BEAM_SIZE = 8
_BEAM_WIDTH = 12.0


class StepsSpentError(Exception):
    """The work needs more steps than it was given."""


@dataclass
class Steps:
    """A budget of work. A step is one try at putting a phrase into a rule, or the like."""

    left: int

    def spend(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise StepsSpentError


class Guide(NamedTuple):
    """What steers the parser where the output is not given. All scores are logarithms."""

    priors: Sequence[float]
    """How common each rule is."""
    fits: Sequence[Sequence[float]]
    """How much commoner than that each rule is in each slot."""
    best_fits: Sequence[float]
    """Each rule's highest fit."""
    fluency: Callable[[str], float]
    least_fit: float
    """A rule may fill only the slots that it fits this well."""


@dataclass(eq=False, slots=True)
class Phrase:
    """A span of the input with one output, and every way in which rules derive it."""

    start: int
    end: int
    output: str
    ways: list[_Way] = field(default_factory=list)


class _Pattern(NamedTuple):
    """A rule, taken apart for the parser."""

    words: frozenset[str]
    reads: list[str]
    """The words before its first argument, and those after each."""
    writes: list[list[str]]
    """The runs of its output that are newly known with no argument, with one, and so on."""
    output: str
    move: tuple[int, ...]


@lru_cache(maxsize=10_000)
def _pattern(rule: Production) -> _Pattern:
    reads, writes = VARIABLE.split(rule.input), []
    for known in range(len(reads)):
        runs = re.split(f"[\\x{known:02x}-\xff]", rule.output)
        writes.append([as_format(run) for run in runs if not known or chr(known - 1) in run])
    return _Pattern(rule.words, reads, writes, as_format(rule.output), rule.move)


def write(rule: Production, outputs: Sequence[str]) -> str:
    """Give the output of a rule from those of its arguments."""
    if rule.move:
        moved, host = rule.move
        outputs = [
            *outputs[:host],
            outputs[host].replace(GAP, outputs[moved]),
            *outputs[host + 1 :],
        ]
    return _pattern(rule).output.format(*outputs)


class ChartParser:
    """Rules, numbered and indexed. With `GAP_RULE` among them, a phrase may lack one argument."""

    def __init__(self, rules: Sequence[Production]) -> None:
        self.rules = rules
        self.patterns = list(map(_pattern, rules))
        *self.first_slots, self.slot_count = accumulate(
            (len(pattern.reads) - 1 for pattern in self.patterns), initial=ROOT + 1
        )
        self.gap = rules.index(GAP_RULE) if GAP_RULE in rules else None
        self._by_word = defaultdict(list)
        for number, pattern in enumerate(self.patterns):
            if number != self.gap:
                self._by_word[max(pattern.words, default="")].append(number)

    def slots(self, rule: int) -> range:
        first = self.first_slots[rule]
        return range(first, first + len(self.patterns[rule].reads) - 1)

    def derive(self, pair: Production, steps: Steps, *, by_others: bool = False) -> Phrase | None:
        """Find all derivations of a pair, or of a rule, whose variables then derive themselves."""
        rules = [
            number
            for number in self._rules_for(pair.input, steps)
            if all(run in pair.output for run in self.patterns[number].writes[0])
            and not (by_others and self.rules[number] == pair)
        ]
        phrases = _Table(self, rules, pair.input, steps, target=pair.output).fill()
        return next((phrase for phrase in phrases if phrase.output == pair.output), None)

    def translate(self, words: str, steps: Steps, guide: Guide) -> list[Phrase]:
        """Find the likeliest outputs of an input, each with its derivations."""
        rules = [n for n in self._rules_for(words, steps) if guide.best_fits[n] >= guide.least_fit]
        phrases = _Table(self, rules, words, steps, guide=guide).fill()
        return [phrase for phrase in phrases if GAP not in phrase.output]

    def _rules_for(self, words: str, steps: Steps) -> list[int]:
        present = set(words)
        numbers = sorted(n for word in ("", *present) for n in self._by_word.get(word, ()))
        steps.spend(len(numbers))
        return [number for number in numbers if self.patterns[number].words <= present]


class _Table:
    """The chart of one input, filled from the right so that a rule's later arguments are ready."""

    def __init__(
        self,
        parser: ChartParser,
        rules: Sequence[int],
        words: str,
        steps: Steps,
        target: str | None = None,
        guide: Guide | None = None,
    ) -> None:
        self.parser, self.rules, self.words, self.steps = parser, rules, words, steps
        self.target, self.guide = target, guide
        self.phrases: list[list[Phrase]] = [[] for _ in range(len(words) + 1)]
        self.fillers: dict[tuple[int, int], list[tuple[Phrase, float]]] = {}
        self.start = len(words)
        self.cells: dict[int, dict[str, Phrase]] = defaultdict(dict)
        self.waiting: list[_Way] = []

    def fill(self) -> list[Phrase]:
        """Give the phrases that span the whole input."""
        words, patterns = self.words, self.parser.patterns
        for start in reversed(range(len(words))):
            self.start, self.waiting = start, []
            if words[start] < GAP:
                self.cells[start + 1][words[start]] = Phrase(start, start + 1, words[start])
            self.steps.spend(len(self.rules))
            for rule in self.rules:
                if words.startswith(opening := patterns[rule].reads[0], start):
                    self._advance(rule, (), start + len(opening), 0.0)
            # Shortest first, so that a phrase has all its ways before a longer one uses it.
            while self.cells:
                phrases = self._pruned(list(self.cells.pop(min(self.cells)).values()))
                self.phrases[start] += phrases
                for rule, children, score in self.waiting:
                    slot = self.parser.first_slots[rule] + len(children)
                    self._attach(rule, children, score, self._fitting(phrases, slot))
        return [phrase for phrase in self.phrases[0] if phrase.end == len(words)]

    def _advance(self, rule: int, children: tuple[Phrase, ...], at: int, score: float) -> None:
        """Finish a rule that has been read up to `at`, or try each phrase as its next argument."""
        parser = self.parser
        if len(children) + 1 == len(parser.patterns[rule].reads):
            self._finish(rule, children, at, score)
            return
        slot = parser.first_slots[rule] + len(children)
        if (at, slot) not in self.fillers:
            gaps = [] if parser.gap is None else [Phrase(at, at, GAP, [self._way(parser.gap)])]
            if at == self.start:
                self.waiting.append((rule, children, score))
                self._attach(rule, children, score, self._fitting(gaps, slot))
                return
            self.fillers[at, slot] = self._fitting(gaps + self.phrases[at], slot)
        self._attach(rule, children, score, self.fillers[at, slot])

    def _attach(
        self,
        rule: int,
        children: tuple[Phrase, ...],
        score: float,
        fillers: Sequence[tuple[Phrase, float]],
    ) -> None:
        if not fillers:
            return
        self.steps.spend(len(fillers))
        pattern, count = self.parser.patterns[rule], len(children) + 1
        following, outputs = pattern.reads[count], [child.output for child in children]
        has_gap = self.parser.gap is not None and any(GAP in output for output in outputs)
        for phrase, own in fillers:
            if not self.words.startswith(following, phrase.end):
                continue
            if has_gap and GAP in phrase.output:
                continue
            for run in pattern.writes[count] if self.target else ():
                if not self._is_wanted(run.format(*outputs, phrase.output)):
                    break
            else:
                self._advance(rule, (*children, phrase), phrase.end + len(following), score + own)

    def _finish(self, rule: int, children: tuple[Phrase, ...], end: int, score: float) -> None:
        production, outputs = self.parser.rules[rule], [child.output for child in children]
        if production.move and ((host := outputs[production.move[1]]) == GAP or GAP not in host):
            return
        output = write(production, outputs)
        if len(output) > MAX_OUTPUT_TOKENS or not self._is_wanted(output):
            return
        if (phrase := self.cells[end].get(output)) is None:
            phrase = self.cells[end][output] = Phrase(self.start, end, output)
        phrase.ways.append(self._way(rule, children, score))

    def _way(self, rule: int, children: tuple[Phrase, ...] = (), score: float = 0.0) -> _Way:
        return rule, children, score + self.guide.priors[rule] if self.guide else 0.0

    def _is_wanted(self, output: str) -> bool:
        if self.target is None or output in self.target:
            return True
        return GAP in output and all(run in self.target for run in output.split(GAP))

    def _fitting(self, phrases: Sequence[Phrase], slot: int) -> list[tuple[Phrase, float]]:
        """Give the phrases that may fill a slot, each with its best score there."""
        if self.guide is None:
            return [(phrase, 0.0) for phrase in phrases]
        fits, least, fitting = self.guide.fits[slot], self.guide.least_fit, []
        for phrase in phrases:
            best = -inf
            for rule, _, score in phrase.ways:
                if fits[rule] >= least and score + fits[rule] > best:
                    best = score + fits[rule]
            if best > -inf:
                fitting.append((phrase, best))
        return fitting

    def _pruned(self, phrases: list[Phrase]) -> list[Phrase]:
        if self.guide is None or len(phrases) == 1:
            return phrases
        fluency = self.guide.fluency
        scores = {p: max(score for _, _, score in p.ways) + fluency(p.output) for p in phrases}
        best = sorted(phrases, key=scores.__getitem__, reverse=True)[:_BEAM_SIZE]
        return [phrase for phrase in best if scores[phrase] >= scores[best[0]] - _BEAM_WIDTH]
