"""Level 2: the same questions, under changes that must not change the answer."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from tqdm import tqdm

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import with_plain_arguments
from mlc_lab.core.episodes import ORIGINAL, Episode, Vocabulary, check_count, check_experiment
from mlc_lab.core.task import Condition
from mlc_lab.evaluation.consistency import (
    EXPERIMENT,
    UNCHANGED,
    consistency_rows,
    with_consistency,
)
from mlc_lab.evaluation.kinds import VARIANTS
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.runner import Experiment, Findings
from mlc_lab.evaluation.tables import as_csv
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
from mlc_lab.tasks.colours.variants import CHANGES
from mlc_lab.tasks.family import Family, Original

_EVERY_CHANGE = tuple(CHANGES)
"""The default of `changes`, which stands for all the changes that the task has."""
_log = logging.getLogger(__name__)


class NothingChangesError(UserError):
    pass


@with_plain_arguments
def consistency(
    models: Models,
    out_dir: str | Path,
    *,
    data: Episodes = BENCHMARK,
    limit: int | None = None,
    changes: Sequence[str] = _EVERY_CHANGE,
    variants: int = VARIANTS,
    decoder_cap: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """`mlc-score consistency`. `data` is its `--validation`, and `limit` its `--episodes`."""
    check_count("variants", variants)
    family = settle_task(options, data)
    known = family.changes
    changes = [changes] if isinstance(changes, str) else changes
    changes = [*known] if changes is _EVERY_CHANGE else changes
    if not changes:
        raise UserError("The list of changes is empty. Give one or more.")
    for change in set(changes) - known.keys():
        raise UserError(f"{family.name} has no change {change!r}. {suggest(change, known)}")
    run = Evaluation(models, out_dir, **options)
    read = held_out(family, data, limit, run.seed)
    episodes = [replace(episode, tags=()) for episode in read]
    copies = 1 + len(set(changes)) * variants
    pairs = sum(len(episode.support) + len(episode.queries) for episode in episodes)
    check_experiment(copies * len(episodes), copies * pairs)
    run.warn_of_overlap(read)
    episodes, vocabulary = _with_vocabulary(run.names.given_to(episodes), run.names.vocabulary)
    groups: dict[str, list[Episode]] = {UNCHANGED: episodes} | {
        c: [] for c in known if c in changes
    }
    for episode in tqdm(episodes, "Making variants", unit=" episodes", leave=False, disable=None):
        for change in list(groups)[1:]:
            groups[change] += variants_of(episode, change, variants, vocabulary, run.seed, family)
    if idle := [change for change, group in groups.items() if not group]:
        reason = (
            "each needs a support, remove also needs the task to tell which queries are "
            "determined, and a change to a rule or its words needs the episode's grammar"
            if family.has_supports
            else "the training pairs show no interchangeable words, or no parts that stand alone"
        )
        if len(idle) == len(groups) - 1:
            raise NothingChangesError(f"No change applies to these episodes: {reason}.")
        _log.warning("%s applied to no episode: %s.", ", ".join(idle), reason)
    groups = {label: group for label, group in groups.items() if group}
    everything = [episode for group in groups.values() for episode in group]
    cap = Condition(EXPERIMENT, "", decoder_cap=decoder_cap).cap_for(everything)

    def analyse(findings: Findings) -> Findings:
        table = consistency_rows(findings.rows, groups)
        findings = findings._replace(summaries=with_consistency(findings.summaries, table))
        return findings.with_files({"consistency.csv": as_csv(table.drop(columns=ORIGINAL))})

    by_condition = {Condition(EXPERIMENT, label, decoder_cap=cap): g for label, g in groups.items()}
    records = {next(iter(by_condition)): record_of(family, data)}
    return run.evaluate(
        Experiment(by_condition, design={"variants": variants}, records=records, analyse=analyse)
    )


def variants_of(
    episode: Episode, change: str, count: int, vocabulary: Vocabulary, seed: int, family: Family
) -> list[Episode]:
    """Make up to `count` variants that differ from each other and from the episode."""
    found: list[Episode] = []
    for number in range(1, count + 1):
        rng = stream(seed, "consistency", change, episode.id, number)
        variant = family.changes[change](Original(episode, vocabulary, rng, family.determined))
        if variant and all(variant.task != other.task for other in [episode, *found]):
            found.append(replace(variant, id=f"{episode.id}#{change}{number}"))
    return found


def _with_vocabulary(
    episodes: list[Episode], known: Vocabulary
) -> tuple[list[Episode], Vocabulary]:
    """Choose the names to draw from: the reference vocabulary if it fits, or the episodes' own."""
    try:
        return [known.respell(episode, "") for episode in episodes], known
    except UserError:
        tokens = [episode.tokens() for episode in episodes]
        words, colours = (set().union(*sets) for sets in zip(*tokens, strict=True))
        return episodes, Vocabulary(tuple(sorted(words)), tuple(sorted(colours)))
