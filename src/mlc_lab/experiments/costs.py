"""A dry run: what an experiment would ask of its language models."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from mlc_lab.core.episodes import Episode
from mlc_lab.evaluation.answering import as_shown_to
from mlc_lab.evaluation.model_spec import ModelSpec
from mlc_lab.evaluation.runner import Experiment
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


class Demand(NamedTuple):
    """What one model lacks in one experiment."""

    experiment: str
    model: str
    prompt_lengths: Mapping[tuple[Path, str], int]
    """By the file that would keep the reply, and its key there."""
    further_queries: int
    token_limit: int
    first_prompt: str


class DryRun(Exception):  # noqa: N818 (it is the run's outcome, and no error)
    """Raised in place of a result when `dry_run` is set. Nothing was asked or written."""

    demands: Sequence[Demand] = ()
    episodes: Mapping[str, Sequence[Episode]] = MappingProxyType({})
    """Of a single experiment, by condition."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        super().__init__(f"{sum(cost.requests for cost in costs)} requests would be made.")
        self.costs = list(costs)

    @staticmethod
    def of(demands: Sequence[Demand]) -> "DryRun":
        """A request that several share counts for the first, as the others find its reply."""
        costs, counted = [], set[tuple[Path, str]]()
        for experiment, model, prompt_lengths, further, token_limit, first in demands:
            lengths = [length for key, length in prompt_lengths.items() if key not in counted]
            counted.update(prompt_lengths)
            requests = len(lengths) + further
            tokens = (sum(lengths) + further * len(first)) // _CHARACTERS_PER_TOKEN
            costs.append(Cost(experiment, model, requests, tokens, requests * token_limit, first))
        dry_run = DryRun(costs)
        dry_run.demands = demands
        return dry_run


def demands_of(
    specs: Sequence[ModelSpec], experiment: Experiment, replies: Path
) -> Iterator[Demand]:
    name = next(iter(experiment.episodes)).experiment
    for spec in specs:
        if isinstance(learner := spec.learner, LanguageLearner):
            groups = experiment.episodes.values()
            tasks = [given.task for group in groups for _, given in as_shown_to(spec, group)]
            lengths = {
                (replies, r.key): len(r.prompt) for own in learner.missing(tasks) for r in own
            }
            first = learner.prompt(tasks[0].support, tasks[0].queries[0])
            further = experiment.further_queries
            yield Demand(name, spec.label, lengths, further, learner.token_limit, first)
