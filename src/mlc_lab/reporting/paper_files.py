"""Each figure and table of a report as files for a paper, by their paths in its folder."""

from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure
from tqdm import tqdm

from mlc_lab.evaluation.kinds import ALL, Kind
from mlc_lab.evaluation.summaries import model_of
from mlc_lab.evaluation.tables import as_csv, format_csv
from mlc_lab.reporting.chapters import Chapter
from mlc_lab.reporting.contents import Contents
from mlc_lab.reporting.figures import Scores, experiment_figure, structure_figure
from mlc_lab.reporting.mechanism import Inspection, analysis_figure
from mlc_lab.reporting.plots import Point
from mlc_lab.reporting.profile import (
    PROFILE_COLUMNS,
    Profile,
    edge_table,
    note_below,
    profile_figure,
    profile_rows,
    profile_table,
)
from mlc_lab.reporting.sections import QUERIES
from mlc_lab.reporting.style import render_all
from mlc_lab.reporting.tables import Table, latex_table, with_interval
from mlc_lab.reporting.verdicts import JudgedScore, verdict_rows

_KINDS = ("pdf", "svg", "png")


def paper_files(contents: Contents) -> dict[str, bytes]:
    files = scored_files(contents, _KINDS)
    for chapter in contents.chapters:
        if chapter.structure:
            figure = structure_figure(*chapter.structure.values())
            files |= _images(f"{chapter.name}.structure", figure, _KINDS)
        for table, rows in chapter.structure.items():
            files[f"figures/{chapter.name}.structure.{table}.csv"] = as_csv(rows)
    for inspection in contents.inspections:
        files |= _of_inspection(inspection)
    return files


def scored_files(contents: Contents, kinds: Sequence[str]) -> dict[str, bytes]:
    """Those that depend on the choice of queries."""
    files, verdicts = dict[str, bytes](), []
    for chapter in tqdm(contents.chapters, "Figures", leave=False, disable=None):
        rows = verdict_rows(chapter.section.title, chapter.tests, contents.baselines(chapter))
        for row in rows:
            model = model_of(str(row["model"]))
            if said := [said for whose, said in chapter.warnings if whose == model]:
                row["warning"] = "; ".join(said)
        verdicts += rows
        name, table = chapter.name, _verdict_table(chapter, contents.learners)._replace(data=rows)
        figure = experiment_figure(chapter.section.run, chapter.summaries, _scores(chapter))
        files |= _images(name, figure, kinds) | _tables(name, [table, *chapter.tables])
        files[f"figures/{name}.csv"] = as_csv(_figure_rows(chapter))
    for profile in contents.profiles:
        files |= _of_profile(profile, kinds)
    return files | {
        "tables/verdicts.csv": as_csv(verdicts),
        "tables/profile.csv": format_csv(PROFILE_COLUMNS, profile_rows(contents.profiles)).encode(),
    }


def _of_profile(profile: Profile, kinds: Sequence[str]) -> dict[str, bytes]:
    name = profile.name
    return {
        **_images(name, profile_figure(profile), kinds),
        f"figures/{name}.csv": as_csv(profile_rows([profile])),
        f"tables/{name}.tex": latex_table(profile_table(profile), note_below(profile)).encode(),
        **_tables(name, [edge_table(profile)] if profile.edges else []),
    }


def _scores(chapter: Chapter) -> Scores:
    points = [
        Point(outcome.model, test.condition, *outcome.score[2:])
        for test in chapter.tests
        for outcome in test.outcomes.values()
        if outcome.score
    ]
    what = "Right in every variant" if chapter.section.kind is Kind.CHANGES else "Exact answers"
    return Scores(points, f"{what}, on {QUERIES[chapter.judged_on]}")


def _figure_rows(chapter: Chapter) -> list[dict[str, object]]:
    """The summaries, and under `drawn` what the figure shows. A seed is drawn in its mean."""
    outcomes = {
        (m, test.condition): own for test in chapter.tests for m, own in test.outcomes.items()
    }
    rows = []
    for summary in chapter.summaries:
        own = outcomes.get((model_of(summary.model), summary.condition))
        own = outcomes.get((summary.model, summary.condition), own)
        score = own.score if own and own.seeds == summary.seeds else None
        drawn = dict(
            zip(
                ("drawn", "drawn_ci_low", "drawn_ci_high"),
                score[2:] if score else (None,) * 3,
                strict=True,
            )
        )
        rows.append(summary._asdict() | drawn | {"judged_on": own and own.judged_on})
    return rows


def _of_inspection(inspection: Inspection) -> dict[str, bytes]:
    name = inspection.name
    files = {f"tables/{name}.findings.csv": as_csv(inspection.findings)}
    for analysis, rows in inspection.estimates.items():
        files |= _images(f"{name}.{analysis}", analysis_figure(analysis, rows), _KINDS)
        files[f"figures/{name}.{analysis}.csv"] = as_csv(rows)
    tables = [inspection.accuracy_table(), *map(inspection.table, inspection.estimates)]
    return files | _tables(name, tables)


def _verdict_table(chapter: Chapter, learners: Sequence[str]) -> Table:
    def cell(outcome: JudgedScore | None) -> str:
        if not outcome or not outcome.score:
            return outcome.verdict.why if outcome else ""
        basis = " on all queries" * (outcome.judged_on == ALL != chapter.judged_on)
        return f"{with_interval(*outcome.score[2:])}, {outcome.verdict.word}{basis}"

    rows = [
        [test.condition, *map(cell, (*map(test.outcomes.get, learners), test.ideal, test.shortcut))]
        for test in chapter.tests
    ]
    header = [chapter.section.title, *learners, "ideal", "best shortcut"]
    return Table("verdicts", "", header, rows, judged_on=chapter.judged_on)


def _images(name: str, figure: Figure, kinds: Sequence[str]) -> dict[str, bytes]:
    return {f"figures/{name}.{kind}": image for kind, image in render_all(figure, kinds).items()}


def _tables(name: str, tables: Iterable[Table]) -> dict[str, bytes]:
    files = {}
    for table in tables:
        path = f"tables/{name}.{table.name}"
        note = f"On {QUERIES[table.judged_on]}." if table.judged_on else ""
        files[f"{path}.tex"] = latex_table(table, note).encode()
        rows = table.data or [
            dict(zip(_distinct(table.header), row, strict=True)) for row in table.rows
        ]
        is_named = not note or any("judged_on" in row for row in rows)
        basis = {} if is_named else {"judged_on": table.judged_on}
        files[f"{path}.csv"] = as_csv([{**row, **basis} for row in rows])
    return files


def _distinct(header: Sequence[str]) -> list[str]:
    """A learner may have the name of another column."""
    return [name + " " * header[:place].count(name) for place, name in enumerate(header)]
