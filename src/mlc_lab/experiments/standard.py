"""The standard suite: every behavioural test, at a size that can give a verdict."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias, Unpack

from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import with_plain_arguments
from mlc_lab.core.conditions import BATTERY, CONSISTENCY, HUMAN, VALIDATION, Condition
from mlc_lab.core.limits import check_count
from mlc_lab.evaluation.abilities import VARIANTS, conditions_in
from mlc_lab.evaluation.defaults import QUICK_EPISODES, SUITE_EPISODES
from mlc_lab.evaluation.kinds import QUICK
from mlc_lab.experiments.benchmark import validation
from mlc_lab.experiments.changes import consistency
from mlc_lab.experiments.costs import Demand, DryRun
from mlc_lab.experiments.designed import battery, evaluate_drawn, sweep, with_one_query
from mlc_lab.experiments.parallel import can_be_shared_out, run_side_by_side, usual_jobs
from mlc_lab.experiments.people import human
from mlc_lab.experiments.result import Result
from mlc_lab.experiments.running import Options, Run, first_episodes
from mlc_lab.learners.language.settings import LanguageOptions
from mlc_lab.loading.model_items import Models, labelled
from mlc_lab.loading.registered import registered_models
from mlc_lab.tasks.choosing import load_task
from mlc_lab.tasks.colours.designs.drawing import Drawing
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Definition, Family
from mlc_lab.tasks.files.datasets import BENCHMARK

_log = logging.getLogger(__name__)

_Steps: TypeAlias = dict[str, Callable[..., Result]]


@with_plain_arguments
def suite(
    models: Models,
    out_dir: str | Path,
    *,
    episodes: int = SUITE_EPISODES,
    human_data: str | Path | None = None,
    drawing: Drawing | None = None,
    quick: bool = False,
    jobs: int | None = 1,
    **options: Unpack[Options],
) -> list[Result]:
    """A result folder for each experiment, with the ideal learner and the shortcuts added.

    `quick` asks the profile's conditions alone, with at most 20 episodes each. `jobs` experiments
    run at once, in new processes; None chooses that by the learners and the cores.
    """
    family = load_task(options.get("task"))
    own = labelled(models, registered_models())
    taken = [*own, *own.values()]
    controls = {name: name for name in family.usual_controls if name not in taken}
    everyone = own if options.get("shuffle_support") else {**own, **controls}
    if human_data and family is not COLOURS:
        raise UserError("The human study is of the colours alone. Drop --human-data.")
    if human_data and quick:
        raise UserError("--quick leaves out the human study. Drop it or --human-data.")
    if quick:
        episodes = min(episodes, QUICK_EPISODES)
    steps = (
        _quick_steps(family, episodes, drawing or Drawing(), options.get("seed", 0))
        if quick
        else _full_steps(family, episodes, drawing or Drawing(), human_data)
    )
    calls = {
        name: partial(step, everyone, Path(out_dir, re.sub(r"[^\w-]", "_", name)), **options)
        for name, step in steps.items()
    }
    # New processes pay only in a long run, and a user's task is imported once.
    is_dry = options.get("language", LanguageOptions()).dry_run
    is_long = family is COLOURS and not (quick or is_dry)
    if jobs is None:
        is_worth_it = is_long and episodes >= QUICK_EPISODES
        jobs = usual_jobs(own, options.get("device", "auto")) if is_worth_it else 1
    check_count("jobs", jobs)
    if jobs == 1:
        return _in_turn({name: partial(call, task=family) for name, call in calls.items()})
    if not (is_long and can_be_shared_out(own)):
        raise UserError(
            "--jobs is for the full suite on the colours, without language models or objects in "
            "memory. Drop it."
        )
    results = []
    for result in run_side_by_side([partial(call, task=None) for call in calls.values()], jobs):
        results.append(result)
        _log.info("%d of %d done: %s", len(results), len(calls), result.path.name)
    return results


def _in_turn(steps: _Steps) -> list[Result]:
    results, demands = [], list[Demand]()
    for number, (name, step) in enumerate(steps.items(), start=1):
        _log.info("%d of %d: %s", number, len(steps), name)
        try:
            results.append(step())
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
    if family is COLOURS:
        steps[CONSISTENCY] = partial(consistency, limit=2 * episodes, variants=VARIANTS)
        steps[HUMAN] = partial(human, data=human_data, namings=2 * episodes)
    return steps


def _quick_steps(family: Family, episodes: int, drawing: Drawing, seed: int) -> _Steps:
    """The profile's conditions alone, with one query from each episode."""

    def drawn(
        conditions: Sequence[Condition], count: int, design: Definition
    ) -> Callable[..., Result]:
        return lambda models, out_dir, **options: evaluate_drawn(
            Run(models, out_dir, **options), conditions, count, drawing, {**design, QUICK: True}
        )

    def wanted(conditions: Sequence[Condition]) -> list[Condition]:
        return [
            c for c in conditions if family is not COLOURS or c.label in conditions_in(c.experiment)
        ]

    steps: _Steps = {}
    if family is COLOURS:
        held_out = with_one_query(first_episodes(BENCHMARK, 5 * episodes), seed)
        steps[VALIDATION] = partial(validation, data=held_out)
    else:
        ordinary = Condition(VALIDATION, VALIDATION, family.ordinary())
        steps[VALIDATION] = drawn([ordinary], 5 * episodes, {})
    if probes := wanted(family.probe_conditions(family.probe_names, drawing.layers)):
        steps[BATTERY] = drawn(probes, episodes, {})
    for name in family.sweep_names:
        cells, axis = family.sweep_cells(name, drawing.layers)
        if cells := wanted(cells):
            steps[name] = drawn(cells, episodes, {"sweep": axis})
    if family is COLOURS:
        steps[CONSISTENCY] = partial(consistency, data=held_out[:episodes], variants=VARIANTS)
    return steps
