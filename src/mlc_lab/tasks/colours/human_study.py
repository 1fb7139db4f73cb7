"""The stimuli of Lake & Baroni (2023), "Human-like systematic generalization through a
meta-learning neural network", Nature 623. Their names are placeholders, as in that study's data.
"""

from collections.abc import Iterable, Sequence
from random import Random
from typing import Literal, NamedTuple

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example, Words
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.tasks.colours.grammar.grammars import Grammar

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
