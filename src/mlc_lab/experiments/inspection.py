"""Level 3: the analyses of `mlc_lab.mechanism`, on validation episodes and on harder ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any, Unpack

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.settings import with_plain_arguments
from mlc_lab.core.episodes import Episode, check_count, check_experiment
from mlc_lab.core.task import MECHANISM, VALIDATION, Condition
from mlc_lab.evaluation.kinds import EPISODES, INSPECTED_QUERIES
from mlc_lab.evaluation.results import INDEX, Result, read_index
from mlc_lab.evaluation.runner import Experiment, Findings
from mlc_lab.evaluation.tables import parse_table
from mlc_lab.experiments.running import (
    Episodes,
    Evaluation,
    Options,
    held_out,
    record_of,
    settle_task,
)
from mlc_lab.loading import Models
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.colours.drawing import Drawing
from mlc_lab.tasks.family import Definition, Family
from mlc_lab.tasks.pairs.family import SplitTask

_ITEMS = 600


@with_plain_arguments
def inspect(
    models: Models,
    out_dir: str | Path,
    *,
    analyses: Sequence[str] | None = None,
    episodes: int | None = None,
    queries: int = INSPECTED_QUERIES,
    data: Episodes = BENCHMARK,
    probes: Sequence[str | Definition] = (),
    cells: Sequence[str] = (),
    sweeps: Mapping[str, Definition] | None = None,
    drawing: Drawing | None = None,
    **options: Unpack[Options],
) -> Result:
    """`mlc-inspect`. `data` is its `--validation`, and `sweeps` the content of a `--sweep-file`."""
    from mlc_lab.mechanism.analyses import ANALYSES, Material, check_request, run_analyses
    from mlc_lab.mechanism.findings import Store, tidy
    from mlc_lab.reporting.mechanism import analysis_figure
    from mlc_lab.reporting.plots import image_files

    family = settle_task(options, data)
    if isinstance(family, SplitTask):
        # A network is right on few of its test items, and ablation needs right answers.
        probes, episodes = probes or family.probe_names, episodes or ceil(_ITEMS / family.cases)
    episodes = EPISODES if episodes is None else episodes
    check_count("episodes", episodes)
    check_count("queries", queries)
    named = [analyses] if isinstance(analyses, str) else analyses
    for name in set(named or ()) - ANALYSES.keys():
        raise UserError(f"There is no analysis {name!r}. {suggest(name, ANALYSES)}")
    if options.get("shuffle_support"):
        raise UserError("--shuffle-support would part each query from its true parse. Drop it.")
    chosen = [name for name in ANALYSES if name in (named or ANALYSES)]
    drawing = drawing or Drawing()
    designed = _designed(family, probes, cells, sweeps or {}, drawing)
    check_experiment(episodes * len(designed), pairs=0)
    run = Evaluation(models, out_dir, **options)
    read = held_out(family, data, episodes, run.seed)
    if not options.get("overwrite") and (run.out_dir / INDEX).exists():
        # Before any answer is computed, so that a folder which cannot be extended is left alone.
        read_index(run.out_dir)
    run.warn_of_overlap(read)
    groups, records = _groups(run, read, designed, drawing, episodes, queries)
    records[next(iter(groups))] = record_of(family, data)
    check_request(run.specs, list(groups.values()), named, family)

    def analyse(findings: Findings) -> Findings:
        store = Store(run.out_dir, findings.run)
        if not findings.is_replacing and (run.out_dir / INDEX).exists():
            store.take_over(but_for=findings.afresh)
        answered = [e for e in run.specs if e.label not in findings.run.get("incomplete", ())]
        materials = {c.label: Material(g, c.cap_for(g), family) for c, g in groups.items()}
        run_analyses(answered, materials, chosen, store, run.seed)
        files = store.files(chosen)
        for name in chosen if run.with_figures else ():
            if table := files.get(f"{name}.csv"):
                files |= image_files(analysis_figure(name, parse_table(table.decode())), name)
        return findings.with_files(files)

    left_out = sum(len(e.support) * len(e.queries) for group in groups.values() for e in group)
    result = run.evaluate(
        Experiment(
            groups,
            # One key each, so that a folder refuses a run that would drop an analysis.
            design=dict.fromkeys((MECHANISM, *chosen), True),
            records=records,
            analyse=analyse,
            further_queries=left_out * ("attribute" in chosen),
        )
    )
    tidy(result)
    return result


def steps_behind_answers(
    models: Models,
    *,
    episodes: int | None,
    queries: int,
    data: Episodes,
    probes: Sequence[str | Definition],
    cells: Sequence[str],
    sweeps: Mapping[str, Definition],
    drawing: Drawing,
    **options: Unpack[Options],
) -> Iterator[str]:
    """`mlc-inspect --steps`: a text for each episode that `inspect` would take."""
    from mlc_lab.mechanism import Inspector
    from mlc_lab.models.decoding import NetworkLearner

    family, episodes = settle_task(options, data), episodes or EPISODES
    designed = _designed(family, probes, cells, sweeps, drawing)
    check_experiment(episodes * len(designed), pairs=0)
    options["overwrite"] = True  # Nothing is written, so no folder has to take the answers.
    run, inspectors = Evaluation(models, Path(), **options), {}
    read = held_out(family, data, episodes, run.seed)
    for spec in run.specs:
        learner = spec.learner
        if not (isinstance(learner, NetworkLearner) and learner.network.defines("explain")):
            raise UserError(
                f"{spec.label} takes no steps that it could show. Name a network such as recursive."
            )
        inspectors[spec.label] = Inspector(learner.network)
    for condition, group in _groups(run, read, designed, drawing, episodes, queries)[0].items():
        for episode in group:
            lines = [f"{condition.label}, episode {episode.id}. Support:"]
            lines += [f"  {' '.join(i)} -> {' '.join(o)}" for i, o in episode.support]
            for index, query in enumerate(episode.queries):
                for label, inspector in inspectors.items():
                    lines += ["", f"{label}, for the target {' '.join(query.output)}:"]
                    lines.append(inspector.steps(episode, index))
            yield "\n".join(lines)


def _groups(
    run: Evaluation,
    read: Sequence[Episode],
    designed: Mapping[str, Condition],
    drawing: Drawing,
    episodes: int,
    queries: int,
) -> tuple[dict[Condition, list[Episode]], dict[Condition, Any]]:
    """Give each condition's episodes, and the records of how the designed ones were drawn."""
    groups, records = {Condition(MECHANISM, VALIDATION): read}, {}
    for label, own in designed.items():
        sample = run.family.draw([own], episodes, run.seed, drawing, run.names.for_sampling)[own]
        condition = replace(own, experiment=MECHANISM, label=label)
        groups[condition], records[condition] = sample.episodes, sample.record
    named = {c: run.names.given_to(_shortened(e, queries) for e in g) for c, g in groups.items()}
    return named, records


def _shortened(episode: Episode, queries: int) -> Episode:
    return replace(episode, queries=episode.queries[:queries], tags=episode.tags[:queries])


def _designed(
    family: Family,
    probes: Sequence[str | Definition],
    cells: Sequence[str],
    sweeps: Mapping[str, Definition],
    drawing: Drawing,
) -> dict[str, Condition]:
    """Give the probes and cells, by the labels that an inspection shows.

    Each condition keeps its own label, so that it draws the episodes of its battery or sweep.
    """
    chosen = [probes] if isinstance(probes, str) else probes or ()
    conditions = {c.label: c for c in family.probe_conditions(chosen, drawing.layers)}
    if VALIDATION in conditions:
        raise UserError(f"A probe is named {VALIDATION!r}, like the first condition. Rename it.")
    for taken in sweeps.keys() & {*family.sweep_names}:
        raise UserError(f"2 sweeps are named {taken!r}. Rename yours.")
    for cell in [cells] if isinstance(cells, str) else cells:
        name, equals, value = cell.partition("=")
        if not equals:
            raise UserError(f"{cell!r} names no cell. Give SWEEP=VALUE, as in length_x=10.")
        conditions[cell] = family.cell(name, value, drawing.layers, sweeps.get(name))
    return conditions
