"""An induced grammar: its answers, trees, samples and text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, product
from math import inf
from random import Random

import numpy as np
from numpy.typing import NDArray

from mlc_lab.core.episodes import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS, Example, Words, split_tokens
from mlc_lab.core.trees import Node, Span
from mlc_lab.induction.chart import (
    EDGE,
    GAP,
    GAP_RULE,
    ROOT,
    Alphabet,
    ChartParser,
    Guide,
    Production,
    Steps,
    StepsSpentError,
    as_format,
    write,
)
from mlc_lab.induction.weights import SEEN, Fluency, Forest, LogChances, Matrix, shares, smoothed

# Draw pairs from a grammar, with combinations that its training pairs lack.

_FLATTENING = 0.3
_LEAST_OVERLAP = 0.6
_RECURSIVE_HEIGHT = 20
_FEW_WORDS = 6
_RARE_USES = 5
_COMMON_USES = 200


class Outline:
    """How long the training pairs get, and which common words keep to or from an input's ends."""

    def __init__(self, pairs: Sequence[Production]) -> None:
        self.most_words = min(max(len(pair.input) for pair in pairs) * 3 // 2, MAX_INPUT_TOKENS)
        self.most_tokens = min(max(len(pair.output) for pair in pairs) * 3, MAX_OUTPUT_TOKENS)
        uses = Counter(word for pair in pairs for word in pair.input)
        seen = {place for pair in pairs for place in _places(pair.input)}
        common = [word for word, count in uses.items() if count >= _COMMON_USES]
        self._barred = set(product(common, ("first", "last"), (True, False))) - seen

    def admits(self, words: str) -> bool:
        """Tell whether no word is out of place, as a capital or a full stop may be."""
        return self._barred.isdisjoint(_places(words))


def _places(words: str) -> Iterator[tuple[str, str, bool]]:
    for index, word in enumerate(words):
        yield word, "first", index == 0
        yield word, "last", index == len(words) - 1


class PairSampler:
    """Expands slots from the root down, with counts that are flattened and filled in."""

    def __init__(self, parser: ChartParser, counts: Matrix, outline: Outline) -> None:
        self._parser, self._outline = parser, outline
        weights = _flattened(parser, counts)
        self._fillers = [(np.flatnonzero(w).tolist(), [*accumulate(w[w > 0])]) for w in weights]

    def draw(self, rng: Random) -> Production | None:
        """Give a pair, or None if this try left a gap open or strayed from the outline."""
        pair = self._expand(ROOT, self._outline.most_words, rng)
        return (
            pair if pair and GAP not in pair.output and self._outline.admits(pair.input) else None
        )

    def _expand(self, slot: int, room: int, rng: Random) -> Production | None:
        fillers, totals = self._fillers[slot]
        if not fillers:
            return None
        (number,) = rng.choices(fillers, cum_weights=totals)
        rule, parts = self._parser.rules[number], []
        room -= len(rule.input)
        for below in self._parser.slots(number):
            if room < 0 or not (part := self._expand(below, room + 1, rng)):
                return None
            room -= len(part.input) - 1
            parts.append(part)
        output = write(rule, [part.output for part in parts])
        if room < 0 or len(output) > self._outline.most_tokens:
            return None
        return Production(as_format(rule.input).format(*(part.input for part in parts)), output)


def _flattened(parser: ChartParser, counts: Matrix) -> Matrix:
    """Weigh each slot's words evenly and its phrases nearly so, and keep the share of each."""
    is_phrase = np.array([rule.arity > 0 or rule == GAP_RULE for rule in parser.rules], dtype=bool)
    allowed = _allowed(parser, counts, is_phrase)
    phrases = shares(allowed * is_phrase * counts.sum(0) ** _FLATTENING)
    words = shares(allowed * ~is_phrase)
    weights: Matrix = (
        phrases * (counts @ is_phrase)[:, None] + words * (counts @ ~is_phrase)[:, None]
    )
    # Flattened, the root would give mostly the short pairs that are rare in training.
    weights[ROOT] = counts[ROOT]
    return weights


def _allowed(parser: ChartParser, counts: Matrix, is_phrase: NDArray[np.bool_]) -> Matrix:
    """Mark the rules seen in each slot, and those that may stand in for one of them.

    A word may stand in for a word, and a phrase for a phrase, that was seen in most of its slots.
    No new recursion arises: a rule goes only above lower ones, or above one that recurs already.
    """
    seen = counts >= SEEN
    places = np.vstack([np.zeros(len(is_phrase)), seen[ROOT + 1 :]])
    kinds = np.unique(np.vstack([is_phrase, places]), axis=1)
    overlap = (kinds[1:].T @ places) / places.sum(0).clip(min=1)
    allowed = kinds[1:] @ ((overlap >= _LEAST_OVERLAP) & (kinds[0][:, None] == is_phrase)) > 0
    # A slot that shows many words, but not this common one, probably refuses it.
    is_open = (seen & ~is_phrase).sum(1, keepdims=True) > _FEW_WORDS
    allowed &= is_phrase | ~is_open | (counts.sum(0) < _RARE_USES)
    # A word seen only alone goes wherever another word goes that also stands alone.
    is_alone, is_placed = seen[ROOT] & ~is_phrase, places.any(0)
    allowed[:, is_alone & ~is_placed] = seen[:, is_alone & is_placed].any(1, keepdims=True)

    owners = np.array([n for n in range(len(parser.rules)) for _ in parser.slots(n)], dtype=int)
    heights = np.zeros(len(parser.rules))
    for _ in range(_RECURSIVE_HEIGHT):
        np.maximum.at(heights, owners, 1 + (seen[ROOT + 1 :] * heights).max(1, initial=0))
    allowed[ROOT + 1 :] &= (heights < heights[owners, None]) | (heights >= _RECURSIVE_HEIGHT)
    return np.asarray(allowed | seen, dtype=float)


# The grammar

STEPS_FOR_ONE_INPUT = 1_000_000
STEPS_IF_UNFINISHED = 30_000
_LEAST_FITS = (-4.0, -7.0, -inf)
_LEAST_FLUENCY = -1.5
_TRIES = 1000


@dataclass(eq=False)
class InducedGrammar:
    """Rules that read words and write tokens, and how often each filled each argument."""

    words: Alphabet
    tokens: Alphabet
    parser: ChartParser
    counts: Matrix
    examples: Mapping[int, Production]
    """A training pair for each rule that is in use."""
    outline: Outline
    out_of_budget: bool
    """The search stopped early, so the rules may not derive all training pairs."""
    fluency: Fluency = field(default_factory=Fluency)
    """It has no outputs to go by, and so no effect, where the rules suffice."""

    def __post_init__(self) -> None:
        self._weigh(smoothed(self.counts))

    def answer(self, words: Words | str) -> Words | None:
        """Give the likeliest output, or None if there is no parse, or no fluent one."""
        found = self._translate(words)
        return found and self.tokens.decode(found[0])

    def parse(self, words: Words | str) -> Node[str] | None:
        """Give the likeliest derivation of the answer, or None if there is no answer."""
        found = self._translate(words)
        return found and self._tree(found[1])

    def tree(self, pair: Example) -> Node[str] | None:
        """Give the likeliest derivation of this very pair, or None if it has none."""
        if self.words.knows(pair.input) and self.tokens.knows(pair.output):
            coded = Production(self.words.encode(pair.input), self.tokens.encode(pair.output))
            with suppress(StepsSpentError):
                if root := self.parser.derive(coded, self._steps()):
                    return self._tree(Forest(root, self.parser))
        return None

    def sample(self, rng: Random) -> Example | None:
        """Draw a pair that the grammar would answer so. None if a thousand tries give none."""
        for _ in range(_TRIES):
            if drawn := self._sampler.draw(rng):
                pair = self._decoded(drawn)
                if self.answer(pair.input) == pair.output:
                    return pair
        return None

    def text(self) -> str:
        """List each rule with its count and an example: phrases, words, and last the unused."""
        rules, uses = self.parser.rules, self.counts.sum(0)
        lines = [
            "# Each rule reads words and writes tokens. Numbers are its arguments, and 2[1] is 2",
            "# with 1 in its gap. Counts are expected uses in a sample of the training pairs.",
            "# A rule that has none serves only where nothing else parses.",
        ]
        if self.out_of_budget:
            lines.append("# The search ran out of budget, so these rules leave pairs unexplained.")
        is_unused = uses.round(1) == 0
        for n in np.lexsort((-uses, [not rule.arity for rule in rules], is_unused)).tolist():
            lines += ["", f"{uses[n]:8.1f}  {self._label(n)}"]
            if n in self.examples:
                lines.append(f"{'':10}{self._decoded(self.examples[n])}")
        return "\n".join(lines) + "\n"

    def learn_from_rivals(self, pairs: Iterable[Example]) -> None:
        """Mark down each unseen filler of a slot that alone lets a wrong output through.

        Counts cannot tell a combination that had no occasion from one that had, and was wrong.
        """
        refutations = np.zeros_like(self.counts)
        for pair in pairs:
            for output, forest in self._outputs(pair.input).items():
                if self.tokens.decode(output) != pair.output:
                    used = self._fillings(forest.likeliest(self._chances))
                    if len(unseen := {own for own in used if self.counts[own] < SEEN}) == 1:
                        refutations[unseen.pop()] += 1
        self._weigh(smoothed(self.counts) / (1 + refutations))

    def _fillings(self, tree: Node[int]) -> Iterator[tuple[int, int]]:
        for node in tree.walk():
            for slot, child in zip(self.parser.slots(node.rule), node.children, strict=True):
                yield slot, child.rule

    def _weigh(self, chances: Matrix) -> None:
        uses = self.counts.sum(0) + 1
        priors = np.log(uses / uses.sum())
        fits = np.log(chances) - priors
        best_fits = fits[self.counts.sum(1) >= SEEN].max(0, initial=-inf)
        self._chances: LogChances = np.log(chances).tolist()
        self._scores = priors.tolist(), fits.tolist(), best_fits.tolist()

    @cached_property
    def _sampler(self) -> PairSampler:
        return PairSampler(self.parser, self.counts, self.outline)

    def _translate(self, words: Words | str) -> tuple[str, Forest] | None:
        """Give the output whose derivations together are likeliest, unless it is not fluent."""
        if not (forests := self._outputs(split_tokens(words) if isinstance(words, str) else words)):
            return None
        fluency = {output: self.fluency(EDGE + output + EDGE) for output in forests}
        best = max(forests, key=lambda own: forests[own].log_chance(self._chances) + fluency[own])
        return (best, forests[best]) if fluency[best] >= _LEAST_FLUENCY else None

    def _outputs(self, words: Words) -> dict[str, Forest]:
        if self.words.knows(words):
            coded, steps = self.words.encode(words), self._steps()
            with suppress(StepsSpentError):
                # Most inputs parse with well-fitting fillers alone, which is far quicker.
                for least_fit in _LEAST_FITS:
                    guide = Guide(*self._scores, self.fluency, least_fit)
                    if roots := self.parser.translate(coded, steps, guide):
                        return {root.output: Forest(root, self.parser) for root in roots}
        return {}

    def _steps(self) -> Steps:
        """Give the budget for one input. Unfinished rules would spend a large one on most."""
        return Steps(STEPS_IF_UNFINISHED if self.out_of_budget else STEPS_FOR_ONE_INPUT)

    def _decoded(self, pair: Production) -> Example:
        return Example(self.words.decode(pair.input), self.tokens.decode(pair.output))

    def _label(self, number: int) -> str:
        if (rule := self.parser.rules[number]) == GAP_RULE:
            return "gap"
        return f"{self.words.show(rule.input)} -> {self.tokens.show(rule.output, rule.move)}"

    def _tree(self, forest: Forest) -> Node[str]:
        """Label the likeliest derivation, and place its nodes in the output."""
        root = forest.likeliest(self._chances)
        spans: dict[int, list[Span]] = {}

        def place(node: Node[int], start: int, moved: tuple[Node[int], ...]) -> int:
            """Note where a node's output stands, and give its end. A gap takes the last moved."""
            rule, at = self.parser.rules[node.rule], start
            for symbol in rule.output:
                if symbol == GAP:
                    at = place(moved[-1], at, moved[:-1])
                elif symbol > GAP:
                    at += 1
                else:
                    is_host = ord(symbol) in rule.move[1:]
                    filler = (node.children[rule.move[0]],) if is_host else ()
                    at = place(node.children[ord(symbol)], at, moved + filler)
            spans.setdefault(id(node), []).append((start, at))
            return at

        def build(node: Node[int]) -> Node[str]:
            children, own = tuple(map(build, node.children)), tuple(spans[id(node)])
            return Node(self._label(node.rule), children, node.input_span, own)

        place(root, 0, ())
        return build(root)
