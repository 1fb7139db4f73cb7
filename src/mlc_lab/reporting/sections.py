"""Result folders, merged into one section for each set of episodes, with its answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import pandas
from tqdm import tqdm

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import read_object
from mlc_lab.base.text import stored
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import UNREAD
from mlc_lab.core.task import VALIDATION, Condition
from mlc_lab.evaluation import consistency
from mlc_lab.evaluation.identity import code_of
from mlc_lab.evaluation.kinds import ALL, DETERMINED, Kind, as_numbers, task_of
from mlc_lab.evaluation.overlap import are_the_benchmarks, trained_on, with_training
from mlc_lab.evaluation.results import (
    PREDICTIONS,
    PROGRESS,
    RUN,
    STUDY_RECORD,
    STUDY_RESULT,
    STUDY_RUNS,
    Result,
    finished_predictions,
    is_inspection,
)
from mlc_lab.evaluation.scoring import (
    COLUMNS,
    SHORTCUTS,
    answer_rows,
    as_shown_to,
    control,
    parse_predictions,
)
from mlc_lab.evaluation.summaries import Summary, by_model_and_condition, model_of, summarise
from mlc_lab.evaluation.tables import Frame, Record, format_csv
from mlc_lab.reporting.labels import Labels
from mlc_lab.tasks.colours.family import COLOURS


@dataclass
class Section:
    """One experiment, from the folders that agree on its episodes and their caps."""

    experiment: str
    title: str
    results: list[Result] = field(default_factory=list)

    @property
    def run(self) -> dict[str, Any]:
        settings = {label: s for r in self.results for label, s in r.run["settings"].items()}
        designed = max(self.results, key=lambda result: len(result.run.get("design", ())))
        return designed.run | {"settings": settings}

    @property
    def kind(self) -> Kind:
        kind = Kind.of(self.run)
        return Kind.CONDITIONS if kind is Kind.BENCHMARK and not self.is_on_the_benchmark else kind

    @cached_property
    def is_on_the_benchmark(self) -> bool:
        """Whether its first condition is the task's own test episodes, and no others like them."""
        label, settings = next(iter(self.results[0].run["settings"].items()))
        if self.task:
            return bool(settings.get("parameters") == {})
        return are_the_benchmarks(self.results[0].episodes()[label])

    @property
    def task(self) -> Mapping[str, Any] | None:
        return task_of(self.results[0].run)

    @property
    def name(self) -> str:
        return f"{self.task['name']}: {self.experiment}" if self.task else self.experiment

    @property
    def values(self) -> dict[str, float] | None:
        """Of a sweep's cells, if they are numbers."""
        return as_numbers(list(self.run["settings"])) if self.kind is Kind.SWEEP else None

    @property
    def training_range(self) -> Sequence[float] | None:
        return self.run["design"]["sweep"]["training_range"] if self.values else None

    def accepts(self, result: Result) -> bool:
        ours, theirs = self.run["settings"], result.run["settings"]
        if is_inspection(result) and not all(_find_alike(result, r) for r in self.results):
            return False
        if self.experiment == VALIDATION and ours.keys() != theirs.keys():
            return False
        if task_of(result.run) != self.task:
            return False
        return result.run["experiment"] == self.experiment and all(
            ours[label][key] == theirs[label][key]
            for label in ours.keys() & theirs.keys()
            for key in ("data_sha256", "decoder_cap")
        )


def _find_alike(one: Result, other: Result) -> bool:
    """An inspection's findings depend on the seed and the code, even where its answers do not."""
    shared = one.run["models"].keys() & other.run["models"].keys()
    return one.run["seed"] == other.run["seed"] and all(
        code_of(one.run, label) == code_of(other.run, label) for label in shared
    )


def open_results(results: Sequence[Result | str | Path]) -> tuple[list[Result], list[str]]:
    """Each is a result folder, or a folder that holds some. Also says what is left out."""
    opened, left_out = list[Result](), list[str]()
    for result in results:
        if isinstance(result, Result):
            opened.append(result)
            continue
        path = Path(result).expanduser()
        if (path / STUDY_RECORD).exists():
            opened += _of_study(path, left_out)
            continue
        inner = [] if (path / RUN).exists() else sorted(path.glob("[!.]*/"))
        finished = [Result(folder) for folder in inner if (folder / RUN).exists()]
        reasons = [said for f in inner if not (f / RUN).exists() and (said := _why_left_out(f))]
        if reasons and not finished:
            raise UserError(f"{path} holds no finished result. {' '.join(reasons)}")
        opened += finished or [Result(path)]
        left_out += reasons
    left_out += [
        f"{paths.portable(result.path)} also holds an unfinished run, which is left out."
        for result in opened
        if (result.path / PROGRESS).exists()
    ]
    return opened, left_out


def results_of_run(run: Path) -> list[Result]:
    """Of a study's run: one folder, or one for each experiment of the suite."""
    folder = run / STUDY_RESULT
    return [Result(own) for own in (folder, *sorted(folder.glob("*/"))) if (own / RUN).exists()]


def _of_study(folder: Path, left_out: list[str]) -> list[Result]:
    """The result folders of the runs that its record lists."""
    record, name = read_object(folder / STUDY_RECORD), paths.portable(folder)
    jobs, seeds = record.get("jobs", ()), record.get("config", {}).get("seeds", ())
    runs = [
        results_of_run(folder / STUDY_RUNS / job / f"seed_{seed}") for job in jobs for seed in seeds
    ]
    found = [result for run in runs for result in run]
    if not found:
        raise UserError(
            f"No run of the study in {name} holds its answers: it is unfinished, its kind asks no "
            "queries, or they were not kept. Read its summary.csv, or run it in a new --out-dir."
        )
    if lacking := runs.count([]):
        left_out.append(
            f"{lacking} of the {len(runs)} runs in {name} hold no answers. They may be unfinished, "
            "or have diverged: see its runs.csv."
        )
    return found


def _why_left_out(folder: Path) -> str | None:
    """Of a folder without a `run.json`. None if it has nothing of a result."""
    name = paths.portable(folder)
    if (folder / PROGRESS).exists():
        return f"{name} holds an unfinished run, and is left out. Run its command again."
    if any(folder.glob(f"[!.]*/{RUN}")) or any(folder.glob(f"[!.]*/{PROGRESS}")):
        return f"{name} holds further result folders, which are left out unless it is named."
    if stored(folder / PREDICTIONS).exists():
        return f"{name} has lost its {RUN}, and is left out."
    return None


def group_into_sections(results: Sequence[Result]) -> list[Section]:
    sections: list[Section] = []
    for result in results:
        if section := next((s for s in sections if s.accepts(result)), None):
            section.results.append(result)
        else:
            sections.append(Section(result.run["experiment"], "", [result]))
    sections.sort(key=lambda section: (section.kind.place, section.kind is not Kind.BENCHMARK))
    for place, section in enumerate(sections):
        earlier = sum(other.name == section.name for other in sections[:place])
        section.title = f"{section.name} ({earlier + 1})" if earlier else section.name
    return sections


def load(section: Section, labels: Labels) -> tuple[dict[str, list[Episode]], Frame]:
    """Its episodes and predictions, with those of the controls that its folders lack."""
    episodes = {c: group for result in section.results for c, group in result.episodes().items()}
    groups = merged_predictions(section.results, labels)
    for condition, group in episodes.items():
        _share_what_is_determined(groups, section, condition, group)
        _add_controls(groups, section, condition, group)
    return episodes, as_one_table(groups)


def merged_predictions(results: Sequence[Result], labels: Labels) -> dict[str, dict[str, Frame]]:
    """By the report's label, and by condition. What several folders hold counts once."""
    groups: dict[str, dict[str, Frame]] = {}
    for result in results:
        rows = finished_predictions(result)
        names = {label: labels.of(result, label) for label in rows["model"].unique()}
        named = rows.assign(model=rows["model"].map(names))
        for model, conditions in by_model_and_condition(named).items():
            groups.setdefault(model, {}).update(conditions)
    return groups


def as_one_table(groups: Mapping[str, Mapping[str, Frame]]) -> Frame:
    parts = [rows for own in groups.values() for rows in own.values()]
    return pandas.concat(parts, ignore_index=True) if parts else _as_table([])


def _share_what_is_determined(
    groups: dict[str, dict[str, Frame]],
    section: Section,
    condition: str,
    episodes: Sequence[Episode],
) -> None:
    """It is a fact about the queries, which a folder from older code may know less of."""
    holders = [own for own in groups.values() if condition in own]
    if not holders:
        return
    best = max((own[condition]["determined"] for own in holders), key=lambda flags: flags.count())
    if not best.count() and not section.task:
        best = pandas.Series(
            [flag for e in episodes for flag in COLOURS.determined(e)], dtype="boolean"
        )
    for own in holders:
        own[condition] = own[condition].assign(determined=best.array)


def _add_controls(
    groups: dict[str, dict[str, Frame]],
    section: Section,
    condition: str,
    episodes: Sequence[Episode],
) -> None:
    answered = next((own[condition] for own in groups.values() if condition in own), None)
    # A task's own controls are in its folders, and those of the colours would say nothing of it.
    if answered is None or section.task:
        return
    has_ideal = condition in groups.get("ideal_open", ()) or (
        section.experiment == VALIDATION and condition in groups.get("ideal", ())
    )
    # On another task, or with nothing to learn from, their 0% would say nothing.
    ideals = ["ideal_open"] if not has_ideal and any(e.grammar for e in episodes) else []
    for name in (*ideals, *SHORTCUTS) if any(episode.support for episode in episodes) else ():
        if condition not in groups.setdefault(name, {}):
            groups[name][condition] = _control_rows(name, section, condition, episodes, answered)


def _control_rows(
    name: str, section: Section, label: str, episodes: Sequence[Episode], answered: Frame
) -> Frame:
    """`answered` are another model's rows, which tell the determined queries."""
    verdicts: dict[str, list[bool | None]] = {episode.id: [] for episode in episodes}
    for episode, verdict in zip(answered["episode"], answered["determined"], strict=True):
        verdicts[episode].append(None if verdict is pandas.NA else bool(verdict))
    spec, cap = control(name), section.run["settings"][label]["decoder_cap"]
    condition = Condition(section.experiment, label)
    pieces = answer_rows(spec, condition, as_shown_to(spec, episodes), cap, verdicts)
    bar = tqdm(pieces, f"{name} on {label}", len(episodes), leave=False, disable=None)
    return _as_table(chain.from_iterable(bar))


def _as_table(rows: Iterable[Record]) -> Frame:
    return parse_predictions(format_csv(COLUMNS, rows), {})


# A section's answers, and those of them that count under the report's choice of queries.

MIXED = "determined where known"
QUERIES = {
    DETERMINED: "determined queries",
    ALL: "all queries",
    MIXED: "determined queries, or all where nothing tells which those are",
}


@dataclass(frozen=True)
class Answers:
    section: Section
    labels: Labels
    episodes: Mapping[str, Sequence[Episode]]
    rows: Frame

    @cached_property
    def changed(self) -> "Frame | None":
        is_of_changes = self.section.kind is Kind.CHANGES
        return consistency.consistency_rows(self.rows, self.episodes) if is_of_changes else None

    @cached_property
    def training(self) -> dict[str, dict[str, str]]:
        return trained_on(self.labels.models, self.section.run["settings"], self.episodes)

    @cached_property
    def summaries(self) -> list[Summary]:
        summaries = with_training(summarise(self.rows), self.training)
        if self.changed is None:
            return summaries
        return consistency.with_consistency(summaries, self.changed)

    @cached_property
    def scored(self) -> Frame:
        """Under a change, a query is `correct` only if it is so before and in every variant."""
        if self.changed is None:
            return self.rows
        once = consistency.once_per_query(self.changed)
        before = self.rows[self.rows["condition"] == consistency.UNCHANGED]
        parts = [before, once.rename(columns={"always_right": "correct"})]
        return pandas.concat(parts, join="inner", ignore_index=True)

    @cached_property
    def at_best(self) -> "Answers | None":
        """The same with every unread reply taken for right. None if all were read."""
        is_unread = self.rows["status"].isin(UNREAD)
        rows = self.rows.assign(correct=self.rows["correct"] | is_unread)
        return replace(self, rows=rows) if is_unread.any() else None

    def rows_of(self, model: str, condition: str) -> Frame:
        """Give a model's scored rows, with those of its seeds."""
        own = self.scored[self.scored["condition"] == condition]
        labels = [label for label in own["model"].unique() if model in (label, model_of(label))]
        return own[own["model"].isin(labels)]

    def judged_on(self, queries: str) -> str:
        """A key of `QUERIES`."""
        known = _is_known(self.scored)
        return ALL if queries == ALL or not known.any() else DETERMINED if known.all() else MIXED

    def places(self, condition: str) -> dict[str, int]:
        """The cells of a sweep give their episodes of one place the same grammar."""
        return {episode.id: place for place, episode in enumerate(self.episodes[condition])}


def counted(rows: Frame, queries: str) -> Frame:
    if queries == ALL:
        return rows
    return rows[rows["determined"].to_numpy(bool, na_value=False) | ~_is_known(rows)]


def _is_known(rows: Frame) -> "pandas.Series[bool]":
    """Whether anything tells which queries of that row's condition are determined."""
    return rows["determined"].notna().groupby(rows["condition"]).transform("any")
