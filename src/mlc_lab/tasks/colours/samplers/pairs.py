"""Drawing one grammar's distinct pairs under constraints."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from random import Random

from mlc_lab.base.errors import UserError
from mlc_lab.core.examples import MAX_OUTPUT_TOKENS, Example, Words
from mlc_lab.core.trees import Node, measure
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.grammar.grammars import (
    ANY_PRIMITIVE,
    Grammar,
    Interpreter,
    NoParseError,
    TooLongError,
    lone_words,
)
from mlc_lab.tasks.colours.samplers.inputs import ANY_FRAME, aimed_inputs, can_aim, input_sampler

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
    """Draws by plain rejection while that is quick. Then it aims, unless told not to."""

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
        """Pairs in the order of first draw; fewer than `count` if new ones run out."""
        longest = wanted.parameters.input_lengths[-1]
        frames = [frame for frame in wanted.frames if len(frame) <= longest]
        if not frames:
            return []
        search = _Search(self.grammar, self.interpreter, wanted, {pair.input for pair in used})
        draw = draw or input_sampler(self.rng, self.grammar, longest, frames)
        return list(islice(self._pairs(search, draw), count))

    def has(self, parameters: Parameters, count: int) -> bool:
        """Whether that many pairs meet the parameters. It leaves the random stream alone."""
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
        """Whether some choice of primitives might make a skeleton a pair that is wanted."""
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
        """For the primitives, unless a rule names one and so parses it in a way of its own."""
        primitives = lone_words(self._grammar) if can_aim(self._grammar) else []
        return dict.fromkeys(primitives, ANY_PRIMITIVE)
