"""The human study of Lake & Baroni (2023): its stimuli, and people's answers and biases."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import log
from pathlib import Path
from random import Random
from statistics import StatisticsError, correlation
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode, Example, Vocabulary, Words
from mlc_lab.core.learner import OK, Answer
from mlc_lab.tasks.colours.errors import error_type
from mlc_lab.tasks.colours.grammar.grammars import Grammar, NoParseError, TooLongError
from mlc_lab.tasks.datasets import open_split

# The stimuli of Lake & Baroni (2023), "Human-like systematic generalization through a meta-learning
# neural network", Nature 623. Their names are placeholders, as in that study's data.

UNUSED_COLOUR = "undefined_action"
"""In people's answers, a colour that the episode does not use."""

_RULES = (
    *("1 -> 1", "3 -> 3", "2 -> 2", "DAX -> DAX"),
    "u1 thrice -> [u1] [u1] [u1]",
    "u1 surround u2 -> [u1] [u2] [u1]",
    "x1 after x2 -> [x2] [x1]",
    "u1 x1 -> [u1] [x1]",
)
_SUPPORT = (
    *("1", "3", "2", "DAX", "2 after 3", "1 after 2", "2 thrice", "2 surround 3", "1 thrice"),
    *("3 surround 1", "2 thrice after 3", "3 after 1 surround 2", "2 after 3 thrice"),
    "3 surround 1 after 2",
)
_QUERIES = (
    *("3 after DAX", "DAX after 1", "DAX thrice", "1 surround DAX", "DAX surround 2"),
    *("2 after 3 surround DAX", "DAX thrice after 2", "3 after DAX thrice"),
    *("DAX surround DAX after DAX thrice", "DAX surround 3 after 1 thrice"),
)
OPEN_ENDED = tuple(
    tuple(text.split())
    for text in ("w1", "w1 w1", "w2 w1", "w1 w3", "w1 w4 w1", "w5 w4 w1", "w1 w4 w5")
)
"""Inputs to which people gave answers of their own, with no examples at all."""


def few_shot_episode() -> Episode:
    grammar = Grammar.from_rules(_RULES)

    def pairs(inputs: Iterable[str]) -> tuple[Example, ...]:
        return tuple(Example(w, grammar.interpret(w)) for w in (tuple(t.split()) for t in inputs))

    return Episode(pairs(_SUPPORT), pairs(_QUERIES), grammar, designed=True)


class BiasProbe(NamedTuple):
    """Word `p1` means colour `c1` and so on, unless `meanings` says otherwise."""

    bias: Literal["mutual_exclusivity", "one_to_one", "left_to_right"]
    meanings: tuple[str, ...]
    query: str

    @property
    def support(self) -> tuple[Example, ...]:
        numbered = enumerate(self.meanings, start=1)
        return tuple(Example((f"p{n}",), tuple(meaning.split())) for n, meaning in numbered)

    @property
    def input(self) -> Words:
        return tuple(self.query.split())


# People also met the first three with two colours to choose from, which no learner can be told.
BIAS_PROBES = {
    "ME_1ex_6pool": BiasProbe("mutual_exclusivity", ("c1",), "p2"),
    "ME_2ex_6pool": BiasProbe("mutual_exclusivity", ("c1", "c1"), "p3"),
    "ME_3ex_6pool": BiasProbe("mutual_exclusivity", ("c1", "c1", "c1"), "p4"),
    "concat_11_testp1p2": BiasProbe("left_to_right", ("c1", "c2"), "p1 p2"),
    "concat_11_testp2p1p1": BiasProbe("left_to_right", ("c1", "c2"), "p2 p1 p1"),
    "concat_32": BiasProbe("left_to_right", ("c1 c1 c1", "c2 c2"), "p1 p2"),
    "default_testp3": BiasProbe("one_to_one", ("c1", "c2"), "p3"),
    "default_testp1p3": BiasProbe("one_to_one", ("c1", "c2"), "p1 p3"),
    "default_testp1p3p2": BiasProbe("one_to_one", ("c1", "c2"), "p1 p3 p2"),
}


class Naming(NamedTuple):
    words: dict[str, str]
    colours: dict[str, str]


def draw_naming(
    words: Sequence[str], colours: Sequence[str], vocabulary: Vocabulary, rng: Random
) -> Naming:
    if len(words) > len(vocabulary.words) or len(colours) > len(vocabulary.colours):
        raise UserError(
            f"The human study needs {len(words)} words and {len(colours)} colours, and the "
            f"vocabulary has {len(vocabulary.words)} and {len(vocabulary.colours)}."
        )
    return Naming(
        dict(zip(words, rng.sample(vocabulary.words, len(words)), strict=True)),
        dict(zip(colours, rng.sample(vocabulary.colours, len(colours)), strict=True)),
    )


def few_shot_namings(vocabulary: Vocabulary, count: int, seed: int) -> list[Naming]:
    study = few_shot_episode()
    placeholders = sorted(study.words()), [*sorted(study.colours()), UNUSED_COLOUR]
    return [
        draw_naming(*placeholders, vocabulary, stream(seed, "human", "few_shot", index))
        for index in range(count)
    ]


# The inductive biases that people show where the examples do not settle an answer.

Asker: TypeAlias = Callable[[Sequence[Episode]], list[tuple[Episode, Words | None]]]
"""Gives each episode in the learner's spelling, with the answer to its one query or None."""

OPEN_ENDED_TASK = "open_ended"
OPEN_ENDED_BIASES = ("one_to_one", "left_to_right", "mutual_exclusivity", "all_three")


def shows_bias(bias: str, support: Sequence[Example], query: Words, answer: Words | None) -> bool:
    if not answer:
        return False
    meanings = {pair.input[0]: pair.output for pair in support}
    if bias == "mutual_exclusivity":
        return answer not in meanings.values()
    if bias == "one_to_one":
        return len(answer) == len(query)
    return answer == tuple(colour for word in query for colour in meanings[word])


def open_ended_biases(pairs: Sequence[Example]) -> dict[str, bool]:
    """Tell which biases one respondent's answers show. An empty output is no answer.

    >>> open_ended_biases([Example(("a",), ("A", "A")), Example(("a", "b"), ("A", "A", "B"))])
    {'one_to_one': False, 'left_to_right': True, 'mutual_exclusivity': True, 'all_three': False}
    """
    is_whole = all(pair.output for pair in pairs)
    found = (
        all(len(pair.input) == len(pair.output) for pair in pairs),
        is_whole and any(_lexicons(sorted(pairs, key=lambda pair: len(pair.input)), {})),
        is_whole and len({pair.output for pair in pairs}) == len(pairs),
    )
    return dict(zip(OPEN_ENDED_BIASES, (*found, all(found)), strict=True))


def _lexicons(pairs: Sequence[Example], known: Mapping[str, Words]) -> Iterator[bool]:
    """Yield once for each way to give the words meanings whose concatenation is every output."""
    if not pairs:
        yield True
        return
    (words, output), *rest = pairs
    if not words:
        yield from () if output else _lexicons(rest, known)
        return
    for size in range(1, len(output) + 1):
        if known.get(words[0], output[:size]) == output[:size]:
            remainder = Example(words[1:], output[size:])
            yield from _lexicons([remainder, *rest], {**known, words[0]: output[:size]})


def run_bias_probes(
    ask: Asker, vocabulary: Vocabulary, namings: int, seed: int
) -> dict[tuple[str, str], list[bool]]:
    """Tell for each task and bias whether the learner shows it under each naming."""
    shown = {}
    for name, probe in BIAS_PROBES.items():
        episodes = [_named(name, probe, vocabulary, seed, index) for index in range(namings)]
        shown[name, str(probe.bias)] = [
            shows_bias(probe.bias, episode.support, episode.queries[0].input, answer)
            for episode, answer in ask(episodes)
        ]
    marks = open_ended_marks(ask, vocabulary, namings, seed)
    return shown | {(OPEN_ENDED_TASK, bias): own for bias, own in marks.items()}


def open_ended_marks(
    ask: Asker, vocabulary: Vocabulary, namings: int, seed: int
) -> dict[str, list[bool]]:
    respondents = list(map(open_ended_biases, _answer_freely(ask, vocabulary, namings, seed)))
    return {bias: [shown[bias] for shown in respondents] for bias in OPEN_ENDED_BIASES}


def _named(name: str, probe: BiasProbe, vocabulary: Vocabulary, seed: int, index: int) -> Episode:
    episode = Episode(probe.support, (Example(probe.input, ()),), id=f"{name}_{index + 1}")
    rng = stream(seed, "human", name, index)
    return episode.rename(*draw_naming(sorted(episode.words()), ["c1", "c2"], vocabulary, rng))


def _answer_freely(
    ask: Asker, vocabulary: Vocabulary, namings: int, seed: int
) -> list[list[Example]]:
    """Ask one input after another, with the learner's own earlier answers as its support."""
    placeholders = sorted({word for words in OPEN_ENDED for word in words})
    orders = []
    for index in range(namings):
        rng = stream(seed, "human", OPEN_ENDED_TASK, index)
        names = draw_naming(placeholders, [], vocabulary, rng).words
        inputs = [tuple(names[word] for word in words) for words in OPEN_ENDED]
        orders.append([inputs[0], *rng.sample(inputs[1:], len(inputs) - 1)])
    given: list[list[Example]] = [[] for _ in orders]
    for step in range(len(OPEN_ENDED)):
        episodes = [
            Episode(tuple(p for p in pairs if p.output), (Example(order[step], ()),))
            for pairs, order in zip(given, orders, strict=True)
        ]
        named = [replace(e, id=f"{OPEN_ENDED_TASK}_{n}") for n, e in enumerate(episodes, start=1)]
        for pairs, order, (_, answer) in zip(given, orders, ask(named), strict=True):
            pairs.append(Example(order[step], answer or ()))
    return given


# People's answers in the human study, and how near a learner comes to them.

SYMBOLS = 7
"""What people could give at each step: six colours, or the end."""

_FEW_SHOT, _PROBES = ("few_shot/val_behavior",), ("data_behavior_probes/val",)
_OPEN_ENDED = ("open_ended", "open_ended_all/val")
_PUBLISHED_FOLDER = "data_human"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class People:
    answers: Mapping[Example, int]
    """In the few-shot task: how many people gave each output to each input."""
    biases: Mapping[tuple[str, str], Sequence[bool]]
    open_ended: Sequence[Episode] = ()
    """Each person's answers, as the queries."""

    @staticmethod
    def read(folder: Path) -> "People":
        if not (folder / "few_shot").is_dir() and (folder / _PUBLISHED_FOLDER).is_dir():
            folder /= _PUBLISHED_FOLDER
        few_shot, probes, free = (_read(folder, n) for n in (_FEW_SHOT, _PROBES, _OPEN_ENDED))
        study = few_shot_episode()
        for episode in few_shot:
            strange = {pair.input for pair in episode.queries} - set(study.task.queries)
            colours = episode.colours() - study.colours() - {UNUSED_COLOUR}
            if strange or colours or set(episode.support) != set(study.support):
                raise UserError(f"{episode.where} is not an episode of the human study.")
        answers = Counter(pair for episode in few_shot for pair in episode.queries)
        if lacking := set(study.task.queries) - {pair.input for pair in answers}:
            raise UserError(
                f"{folder} has no answers to '{' '.join(min(lacking))}'. Copy it again."
            )
        for episode in free:
            if sorted(len(pair.input) for pair in episode.queries) != sorted(map(len, OPEN_ENDED)):
                raise UserError(
                    f"{episode.where} is not one person's answers to the seven open-ended inputs."
                )
        if absent := sorted(BIAS_PROBES.keys() - {episode.id for episode in probes}):
            _log.warning("%s has no answers to the bias tasks %s.", folder, ", ".join(absent))
        biases = {
            (e.id, str(probe.bias)): [
                shows_bias(probe.bias, e.support, *pair) for pair in e.queries
            ]
            for e in probes
            if (probe := BIAS_PROBES.get(e.id))
        }
        each = [open_ended_biases(episode.queries) for episode in free]
        biases |= {(OPEN_ENDED_TASK, bias): [r[bias] for r in each] for bias in OPEN_ENDED_BIASES}
        return People(answers, biases, free)

    def accuracy_by_item(self) -> list[float]:
        asked = Counter[Words]()
        for pair, count in self.answers.items():
            asked[pair.input] += count
        return [self.answers.get(q, 0) / asked[q.input] for q in few_shot_episode().queries]

    def error_types(self) -> Counter[str]:
        grammar, kinds = few_shot_episode().grammar, Counter[str]()
        assert grammar is not None
        for (words, output), count in self.answers.items():
            if output != (target := grammar.interpret(words)):
                kind = error_type(Answer(output), target, words, grammar, grammar.parse(words))
                kinds[kind] += count
        return kinds

    @property
    def symbols(self) -> int:
        return sum(count * (len(pair.output) + 1) for pair, count in self.answers.items())

    def uniform_log_likelihood(self) -> float:
        return -self.symbols * log(SYMBOLS)

    def fit_lapse(self, chances: Sequence[Sequence[Sequence[float]]]) -> tuple[float, float]:
        """Fit the lapse rate, and give it with the log-likelihood as a mean over namings.

        `chances` holds, for each naming and each of `answers`, the chance of each symbol.
        """
        counts = [n for pair, n in self.answers.items() for _ in range(len(pair.output) + 1)]
        flat = [p for naming in chances for answer in naming for p in answer]
        return fit_lapse(flat, [count / len(chances) for count in counts] * len(chances))


def fit_lapse(chances: Sequence[float], weights: Sequence[float]) -> tuple[float, float]:
    """Fit the lapse rate to symbols of these chances. Give it and the weighted log-likelihood."""
    own, counts = np.array(chances), np.array(weights)

    def log_likelihood(lapse: float) -> float:
        return float(np.log((1 - lapse) * own + lapse / SYMBOLS) @ counts)

    lapse = max((step / 1000 for step in range(1, 1001)), key=log_likelihood)
    return lapse, log_likelihood(lapse)


def chances_from_one_answer(answer: Answer, output: Words) -> list[float]:
    """Give a learner without probabilities certainty of its own symbol at each place."""
    own = (*answer.words, None) if answer.status == OK else ()
    return [float(own[i : i + 1] == (symbol,)) for i, symbol in enumerate((*output, None))]


def correlation_or_none(one: Sequence[float], other: Sequence[float]) -> float | None:
    """Give the correlation, or None where a side is constant, as a perfect accuracy is."""
    try:
        return correlation(one, other)
    except StatisticsError:
        return None


def _read(folder: Path, names: Sequence[str]) -> list[Episode]:
    """Read the episodes of the first of these folders that exists."""
    found = [folder / name for name in names if (folder / name).is_dir()]
    if not found:
        raise UserError(
            f"{folder} has no folder {' or '.join(names)}. --data needs Lake & Baroni's "
            f"{_PUBLISHED_FOLDER}, with few_shot/val_behavior, data_behavior_probes/val and "
            "open_ended_all/val (or open_ended) in it."
        )
    for other in found[1:]:
        _log.warning("Reading %s, and passing over %s.", found[0], other)
    return list(open_split(found[0], "val"))


# Query targets with the slips and biases that people show (Lake & Baroni, 2023).

NOISE_PROBABILITY = 0.01
BIAS_PROBABILITY = 0.2
_LONGEST_BIASED_OUTPUT = 8


def target_under(
    condition: str, query: Example, episode: Episode, colours: Words, rng: Random
) -> Words:
    target = query.output
    if condition == "algebraic+biases" and rng.random() < BIAS_PROBABILITY:
        if rng.random() < 0.5:
            target = word_by_word(query.input, episode.support, colours, rng)
        else:
            assert episode.grammar is not None
            target = with_exchanged_arguments(query, episode.grammar, rng)
    if condition in ("algebraic_noise", "algebraic+biases"):
        target = with_noise(target, colours, rng)
    return target


def with_noise(target: Words, colours: Words, rng: Random) -> Words:
    noisy: list[str] = []
    for colour in target:
        if rng.random() >= NOISE_PROBABILITY:
            noisy.append(colour)
        elif (slip := rng.choice([*colours, None] if noisy else colours)) is not None:
            noisy.append(slip)
        else:
            break
    return tuple(noisy)


def word_by_word(words: Words, support: Sequence[Example], colours: Words, rng: Random) -> Words:
    shown = {pair.input[0]: pair.output for pair in support if len(pair.input) == 1}
    return tuple(c for word in words for c in shown.get(word) or (rng.choice(colours),))


def with_exchanged_arguments(query: Example, grammar: Grammar, rng: Random) -> Words:
    rules = tuple(
        rule.exchanging(*rule.variables)
        if rule.is_operator and len(rule.variables) == 2 and rng.random() < 0.5
        else rule
        for rule in grammar.rules
    )
    with suppress(NoParseError, TooLongError):
        if len(output := Grammar(rules).interpret(query.input)) <= _LONGEST_BIASED_OUTPUT:
            return output
    return query.output
