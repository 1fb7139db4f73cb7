"""Drawing a grammar, pairs that meet some constraints, and an episode of them."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from random import Random
from typing import Literal, NamedTuple, TypeAlias

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import (
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    Episode,
    Example,
    Vocabulary,
    Words,
)
from mlc_lab.core.trees import Node, measure
from mlc_lab.tasks.colours.datasets_grammar import (
    DEFAULT_VOCABULARY,
    PARSE_COUNTS,
    Parameters,
    describe_range,
    within,
)
from mlc_lab.tasks.colours.grammar.grammars import (
    ANY_PRIMITIVE,
    Grammar,
    Interpreter,
    NoParseError,
    TooLongError,
    assemble,
    count_unary,
    has_human_study_rules,
    lone_words,
    sample_operator,
)
from mlc_lab.tasks.colours.inputs import ANY_FRAME, aimed_inputs, can_aim, input_sampler

# Drawing one grammar's distinct pairs under constraints.

# Budgets count fruitless draws in a row, and not seconds, so that a seed gives the same episodes
# on every machine.
_PLAIN_DRAWS_BEFORE_AIMING = 200
_AIMED_DRAWS = 3000
_PLAIN_DRAWS_WITHOUT_AIMING = 5000
PLAIN_DRAWS_FOR_A_PAIR_KNOWN_TO_EXIST = 200_000
_COST_OF_AN_AIMED_DRAW = 5
_LONGEST_INPUT_INTERPRETED_AT_ONCE = 12
"""The output of a longer one is measured first, as most are far too long."""


@dataclass(frozen=True, slots=True)
class Wanted:
    """The pairs to draw."""

    parameters: Parameters
    frames: Sequence[Words] = ANY_FRAME
    """The patterns that an input may grow from, by filling in their variables."""
    keeps: Callable[[Example], bool] | None = None
    suits: Callable[[Node], bool] | None = None
    """A test of the parse, which may not depend on which primitives stand in it."""


@dataclass(slots=True)
class Effort:
    """The work spent on one episode, in plain draws."""

    draws: int = 0

    def spend(self, draws: int) -> None:
        self.draws += draws


class PairDrawer:
    """Draws pairs by plain rejection while that is quick. Then, if it `aims`, it builds only
    inputs that could meet the constraints.
    """

    def __init__(
        self, rng: Random, grammar: Grammar, effort: Effort | None = None, *, aims: bool = True
    ) -> None:
        self.rng, self.grammar, self.interpreter = rng, grammar, Interpreter(grammar)
        self._effort, self._aims = effort or Effort(), aims

    def take(
        self,
        wanted: Wanted,
        count: int,
        used: Iterable[Example] = (),
        draw: Callable[[], Words] | None = None,
    ) -> list[Example]:
        """Draw `count` distinct pairs whose inputs are not in `used`, or fewer if they run out."""
        longest = wanted.parameters.input_lengths[-1]
        frames = [frame for frame in wanted.frames if len(frame) <= longest]
        if not frames:
            return []
        search = _Search(self.grammar, self.interpreter, wanted, {pair.input for pair in used})
        draw = draw or input_sampler(self.rng, self.grammar, longest, frames)
        return list(islice(self._pairs(search, draw), count))

    def shuffled(self, wanted: Wanted, count: int, used: Iterable[Example] = ()) -> list[Example]:
        """Take pairs and shuffle them, since the short ones tend to be drawn first."""
        pairs = self.take(wanted, count, used)
        self.rng.shuffle(pairs)
        return pairs

    def has(self, parameters: Parameters, count: int) -> bool:
        """Tell whether that many pairs meet the parameters. It leaves the random stream alone."""
        return len(PairDrawer(Random(0), self.grammar).take(Wanted(parameters), count)) == count

    def _pairs(self, search: "_Search", draw: Callable[[], Words]) -> Iterator[Example]:
        while True:
            yield from self._plain(search, draw, _PLAIN_DRAWS_BEFORE_AIMING)
            if not can_aim(self.grammar):
                yield from self._plain(search, draw, _PLAIN_DRAWS_WITHOUT_AIMING)
                return
            if self._aims:
                yield from self._aimed(search, self.rng)
                return
            # Giving up on a pair that exists would shift the mix of grammars.
            if not any(self._aimed(search.copy(), Random(0))):
                return
            yield self._wait_for_a_pair(search, draw)

    def _plain(
        self, search: "_Search", draw: Callable[[], Words], budget: int
    ) -> Iterator[Example]:
        fruitless = 0
        while fruitless < budget:
            self._effort.draws += 1
            if pair := search.new_pair(draw()):
                fruitless = 0
                yield pair
            else:
                fruitless += 1

    def _aimed(self, search: "_Search", rng: Random) -> Iterator[Example]:
        wanted, fruitless = search.wanted, 0
        could_do, spend = search.skeleton_test(), self._effort.spend
        inputs = aimed_inputs(rng, self.grammar, wanted.parameters, wanted.frames, could_do, spend)
        for words in inputs:
            self._effort.draws += _COST_OF_AN_AIMED_DRAW
            if words and (pair := search.new_pair(words)):
                fruitless = 0
                yield pair
            elif (fruitless := fruitless + 1) == _AIMED_DRAWS:
                return

    @staticmethod
    def _wait_for_a_pair(search: "_Search", draw: Callable[[], Words]) -> Example:
        for _ in range(PLAIN_DRAWS_FOR_A_PAIR_KNOWN_TO_EXIST):
            if pair := search.new_pair(draw()):
                return pair
        raise UserError(
            f"The original sampler drew {PLAIN_DRAWS_FOR_A_PAIR_KNOWN_TO_EXIST:,} times without a "
            f"new pair with {search.wanted.parameters.describe_pairs()}. Use --sampler fast, "
            "which has the same distribution."
        )


class _Search:
    """The tests that a pair must pass, and the inputs that have been tried."""

    def __init__(
        self, grammar: Grammar, interpreter: Interpreter, wanted: Wanted, tried: set[Words]
    ) -> None:
        self._grammar = grammar
        self._suits_by_skeleton: dict[Words, bool] = {}
        self._interpreter, self.wanted, self._tried = interpreter, wanted, tried
        parameters = wanted.parameters
        self._inputs, self._outputs = parameters.input_lengths, parameters.output_lengths
        self._most_colours = min(self._outputs[-1], MAX_OUTPUT_TOKENS)
        self._measures = parameters.measure_ranges

    def copy(self) -> "_Search":
        return _Search(self._grammar, self._interpreter, self.wanted, set(self._tried))

    def new_pair(self, words: Words) -> Example | None:
        if words in self._tried or len(words) not in self._inputs:
            return None
        self._tried.add(words)
        try:
            is_long = len(words) > _LONGEST_INPUT_INTERPRETED_AT_ONCE
            if is_long and self._interpreter.output_length(words, self._most_colours) is None:
                return None
            pair = Example(words, self._interpreter.interpret(words))
        except (NoParseError, TooLongError):
            return None
        if len(pair.output) not in self._outputs or not self._parse_suits(words):
            return None
        return pair if self.wanted.keeps is None or self.wanted.keeps(pair) else None

    def skeleton_test(self) -> Callable[[Words], bool]:
        """Make a test of a skeleton, an input whose primitives are still to be chosen: whether
        some choice might make it a pair that is wanted.
        """
        by_width = sorted(self._grammar.primitives, key=lambda rule: len(rule.template))
        narrowest, widest = by_width[0], by_width[-1]
        output_length, nesting = self._interpreter.output_length, self._interpreter.nesting

        def could_do(skeleton: Words) -> bool:
            words = tuple(narrowest.pattern[0] if s is ANY_PRIMITIVE else s for s in skeleton)
            try:
                if "nesting" in self._measures and nesting(words) not in self._measures["nesting"]:
                    return False
                shortest = output_length(words, self._most_colours)
            except NoParseError:
                return False
            fits = shortest is not None and shortest * len(widest.template) >= self._outputs[0]
            return fits and (self.wanted.suits is None or self._parse_suits(words))

        return could_do

    def _parse_suits(self, words: Words) -> bool:
        suits = self.wanted.suits
        if not self._measures and suits is None:
            return True
        skeleton = tuple(map(self._placeholders.get, words, words))
        if skeleton not in self._suits_by_skeleton:
            tree = self._interpreter.parse(words)
            suits_it = suits is None or suits(tree)
            self._suits_by_skeleton[skeleton] = suits_it and self._has_wanted_measures(tree)
        return self._suits_by_skeleton[skeleton]

    def _has_wanted_measures(self, tree: Node) -> bool:
        if not self._measures:
            return True
        measures = measure(tree)
        return all(getattr(measures, name) in values for name, values in self._measures.items())

    @cached_property
    def _placeholders(self) -> dict[str, str]:
        """Give stand-ins for the primitives, unless a rule names one and so sets it apart."""
        primitives = lone_words(self._grammar) if can_aim(self._grammar) else []
        return dict.fromkeys(primitives, ANY_PRIMITIVE)


# Constraints that no grammar can meet, found by arithmetic and before anything is drawn.


def check_vocabulary(parameters: Parameters, vocabulary: Vocabulary) -> None:
    if parameters.nprims + parameters.nrules > len(vocabulary.words):
        raise UserError(
            f"nprims {parameters.nprims} and nrules {parameters.nrules} need more than the "
            f"vocabulary's {len(vocabulary.words)} words. Lower one of them."
        )
    if parameters.nprims > len(vocabulary.colours):
        raise UserError(
            f"nprims {parameters.nprims} needs more than the vocabulary's "
            f"{len(vocabulary.colours)} colours. Lower it."
        )


def check_constraints(parameters: Parameters, *, any_rule_shapes: bool = False) -> None:
    """Raise if no pair can meet the constraints, naming just those that are in conflict.

    >>> check_constraints(Parameters(maxlen_input=2, func_count=3))
    Traceback (most recent call last):
    mlc_lab.base.errors.UserError: No pair can have maxlen_input 2 and func_count 3. Widen one.
    """
    limits = _limits(parameters)
    if any_rule_shapes:
        limits = {key: limits[key] for key in limits.keys() & _HOLD_FOR_ANY_RULES}
    if _can_be_met(limits):
        return
    for key in list(limits):
        others = {name: values for name, values in limits.items() if name != key}
        if not _can_be_met(others):
            limits = others
    named = [
        f"{key} {_describe(key, limits[key], parameters)}"
        for key in _limits(parameters)
        if key in limits
    ]
    raise UserError(f"No pair can have {' and '.join(named)}. Widen one.")


_HOLD_FOR_ANY_RULES = {
    *("maxlen_input", "func_count", "concat_count", "min_nesting", "max_nesting"),
    *("distinct_func_count", "distinct_unary_count", "distinct_binary_count"),
}


def _limits(p: Parameters) -> dict[str, range]:
    """Give the values that each constraint allows. An error prefers to name the later ones."""
    unary = p.unary_rule_counts
    return {
        "maxlen_output": range(p.output_lengths.stop),
        "minlen_output": range(p.output_lengths.start, MAX_OUTPUT_TOKENS + 1),
        "maxlen_input": range(p.input_lengths.stop),
        "minlen_input": range(p.input_lengths.start, MAX_INPUT_TOKENS + 1),
        "minlen_rules": range(p.minlen_rules, MAX_OUTPUT_TOKENS),
        "maxlen_rules": range(p.maxlen_rules + 1),
        "n_unary_rules": range(unary[-1] + 1),
        "n_binary_rules": range(p.nrules - unary[0] + 1),
        "nrules": range(p.nrules + 1),
        **{name: within(count) for name in PARSE_COUNTS if (count := getattr(p, name))},
        "min_nesting": range(p.nestings.start, MAX_INPUT_TOKENS + 1),
        "max_nesting": range(p.nestings.stop),
    }


def _describe(key: str, values: range, parameters: Parameters) -> str:
    if key in PARSE_COUNTS:
        return describe_range(within(getattr(parameters, key)))
    return str(values[0] if key.startswith("min") else values[-1])


def _can_be_met(limits: Mapping[str, range]) -> bool:
    """Tell whether any counts of unary rules, binary rules and concatenations could fit."""

    def allowed(*keys: str) -> range:
        given = [limits[key] for key in keys if key in limits] or [range(MAX_OUTPUT_TOKENS + 1)]
        return range(max(r.start for r in given), min(r.stop for r in given))

    inputs = allowed("minlen_input", "maxlen_input")
    outputs = allowed("minlen_output", "maxlen_output")
    slots, nestings = allowed("minlen_rules", "maxlen_rules"), allowed("min_nesting", "max_nesting")
    applications, concatenations = allowed("func_count"), allowed("concat_count")
    distinct = allowed("distinct_func_count", "nrules")
    unary_kinds = allowed("distinct_unary_count", "n_unary_rules")
    binary_kinds = allowed("distinct_binary_count", "n_binary_rules")
    longest = min(inputs.stop - 1, MAX_INPUT_TOKENS)
    for unary, binary in product(range(longest), range((longest + 1) // 2)):
        total, tokens = unary + binary, 1 + unary + 2 * binary
        if total not in applications or not _overlap(range(min(1, total), total + 1), nestings):
            continue
        one = _overlap(range(min(1, unary), unary + 1), unary_kinds)
        two = _overlap(range(min(1, binary), binary + 1), binary_kinds)
        if not (one and two and _overlap(range(one[0] + two[0], one[-1] + two[-1] + 1), distinct)):
            continue
        colours = 1 + unary * max(0, slots.start - 1) + binary * max(1, slots.start - 1)
        room = range(inputs.start - tokens, min(longest + 1 - tokens, outputs.stop - colours))
        joins = _overlap(room, concatenations)
        if joins and (1 + binary + joins[-1]) * slots[-1] ** min(total, 12) >= outputs.start:
            return True
    return False


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


# The grammars that new episodes must not have.

Strictness: TypeAlias = Literal["exact", "structure", "none"]


class Exclusion:
    """A set of grammars to leave out, compared exactly or by their structure.

    >>> seen = [Grammar.from_rules(["dax -> RED", "u fep -> [u] [u]"])]
    >>> renamed = Grammar.from_rules(["lug -> RED", "u1 zup -> [u1] [u1]"])
    >>> renamed in Exclusion(seen, "exact"), renamed in Exclusion(seen, "structure")
    (False, True)
    """

    def __init__(self, grammars: Iterable[Grammar], strictness: Strictness = "exact") -> None:
        self._strictness = strictness
        self._keys = set() if strictness == "none" else set(map(self._key, grammars))

    def __contains__(self, grammar: object) -> bool:
        return isinstance(grammar, Grammar) and self._key(grammar) in self._keys

    def _key(self, grammar: Grammar) -> Hashable:
        return grammar.structure_key() if self._strictness == "structure" else grammar.exact_key()


# What all samplers share: drawing grammars until one gives an episode that is not left out.

Excluded: TypeAlias = Container[Grammar]

# A few seconds, so that the impossible fails soon. Once a first episode has shown that the
# constraints can be met, a later one gets far more, so that bad luck does not end a long run.
_DRAWS_FOR_A_FIRST_EPISODE = 400_000
_DRAWS_FOR_A_LATER_EPISODE = 10_000_000
_COST_OF_A_GRAMMAR = 50
_LEFT_OUT = (
    "were left out, as grammars of the other split or of training. Raise nprims or nrules, or "
    "leave out fewer"
)


class ShortfallError(Exception):
    """A grammar gave no episode. The message follows a count, as in '12 had too few pairs'."""


class Drawn(NamedTuple):
    episode: Episode
    redrawn: int
    """Grammars before it that could not meet the constraints."""
    left_out: int


def share_redrawn(redrawn: int, episodes: int) -> float:
    return round(redrawn / (redrawn + episodes), 4) if redrawn else 0.0


def first_admissible(
    attempt: Callable[[Effort], Episode], excluded: Excluded, *, is_first: bool = True
) -> Drawn:
    effort, reasons = Effort(), Counter[str]()
    while effort.draws < (_DRAWS_FOR_A_FIRST_EPISODE if is_first else _DRAWS_FOR_A_LATER_EPISODE):
        effort.draws += _COST_OF_A_GRAMMAR
        try:
            episode = attempt(effort)
        except ShortfallError as shortfall:
            reasons[str(shortfall)] += 1
            continue
        assert episode.grammar is not None
        if not has_human_study_rules(episode.grammar) and episode.grammar not in excluded:
            return Drawn(episode, reasons.total() - reasons[_LEFT_OUT], reasons[_LEFT_OUT])
        reasons[_LEFT_OUT] += 1
    ((reason, count),) = reasons.most_common(1)
    raise UserError(f"None of {reasons.total()} grammars gave an episode: {count} {reason}.")


def cut(grammar: Grammar, pairs: Sequence[Example], parameters: Parameters) -> Episode:
    """Make an episode with the first pairs as the support, and the rest as queries."""
    nsupport, needed = parameters.nsupport, parameters.nsupport + parameters.fewest_queries
    if len(pairs) < needed:
        raise ShortfallError(
            f"had too few pairs. nsupport {nsupport} and nquery {parameters.fewest_queries} need "
            f"{needed} distinct pairs with {parameters.describe_pairs()}, from nprims "
            f"{parameters.nprims} and nrules {parameters.nrules}. Ask for fewer pairs, or widen "
            "these limits"
        )
    return Episode(tuple(pairs[:nsupport]), tuple(pairs[nsupport:]), grammar)


# The default sampler: the `original` one's distribution, with a random stream per episode.


def sample_episode(
    rng: Random, parameters: Parameters, excluded: Excluded = (), *, is_first: bool = True
) -> Drawn:
    check_vocabulary(parameters, DEFAULT_VOCABULARY)

    def attempt(effort: Effort) -> Episode:
        grammar = sample_grammar(rng, parameters, DEFAULT_VOCABULARY)
        count = parameters.nsupport + parameters.nquery
        pairs = PairDrawer(rng, grammar, effort).shuffled(Wanted(parameters), count)
        return cut(grammar, pairs, parameters)

    return first_admissible(attempt, excluded, is_first=is_first)


def sample_grammar(rng: Random, parameters: Parameters, vocabulary: Vocabulary) -> Grammar:
    n, unary_counts = parameters.nprims, parameters.unary_rule_counts
    words = rng.sample(vocabulary.words, n + parameters.nrules)
    while True:
        operators = [
            sample_operator(rng, word, parameters.minlen_rules, parameters.maxlen_rules)
            for word in words[n:]
        ]
        if count_unary(operators) in unary_counts:
            return assemble(words[:n], rng.sample(vocabulary.colours, n), operators)
