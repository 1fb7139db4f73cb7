"""What `import mlc_lab` offers a notebook or a script. docs/guides/python.md shows each in use."""

import inspect
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any, Unpack

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.settings import merged, with_plain_arguments
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import Learner
from mlc_lab.core.task import VALIDATION, Condition
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.tables import text_hash
from mlc_lab.experiments.benchmark import validation
from mlc_lab.experiments.designed import sample_by_label, sample_probe, sample_sweep
from mlc_lab.experiments.running import Episodes, Options
from mlc_lab.learners.prompts import LanguageOptions
from mlc_lab.loading import Model, Models, load_specs
from mlc_lab.tasks.choosing import TaskChoice, load_task
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.colours.drawing import Drawing
from mlc_lab.tasks.family import Definition

if TYPE_CHECKING:
    from pandas import DataFrame

    from mlc_lab.reporting.page import Report


@with_plain_arguments
def load(
    model: str | Path | Learner,
    *,
    device: str = "auto",
    batch_size: int | None = None,
    architecture: str | None = None,
    language: LanguageOptions | None = None,
    task: TaskChoice = None,
) -> Model:
    """Load any item of `--models`, or an object with `answer`, ready to be asked."""
    family = load_task(task)
    (spec,) = load_specs(
        [str(model) if isinstance(model, Path) else model],
        device=device,
        batch_size=batch_size,
        architecture=architecture,
        language=language,
        family=family,
    )
    return Model(spec, family)


@with_plain_arguments
def sample(
    episodes: int = 1,
    *,
    seed: int = 0,
    probe: str | Definition | None = None,
    sweep: str | None = None,
    vocabulary: str | Path | None = None,
    drawing: Drawing | None = None,
    task: TaskChoice = None,
    **parameters: Any,
) -> list[Episode]:
    """Draw ordinary episodes, or those of each condition of `mlc-battery` or `mlc-sweep`."""
    family = load_task(task)
    known = {*family.parameters, *inspect.signature(sample).parameters} - {"parameters"}
    for name in sorted(parameters.keys() - known) if family.parameters else ():
        raise UserError(f"sample has no parameter {name!r}. {suggest(name, sorted(known))}")
    if probe is not None and sweep is not None:
        raise UserError("Give probe or sweep, and not both. Add the lists of two calls instead.")
    drawing = drawing or Drawing()
    if parameters:
        drawing = replace(
            drawing, overrides=merged(drawing.overrides or {}, {"params": parameters})
        )
    shared: dict[str, Any] = {"vocabulary": vocabulary, "seed": seed, "drawing": drawing}
    if probe is not None:
        drawn = sample_probe(probe, episodes, task=family, **shared)
        groups = {probe if isinstance(probe, str) else probe["name"]: drawn}
    elif sweep is not None:
        cells = sample_sweep(sweep, episodes, task=family, **shared)
        groups = {f"{sweep} {cell}": own for cell, own in cells.items()}
    else:
        condition = Condition("sample", str(seed), family.ordinary(drawing.layers))
        (drawn,) = sample_by_label([condition], episodes, family=family, **shared).values()
        groups = {", ".join(f"{key}={value}" for key, value in parameters.items()): drawn}
    return [replace(e, condition=label) for label, group in groups.items() for e in group]


def evaluate(
    models: Models,
    episodes: Episodes = BENCHMARK,
    *,
    out_dir: str | Path | None = None,
    limit: int | None = None,
    decoder_cap: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """`mlc-score validation`. Without `out_dir`, the result lasts as long as its object."""
    score_into = partial(
        validation, models, data=episodes, limit=limit, decoder_cap=decoder_cap, **options
    )
    if out_dir is not None:
        return score_into(out_dir)
    folder = Path(mkdtemp(prefix="mlc-lab-"))
    try:
        result = score_into(folder / VALIDATION)
    except BaseException:
        rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(result, rmtree, folder, ignore_errors=True)
    return result


@with_plain_arguments
def train(
    model_name: str | None = None,
    *,
    out_dir: str | Path,
    data: str | Path | Sequence[Episode] | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    max_minutes: float | None = None,
    resume: bool = False,
    device: str = "auto",
    init_from: str | Path | None = None,
    model_config_file: str | None = None,
    train_config_file: str | None = None,
    dataset_config_file: str = "dataset_config.json",
    task: TaskChoice = None,
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """`mlc-train`, whose flags these are; `settings` is `--set`. It gives `out_dir/net.pt`."""
    from mlc_lab.models.devices import choose_device
    from mlc_lab.tasks.datasets import checked_list
    from mlc_lab.tasks.episode_files import format_line
    from mlc_lab.training import loop
    from mlc_lab.training.plan import make_plan

    for name, limit in {"max_steps": max_steps, "max_minutes": max_minutes}.items():
        if limit is not None and not limit > 0:
            raise UserError(f"{name} is {limit!r}. Give a number above 0, or leave it out.")
    if data is not None and task is not None:
        raise UserError("Both task and data would give the episodes. Drop one.")
    files, chosen = loop.RunFiles(Path(out_dir).expanduser() / "net.pt"), choose_device(device)
    if not isinstance(seed, int) or seed < 0:
        raise UserError(f"seed is {seed!r}. Give a whole number of 0 or more.")
    lines = None
    if data is not None and not isinstance(data, str | Path):
        lines = "".join(format_line(e.condition, e) for e in checked_list(data))
        # Named by its content, so that a refused run leaves an earlier run's episodes as they are.
        data = files.checkpoint.with_name(f"episodes_{text_hash(lines)[:12]}.jsonl")
    plan = make_plan(
        model_name=model_name,
        model_config_file=model_config_file,
        train_config_file=train_config_file,
        dataset_config_file=dataset_config_file,
        seed=seed,
        init_from=None if init_from is None else str(init_from),
        task=task,
        changes=settings,
        data_dir=None if data is None else str(data),
    )
    if lines:
        atomic.write_text(Path(plan.dataset.data_dir), lines)
    outcome = loop.train(
        plan, files, chosen, resume=resume, max_steps=max_steps, max_minutes=max_minutes
    )
    if outcome.signal_number and not outcome.is_finished:
        raise KeyboardInterrupt
    return files.checkpoint


def report(results: Sequence[Result | str | Path], out_dir: str | Path, **options: Any) -> "Report":
    """Write the report on these results. It takes the options of `experiments.write_report`."""
    from mlc_lab.reporting.page import write_report

    return write_report(results, out_dir, **options)


def audit(
    train: str | Path | None = None,
    test: str | Path | None = None,
    *,
    out_dir: str | Path | None = None,
    split_brackets: bool = False,
    task: str | Path | None = None,
    grammar: bool = False,
) -> "DataFrame":
    """`mlc-audit`: what is new in a test set, as the rows of `audit.csv`."""
    from mlc_lab.experiments.audit import audit_files

    return audit_files(train, test, out_dir, split_brackets, task, grammar).measures
