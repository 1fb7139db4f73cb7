"""The standard suite: every behavioural test, at a size that can give a verdict."""

import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Unpack

from mlc_lab.base.errors import UserError
from mlc_lab.core.conditions import BATTERY, CONSISTENCY, HUMAN, VALIDATION
from mlc_lab.evaluation.defaults import SUITE_EPISODES
from mlc_lab.experiments.benchmark import validation
from mlc_lab.experiments.changes import consistency
from mlc_lab.experiments.costs import Demand, DryRun
from mlc_lab.experiments.designed import battery, sweep
from mlc_lab.experiments.people import human
from mlc_lab.experiments.result import Result
from mlc_lab.experiments.running import Options
from mlc_lab.loading.model_items import Models, labelled
from mlc_lab.loading.registered import registered_models
from mlc_lab.tasks.choosing import load_task
from mlc_lab.tasks.colours.designs.drawing import Drawing
from mlc_lab.tasks.colours.family import COLOURS

_VARIANTS = 2
_log = logging.getLogger(__name__)


def suite(
    models: Models,
    out_dir: str | Path,
    *,
    episodes: int = SUITE_EPISODES,
    human_data: str | Path | None = None,
    drawing: Drawing | None = None,
    **options: Unpack[Options],
) -> list[Result]:
    """A result folder for each experiment, with the ideal learner and the shortcuts added."""
    family = options["task"] = load_task(options.get("task"))
    own = labelled(models, registered_models())
    taken = [*own, *own.values()]
    controls = {name: name for name in family.usual_controls if name not in taken}
    everyone = own if options.get("shuffle_support") else {**own, **controls}
    drawing = drawing or Drawing()
    steps: dict[str, Callable[..., Result]] = {VALIDATION: partial(validation, limit=4 * episodes)}
    if family.probe_names:
        steps[BATTERY] = partial(battery, episodes=episodes, drawing=drawing)
    for name in family.sweep_names:
        steps[name] = partial(sweep, name=name, episodes=episodes, drawing=drawing)
    if family is COLOURS:
        steps[CONSISTENCY] = partial(consistency, limit=2 * episodes, variants=_VARIANTS)
        steps[HUMAN] = partial(human, data=human_data, namings=2 * episodes)
    elif human_data:
        raise UserError("The human study is of the colours alone. Drop --human-data.")
    results, demands = [], list[Demand]()
    for number, (name, step) in enumerate(steps.items(), start=1):
        _log.info("%d of %d: %s", number, len(steps), name)
        try:
            results.append(step(everyone, Path(out_dir, re.sub(r"[^\w-]", "_", name)), **options))
        except DryRun as dry:
            demands += dry.demands
    if not results:
        raise DryRun.of(demands)
    return results
