"""The first stage of training from random weights: looking words up, at five levels.

On whole episodes a plain network stays near 8%, as nothing there pays until it can find a word's
colour in the support. Tiny episodes teach that.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from statistics import fmean

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.training.config import SUPERVISED, TrainConfig
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.plan import Plan

LEVELS = 5
_STEPS_PER_CHECK = 25
_MASTERED_BELOW = 0.08
_MOST_OF_A_RUN = 0.5
# At its full rates the Transformer can stay for good on the second level.
_SHARE_OF_THE_RATE = 0.25
_MOST_PRIMITIVES = 4
_CONCATENATED, _AMONG_LONGER = 3, 4

_log = logging.getLogger(__name__)


def starts_with_lookups(plan: Plan, corpus: Corpus, is_planted: bool) -> bool:
    train, kind = plan.train, plan.architecture
    if train.lookups is not None:
        if train.lookups and (kind.defines("losses") or train.objective_name != SUPERVISED):
            raise UserError(
                "Look-ups judge mastery by the next-token loss, which this run does not minimise. "
                'Drop "lookups" from the training config.'
            )
        return train.lookups
    is_from_nothing = not (is_planted or plan.parent or kind.has_lookup_built_in)
    has_usual_loss = train.objective_name == SUPERVISED and not kind.defines("losses")
    # In other data a word's output may not stand in the support, or words may not concatenate.
    is_of_grammars = (
        not (plan.corpus or corpus.has_fixed_names or plan.dataset.condition == "retrieve")
        and plan.model.additional_context
        and all(episode.grammar for episode in corpus.held_out)
    )
    return is_from_nothing and has_usual_loss and is_of_grammars and train.curriculum_episodes > 0


def lookup_episode(level: int, vocabulary: Vocabulary, rng: Random) -> Episode:
    """Two, three and four lone primitives; then their concatenations; then among longer pairs."""
    count = min(2 + level, _MOST_PRIMITIVES, len(vocabulary.words), len(vocabulary.colours))
    words = rng.sample(vocabulary.words, count)
    colour = dict(zip(words, rng.sample(vocabulary.colours, count), strict=True))

    def pair(words: Sequence[str]) -> Example:
        return Example(tuple(words), tuple(map(colour.__getitem__, words)))

    support = queries = [pair([word]) for word in words]
    if level == _AMONG_LONGER:
        support = support[: rng.randint(2, _MOST_PRIMITIVES)]
        support += [pair(rng.choices(words, k=rng.randint(2, 3))) for _ in range(3)]
    if level >= _CONCATENATED:
        shown = [word for word in words if any(word in example.input for example in support)]
        queries = [pair(rng.choices(shown, k=rng.randint(1, 3))) for _ in range(4)]
    return Episode(
        tuple(rng.sample(support, len(support))), tuple(rng.sample(queries, len(queries)))
    )


@dataclass
class Lookups:
    """How far a run has climbed. The default is a run without look-ups."""

    last_step: int = 0
    """The number of steps that they took, or until then the most that they may take."""
    level: int = 0
    losses: list[float] = field(default_factory=list)
    """Since the last check."""

    @staticmethod
    def within(total_steps: int) -> "Lookups":
        return Lookups(int(_MOST_OF_A_RUN * total_steps))

    def batch(self, step: int, places: range, vocabulary: Vocabulary, seed: int) -> list[Episode]:
        rngs = (stream(seed, "lookup", step, place) for place in places)
        return [lookup_episode(self.level, vocabulary, rng) for rng in rngs]

    def rate_factor(self, train: TrainConfig, step: int) -> float:
        """The recipe's, but lower until they end. It then warms up again."""
        if not self.last_step:
            return train.rate_factor(step)
        since = max(0, step + 1 - self.last_step) * train.batch_size / max(1, train.warmup_episodes)
        return train.rate_factor(step) * min(1, _SHARE_OF_THE_RATE + since)

    def take(self, loss: float, steps_done: int) -> None:
        """It checks at fixed steps, so that a stop in between changes nothing."""
        self.losses.append(loss)
        if steps_done % _STEPS_PER_CHECK == 0:
            if fmean(self.losses) < _MASTERED_BELOW:
                self.level += 1
                _log.info(
                    "Step %d: look-up level %d of %d is learnt.", steps_done, self.level, LEVELS
                )
            self.losses = []
        if self.level == LEVELS:
            self.last_step = steps_done
        elif steps_done == self.last_step:
            _log.warning(
                "After half of the run, the network has learnt %d of the %d levels of look-ups, "
                "and goes on to whole episodes. If it learns little there, train it for longer.",
                *(self.level, LEVELS),
            )
