"""Level 2: probes and sweeps, on episodes that are sampled for them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import with_plain_arguments
from mlc_lab.core.episodes import Episode, check_count
from mlc_lab.core.task import (
    IN_DISTRIBUTION,
    YES,
    Condition,
)
from mlc_lab.evaluation.identity import mark
from mlc_lab.evaluation.kinds import EPISODES, QUICK
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.runner import Experiment, Findings
from mlc_lab.evaluation.scoring import ModelSpec
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.experiments.running import Evaluation, Options, names_for
from mlc_lab.loading import Models
from mlc_lab.tasks.choosing import TaskChoice, load_task
from mlc_lab.tasks.colours.drawing import Drawing, Sampling
from mlc_lab.tasks.datasets import check_exists
from mlc_lab.tasks.family import Definition, Family
from mlc_lab.tasks.mixtures import whole_distribution
from mlc_lab.tasks.pairs.family import SplitTask


@with_plain_arguments
def battery(
    models: Models,
    out_dir: str | Path,
    *,
    probes: Sequence[str | Definition] | None = None,
    episodes: int = EPISODES,
    drawing: Drawing | None = None,
    **options: Unpack[Options],
) -> Result:
    """`mlc-battery`. A probe is a built-in name or a definition; by default, all built in."""
    drawing, family = drawing or Drawing(), load_task(options.get("task"))
    conditions = probes_of(family, probes, drawing)
    run = Evaluation(models, out_dir, **options | {"task": family})
    if isinstance(family, SplitTask):
        for spec in run.specs:
            if may_know_in_distribution(spec, family):
                raise UserError(
                    f"{IN_DISTRIBUTION} asks the training pairs that mlc-train holds out, and "
                    f"{spec.label!r} may have learned from them. Leave it out of --models."
                )
    return evaluate_drawn(run, conditions, episodes, drawing, {})


def may_know_in_distribution(spec: ModelSpec, family: SplitTask) -> bool:
    """Tell whether a split's pairs in distribution are held out, but not from this learner."""
    (condition,) = family.probe_conditions([IN_DISTRIBUTION])
    assert condition.design
    parts = whole_distribution(spec.details.get("training", {}))
    return not family.has_file_in_distribution and mark(parts, condition.design.record(), ()) != YES


def probes_of(
    family: Family, probes: Sequence[str | Definition] | None, drawing: Drawing
) -> list[Condition]:
    """Give the conditions of these probes, or by default of all that the task has."""
    chosen = (
        family.probe_names if probes is None else [probes] if isinstance(probes, str) else probes
    )
    if not chosen:
        lacking = f"The task {family.name} has no probes" if probes is None else None
        raise UserError(f"{lacking or 'The list of probes is empty'}. Give one or more.")
    return family.probe_conditions(chosen, drawing.layers)


@with_plain_arguments
def sweep(
    models: Models,
    out_dir: str | Path,
    *,
    name: str,
    definition: Definition | None = None,
    max_len: int | None = None,
    episodes: int = EPISODES,
    drawing: Drawing | None = None,
    **options: Unpack[Options],
) -> Result:
    """`mlc-sweep`. Without a definition, the name is that of a built-in sweep."""
    drawing, family = drawing or Drawing(), load_task(options.get("task"))
    conditions, axis = family.sweep_cells(name, drawing.layers, definition, max_len)
    run = Evaluation(models, out_dir, **options | {"task": family})
    return evaluate_drawn(run, conditions, episodes, drawing, {"sweep": axis})


@with_plain_arguments
def sample_probe(
    probe: str | Definition,
    episodes: int = 1,
    *,
    vocabulary: str | Path | None = None,
    seed: int = 0,
    drawing: Drawing | None = None,
    task: TaskChoice = None,
) -> list[Episode]:
    """Give the first episodes that `battery` would ask."""
    drawing, family = drawing or Drawing(), load_task(task)
    conditions = family.probe_conditions([probe], drawing.layers)
    (sampled,) = sample_by_label(conditions, episodes, vocabulary, seed, drawing, family).values()
    return sampled


@with_plain_arguments
def sample_sweep(
    name: str,
    episodes: int = 1,
    *,
    definition: Definition | None = None,
    max_len: int | None = None,
    vocabulary: str | Path | None = None,
    seed: int = 0,
    drawing: Drawing | None = None,
    task: TaskChoice = None,
) -> dict[str, list[Episode]]:
    """Give the first episodes that `sweep` would ask, by cell."""
    drawing, family = drawing or Drawing(), load_task(task)
    conditions, _ = family.sweep_cells(name, drawing.layers, definition, max_len)
    return sample_by_label(conditions, episodes, vocabulary, seed, drawing, family)


def sample_by_label(
    conditions: Sequence[Condition],
    episodes: int,
    vocabulary: str | Path | None,
    seed: int,
    drawing: Drawing,
    family: Family,
) -> dict[str, list[Episode]]:
    check_count("episodes", episodes)
    names = names_for(family, vocabulary, seed)
    samples = family.draw(conditions, episodes, names.seed, drawing, names.for_sampling)
    return {c.label: names.given_to(sample.episodes) for c, sample in samples.items()}


def evaluate_drawn(
    run: Evaluation,
    conditions: Sequence[Condition],
    episodes: int,
    drawing: Drawing,
    design: Definition,
) -> Result:
    """Draw each condition's episodes and score them. Under `QUICK`, each keeps one query."""
    check_count("episodes", episodes)
    _check_plan(run, conditions, episodes, drawing)
    names = run.names
    samples = run.family.draw(conditions, episodes, run.seed, drawing, names.for_sampling)
    if QUICK in design:
        samples = {
            condition: sample._replace(episodes=with_one_query(sample.episodes, run.seed))
            for condition, sample in samples.items()
        }
    for condition, sample in samples.items():
        run.warn_of_overlap(sample.episodes, condition.label)
    drawn_how, measures = run.family.describe(samples, drawing, names.for_sampling)

    def analyse(findings: Findings) -> Findings:
        return findings.with_files({"measures.csv": as_csv(measures)} if measures else {})

    return run.evaluate(
        Experiment(
            {condition: names.given_to(sample.episodes) for condition, sample in samples.items()},
            design={**design, **drawn_how},
            records={condition: sample.record for condition, sample in samples.items()},
            analyse=analyse,
        )
    )


def with_one_query(episodes: Sequence[Episode], seed: int) -> list[Episode]:
    """Keep one query of each episode, at random, since a sampler draws shorter ones first."""
    places = (stream(seed, QUICK, e.id).randrange(len(e.queries)) for e in episodes)
    return [
        replace(episode, queries=episode.queries[at : at + 1], tags=episode.tags[at : at + 1])
        for episode, at in zip(episodes, places, strict=True)
    ]


def _check_plan(
    run: Evaluation, conditions: Sequence[Condition], episodes: int, drawing: Drawing
) -> None:
    """Raise what can be told before the networks and the training grammars are loaded."""
    for dataset in drawing.training_data:
        check_exists(dataset)
    settings = {
        c.label: {
            "episodes": run.family.count_drawn(c, episodes),
            "cap": c.decoder_cap,
            "design": c.design.record(),
        }
        for c in conditions
        if c.design
    }
    design = (
        {"sampler": drawing.sampler, "exclude": drawing.exclude} if run.family.benchmark else {}
    )
    run.check_can_join(
        {"experiment": conditions[0].experiment, "settings": settings, "design": design}
    )
    sampling = Sampling(run.seed, drawing.sampler, run.usual_names.for_sampling)
    run.family.check_can_draw(conditions, episodes, sampling, run.has_usual_names)
