"""The profile: each learner's score on a few abilities, its edge in each sweep, and a sentence."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple, TypeAlias

import numpy as np
from matplotlib.figure import Figure

from mlc_lab.core.task import (
    BATTERY,
    CONSISTENCY,
    IN_DISTRIBUTION,
    IN_RANGE,
    NO,
    PARTLY,
    STANDARD_TESTS,
    UNKNOWN,
    VALIDATION,
    YES,
)
from mlc_lab.evaluation.consistency import UNCHANGED
from mlc_lab.evaluation.identity import queries_of_the_benchmark
from mlc_lab.evaluation.intervals import Sums, estimates
from mlc_lab.evaluation.kinds import (
    ABILITIES,
    ALL,
    BENCHMARK,
    DEPTH,
    LENGTH,
    OF_A_SPLIT,
    PROFILE_VARIANTS,
    QUICK,
    UNDER_CHANGES,
    VERSION,
    Ability,
    Kind,
    as_numbers,
    is_of_split,
)
from mlc_lab.evaluation.scoring import IDEALS, is_shortcut
from mlc_lab.evaluation.summaries import Marks, Score, marks_of
from mlc_lab.reporting.chapters import Chapter, JudgedScore, Verdict, help_given, is_standard, judge
from mlc_lab.reporting.figures import Scores, by_condition
from mlc_lab.reporting.plots import Point
from mlc_lab.reporting.sections import MIXED, QUERIES, Answers, is_counted
from mlc_lab.reporting.tables import Table, with_interval
from mlc_lab.tasks.colours.family import COLOURS

NOT_TESTED = "not tested"
ORDER_IS = "By the mean of the abilities that all were tested on in full, the order is"
_IN_A_SENTENCE = {BENCHMARK.name: "the benchmark", "In distribution": "pairs like its training"}
_Placed: TypeAlias = Sequence[tuple[Mapping[str, int], Marks]]
"""For each condition, the places of its episodes, and one learner's marks there."""


class _Part(NamedTuple):
    """One learner in one condition."""

    chapter: Chapter
    condition: str
    outcome: JudgedScore

    def answers(self, at_best: bool) -> Answers:
        own = self.chapter.answers
        return (own.at_best or own) if at_best else own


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
    control: Score | None = None
    """Its score on the ability's control, if that was run."""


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
    other_verdicts: Mapping[str, set[str]]
    """Each learner's on the single tests beyond the benchmark, also those of no ability."""
    about_trees: str = ""
    """Where a fixed split's trees come from."""

    @property
    def ideal(self) -> list[Standing | None]:
        return self._best([model for model in IDEALS[::-1] if model in self.standings])

    @property
    def shortcut(self) -> list[Standing | None]:
        return self._best(list(filter(is_shortcut, self.standings)))

    @property
    def like_training(self) -> str:
        """Name the first ability, which is on items like training's. A split's benchmark is not."""
        return _IN_A_SENTENCE[self.abilities[0].name]

    @property
    def lacks_a_control(self) -> bool:
        pairs = (zip(self.abilities, self.standings[m], strict=True) for m in self.learners)
        return any(a.control and own.score and not own.control for p in pairs for a, own in p)

    @property
    def sentences(self) -> dict[str, str]:
        return {m: _sentence(m, self.standings[m], self.like_training) for m in self.learners}

    @property
    def order(self) -> list[tuple[str, float]]:
        """Rank the learners by their mean on the abilities that all were tested on in full."""
        columns = zip(*(self.standings[model] for model in self.learners), strict=True)
        shared = [
            [own.score.value for own in column if own.score]
            for column in columns
            if all(own.score and not own.note for own in column)
        ]
        if len(self.learners) < 2 or len(shared) < 2:
            return []
        means = zip(self.learners, map(fmean, zip(*shared, strict=True)), strict=True)
        return sorted(means, key=lambda mean: -mean[1])

    @property
    def about_order(self) -> str:
        said = "which is no test of a difference."
        if len({(*own,) for own in self.help.values()}) > 1:
            said += " The learners had unequal help, so it does not rank their architectures."
        return said

    @property
    def ranking(self) -> str:
        order = ", ".join(f"{model} ({mean:.1%})" for model, mean in self.order)
        return order and f"{ORDER_IS} {order}, {self.about_order}"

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
    """Make the profile from the chapters of one task."""
    task = chapters[0].section.task
    listed: Sequence[Ability] = ABILITIES
    if task:
        is_split = is_of_split(chapters[0].section.run)
        listed = [*(_abilities_of_split if is_split else _abilities_of_task)(chapters)]
    models = dict.fromkeys(m for c in chapters for test in c.tests for m in test.outcomes)
    own = [model for model in learners if model in models]
    tested = {m: [(a, _parts_of(m, a, chapters)) for a in listed] for m in models}
    # All at once is far faster, and each standing then finds its interval remembered.
    means = (
        (m, a, parts) for m in models for a, parts in tested[m] if a.name != UNDER_CHANGES.name
    )
    estimates([_pooled(_marks(m, parts, queries, a.only)) for m, a, parts in means if parts[1:]])
    standings = {
        m: [_standing(m, *own, chapters, queries, threshold) for own in tested[m]] for m in models
    }
    bases = {s.judged_on for group in standings.values() for s in group if s.score}
    bases = bases or {chapter.judged_on for chapter in chapters}
    beyond = [t.outcomes for c in chapters if c.section.kind is not Kind.BENCHMARK for t in c.tests]
    return Profile(
        task["name"] if task else COLOURS.name,
        name,
        listed,
        own,
        standings,
        [edge for chapter in chapters for model in own if (edge := _edge(chapter, model))],
        _is_quick(chapters),
        bases.pop() if len(bases) == 1 else MIXED,
        {model: help_given(model, chapters[0].answers.labels.models) for model in own},
        {model: {test[model].verdict.word for test in beyond if model in test} for model in own},
        _about_trees(chapters),
    )


def _about_trees(chapters: Sequence[Chapter]) -> str:
    designs = (chapter.section.run["design"] for chapter in chapters)
    for source in (design["trees"] for design in designs if "trees" in design):
        if source:
            return f"Trees come from {source}. Items that share a template are one unit."
        return "An induced grammar does not fit these pairs, so runs of two words tell what is new."
    return ""


def _abilities_of_split(chapters: Sequence[Chapter]) -> Iterator[Ability]:
    """Only some splits have parts that can be asked alone, so a lacking change is no gap."""
    ran = {c for own in chapters if own.section.kind is Kind.CHANGES for c in own.answers.episodes}
    *others, changes = OF_A_SPLIT
    labels = [label for label in changes.conditions[CONSISTENCY] if label in ran]
    yield from (*others, changes._replace(conditions={CONSISTENCY: labels}) if labels else changes)


def _abilities_of_task(chapters: Sequence[Chapter]) -> Iterator[Ability]:
    yield BENCHMARK
    runs = [chapter.section.run for chapter in chapters]
    ranges = {
        name: ends
        for run in runs
        for settings in run["settings"].values()
        for name, ends in settings.get("training_ranges", {}).items()
    }
    declared = [run["design"][STANDARD_TESTS] for run in runs if STANDARD_TESTS in run["design"]]
    # Folders before release 1.2 list only the tests that they ran.
    ran = [{run["experiment"]: run["settings"]} for run in runs]
    found = defaultdict[str, dict[str, None]](dict)
    for tests in declared or ran:
        for experiment, labels in tests.items():
            found[experiment] |= dict.fromkeys(labels)
    for experiment, cells in found.items():
        if experiment == BATTERY:
            yield Ability("Probes", "The task's probes", {BATTERY: [*cells]})
        elif (values := as_numbers([*cells])) and (ends := ranges.get(experiment)):
            beyond = [cell for cell in cells if not ends[0] <= values[cell] <= ends[1]]
            if beyond:
                about = "The cells of that sweep outside the task's training range"
                yield Ability(f"New {experiment}", about, {experiment: beyond})


def _parts_of(model: str, ability: Ability, chapters: Sequence[Chapter]) -> list[_Part]:
    wanted = ((e, label) for e, labels in ability.conditions.items() for label in labels)
    parts = (part for key in wanted if (part := _part(model, *key, chapters)))
    return [p for p in parts if not ability.only or p.chapter.answers.rows[ability.only].any()]


def _standing(
    model: str,
    ability: Ability,
    parts: Sequence[_Part],
    chapters: Sequence[Chapter],
    queries: str,
    threshold: float,
) -> Standing:
    wanted = sum(map(len, ability.conditions.values()))
    if not parts:
        return Standing(model, ability.name, None, NOT_TESTED, 0, wanted)
    if is_of_changes := ability.name == UNDER_CHANGES.name:
        # Every change must be of the same episodes, so all come from one chapter.
        parts = _parts_of(model, ability, [parts[0].chapter])
    notes = [*_departures(ability, parts, chapters)]
    if len(parts) < wanted:
        notes.append(f"only {len(parts)} of its {wanted} conditions")

    def mean(at_best: bool) -> Score | None:
        if is_of_changes:
            return _under_every_change(parts[0].answers(at_best), model, queries).score()
        return _mean(_marks(model, parts, queries, ability.only, at_best))

    has_unread = any(part.chapter.answers.at_best for part in parts)
    score, best = mean(at_best=False), mean(at_best=True) if has_unread else None
    verdict = judge(score, threshold, best)
    control = _control(model, ability, parts, chapters, queries)
    if verdict.word == "fails" and score and control:
        is_below = score.high < control.low
        verdict = judge(score, control.low, best) if is_below else Verdict("unclear")
    if verdict.why and judge(score, threshold).word == "fails":
        notes.append(verdict.why)  # Unread replies keep it from failing.
    bases = {part.outcome.judged_on for part in parts}
    return Standing(
        *(model, ability.name, score, verdict.word, len(parts), wanted),
        bases.pop() if len(bases) == 1 else MIXED,
        _training_of([part.outcome.trained_on for part in parts]),
        "; ".join(notes),
        min(parts, key=lambda part: part.outcome.shown.value),
        control,
    )


def _departures(
    ability: Ability, parts: Sequence[_Part], chapters: Sequence[Chapter]
) -> Iterator[str]:
    """Say how the runs behind a score differ from the standard ones."""
    chapter, condition, outcome = parts[0]
    settings = chapter.section.run["settings"][condition]
    if VALIDATION in ability.conditions and settings.get("items", 0) > settings["episodes"]:
        yield f"on {settings['episodes']:,} of the {settings['items']:,} test items"
    elif (asked := sum(map(_size, parts))) < (most := _most_queries(parts, chapters)):
        yield f"on {asked:,} of {most:,} queries"
    if ability.name == UNDER_CHANGES.name:
        if (variants := chapter.section.run["design"]["variants"]) != PROFILE_VARIANTS:
            yield f"variants: {variants}, not {PROFILE_VARIANTS}"
        seeds = chapter.answers.marks(ALL)[outcome.model, UNCHANGED].labels
        if any(part.outcome.seeds < len(seeds) for part in parts):
            yield "not every seed ran every change"


def _most_queries(parts: Sequence[_Part], chapters: Sequence[Chapter]) -> int:
    """Count the queries of the whole benchmark, or else of these tests' largest runs here."""
    first = parts[0].chapter.section
    if first.kind is Kind.BENCHMARK and not first.task and not _is_quick(chapters):
        return queries_of_the_benchmark()
    others = (_parts(part.chapter.section.experiment, part.condition, chapters) for part in parts)
    return sum(max(map(_size, own)) for own in others)


def _is_quick(chapters: Sequence[Chapter]) -> bool:
    return any(chapter.section.run.get("design", {}).get(QUICK) for chapter in chapters)


def _control(
    model: str, ability: Ability, parts: Sequence[_Part], chapters: Sequence[Chapter], queries: str
) -> Score | None:
    """Score the controls of just those conditions that the ability's own score is on."""
    wanted = [(experiment, part.condition) for experiment in ability.control for part in parts]
    twins = [twin for key in wanted if (twin := _part(model, *key, chapters))]
    if not twins or len(twins) < len(wanted):
        return None
    return _mean(_marks(model, twins, queries))


def _part(model: str, experiment: str, label: str, chapters: Sequence[Chapter]) -> _Part | None:
    """Find the standard test. Of several, take the largest, whatever the folders' order."""
    return max(_parts(experiment, label, chapters, model), key=_size, default=None)


def _parts(
    experiment: str, label: str, chapters: Sequence[Chapter], model: str | None = None
) -> Iterator[_Part]:
    """Give the runs of a standard test, by one model or by all."""
    return (
        _Part(chapter, label, outcome)
        for chapter in chapters
        if chapter.section.experiment == experiment
        for test in chapter.tests
        if test.condition == label and is_standard(chapter, label)
        for outcome in test.outcomes.values()
        if model in (None, outcome.model) and outcome.score and not _may_have_seen(chapter, outcome)
    )


def _size(part: _Part) -> int:
    return part.outcome.overall.queries


def _may_have_seen(chapter: Chapter, outcome: JudgedScore) -> bool:
    """Only a network that we trained is known to have left out the held-out training pairs."""
    settings = chapter.section.run["settings"].get(IN_DISTRIBUTION, {})
    is_held_out = settings.get("parameters", {}).get(IN_DISTRIBUTION) == "held out"
    return is_held_out and outcome.trained_on != YES


def _under_every_change(answers: Answers, model: str, queries: str) -> Marks:
    """A mean over the changes would give 86% to a learner that no renaming leaves right."""
    rows, keys = answers.scored, ["model", "episode", "input"]
    rows = rows[rows["model"].isin(answers.marks(ALL)[model, UNCHANGED].labels)]
    rows = rows.assign(correct=rows.groupby(keys)["correct"].transform("all"))
    before = np.flatnonzero((rows["condition"] == UNCHANGED) & is_counted(rows, queries))
    return marks_of(rows, {model: before})[model]


def _marks(
    model: str, parts: Sequence[_Part], queries: str, only: str = "", at_best: bool = False
) -> _Placed:
    tested = ((part.answers(at_best), part.condition) for part in parts)
    return [(own.places(label), own.marks(queries, only)[model, label]) for own, label in tested]


def _mean(conditions: _Placed) -> Score | None:
    if len(conditions) == 1:
        return conditions[0][1].score()
    ((low, high, _),) = estimates([pooled := _pooled(conditions)])
    count = sum(sum(marks.asked.values()) for _, marks in conditions)
    value = round(sum(pooled.sums) / len(conditions), 12)
    return Score(len(pooled.asked), count, value, round(low, 4), round(high, 4))


def _pooled(conditions: _Placed) -> Sums:
    """Each condition weighs the same. Episodes of one place may share a grammar, so form a unit."""
    right, asked = defaultdict[int, float](float), defaultdict[int, float](float)
    strays = defaultdict[str, list[float]](list)
    for places, marks in conditions:
        total = sum(marks.asked.values())
        for episode, own in marks.asked.items():
            right[places[episode]] += marks.right[episode] / total
            asked[places[episode]] += own / total
        for label, accuracy in zip(marks.labels, marks.seeds, strict=False):
            strays[label].append(accuracy - fmean(marks.seeds))
    units, seeds = sorted(asked), (*map(fmean, strays.values()),)
    return Sums((*map(right.__getitem__, units),), (*map(asked.__getitem__, units),), (seeds,))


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


def _sentence(model: str, standings: Sequence[Standing], first: str) -> str:
    failed = {own.ability for own in standings if own.verdict == "fails"}

    def named(own: Standing) -> str:
        name = _IN_A_SENTENCE.get(own.ability, own.ability[0].lower() + own.ability[1:])
        remarks = [f"{own.score.value:.0%}"] if own.score else []
        if own.control:
            remarks.append(f"against {own.control.value:.0%} on shallow queries as long")
        elif own.ability == DEPTH.name and {LENGTH.name, DEPTH.name} <= failed:
            remarks.append("which length alone may explain")
        remarks += [own.note] if own.note else []
        return f"{name} ({', '.join(remarks)})" if remarks else name

    verbs = {"unclear": "is unclear", NOT_TESTED: "was not tested"}
    clauses = [
        f"{verbs.get(word, word)} on {_listed(names)}"
        for word in ("fails", "holds", *verbs)
        if (names := [named(own) for own in standings if own.verdict == word])
    ]
    if standings[0].ability in failed and len(failed) > 1:
        clauses[0] += f", though a learner that fails {first} says little by failing the rest"
    return f"{model} {'; it '.join(clauses)}."


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0]


# The profile as rows, tables and a figure.

PROFILE_COLUMNS = (
    *("model", "ability", "accuracy", "ci_low", "ci_high", "verdict", "judged_on", "trained_on"),
    *("conditions", "of_conditions", "queries", "note", "task", "version", "quick"),
    *("control", "control_ci_low", "control_ci_high"),
)
_SIGNS: dict[str | None, str] = {YES: "*", IN_RANGE: "*", PARTLY: "+"}
_ABOUT_SIGNS = "*: trained on such items; +: on some; !: not the standard conditions."
_CONTROL_ROW = "Its shallow control"


def profile_rows(profiles: Sequence[Profile]) -> list[dict[str, object]]:
    def row(profile: Profile, own: Standing) -> dict[str, object]:
        _, queries, accuracy, low, high = own.score or (None,) * 5
        cells = own._asdict() | {"accuracy": accuracy, "ci_low": low, "ci_high": high}
        cells |= {"queries": queries, "task": profile.task, "quick": int(profile.is_quick)}
        cells |= zip(
            PROFILE_COLUMNS[-3:], own.control[2:] if own.control else (None,) * 3, strict=True
        )
        cells["version"] = VERSION if profile.task == COLOURS.name else None
        return {column: cells[column] for column in PROFILE_COLUMNS}

    return [row(p, own) for p in profiles for group in p.standings.values() for own in group]


def title_of(profile: Profile) -> str:
    which = f", version {VERSION}" if profile.task == COLOURS.name else f" on {profile.task}"
    return ("Quick profile" if profile.is_quick else "Profile") + which


def signs_of(standing: Standing) -> str:
    return _SIGNS.get(standing.trained_on, "") + ("!" if standing.note else "")


def note_below(profile: Profile) -> str:
    lines = [
        f"On {QUERIES[profile.judged_on]}, with 95% intervals.",
        _ABOUT_SIGNS,
        *(f"{model}: {', '.join(given)}." for model, given in profile.help.items() if given),
    ]
    return "\n".join(filter(None, [*lines, profile.about_trees]))


def profile_table(profile: Profile) -> Table:
    def cell(own: Standing | None) -> str:
        if not own or not own.score:
            return NOT_TESTED
        return with_interval(*own.score[2:]) + signs_of(own)

    columns: list[tuple[str, Sequence[Standing | None]]]
    columns = [(model, profile.standings[model]) for model in profile.learners]
    controls = ("ideal", profile.ideal), ("best shortcut", profile.shortcut)
    columns += [(name, own) for name, own in controls if any(own)]
    header = [title_of(profile), *(name for name, _ in columns)]
    rows = []
    for place, ability in enumerate(profile.abilities):
        row = [own[place] for _, own in columns]
        rows.append([ability.name, *map(cell, row)])
        if ability.control and any(own and own.score for own in row):
            twins = (own and own._replace(score=own.control, trained_on=None) for own in row)
            rows.append([_CONTROL_ROW, *map(cell, twins)])
    return Table("profile", title_of(profile), header, rows, judged_on=profile.judged_on)


def edge_table(profile: Profile) -> Table:
    def cell(own: Edge | None) -> str:
        if not own:
            return "not run"
        held = [f"holds at {own.edge}"] if own.edge else []
        if not own.edge and own.fails_from != own.first_cell:
            held = [f"unclear at {own.first_cell}"]
        return "; ".join([*held, f"fails at {own.fails_from}"] if own.fails_from else held)

    edges = {(edge.sweep, edge.model): edge for edge in profile.edges}
    rows = [
        [sweep, *(cell(edges.get((sweep, model))) for model in profile.learners)]
        for sweep in dict.fromkeys(edge.sweep for edge in profile.edges)
    ]
    header, data = ["sweep", *profile.learners], [edge._asdict() for edge in profile.edges]
    caption = "Edges: in each sweep, the last cell that holds before the first that fails"
    return Table("edges", caption, header, rows, len(header), profile.judged_on, data)


def profile_figure(profile: Profile) -> Callable[[], Figure]:
    shown = [
        *(profile.standings[model] for model in profile.learners),
        profile.ideal,
        profile.shortcut,
    ]
    points, rows = list[Point](), list[str]()
    for ability, column in zip(profile.abilities, zip(*shown, strict=True), strict=True):
        standings = {own.model: own for own in column if own}.values()
        points += (
            Point(s.model, ability.name, s.score.value, s.score.low, s.score.high, signs_of(s))
            for s in standings
            if s.score
        )
        points += (Point(s.model, _CONTROL_ROW, *s.control[2:]) for s in standings if s.control)
        rows += [ability.name, _CONTROL_ROW] if ability.control else [ability.name]
    order = [*profile.learners, *profile.standings]
    points.sort(key=lambda point: order.index(point.model))
    scores = Scores(points, f"Exact answers, on {QUERIES[profile.judged_on]}")
    note = _ABOUT_SIGNS if any(point.sign for point in points) else ""
    return partial(by_condition, scores, title_of(profile), rows=rows, note=note)
