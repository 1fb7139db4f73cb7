"""A dry run: what an experiment would ask of its language models."""

from collections.abc import Sequence
from typing import NamedTuple

from mlc_lab.evidence.entrants import Entrant
from mlc_lab.evidence.evaluation import Experiment, as_shown_to
from mlc_lab.learners.language.learner import LanguageLearner

_CHARACTERS_PER_TOKEN = 3


class Cost(NamedTuple):
    experiment: str
    model: str
    requests: int
    prompt_tokens: int
    """An estimate, from the number of characters."""
    most_reply_tokens: int
    first_prompt: str


class DryRun(Exception):  # noqa: N818 (it is the run's outcome, and no error)
    """Raised in place of a result when `dry_run` is set. Nothing was asked or written."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        super().__init__(f"{sum(cost.requests for cost in costs)} requests would be made.")
        self.costs = list(costs)


def estimate(entrants: Sequence[Entrant], experiment: Experiment) -> list[Cost]:
    name, costs = next(iter(experiment.episodes)).experiment, []
    for entrant in entrants:
        if isinstance(learner := entrant.learner, LanguageLearner):
            groups = experiment.episodes.values()
            tasks = [given.task for group in groups for _, given in as_shown_to(entrant, group)]
            prompts = [request.prompt for group in learner.missing(tasks) for request in group]
            count = len(prompts) + experiment.further_queries
            tokens = sum(map(len, prompts)) // _CHARACTERS_PER_TOKEN
            first = learner.prompt(tasks[0].support, tasks[0].queries[0])
            costs.append(
                Cost(name, entrant.label, count, tokens, count * learner.token_limit, first)
            )
    return costs
