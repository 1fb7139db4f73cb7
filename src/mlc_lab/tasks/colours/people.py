"""People's answers in the human study, and how near a learner comes to them."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import log
from pathlib import Path
from statistics import StatisticsError, correlation

import numpy as np

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example, Words
from mlc_lab.core.learner import OK, Answer
from mlc_lab.tasks.colours.biases import (
    OPEN_ENDED_BIASES,
    OPEN_ENDED_TASK,
    open_ended_biases,
    shows_bias,
)
from mlc_lab.tasks.colours.errors import error_type
from mlc_lab.tasks.colours.human_study import (
    BIAS_PROBES,
    OPEN_ENDED,
    UNUSED_COLOUR,
    few_shot_episode,
)
from mlc_lab.tasks.files.splits import open_split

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
        """The best lapse rate, and the log-likelihood under it as a mean over namings.

        `chances` holds, for each naming and each of `answers`, the chance of each symbol.
        """
        counts = [n for pair, n in self.answers.items() for _ in range(len(pair.output) + 1)]
        flat = [p for naming in chances for answer in naming for p in answer]
        return fit_lapse(flat, [count / len(chances) for count in counts] * len(chances))


def fit_lapse(chances: Sequence[float], weights: Sequence[float]) -> tuple[float, float]:
    """The best lapse rate for symbols of these chances, and their weighted log-likelihood."""
    own, counts = np.array(chances), np.array(weights)

    def log_likelihood(lapse: float) -> float:
        return float(np.log((1 - lapse) * own + lapse / SYMBOLS) @ counts)

    lapse = max((step / 1000 for step in range(1, 1001)), key=log_likelihood)
    return lapse, log_likelihood(lapse)


def chances_from_one_answer(answer: Answer, output: Words) -> list[float]:
    """For a learner with no probabilities: certainty of its own symbol at each place."""
    own = (*answer.words, None) if answer.status == OK else ()
    return [float(own[i : i + 1] == (symbol,)) for i, symbol in enumerate((*output, None))]


def correlation_or_none(one: Sequence[float], other: Sequence[float]) -> float | None:
    """None where one side is constant, as a perfect learner's accuracy is."""
    try:
        return correlation(one, other)
    except StatisticsError:
        return None


def _read(folder: Path, names: Sequence[str]) -> list[Episode]:
    """From the first of these folders that there is."""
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
