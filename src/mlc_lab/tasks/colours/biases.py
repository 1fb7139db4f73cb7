"""The inductive biases that people show where the examples do not settle an answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example, Words
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.tasks.colours.human_study import BIAS_PROBES, OPEN_ENDED, BiasProbe, draw_naming

Asker: TypeAlias = Callable[[Sequence[Episode]], list[tuple[Episode, Words | None]]]
"""Each episode in the learner's spelling, with the answer to its one query, if there is one."""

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
    """Of one respondent's answers to all the inputs; an empty output is no answer.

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
    """Once for each way to give the words meanings whose concatenation is every output."""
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
    """For each task and bias, whether the learner shows it under each naming."""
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
    """One input after another, with the learner's own earlier answers as its support."""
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
