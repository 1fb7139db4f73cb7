"""The standard suite: every behavioural test, at a size that can give a verdict."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from logging.handlers import BufferingHandler
from math import ceil
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, Unpack

from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import with_plain_arguments
from mlc_lab.base.user_code import names_a_class
from mlc_lab.base.workers import parallel_map
from mlc_lab.core.episodes import check_count
from mlc_lab.core.task import (
    BATTERY,
    CONSISTENCY,
    HUMAN,
    IN_DISTRIBUTION,
    VALIDATION,
    Condition,
)
from mlc_lab.evaluation.given_answers import PREFIX as ANSWERS
from mlc_lab.evaluation.kinds import (
    PROFILE_VARIANTS,
    QUICK,
    QUICK_EPISODES,
    SUITE_EPISODES,
    conditions_in,
)
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.scoring import INDUCED, SHORTCUTS
from mlc_lab.experiments.benchmark import validation
from mlc_lab.experiments.changes import NothingChangesError, consistency
from mlc_lab.experiments.designed import (
    battery,
    evaluate_drawn,
    may_know_in_distribution,
    sweep,
    with_one_query,
)
from mlc_lab.experiments.people import human
from mlc_lab.experiments.running import Demand, DryRun, Evaluation, Options, first_episodes
from mlc_lab.learners.prompts import LanguageOptions
from mlc_lab.loading import Models, labelled, language_settings, registered_models
from mlc_lab.tasks.choosing import load_task
from mlc_lab.tasks.colours.drawing import Drawing
from mlc_lab.tasks.family import Definition, Family
from mlc_lab.tasks.pairs.family import SplitTask

# Experiments side by side. Much of one is plain Python, which leaves the other cores idle.

# Each holds a network, the training grammars and its episodes: about a gigabyte.
_MOST_JOBS_UNASKED = 4
_T = TypeVar("_T")
_package_log = logging.getLogger("mlc_lab")


def can_be_shared_out(models: Mapping[str, object]) -> bool:
    """Tell whether other processes can load these. Language models must share one limit."""
    registry, options = registered_models(), LanguageOptions()
    return all(
        isinstance(item, str) and not language_settings(item, options, registry)
        for item in models.values()
    )


def usual_jobs(models: Mapping[str, object], device: str) -> int:
    """Choose the number of jobs. It is 1 for a user's class, which may be large or write files."""
    if not can_be_shared_out(models) or any(names_a_class(str(m)) for m in models.values()):
        return 1
    import torch

    from mlc_lab.models.devices import choose_device

    is_cpu = choose_device(device).type == "cpu"
    return min(torch.get_num_threads(), _MOST_JOBS_UNASKED) if is_cpu else 1


def run_side_by_side(steps: Sequence[Callable[[], Result]], jobs: int) -> Iterator[Result]:
    """Run the steps in several processes, and yield their results in order."""
    import torch

    start = partial(start_worker, max(1, torch.get_num_threads() // jobs))
    work = [partial(with_messages, partial(_path_of, step)) for step in steps]
    for path, messages in parallel_map(work, jobs, "--jobs", start):
        for level, message in messages:
            _package_log.log(level, "%s", message)
        yield Result(path)


def start_worker(threads: int) -> None:
    import torch

    from mlc_lab.training.trainer import tune_process

    torch.set_num_threads(threads)
    tune_process()
    _package_log.setLevel(logging.INFO)
    # Progress bars show only on a terminal, where those of several workers would garble each other.
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115


def _path_of(step: Callable[[], Result]) -> Path:
    return step().path


def with_messages(step: Callable[[], _T]) -> tuple[_T, list[tuple[int, str]]]:
    """Run a step in a worker, and also give its log messages for the parent to show."""
    _package_log.handlers = [said := BufferingHandler(sys.maxsize)]
    try:
        done = step()
    except UserError as error:  # Its subclasses take arguments that unpickling would not give.
        raise UserError(str(error)) from None
    return done, [(record.levelno, record.getMessage()) for record in said.buffer]


# The suite

_log = logging.getLogger(__name__)

_Steps: TypeAlias = dict[str, Callable[..., Any]]
"""Experiments by name. Each gives its result, or None if it applies to no learner."""
_QUICK_ITEMS, _CHANGED_ITEMS, _MANY_ITEMS = 300, 1000, 10_000


@with_plain_arguments
def suite(
    models: Models,
    out_dir: str | Path,
    *,
    episodes: int | None = None,
    human_data: str | Path | None = None,
    drawing: Drawing | None = None,
    quick: bool = False,
    jobs: int | None = 1,
    **options: Unpack[Options],
) -> list[Result]:
    """Write a result folder for each experiment, with the ideal learner and the shortcuts added.

    Each condition has 50 `episodes` by default, and a fixed split all its test items. `quick` asks
    the profile's conditions alone, with at most 20 episodes each. `jobs` experiments run at once,
    in new processes; None chooses that by the learners and the cores.
    """
    family = load_task(options.get("task"))
    own = labelled(models, registered_models())
    taken = [*own, *own.values()]
    controls = {name: name for name in family.usual_controls if name not in taken}
    is_given = all(str(model).startswith(ANSWERS) for model in own.values())
    if is_given and family.test_episodes > _MANY_ITEMS and INDUCED in controls:
        del controls[INDUCED]
        _log.info("The control induced would take minutes on this split. Name it to have it.")
    everyone = own if options.get("shuffle_support") else {**own, **controls}
    if human_data and HUMAN not in family.further_tests:
        raise family.lacks("--human-data")
    if human_data and quick:
        raise UserError("--quick leaves out the human study. Drop it or --human-data.")
    count = SUITE_EPISODES if episodes is None else episodes
    count = min(count, QUICK_EPISODES) if quick else count
    if isinstance(family, SplitTask):
        steps = _steps_of_split(family, episodes, quick)
    elif quick:
        steps = _quick_steps(family, count, drawing or Drawing(), options.get("seed", 0))
    else:
        steps = _full_steps(family, count, drawing or Drawing(), human_data)
    calls = {
        name: partial(step, everyone, Path(out_dir, re.sub(r"[^\w-]", "_", name)), **options)
        for name, step in steps.items()
    }
    # New processes pay only in a long run, and a user's task is imported once.
    is_dry = getattr(options.get("language"), "dry_run", False)
    is_long = family.is_cheap_to_share and not is_dry
    if jobs is None:
        is_worth_it = is_long and count >= QUICK_EPISODES
        jobs = usual_jobs(own, options.get("device", "auto")) if is_worth_it else 1
    check_count("jobs", jobs)
    if jobs == 1:
        return _in_turn({name: partial(call, task=family) for name, call in calls.items()})
    if not (is_long and can_be_shared_out(own)):
        raise UserError(
            "--jobs is for the suite on the colours, without language models or objects in "
            "memory. Drop it."
        )
    # The longest go first, so that the processes end together.
    sizes = {name: len(family.sweep_cells(name).conditions) for name in family.sweep_names}
    order = sorted(calls, key=lambda name: (name in (BATTERY, CONSISTENCY), sizes.get(name, 1)))
    order, results = order[::-1], {}
    running = run_side_by_side([partial(calls[name], task=None) for name in order], jobs)
    for name, result in zip(order, running, strict=True):
        results[name] = result
        _log.info("%d of %d done: %s", len(results), len(calls), result.path.name)
    return [results[name] for name in calls]


def _in_turn(steps: _Steps) -> list[Result]:
    results, demands = list[Result](), list[Demand]()
    for number, (name, step) in enumerate(steps.items(), start=1):
        _log.info("%d of %d: %s", number, len(steps), name)
        try:
            results += filter(None, [step()])
        except DryRun as dry:
            demands += dry.demands
    if not results:
        raise DryRun.of(demands)
    return results


def _full_steps(
    family: Family, episodes: int, drawing: Drawing, human_data: str | Path | None
) -> _Steps:
    steps: _Steps = {VALIDATION: partial(validation, limit=4 * episodes)}
    if family.probe_names:
        steps[BATTERY] = partial(battery, episodes=episodes, drawing=drawing)
    for name in family.sweep_names:
        steps[name] = partial(sweep, name=name, episodes=episodes, drawing=drawing)
    if CONSISTENCY in family.further_tests:
        steps[CONSISTENCY] = partial(consistency, limit=2 * episodes, variants=PROFILE_VARIANTS)
    if HUMAN in family.further_tests:
        steps[HUMAN] = partial(human, data=human_data, namings=2 * episodes)
    return steps


def _steps_of_split(family: SplitTask, episodes: int | None, quick: bool) -> _Steps:
    def of_each_case(items: int) -> int:
        return episodes or ceil((_QUICK_ITEMS if quick else items) / family.cases)

    def askable(models: Mapping[str, Any]) -> dict[str, Any]:
        """Leave out files of answers, which cannot be asked other inputs."""
        return {label: m for label, m in models.items() if not str(m).startswith(ANSWERS)}

    def in_distribution(models: Mapping[str, Any], out_dir: Path, **options: Any) -> Result | None:
        if not (models := askable(models)).keys() - {*SHORTCUTS}:
            return None
        run = Evaluation(models, out_dir, **options)
        run.specs = [spec for spec in run.specs if not may_know_in_distribution(spec, family)]
        conditions = family.probe_conditions([IN_DISTRIBUTION])
        count = episodes or (_QUICK_ITEMS if quick else _CHANGED_ITEMS)
        return evaluate_drawn(run, conditions, count, Drawing(), {}) if run.specs else None

    def changed(models: Mapping[str, Any], out_dir: Path, **options: Any) -> Result | None:
        if not (models := askable(models)).keys() - {*SHORTCUTS}:
            return None
        limit = of_each_case(_CHANGED_ITEMS)
        try:
            return consistency(models, out_dir, limit=limit, variants=PROFILE_VARIANTS, **options)
        except NothingChangesError:
            _log.warning("No two words of %s are interchangeable in its test items.", family.name)
            return None

    steps: _Steps = {VALIDATION: partial(validation, limit=of_each_case(0) if quick else episodes)}
    return (
        steps | ({BATTERY: in_distribution} if family.probe_names else {}) | {CONSISTENCY: changed}
    )


def _quick_steps(family: Family, episodes: int, drawing: Drawing, seed: int) -> _Steps:
    """Plan the profile's conditions alone, with one query from each episode."""

    def wanted(conditions: Sequence[Condition]) -> list[Condition]:
        """Keep the profile's conditions: all those of a user's task, and some of the colours'."""
        return [c for c in conditions if family.record or c.label in conditions_in(c.experiment)]

    steps: _Steps = {}
    if family.benchmark:
        held_out = with_one_query(first_episodes(family.benchmark, 5 * episodes), seed)
        steps[VALIDATION] = partial(validation, data=held_out)
    else:
        ordinary = Condition(VALIDATION, VALIDATION, family.ordinary())
        steps[VALIDATION] = partial(_quick_step, [ordinary], 5 * episodes, drawing, {})
    if probes := wanted(family.probe_conditions(family.probe_names, drawing.layers)):
        steps[BATTERY] = partial(_quick_step, probes, episodes, drawing, {})
    for name in family.sweep_names:
        cells, axis = family.sweep_cells(name, drawing.layers)
        if cells := wanted(cells):
            steps[name] = partial(_quick_step, cells, episodes, drawing, {"sweep": axis})
    if CONSISTENCY in family.further_tests:
        steps[CONSISTENCY] = partial(
            consistency, data=held_out[:episodes], variants=PROFILE_VARIANTS
        )
    return steps


def _quick_step(
    conditions: Sequence[Condition],
    count: int,
    drawing: Drawing,
    design: Definition,
    models: Models,
    out_dir: Path,
    **options: Unpack[Options],
) -> Result:
    run = Evaluation(models, out_dir, **options)
    return evaluate_drawn(run, conditions, count, drawing, {**design, QUICK: True})
