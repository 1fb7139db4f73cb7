"""Each figure and table of a report as files for a paper, by their paths in its folder."""

from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure
from tqdm import tqdm

from mlc_lab.evaluation.episode_scores import model_of
from mlc_lab.evaluation.inspection_files import with_signed_leads
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.report.contents import Chapter, Contents
from mlc_lab.report.figures import experiment_figure
from mlc_lab.report.hierarchy import Outcome, verdict_rows
from mlc_lab.report.images import render
from mlc_lab.report.latex import latex_table
from mlc_lab.report.mechanism import Inspection
from mlc_lab.report.mechanism_figures import analysis_figure
from mlc_lab.report.structure_figure import structure_figure
from mlc_lab.report.tables import Table, with_interval


def paper_files(contents: Contents) -> dict[str, bytes]:
    files, verdicts = dict[str, bytes](), []
    for chapter in tqdm(contents.chapters, "Figures", leave=False, disable=None):
        files |= _of_chapter(chapter, contents.learners)
        for row in verdict_rows(chapter.section.title, chapter.tests, contents.baselines(chapter)):
            said = [
                said for model, said in chapter.warnings if model == model_of(str(row["model"]))
            ]
            verdicts.append(row | ({"warning": "; ".join(said)} if said else {}))
    for inspection in contents.inspections:
        files |= _of_inspection(inspection)
    return files | {"tables/verdicts.csv": as_csv(verdicts)}


def _of_chapter(chapter: Chapter, learners: Sequence[str]) -> dict[str, bytes]:
    name = chapter.name
    files = _images(name, experiment_figure(chapter.section.run, chapter.summaries))
    files[f"figures/{name}.csv"] = as_csv([summary._asdict() for summary in chapter.summaries])
    if chapter.structure:
        files |= _images(f"{name}.structure", structure_figure(*chapter.structure.values()))
    for table, rows in chapter.structure.items():
        files[f"figures/{name}.structure.{table}.csv"] = as_csv(rows)
    return files | _latex(name, [_verdict_table(chapter, learners), *chapter.tables])


def _of_inspection(inspection: Inspection) -> dict[str, bytes]:
    name, findings = inspection.name, list(map(with_signed_leads, inspection.findings))
    files = {f"tables/{name}.findings.csv": as_csv(findings)}
    for analysis, rows in inspection.estimates.items():
        files |= _images(f"{name}.{analysis}", analysis_figure(analysis, rows))
        files[f"figures/{name}.{analysis}.csv"] = as_csv(rows)
    tables = [inspection.accuracy_table(), *map(inspection.table, inspection.estimates)]
    return files | _latex(name, tables)


def _verdict_table(chapter: Chapter, learners: Sequence[str]) -> Table:
    def cell(outcome: Outcome | None) -> str:
        if not outcome:
            return ""
        basis = " on all queries" * (outcome.judged_on == "all")
        return f"{with_interval(*outcome.shown[2:])}, {outcome.verdict.word}{basis}"

    rows = [
        [test.condition, *map(cell, (*map(test.outcomes.get, learners), test.ideal, test.shortcut))]
        for test in chapter.tests
    ]
    return Table("verdicts", "", [chapter.section.title, *learners, "ideal", "best shortcut"], rows)


def _images(name: str, figure: Figure) -> dict[str, bytes]:
    return {f"figures/{name}.{kind}": render(figure, kind) for kind in ("pdf", "svg", "png")}


def _latex(name: str, tables: Iterable[Table]) -> dict[str, bytes]:
    return {f"tables/{name}.{table.name}.tex": latex_table(table).encode() for table in tables}
