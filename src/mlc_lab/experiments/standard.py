"""The standard suite: every behavioural test, at a size that can give a verdict."""

import logging
import re
from pathlib import Path
from typing import Unpack

from mlc_lab.evidence.entrants import SHORTCUTS
from mlc_lab.evidence.results import Result
from mlc_lab.experiments.benchmark import validation
from mlc_lab.experiments.changes import consistency
from mlc_lab.experiments.designed import Drawing, battery, built_in_sweeps, sweep
from mlc_lab.experiments.people import human
from mlc_lab.experiments.running import Models, Options
from mlc_lab.loading import labelled

EPISODES = 50
_VARIANTS = 2
_log = logging.getLogger(__name__)


def suite(
    models: Models,
    out_dir: str | Path,
    *,
    episodes: int = EPISODES,
    human_data: str | Path | None = None,
    drawing: Drawing | None = None,
    **options: Unpack[Options],
) -> list[Result]:
    """A result folder for each experiment, with the ideal learner and the shortcuts added."""
    own = labelled(models)
    taken = [*own, *own.values()]
    controls = {name: name for name in ("ideal_open", *SHORTCUTS) if name not in taken}
    everyone = own if options.get("shuffle_support") else {**own, **controls}
    folder, drawing, sweeps = Path(out_dir), drawing or Drawing(), built_in_sweeps()
    results: list[Result] = []

    def place(name: str) -> Path:
        _log.info("%d of %d: %s", len(results) + 1, len(sweeps) + 4, name)
        return folder / re.sub(r"[^\w-]", "_", name)

    results.append(validation(everyone, place("validation"), limit=4 * episodes, **options))
    results.append(
        battery(everyone, place("battery"), episodes=episodes, drawing=drawing, **options)
    )
    for name in sweeps:
        results.append(
            sweep(everyone, place(name), name=name, episodes=episodes, drawing=drawing, **options)
        )
    results.append(
        consistency(
            everyone, place("consistency"), limit=2 * episodes, variants=_VARIANTS, **options
        )
    )
    results.append(
        human(everyone, place("human"), data=human_data, namings=2 * episodes, **options)
    )
    return results
