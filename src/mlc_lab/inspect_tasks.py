"""Tasks for Inspect, such as `inspect eval mlc_lab/battery`. Their arguments are our flags."""

from collections.abc import Callable, Sequence
from functools import partial

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig
from inspect_ai.scorer import Score, Scorer, Target, accuracy, scorer, stderr
from inspect_ai.solver import TaskState, generate

from mlc_lab.base.errors import UserError
from mlc_lab.evaluation.given_answers import failure_of, is_cut_off
from mlc_lab.evaluation.kinds import EPISODES
from mlc_lab.experiments import Drawing, sample_sweep
from mlc_lab.experiments.export import (
    ByCondition,
    of_probes,
    of_validation,
    output_tokens_of,
    query_rows,
)
from mlc_lab.language import read_reply
from mlc_lab.tasks.choosing import load_task
from mlc_lab.tasks.colours.benchmark import BENCHMARK

# The queries of an episode share a grammar, so they are not independent.
_METRICS = [accuracy(), stderr(cluster="cluster")]


@task
def validation(
    episodes: int | None = None,
    data: str = BENCHMARK,
    seed: int = 0,
    vocabulary: str | None = None,
    task: str | None = None,
) -> Task:
    """`mlc-score validation`."""
    return _task(partial(of_validation, data, episodes), seed, vocabulary, task)


@task
def battery(
    probes: str | list[str] | None = None,
    episodes: int = EPISODES,
    seed: int = 0,
    vocabulary: str | None = None,
    task: str | None = None,
) -> Task:
    """`mlc-battery`."""
    return _task(partial(of_probes, probes, episodes, Drawing()), seed, vocabulary, task)


@task
def sweep(
    sweep: str,
    episodes: int = EPISODES,
    seed: int = 0,
    vocabulary: str | None = None,
    task: str | None = None,
) -> Task:
    """`mlc-sweep`."""
    return _task(partial(sample_sweep, sweep, episodes), seed, vocabulary, task)


@scorer(metrics=_METRICS)
def lenient(output_tokens: Sequence[str] = ()) -> Scorer:
    return _reading(is_strict=False, output_tokens=output_tokens)


@scorer(metrics=_METRICS)
def strict() -> Scorer:
    return _reading(is_strict=True)


def _task(
    draw: Callable[..., ByCondition], seed: int, vocabulary: str | None, task: str | None
) -> Task:
    family = load_task(task)
    episodes = draw(seed=seed, vocabulary=vocabulary, task=family)
    rows = list(map(dict, query_rows(episodes, family)))
    scorers = [lenient(output_tokens_of(rows)), *([strict()] if family.has_supports else [])]
    samples = [
        Sample(
            row.pop("prompt"),
            target=row["target"],
            metadata=row | {"cluster": f"{row['condition']}/{row['episode']}"},
        )
        for row in rows
    ]
    greedy = GenerateConfig(temperature=0)
    return Task(samples, solver=generate(), scorer=scorers, config=greedy)


def _reading(*, is_strict: bool, output_tokens: Sequence[str] = ()) -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        if cause := failure_of(state.output):
            raise UserError(f"Sample {state.sample_id} {cause}. Such a request is no wrong answer.")
        answer = read_reply(
            state.output.completion,
            state.metadata["support"],
            state.metadata["input"],
            strict=is_strict,
            is_cut_off=is_cut_off(state.output),
            output_tokens=output_tokens,
        )
        return Score(value=float(answer == target.text), answer=str(answer))

    return score
