"""A few-shot form of PCFG SET (Hupkes et al., 2020): string edits under made-up names.

An input is a string of symbols, a name and its argument, or a name and two arguments with a comma
between them. This file is an ordinary `TaskFamily`, and uses nothing that a user's could not.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import permutations
from random import Random
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode, Example, Vocabulary, Words
from mlc_lab.core.learner import NoAnswer

_UNARY: Mapping[str, Callable[..., Words]] = {
    "copy": lambda x: x,
    "reverse": lambda x: x[::-1],
    "shift": lambda x: x[1:] + x[:1],
    "echo": lambda x: x + x[-1:],
    "swap_ends": lambda x: x[-1:] + x[1:-1] + x[:1] if x[1:] else x,
    "repeat": lambda x: x + x,
}
_BINARY: Mapping[str, Callable[..., Words]] = {
    "append": lambda x, y: x + y,
    "prepend": lambda x, y: y + x,
    "keep_first": lambda x, y: x,
    "keep_second": lambda x, y: y,
}
FUNCTIONS = {**_UNARY, **_BINARY}
NAMES = ("dax", "wif", "lug", "zup", "fep", "blicket", "kiki", "tufa", "gazzer", "mup")
SYMBOLS, COMMA = tuple("ABCDEFGHIJKL"), ","

_USUAL_LENGTHS, _USUAL_NESTINGS = (2, 3, 4), (1, 2)
_BARE_USES, _NESTED_PAIRS, _QUERIES = 2, 3, 10
_DEEPEST = 7

Meanings: TypeAlias = Mapping[str, str]
"""The function behind each name."""


class EditStep(NamedTuple):
    depth: int
    input: Words
    output: Words


def parse(words: Words, meanings: Meanings) -> list[EditStep] | None:
    """List the steps, outermost first. None if these meanings do not fit the input's commas.

    >>> parse(("dax", "wif", "A", "B", ",", "C"), {"dax": "append", "wif": "reverse"})[0].output
    ('B', 'A', 'C')
    """

    def read(start: int, depth: int) -> list[EditStep] | None:
        if start == len(words) or words[start] not in meanings:
            end = next((i for i in range(start, len(words)) if words[i] not in SYMBOLS), len(words))
            return [EditStep(depth, words[start:end], words[start:end])] if end > start else None
        function, end = meanings[words[start]], start
        arguments, below = [], []
        for number in range(1 + (function in _BINARY)):
            if (number and words[end : end + 1] != (COMMA,)) or not (
                steps := read(end + 1, depth + 1)
            ):
                return None
            end += 1 + len(steps[0].input)
            arguments.append(steps[0].output)
            below += steps
        return [EditStep(depth, words[start:end], FUNCTIONS[function](*arguments)), *below]

    steps = read(0, 0)
    return steps if steps and steps[0].input == words else None


def _output(words: Words, meanings: Meanings) -> Words | None:
    return steps[0].output if (steps := parse(words, meanings)) else None


def _names_in(words: Words) -> list[str]:
    return [word for word in dict.fromkeys(words) if word != COMMA and word not in SYMBOLS]


def _extensions(meanings: Meanings, words: Words) -> Iterator[Meanings]:
    """Yield each way to give the new names of an input functions of their own."""
    new = [name for name in _names_in(words) if name not in meanings]
    unused = [function for function in FUNCTIONS if function not in meanings.values()]
    for chosen in permutations(unused, len(new)):
        yield {**meanings, **dict(zip(new, chosen, strict=True))}


@lru_cache(maxsize=2**12)
def _fitting(support: tuple[Example, ...]) -> list[Meanings]:
    fits: list[Meanings] = [{}]
    for words, output in sorted(support, key=lambda pair: len(_names_in(pair.input))):
        fits = [m for fit in fits for m in _extensions(fit, words) if _output(words, m) == output]
    return fits


def _votes(support: Sequence[Example], words: Words) -> Counter[Words]:
    every = (m for fit in _fitting(tuple(support)) for m in _extensions(fit, words))
    return Counter(filter(None, (_output(words, meanings) for meanings in every)))


class IdealEditor:
    """Answers with the output that most of the meanings which fit the support give.

    That is the most probable one: all meanings are equally likely, and the inputs that an episode
    draws depend on them only through the numbers of arguments, which the support shows.
    """

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        votes = (_votes(support, query) for query in queries)
        return [max(sorted(v), key=v.__getitem__) if v else NoAnswer("nothing_fits") for v in votes]


class Copy:
    """Gives the input's symbols as they stand."""

    def answer(self, support: Sequence[Example], queries: Sequence[Words]) -> list[Words]:
        return [tuple(word for word in query if word in SYMBOLS) for query in queries]


class Edits:
    sweeps = MappingProxyType(
        {"nesting": (1, 2, 3, 4, 5), "length": (2, 3, 4, 5, 6, 8), "functions": (2, 3, 4, 6, 8)}
    )
    probes = MappingProxyType({"new_pair": {"new_pair": True}})
    training_ranges = MappingProxyType({"nesting": (1, 2), "length": (2, 4), "functions": (4, 4)})
    vocabulary = Vocabulary((*NAMES, *SYMBOLS, COMMA), SYMBOLS)
    ideal = IdealEditor()
    shortcuts = MappingProxyType({"copy": Copy()})

    def sample(
        self,
        rng: Random,
        nesting: int | None = None,
        length: int | None = None,
        functions: int = 4,
        new_pair: bool = False,
    ) -> Episode:
        """Draw an episode. `nesting` and `length` apply to the queries, and not to the support.

        With `new_pair`, a query nests two functions that stand together in no support pair.
        """
        _check("nesting", nesting, 2 if new_pair else 1, 2 if new_pair else _DEEPEST)
        _check("length", length, 1, len(SYMBOLS))
        _check("functions", functions, 4 if new_pair else 1, len(FUNCTIONS))
        names = rng.sample(NAMES, functions)
        meanings = dict(zip(names, rng.sample([*FUNCTIONS], functions), strict=True))

        def nested(chain: Sequence[str], length: int | None = None) -> Words:
            if not chain:
                return tuple(rng.sample(SYMBOLS, length or rng.choice(_USUAL_LENGTHS)))
            inner = nested(chain[1:], length)
            if meanings[chain[0]] in _UNARY:
                return (chain[0], *inner)
            first, second = rng.sample([inner, nested((), length)], 2)
            return (chain[0], *first, COMMA, *second)

        chains = [[name] for name in names * _BARE_USES]
        chains += [rng.choices(names, k=2) for _ in range(_NESTED_PAIRS)]
        shown = list(dict.fromkeys(nested(chain) for chain in rng.sample(chains, len(chains))))
        met = [{*chain} for chain in chains]
        unmet = [pair for pair in permutations(names, 2) if {*pair} not in met]
        asked: list[Words] = []
        while len(asked) < _QUERIES:
            depth = nesting or rng.choice(_USUAL_NESTINGS)
            words = nested(rng.choice(unmet) if new_pair else rng.choices(names, k=depth), length)
            if words not in shown and words not in asked:
                asked.append(words)
        support, queries = ([(w, _output(w, meanings) or ()) for w in p] for p in (shown, asked))
        notes = [f"{name}: {function}" for name, function in meanings.items()]
        return Episode.from_pairs(support, queries, notes=notes)

    def determined(self, episode: Episode, query: Example) -> bool | None:
        votes = _votes(episode.support, query.input)
        return len(votes) == 1 if votes else None

    def steps(self, episode: Episode, query: Example) -> list[EditStep]:
        return parse(query.input, _meanings_of(episode)) or []

    def measures(self, episode: Episode, query: Example) -> dict[str, int]:
        if not (steps := self.steps(episode, query)):
            return {}
        strings = [step.input for step in steps if step.input[0] in SYMBOLS]
        return {
            "nesting": max(step.depth for step in steps),
            "func_count": len(steps) - len(strings),
            "distinct_func_count": len(_names_in(query.input)),
            "longest_string": max(map(len, strings)),
        }

    def error_type(self, episode: Episode, query: Example, answer: Words) -> str | None:
        """Name the error if the answer follows from giving one name another function."""
        meanings = _meanings_of(episode)
        for function in FUNCTIONS:
            changed = ({**meanings, name: function} for name in _names_in(query.input))
            if any(_output(query.input, own) == answer for own in changed):
                return "rule_ignored" if function == "copy" else "wrong_function"
        return None


def _meanings_of(episode: Episode) -> Meanings:
    notes = (note.partition(": ") for note in episode.notes)
    return {name: function for name, _, function in notes if function in FUNCTIONS}


def _check(name: str, value: object, low: int, high: int) -> None:
    if value is not None and (type(value) is not int or not low <= value <= high):
        raise UserError(f"{name} is {value!r}. Give a whole number from {low} to {high}")
