"""The profile: each learner's score on a few abilities, its edge in each sweep, and a sentence."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from statistics import fmean
from typing import Any, NamedTuple

from mlc_lab.base.errors import UserError
from mlc_lab.core.conditions import BATTERY, IN_RANGE, NO, PARTLY, UNKNOWN, YES
from mlc_lab.evaluation import abilities, consistency
from mlc_lab.evaluation.abilities import BENCHMARK, DEPTH, LENGTH, UNDER_CHANGES, Ability
from mlc_lab.evaluation.episode_scores import Marks, Score, model_of
from mlc_lab.evaluation.intervals import accuracy_interval
from mlc_lab.evaluation.kinds import QUICK, Kind
from mlc_lab.evaluation.model_spec import IDEALS, is_shortcut
from mlc_lab.evaluation.tables import Frame
from mlc_lab.report.answers import MIXED, counted
from mlc_lab.report.chapters import Chapter
from mlc_lab.report.hierarchy import Outcome
from mlc_lab.report.verdicts import judge
from mlc_lab.tasks.colours.coverage import is_same_design
from mlc_lab.tasks.colours.designs.design import design_of
from mlc_lab.tasks.colours.family import COLOURS

NOT_TESTED = "not tested"


class _Part(NamedTuple):
    """One learner in one condition."""

    chapter: Chapter
    condition: str
    outcome: Outcome


class Standing(NamedTuple):
    """One learner on one ability."""

    model: str
    ability: str
    score: Score | None
    verdict: str
    conditions: int
    of_conditions: int
    judged_on: str = ""
    trained_on: str | None = None
    note: str = ""
    """How it departs from the standard list."""
    weakest: _Part | None = None


class Edge(NamedTuple):
    model: str
    sweep: str
    edge: str | None
    """The last cell that holds before any fails, from the start of the training range."""
    fails_from: str | None
    first_cell: str
    judged_on: str


@dataclass(frozen=True)
class Profile:
    task: str
    name: str
    """Safe as a file name."""
    abilities: Sequence[Ability]
    learners: Sequence[str]
    standings: Mapping[str, Sequence[Standing]]
    """For each learner and control, in the order of the abilities."""
    edges: Sequence[Edge]
    is_quick: bool
    judged_on: str
    help: Mapping[str, Sequence[str]]
    """What each learner had beyond inputs and outputs."""

    @property
    def ideal(self) -> list[Standing | None]:
        return self._best([model for model in IDEALS[::-1] if model in self.standings])

    @property
    def shortcut(self) -> list[Standing | None]:
        return self._best(list(filter(is_shortcut, self.standings)))

    @property
    def sentences(self) -> dict[str, str]:
        return {model: _sentence(model, self.standings[model]) for model in self.learners}

    @property
    def ranking(self) -> str:
        columns = zip(*(self.standings[model] for model in self.learners), strict=True)
        shared = [
            [own.score.value for own in column if own.score]
            for column in columns
            if all(own.score and not own.note for own in column)
        ]
        if len(self.learners) < 2 or len(shared) < 2:
            return ""
        means = zip(self.learners, map(fmean, zip(*shared, strict=True)), strict=True)
        order = [f"{model} ({mean:.1%})" for model, mean in sorted(means, key=lambda m: -m[1])]
        return (
            f"By the mean of the {len(shared)} abilities that all were tested on in full, the "
            f"order is {', '.join(order)}. It is no test of a difference."
        )

    def _best(self, models: Sequence[str]) -> list[Standing | None]:
        columns = (
            [self.standings[m][place] for m in models] for place in range(len(self.abilities))
        )
        return [
            max(
                (own for own in column if own.score),
                key=lambda own: (own.conditions, own.score and own.score.value),
                default=None,
            )
            for column in columns
        ]


def profile_of(
    chapters: Sequence[Chapter], name: str, learners: Sequence[str], queries: str, threshold: float
) -> Profile:
    """From the chapters of one task."""
    task = chapters[0].section.task
    listed = list(_abilities_of_task(chapters)) if task else abilities.ABILITIES
    models = dict.fromkeys(m for c in chapters for test in c.tests for m in test.outcomes)
    own = [model for model in learners if model in models]
    standings = {m: [_standing(m, a, chapters, queries, threshold) for a in listed] for m in models}
    bases = {s.judged_on for group in standings.values() for s in group if s.score}
    bases = bases or {chapter.judged_on for chapter in chapters}
    return Profile(
        task["name"] if task else COLOURS.name,
        name,
        listed,
        own,
        standings,
        [edge for chapter in chapters for model in own if (edge := _edge(chapter, model))],
        any(chapter.section.run.get("design", {}).get(QUICK) for chapter in chapters),
        bases.pop() if len(bases) == 1 else MIXED,
        {model: _help_given(model, chapters[0].answers.labels.models) for model in own},
    )


def _abilities_of_task(chapters: Sequence[Chapter]) -> Iterator[Ability]:
    yield BENCHMARK
    found = defaultdict[str, dict[str, None]](dict)
    for chapter in chapters:
        labels = [test.condition for test in chapter.tests]
        if chapter.section.kind is Kind.PROBES:
            found[BATTERY] |= dict.fromkeys(labels)
        elif (values := chapter.section.values) and (ends := chapter.section.training_range):
            beyond = [label for label in labels if not ends[0] <= values[label] <= ends[1]]
            found[chapter.section.experiment] |= dict.fromkeys(beyond)
    for experiment, cells in found.items():
        if experiment == BATTERY:
            yield Ability("Probes", "The task's probes", {BATTERY: [*cells]})
        elif cells:
            about = "The cells of that sweep outside the task's training range"
            yield Ability(f"New {experiment}", about, {experiment: [*cells]})


def _standing(
    model: str, ability: Ability, chapters: Sequence[Chapter], queries: str, threshold: float
) -> Standing:
    wanted = [(e, label) for e, labels in ability.conditions.items() for label in labels]
    parts = [part for key in wanted if (part := _part(model, *key, chapters))]
    if not parts:
        return Standing(model, ability.name, None, NOT_TESTED, 0, len(wanted))
    notes = []
    if ability is UNDER_CHANGES:
        chapter = parts[0].chapter
        parts = [part for part in parts if part.chapter is chapter]
        rows = [(chapter, consistency.UNCHANGED, _under_every_change(chapter, model, queries))]
        if (variants := chapter.section.run["design"]["variants"]) != abilities.VARIANTS:
            notes.append(f"variants: {variants}, not {abilities.VARIANTS}")
    else:
        rows = [
            (p.chapter, p.condition, _rows_of(p.chapter, p.condition, model, queries))
            for p in parts
        ]
    if len(parts) < len(wanted):
        notes.append(f"only {len(parts)} of its {len(wanted)} conditions")
    score = _mean([(chapter.answers.places(label), own) for chapter, label, own in rows])
    bases = {part.outcome.judged_on for part in parts}
    return Standing(
        *(model, ability.name, score, judge(score, threshold).word, len(parts), len(wanted)),
        bases.pop() if len(bases) == 1 else MIXED,
        _training_of([part.outcome.trained_on for part in parts]),
        "; ".join(notes),
        min(parts, key=lambda part: part.outcome.shown.value),
    )


def _part(model: str, experiment: str, label: str, chapters: Sequence[Chapter]) -> _Part | None:
    for chapter in (c for c in chapters if c.section.experiment == experiment):
        for test in (test for test in chapter.tests if test.condition == label):
            outcome = test.outcomes.get(model)
            if outcome and outcome.score and is_standard(chapter, label):
                return _Part(chapter, label, outcome)
    return None


def is_standard(chapter: Chapter, label: str) -> bool:
    """A built-in name with other parameters is another test."""
    section = chapter.section
    if section.kind in (Kind.BENCHMARK, Kind.CHANGES):
        return True
    if section.kind not in (Kind.PROBES, Kind.SWEEP):
        return False
    built_in = None if section.task else _built_in(section.experiment).get(label)
    return bool(
        section.task or (built_in and is_same_design(built_in, section.run["settings"][label]))
    )


@cache
def _built_in(experiment: str) -> dict[str, dict[str, Any]]:
    with suppress(UserError):
        conditions = (
            COLOURS.probe_conditions(COLOURS.probe_names)
            if experiment == BATTERY
            else COLOURS.sweep_cells(experiment).conditions
        )
        return {condition.label: design_of(condition).record() for condition in conditions}
    return {}


def _rows_of(chapter: Chapter, condition: str, model: str, queries: str) -> Frame:
    return counted(chapter.rows_of(model, condition), queries)


def _under_every_change(chapter: Chapter, model: str, queries: str) -> Frame:
    """A mean over the changes would give 86% to a learner that no renaming leaves right."""
    before, scored = (
        _rows_of(chapter, consistency.UNCHANGED, model, queries),
        chapter.answers.scored,
    )
    keys = ["model", "episode", "input"]
    failed = before.set_index(keys).index.isin(scored[~scored["correct"]].set_index(keys).index)
    return before.assign(correct=~failed)


def _mean(conditions: Sequence[tuple[Mapping[str, int], Frame]]) -> Score | None:
    """Each condition weighs the same. Episodes of one place may share a grammar, so form a unit."""
    right, asked = defaultdict[int, float](float), defaultdict[int, float](float)
    strays, count = defaultdict[str, list[float]](list), 0
    for places, rows in conditions:
        marks = Marks.of(rows)
        total = sum(marks.asked.values())
        count += total
        for episode, own in marks.asked.items():
            right[places[episode]] += marks.right[episode] / total
            asked[places[episode]] += own / total
        for label, accuracy in zip(rows["model"].unique(), marks.seeds, strict=False):
            strays[label].append(accuracy - fmean(marks.seeds))
    if len(conditions) == 1:
        return marks.score()
    units, seeds = sorted(asked), list(map(fmean, strays.values()))
    ends = accuracy_interval([right[u] for u in units], [asked[u] for u in units], seeds)
    value = round(sum(right.values()) / len(conditions), 12)
    return Score(len(units), count, value, round(ends[0], 4), round(ends[1], 4))


def _training_of(marks: Sequence[str | None]) -> str | None:
    found = set(marks)
    if len(found) == 1:
        return marks[0]
    if found <= {YES, IN_RANGE}:
        return IN_RANGE
    return UNKNOWN if found <= {NO, UNKNOWN, None} else PARTLY


def _edge(chapter: Chapter, model: str) -> Edge | None:
    values, ends = chapter.section.values, chapter.section.training_range
    outcomes = {t.condition: t.outcomes[model] for t in chapter.tests if model in t.outcomes}
    if not values:
        return None
    cells = sorted(
        (c for c in outcomes if not ends or values[c] >= ends[0]), key=values.__getitem__
    )
    if not cells:
        return None
    failed = next((cell for cell in cells if outcomes[cell].verdict.word == "fails"), None)
    before = takewhile(lambda cell: cell != failed, cells)
    held = [cell for cell in before if outcomes[cell].verdict.word == "holds"]
    edge = held[-1] if held else None
    return Edge(model, chapter.section.title, edge, failed, cells[0], chapter.judged_on)


def _sentence(model: str, standings: Sequence[Standing]) -> str:
    failed = {own.ability for own in standings if own.verdict == "fails"}

    def named(own: Standing) -> str:
        name = "the " * (own.ability == BENCHMARK.name) + own.ability[0].lower() + own.ability[1:]
        remarks = [f"{own.score.value:.0%}"] if own.score else []
        if own.ability == DEPTH.name and {LENGTH.name, DEPTH.name} <= failed:
            remarks.append("which length alone may explain")
        remarks += [own.note] * bool(own.note)
        return f"{name} ({', '.join(remarks)})" if remarks else name

    verbs = {
        "fails": "fails",
        "holds": "holds",
        "unclear": "is unclear",
        NOT_TESTED: "was not tested",
    }
    clauses = [
        f"{verb} on {_listed(names)}"
        for word, verb in verbs.items()
        if (names := [named(own) for own in standings if own.verdict == word])
    ]
    if BENCHMARK.name in failed and len(failed) > 1:
        clauses[0] += ", though a learner that fails the benchmark says little by failing the rest"
    return f"{model} {'; it '.join(clauses)}."


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0]


def _help_given(model: str, models: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """In a word or two each. Its caveats say more."""
    short = {
        "hand-initialised heads": "hand-initialised heads",
        "planted heads": "hand-initialised heads",  # As older result folders have it.
        "learned from the parse": "taught the parse",
        "free steps": "free steps",
        "readings": "search at test time",
    }
    own = (record for label, record in models.items() if model in (label, model_of(label)))
    caveats = " ".join(caveat for record in own for caveat in record.get("caveats", ()))
    return [*dict.fromkeys(name for phrase, name in short.items() if phrase in caveats)]
