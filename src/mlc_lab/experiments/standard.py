"""The standard suite: every behavioural test, at a size that can give a verdict."""

import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Unpack

from mlc_lab.designs.built_in import built_in_sweeps
from mlc_lab.evidence.defaults import SUITE_EPISODES
from mlc_lab.evidence.entrants import SHORTCUTS
from mlc_lab.experiments.benchmark import validation
from mlc_lab.experiments.changes import consistency
from mlc_lab.experiments.costs import Demand, DryRun
from mlc_lab.experiments.designed import Drawing, battery, sweep
from mlc_lab.experiments.people import human
from mlc_lab.experiments.result import Result
from mlc_lab.experiments.running import Options
from mlc_lab.loading.entrants import Models, labelled
from mlc_lab.loading.registered import registered_models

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
    own = labelled(models, registered_models())
    taken = [*own, *own.values()]
    controls = {name: name for name in ("ideal_open", *SHORTCUTS) if name not in taken}
    everyone = own if options.get("shuffle_support") else {**own, **controls}
    drawing = drawing or Drawing()
    steps: dict[str, Callable[..., Result]] = {
        "validation": partial(validation, limit=4 * episodes),
        "battery": partial(battery, episodes=episodes, drawing=drawing),
        **{
            n: partial(sweep, name=n, episodes=episodes, drawing=drawing) for n in built_in_sweeps()
        },
        "consistency": partial(consistency, limit=2 * episodes, variants=_VARIANTS),
        "human": partial(human, data=human_data, namings=2 * episodes),
    }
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
