"""The first stage of training from random weights: tiny episodes, climbed by mastery.

On whole episodes a plain network stays near 8%, as nothing there pays until it can find a word's
colour in the support. Tiny episodes teach that.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from statistics import fmean

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode, Vocabulary
from mlc_lab.tasks.colours.practice import ALL_LEVELS, LOOKUP_LEVELS, level_episode
from mlc_lab.tasks.files.datasets import is_benchmark
from mlc_lab.training.config import SUPERVISED, TrainConfig
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.plan import Plan

_STEPS_PER_CHECK = 25
_MASTERED_BELOW = 0.08
_MOST_OF_A_RUN = 0.5
# Whole episodes teach rules too, though slowly. They never teach the look-ups.
_MOST_STEPS_ON_RULES = 1200
_SHARE_OF_REVIEW = 1 / 6
# At 0.002 the Transformer can stay for good on the second level.
_HIGHEST_RATE = 0.0005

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


def levels_of(plan: Plan) -> int:
    if not plan.train.rule_levels:
        return LOOKUP_LEVELS
    mixture = plan.dataset.mixture
    has_the_benchmarks_rules = (
        is_benchmark(Path(plan.dataset.data_dir), "train")
        if mixture is None
        else any(isinstance(item, dict) and item.get("default") for item in mixture)
    )
    if plan.corpus or not plan.family.benchmark or not has_the_benchmarks_rules:
        raise UserError(
            "rule_levels teach the benchmark's shapes of rule, which these data may hold back. "
            'Set "rule_levels": false in the training config.'
        )
    return ALL_LEVELS


@dataclass
class Lookups:
    """How far a run has climbed. The default is a run without look-ups."""

    last_step: int = 0
    """The number of steps that they took, or until then the most that they may take."""
    level: int = 0
    losses: list[float] = field(default_factory=list)
    """Since the last check."""

    levels: int = LOOKUP_LEVELS
    level_began: int = 0

    @staticmethod
    def within(total_steps: int, levels: int = LOOKUP_LEVELS) -> "Lookups":
        return Lookups(int(_MOST_OF_A_RUN * total_steps), levels=levels)

    @property
    def has_reached_rules(self) -> bool:
        return self.level >= LOOKUP_LEVELS and self.levels > LOOKUP_LEVELS

    def batch(self, step: int, places: range, vocabulary: Vocabulary, seed: int) -> list[Episode]:
        def draw(rng: Random) -> Episode:
            is_review = self.has_reached_rules and rng.random() < _SHARE_OF_REVIEW
            level = rng.randrange(LOOKUP_LEVELS - 1, self.level) if is_review else self.level
            return level_episode(level, vocabulary, rng)

        return [draw(stream(seed, "lookup", step, place)) for place in places]

    def rate_factor(self, train: TrainConfig, step: int) -> float:
        """The recipe's, but capped until they end. It then warms up again."""
        if not self.last_step:
            return train.rate_factor(step)
        rate = train.muon_learning_rate if train.optimizer == "muon" else train.learning_rate
        since = max(0, step + 1 - self.last_step) * train.batch_size / max(1, train.warmup_episodes)
        return train.rate_factor(step) * min(1, _HIGHEST_RATE / rate + since)

    def take(self, loss: float, steps_done: int) -> None:
        """It checks at fixed steps, so that a stop in between changes nothing."""
        self.losses.append(loss)
        if steps_done % _STEPS_PER_CHECK == 0:
            is_learnt = fmean(self.losses) < _MASTERED_BELOW
            is_overdue = steps_done - self.level_began >= _MOST_STEPS_ON_RULES
            if is_learnt or (is_overdue and self.has_reached_rules):
                self.level, self.level_began = self.level + 1, steps_done
                _log.info(
                    "Step %d: look-up level %d of %d is %s.",
                    *(steps_done, self.level, self.levels, "learnt" if is_learnt else "given up"),
                )
            self.losses = []
        if self.level == self.levels:
            self.last_step = steps_done
        elif steps_done == self.last_step:
            _log.warning(
                "After half of the run, the network is still on level %d of the %d of look-ups, "
                "and goes on to whole episodes. If it learns little there, train it for longer.",
                *(self.level + 1, self.levels),
            )
