"""Lake & Baroni's dataset: the sampler that regenerates it, and its training split on demand.

The order of the sampler's random draws decides every later episode, so none may be added, dropped
or moved, not even one whose result is unused.
"""

import json
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.text import read_text
from mlc_lab.core.episodes import Episode, Vocabulary, Words
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.grammar.grammars import (
    ANY_INPUT,
    ANY_PRIMITIVE,
    SINGLE_TOKEN_PROBABILITY,
    UNARY_PROBABILITY,
    Grammar,
    Rule,
    assemble,
    count_unary,
    grow_slots,
    input_expansions,
    operator_rule,
)
from mlc_lab.tasks.colours.sampler import (
    Drawn,
    Effort,
    Excluded,
    PairDrawer,
    ShortfallError,
    Wanted,
    check_vocabulary,
    cut,
    first_admissible,
)
from mlc_lab.tasks.episode_files import format_episode, parse_episode

_T = TypeVar("_T")
_State: TypeAlias = Any
"""The state of a Mersenne Twister, as NumPy gives it."""


class OriginalSampler:
    """One sequence of episodes: each depends on all that were drawn before it."""

    def __init__(self, seed: int, vocabulary: Vocabulary = DEFAULT_VOCABULARY) -> None:
        self._python = Random(seed)
        self._numpy = np.random.RandomState(seed)
        self._vocabulary = vocabulary

    @property
    def states(self) -> list[_State]:
        """Give the states of its two generators."""
        *key, position = self._python.getstate()[1]
        python = {"key": np.array(key, np.uint32), "pos": position}
        return [{"bit_generator": "MT19937", "state": python}, self._numpy.get_state(legacy=False)]

    @states.setter
    def states(self, states: Sequence[_State]) -> None:
        python = states[0]["state"]
        self._python.setstate((Random.VERSION, (*python["key"].tolist(), python["pos"]), None))
        self._numpy.set_state(states[1])

    def episode(
        self, parameters: Parameters, excluded: Excluded = (), *, is_first: bool = True
    ) -> Drawn:
        check_vocabulary(parameters, self._vocabulary)
        return first_admissible(partial(self.attempt, parameters), excluded, is_first=is_first)

    def attempt(self, parameters: Parameters, effort: Effort) -> Episode:
        grammar = self._grammar(parameters)
        options = {
            ANY_INPUT: input_expansions(grammar),
            ANY_PRIMITIVE: [rule.pattern for rule in grammar.primitives],
        }
        draw = partial(self._input, options, parameters.input_lengths[-1])
        drawer = PairDrawer(self._python, grammar, effort, aims=False)
        pairs = drawer.take(Wanted(parameters), parameters.nsupport + parameters.nquery, draw=draw)
        return cut(grammar, self._shuffled(pairs), parameters)

    def _grammar(self, parameters: Parameters) -> Grammar:
        words = self._shuffled(self._vocabulary.words)
        colours = self._shuffled(self._vocabulary.colours)
        n = parameters.nprims
        while True:
            operators = [self._operator(w, parameters) for w in words[n : n + parameters.nrules]]
            if count_unary(operators) in parameters.unary_rule_counts:
                return assemble(words[:n], colours[:n], operators)

    def _operator(self, word: str, parameters: Parameters) -> Rule:
        singles, spans = ["u1", "u2"], ["x1", "x2"]
        merged = []
        while singles and spans:
            queue = singles if self._python.random() < SINGLE_TOKEN_PROBABILITY else spans
            merged.append(queue.pop(0))
        variables = merged[: 1 if self._python.random() < UNARY_PROBABILITY else 2]
        slots = grow_slots(
            self._python, variables, parameters.minlen_rules, parameters.maxlen_rules
        )
        return operator_rule(word, variables, self._shuffled(slots))

    def _input(self, options: dict[str, list[Words]], longest: int) -> Words:
        """Draw an input. One that grows too long is returned unfinished, for the caller to drop."""
        choice = self._python.choice
        symbols = [ANY_INPUT]
        while True:
            grown: list[str] = []
            for symbol in symbols:
                grown += choice(options[symbol]) if symbol in options else (symbol,)
            if len(symbols) > longest or options.keys().isdisjoint(grown):
                return tuple(grown)
            symbols = grown

    def _shuffled(self, items: Sequence[_T]) -> list[_T]:
        order = list(range(len(items)))
        self._numpy.shuffle(order)
        return [items[index] for index in order]


# The indices that ship in place of the training split. `scripts/index_grammars.py` writes them.

BENCHMARK = "data_algebraic"
GRAMMARS, KEYS = "train_grammars.txt.xz", "train_keys.npy"
DRAWS, SURVEY = "train_draws.npz", "train_survey.json"
_EPISODES_BETWEEN_MARKS = 32
_EPISODES_CHECKED = 100


def shipped_file(name: str) -> Path:
    return paths.shipped_root() / "datasets" / BENCHMARK / name


def training_grammars() -> Iterable[Grammar]:
    lines = read_text(shipped_file(GRAMMARS)).splitlines()
    return (Grammar.from_rules(line.split("\t")) for line in lines)


@cache
def training_keys() -> set[int]:
    """Give the `content_key` of each training episode."""
    return set(np.load(shipped_file(KEYS)).tolist())


def training_survey() -> dict[str, Any]:
    """Give what `mlc-train` would otherwise read the whole split to find out."""
    return dict(json.loads(read_text(shipped_file(SURVEY))))


class _Tape:
    """A generator that can be wound to where any episode began."""

    def __init__(self, first: _State, draws: NDArray[np.integer[Any]]) -> None:
        """`draws` counts the generator's draws from each episode's beginning to the next one's."""
        self._generator, self._places = np.random.MT19937(), draws.cumsum(dtype=np.int64)
        self._generator.state = first
        self._marks = []
        for gap in np.diff(self._places[::_EPISODES_BETWEEN_MARKS], prepend=0):
            self._generator.random_raw(gap, output=False)
            self._marks.append(self._generator.state)

    def at(self, index: int) -> _State:
        mark, past = divmod(index, _EPISODES_BETWEEN_MARKS)
        self._generator.state = self._marks[mark]
        self._generator.random_raw(self._places[index] - self._places[index - past], output=False)
        return self._generator.state


class TrainingSplit:
    """Draws any training episode when it is first asked for, and keeps its text."""

    def __init__(self) -> None:
        self._sampler, self._parameters = OriginalSampler(0), Parameters()
        draws = np.load(shipped_file(DRAWS))["draws"]
        self._tapes = [*map(_Tape, self._sampler.states, draws)]
        self._texts: dict[int, str] = {}
        self.size = draws.shape[1]
        for index in range(_EPISODES_CHECKED):
            if self.episode(index).content_key() not in training_keys():
                raise _cannot_be_drawn()

    def episode(self, index: int) -> Episode:
        if index not in self._texts:
            self._sampler.states = [tape.at(index) for tape in self._tapes]
            try:
                drawn = self._sampler.attempt(self._parameters, Effort())
            except ShortfallError:
                raise _cannot_be_drawn() from None
            self._texts[index] = format_episode(drawn)
        name = f"{index + 1:06}"
        return parse_episode(self._texts[index], id=name, source=f"{BENCHMARK}/train/{name}")


def _cannot_be_drawn() -> UserError:
    return UserError(
        f"The sampler no longer gives the episodes of {BENCHMARK}, as after an edit of "
        "datasets_grammar.py. Undo that, or train on a dataset from mlc-generate."
    )
