"""The profile as rows, tables and a figure."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from mlc_lab.core.conditions import IN_RANGE, PARTLY, YES
from mlc_lab.evaluation.abilities import VERSION
from mlc_lab.report.answers import QUERIES
from mlc_lab.report.figures import Scores, by_condition
from mlc_lab.report.plots.accuracy import Point
from mlc_lab.report.profile import NOT_TESTED, Edge, Profile, Standing
from mlc_lab.report.tables import Table, with_interval
from mlc_lab.tasks.colours.family import COLOURS

PROFILE_COLUMNS = (
    *("model", "ability", "accuracy", "ci_low", "ci_high", "verdict", "judged_on", "trained_on"),
    *("conditions", "of_conditions", "queries", "note", "task", "version", "quick"),
)
_SIGNS: dict[str | None, str] = {YES: "*", IN_RANGE: "*", PARTLY: "+"}


def profile_rows(profiles: Sequence[Profile]) -> list[dict[str, object]]:
    def row(profile: Profile, own: Standing) -> dict[str, object]:
        _, queries, accuracy, low, high = own.score or (None,) * 5
        cells = own._asdict() | {"accuracy": accuracy, "ci_low": low, "ci_high": high}
        cells |= {"queries": queries, "task": profile.task, "quick": int(profile.is_quick)}
        cells["version"] = VERSION if profile.task == COLOURS.name else None
        return {column: cells[column] for column in PROFILE_COLUMNS}

    return [row(p, own) for p in profiles for group in p.standings.values() for own in group]


def title_of(profile: Profile) -> str:
    which = f", version {VERSION}" if profile.task == COLOURS.name else f" on {profile.task}"
    return ("Quick profile" if profile.is_quick else "Profile") + which


def note_below(profile: Profile) -> str:
    lines = [
        f"On {QUERIES[profile.judged_on]}, with 95% intervals.",
        "*: trained on these; +: on some; !: not the standard conditions.",
        *(f"{model}: {', '.join(given)}." for model, given in profile.help.items() if given),
    ]
    return "\n".join(lines)


def profile_table(profile: Profile) -> Table:
    def cell(own: Standing | None) -> str:
        if not own or not own.score:
            return NOT_TESTED
        return with_interval(*own.score[2:]) + _SIGNS.get(own.trained_on, "") + "!" * bool(own.note)

    columns: list[tuple[str, Sequence[Standing | None]]]
    columns = [(model, profile.standings[model]) for model in profile.learners]
    controls = ("ideal", profile.ideal), ("best shortcut", profile.shortcut)
    columns += [(name, own) for name, own in controls if any(own)]
    header = [title_of(profile), *(name for name, _ in columns)]
    rows = [
        [ability.name, *(cell(own[place]) for _, own in columns)]
        for place, ability in enumerate(profile.abilities)
    ]
    return Table("profile", title_of(profile), header, rows, judged_on=profile.judged_on)


def edge_table(profile: Profile) -> Table:
    def cell(own: Edge | None) -> str:
        if not own:
            return "not run"
        held = [f"holds at {own.edge}"] if own.edge else []
        if not own.edge and own.fails_from != own.first_cell:
            held = [f"unclear at {own.first_cell}"]
        return "; ".join(held + [f"fails at {own.fails_from}"] * bool(own.fails_from))

    edges = {(edge.sweep, edge.model): edge for edge in profile.edges}
    rows = [
        [sweep, *(cell(edges.get((sweep, model))) for model in profile.learners)]
        for sweep in dict.fromkeys(edge.sweep for edge in profile.edges)
    ]
    header, data = ["sweep", *profile.learners], [edge._asdict() for edge in profile.edges]
    caption = "Edges: in each sweep, the last cell that holds before the first that fails"
    return Table("edges", caption, header, rows, len(header), profile.judged_on, data)


def profile_figure(profile: Profile) -> Figure:
    shown = [
        *(profile.standings[model] for model in profile.learners),
        profile.ideal,
        profile.shortcut,
    ]
    points = [
        Point(own.model, own.ability, *own.score[2:])
        for column in zip(*shown, strict=True)
        for own in {own and own.model: own for own in column}.values()
        if own and own.score
    ]
    order = [*profile.learners, *profile.standings]
    points.sort(key=lambda point: order.index(point.model))
    scores = Scores(points, f"Exact answers, on {QUERIES[profile.judged_on]}")
    return by_condition(scores, title_of(profile), rows=[a.name for a in profile.abilities])
