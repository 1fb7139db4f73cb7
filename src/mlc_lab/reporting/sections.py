"""Result folders, merged under one label for each learner into a section for each experiment."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain, product
from pathlib import Path
from typing import Any

import pandas
from pandas.util import hash_pandas_object
from tqdm import tqdm

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import read_object
from mlc_lab.base.text import stored
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import CAPPED, UNREAD
from mlc_lab.core.task import VALIDATION, Condition
from mlc_lab.evaluation import consistency
from mlc_lab.evaluation.identity import (
    are_the_benchmarks,
    code_of,
    describe_code,
    is_users_code,
    trained_on,
    why_not_seeds,
    with_training,
)
from mlc_lab.evaluation.kinds import ALL, DETERMINED, Kind, as_numbers, task_of
from mlc_lab.evaluation.results import (
    EPISODES,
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
    SHUFFLED,
    answer_rows,
    as_shown_to,
    columns_for,
    control,
    control_behind,
    is_reference,
    parse_predictions,
)
from mlc_lab.evaluation.summaries import (
    Group,
    Marks,
    Summary,
    by_model_and_condition,
    groups_of,
    marks_of,
    model_of,
    summarise,
)
from mlc_lab.evaluation.tables import Frame, Record, format_csv, text_hash
from mlc_lab.tasks.colours.family import COLOURS

# Which models of different folders are one learner, and what the report calls each.


@dataclass(frozen=True, eq=False)
class _Entry:
    """One model of one folder. Its seeds stay together."""

    result: Result
    name: str
    is_control: bool
    labels: dict[str, str]
    """By their endings, such as `@1`; a model without seeds has the empty one."""

    def model(self, seed: str) -> Record:
        model: Record = self.result.run["models"][self.labels[seed]]
        return model

    def code(self, seed: str) -> dict[str, str]:
        return code_of(self.result.run, self.labels[seed])


class Labels:
    """One label for each different model, where folders use one label for several."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.models: dict[str, Record] = {}
        self.warnings: list[str] = []
        self._labels: dict[tuple[Result, str], str] = {}
        self._episodes: dict[str, dict[str, list[Episode]]] = {}
        self._answers, self._clash = cache(self._hashed_answers), cache(self._why_apart)
        self._learners: list[list[_Entry]] = []
        for entry in (entry for result in results for entry in _entries(result)):
            if fitting := self._fitting(entry):
                max(fitting, key=lambda learner: _tie(entry, learner)).append(entry)
            else:
                self._learners.append([entry])
        self._name_learners()
        for learner in self._learners:
            self._check_is_unambiguous(learner)
        self._warn_of_code(results)

    def of(self, result: Result, label: str) -> str:
        return self._labels[result, label]

    def in_table(self, result: Result, name: str) -> str:
        """Rename a row of a folder's table, which may be a mean over seeds, or no model at all."""
        if name in result.run["models"]:
            return self.of(result, name)
        seeds = [label for label in result.run["models"] if model_of(label) == name]
        return model_of(self.of(result, seeds[0])) if seeds else name

    def episodes_of(self, result: Result) -> dict[str, list[Episode]]:
        """Read a folder's episodes once for all that have the same, as a study's runs do."""
        if (key := text_hash(result.text(EPISODES))) not in self._episodes:
            self._episodes[key] = result.episodes()
        return self._episodes[key]

    def _hashed_answers(self, result: Result) -> dict[str, "pandas.Series[int]"]:
        """Give each label's answers under their questions, both as hashes."""
        rows, groups = finished_predictions(result), self.episodes_of(result).items()
        # An episode is known by its content, since its name may differ by folder.
        tasks = {f"{c} {e.id}": hash((c, e.task)) for c, group in groups for e in group}
        place, names = (rows["condition"] + " " + rows["episode"]).factorize()
        asked = rows[["input"]].assign(task=pandas.Index(names).map(tasks)[place])
        rows.index = pandas.Index(hash_pandas_object(asked, index=False))
        # A capped answer depends on the cap too.
        rows = rows.loc[rows["status"] != CAPPED, ["model", "status", "prediction"]]
        answers = hash_pandas_object(rows[["status", "prediction"]], index=False)
        by_label = answers.groupby(rows["model"].array)
        return {str(label): own[~own.index.duplicated()] for label, own in by_label}

    def _fitting(self, entry: _Entry) -> list[list[_Entry]]:
        return [
            learner
            for learner in self._learners
            if learner[0].name == entry.name and not any(self._clash(e, entry) for e in learner)
        ]

    def _why_apart(self, one: _Entry, other: _Entry) -> str | None:
        if ("" in one.labels) != ("" in other.labels):
            return "only one of them is given as seeds"
        for seed in one.labels.keys() & other.labels.keys():
            if one.model(seed)["identity"] != other.model(seed)["identity"]:
                return "they have other weights, code or settings"
            if self._answer_differently(one, other, seed):
                return "they give different answers to the same episodes"
        for a, b in product(one.labels, other.labels):
            if a not in other.labels and b not in one.labels:
                if reason := why_not_seeds(one.model(a), other.model(b)):
                    return f"their seeds {reason}"
                if one.code(a) != other.code(b) and _share_episodes(one.result, other.result):
                    return "different code of mlc-lab answered for their seeds"
        return None

    def _answer_differently(self, one: _Entry, other: _Entry, seed: str) -> bool:
        if one is other or one.result.run["experiment"] != other.result.run["experiment"]:
            return False
        ours, theirs = (self._answers(e.result).get(e.labels[seed]) for e in (one, other))
        if ours is None or theirs is None:
            return False
        ours, theirs = ours.align(theirs, join="inner")
        differ = not ours.equals(theirs)
        if differ and "object" in one.model(seed)["identity"]:
            raise UserError(
                f"{one.result.path} and {other.result.path} hold different answers under the label "
                f"{one.labels[seed]!r}. Label them apart, as in {{'wide': one, 'deep': other}}."
            )
        return differ

    def _check_is_unambiguous(self, learner: list[_Entry]) -> None:
        """A folder that fits two namesakes equally well could belong to either."""
        for entry in learner if learner[1:] else ():
            tie = _tie(entry, [e for e in learner if e is not entry])
            is_known = tie[0] and not any(is_users_code(entry.model(s)) for s in entry.labels)
            for rival in self._fitting(entry):
                if rival is not learner and _tie(entry, rival) >= tie and not is_known:
                    raise UserError(
                        f"Different learners are called {entry.name!r}, and that of "
                        f"{entry.result.path} fits both the one in {rival[0].result.path} and the "
                        f"one in {next(e for e in learner if e is not entry).result.path}. Report "
                        "them apart, or score one again under another label."
                    )

    def _name_learners(self) -> None:
        seeded = {learner[0].name for learner in self._learners if "" not in learner[0].labels}
        taken: dict[str, list[_Entry]] = {}
        # A label without a seed comes last, and must not pass for one more seed of its namesake.
        for learner in sorted(
            self._learners, key=lambda own: own[0].name in seeded and "" in own[0].labels
        ):
            first, name = learner[0], learner[0].name
            while name in taken or (is_reference(name) and not first.is_control):
                name += f" ({first.result.path.resolve().name})"
            for e, own in product(taken.get(first.name, ()), learner):
                if reason := self._clash(e, own):
                    there = f"{first.name} in {e.result.path.resolve().name}"
                    self.warnings.append(f"{name} is kept apart from {there}: {reason}.")
                    break
            taken[name] = learner
            for entry in learner:
                self._labels |= {(entry.result, own): name + s for s, own in entry.labels.items()}
        for entry in (entry for learner in self._learners for entry in learner):
            for seed, label in entry.labels.items():
                self.models.setdefault(self.of(entry.result, label), entry.model(seed))

    def _warn_of_code(self, results: Sequence[Result]) -> None:
        users: dict[str, dict[str, None]] = {}
        for result in results:
            for label in result.run["models"]:
                code = describe_code(code_of(result.run, label))
                users.setdefault(code, {})[self.of(result, label)] = None
        if len(users) > 1:
            parts = "; ".join(f"{code} for {', '.join(own)}" for code, own in users.items())
            self.warnings.append(f"Different code computed these answers: {parts}.")


def _entries(result: Result) -> Iterator[_Entry]:
    seeds: dict[str, dict[str, str]] = {}
    for label, model in result.run["models"].items():
        if (name := control_behind(model)) and is_reference(name):
            yield _Entry(result, name, True, {"": label})
        else:
            name = model_of(label) + (
                ", shuffled support" if model["identity"].get(SHUFFLED) else ""
            )
            seeds.setdefault(name, {})[label.removeprefix(model_of(label))] = label
    yield from (_Entry(result, name, False, labels) for name, labels in seeds.items())


def _tie(entry: _Entry, learner: Sequence[_Entry]) -> tuple[bool, bool]:
    """Whether it shares a model with that learner, and whether the same code ran the two."""
    shared = [(e, seed) for e in learner for seed in e.labels.keys() & entry.labels.keys()]
    return bool(shared), any(e.code(seed) == entry.code(seed) for e, seed in shared)


def _share_episodes(one: Result, other: Result) -> bool:
    ours, theirs = ({s["data_sha256"] for s in r.run["settings"].values()} for r in (one, other))
    return not ours.isdisjoint(theirs)


# Result folders, merged into one section for each set of episodes, with its answers.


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
        """Give the values of a sweep's cells, if they are numbers."""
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
    """Open the results of a study's run: one folder, or one for each experiment of the suite."""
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
    """Say why a folder without a `run.json` is left out, unless it has nothing of a result."""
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
    """Read a section's episodes and predictions, and add those of the controls that it lacks."""
    episodes = {c: own for r in section.results for c, own in labels.episodes_of(r).items()}
    groups = merged_predictions(section.results, labels)
    for condition, group in episodes.items():
        _share_what_is_determined(groups, section, condition, group)
        _add_controls(groups, section, condition, group)
    return episodes, as_one_table(groups)


def merged_predictions(results: Sequence[Result], labels: Labels) -> dict[str, dict[str, Frame]]:
    """Group predictions by the report's label and by condition. A repeated group counts once."""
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
    return (
        pandas.concat(parts, ignore_index=True)
        if parts
        else parse_predictions(format_csv(COLUMNS, ()), {})
    )


def _share_what_is_determined(
    groups: dict[str, dict[str, Frame]],
    section: Section,
    condition: str,
    episodes: Sequence[Episode],
) -> None:
    """Give all models the fullest `determined` column, as older code may have known less."""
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
    return parse_predictions(format_csv(columns_for(episodes), chain.from_iterable(bar)), {})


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
        """Give the rows to judge. Under a change, `correct` means in every variant too."""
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

    def marks(self, queries: str, only: str = "") -> dict[Group, Marks]:
        """Count the scored rows that count under these queries, and have the tag `only`."""
        if (queries, only) not in self._marks:
            rows = self.scored
            counts = (rows[only] == 1) if only else is_counted(rows, queries)
            found = marks_of(rows, groups_of(rows, pool_seeds=True), only=counts)
            # A seed that is alone here may have others in another section.
            self._marks[queries, only] = {
                (model_of(m), c): o for (m, c), o in found.items()
            } | found
        return self._marks[queries, only]

    @cached_property
    def _marks(self) -> dict[tuple[str, str], dict[Group, Marks]]:
        return {}

    def judged_on(self, queries: str) -> str:
        """A key of `QUERIES`."""
        known = _is_known(self.scored)
        return ALL if queries == ALL or not known.any() else DETERMINED if known.all() else MIXED

    def places(self, condition: str) -> dict[str, int]:
        """The cells of a sweep give their episodes of one place the same grammar."""
        return {episode.id: place for place, episode in enumerate(self.episodes[condition])}


def is_counted(rows: Frame, queries: str) -> "pandas.Series[bool]":
    is_determined = rows["determined"].fillna(False).astype(bool)
    return is_determined | ~_is_known(rows) | (queries == ALL)


def counted(rows: Frame, queries: str) -> Frame:
    return rows if queries == ALL else rows[is_counted(rows, queries)]


def _is_known(rows: Frame) -> "pandas.Series[bool]":
    """Whether anything tells which queries of that row's condition are determined."""
    return rows["determined"].notna().groupby(rows["condition"]).transform("any")
