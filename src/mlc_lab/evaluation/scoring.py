"""Putting episodes to a learner, and marking its answers by exact match."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.core.learner import Answer, HasVocabulary, Learner
from mlc_lab.evaluation.given_answers import GivenAnswers
from mlc_lab.learners.adapter import ask
from mlc_lab.tasks.colours.ideal import Oracle

NeedsEpisodes: TypeAlias = Oracle | GivenAnswers
"""These see more than a learner may, and so are no protocol that a user's class could meet."""
Scorable: TypeAlias = Learner | NeedsEpisodes


class Prediction(NamedTuple):
    query: Example
    answer: Answer

    @property
    def correct(self) -> bool:
        return self.answer.is_right(self.query.output)


def as_seen_by(learner: Scorable, episodes: Sequence[Episode], label: str) -> Sequence[Episode]:
    """The episodes in the learner's spelling. Raises on a token that it does not know."""
    if isinstance(learner, HasVocabulary):
        return [learner.respell(episode, f"the model {label!r}") for episode in episodes]
    return episodes


def score(learner: Scorable, episodes: Sequence[Episode], cap: int) -> list[list[Prediction]]:
    """A prediction for each query of each episode."""
    if isinstance(learner, NeedsEpisodes):
        answers = [learner.answer_episode(episode, cap) for episode in episodes]
    else:
        answers = ask(learner, [episode.task for episode in episodes], cap)
    return [
        [Prediction(*pair) for pair in zip(episode.queries, given, strict=True)]
        for episode, given in zip(episodes, answers, strict=True)
    ]
