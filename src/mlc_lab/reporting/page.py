"""The report's folder: one page, and each figure and table as files for a paper."""

import base64
import gzip
import json
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeAlias

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure
from pandas import DataFrame
from tqdm import tqdm

from mlc_lab.base import atomic, paths, store
from mlc_lab.base.errors import UserError
from mlc_lab.base.store import package_versions
from mlc_lab.base.workers import worker_pool
from mlc_lab.evaluation import kinds
from mlc_lab.evaluation.kinds import ALL, DETERMINED, FAILURES, THRESHOLD, Kind
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.summaries import model_of
from mlc_lab.evaluation.tables import Record, as_csv, format_csv
from mlc_lab.reporting.chapters import Chapter, JudgedScore, drop, verdict_rows
from mlc_lab.reporting.contents import (
    CONTROLS,
    Contents,
    Part,
    about_learner,
    answers_to_the_title,
    commands_behind,
    count_of_failures,
    describe,
    gather,
)
from mlc_lab.reporting.figures import Scores, case_figure, experiment_figure, structure_figure
from mlc_lab.reporting.mechanism import (
    EVIDENCE,
    TITLES,
    Inspection,
    analysis_figure,
    mark_of_finding,
)
from mlc_lab.reporting.plots import Point, mark_of, render_all
from mlc_lab.reporting.profile import (
    ORDER_IS,
    PROFILE_COLUMNS,
    Edge,
    Profile,
    edge_table,
    note_below,
    profile_figure,
    profile_rows,
    profile_table,
    signs_of,
    title_of,
)
from mlc_lab.reporting.sections import QUERIES, open_results
from mlc_lab.reporting.tables import Table, latex_table, with_interval

# Each figure and table of a report as files for a paper, by their paths in its folder.

_Files: TypeAlias = dict[str, bytes]
_KINDS = ("pdf", "svg", "png")
# With fewer result folders, starting processes to draw costs more than it saves.
_FEWEST_TO_SHARE = 8


def figures_of(part: Part, is_chosen: bool = True) -> dict[str, Callable[[], Figure]]:
    """Give a part's figures by name. Each is drawn later, perhaps in another process."""
    if isinstance(part, Profile):
        return {part.name: profile_figure(part)}
    if isinstance(part, Inspection):
        found = part.estimates.items()
        return {f"{part.name}.{own}": partial(analysis_figure, own, rows) for own, rows in found}
    drawn = part.section.run, part.summaries, _scores(part)
    figures: dict[str, Callable[[], Figure]] = {part.name: partial(experiment_figure, *drawn)}
    figures |= {f"{part.name}.cases": partial(case_figure, cases) for cases in _cases(part)}
    if part.structure and is_chosen:
        figures[f"{part.name}.structure"] = partial(structure_figure, *part.structure.values())
    return figures


def table_files(contents: Contents) -> _Files:
    tables = scored_files(contents)
    for chapter in contents.chapters:
        name = f"{chapter.name}.structure"
        tables |= {f"figures/{name}.{n}.csv": as_csv(t) for n, t in chapter.structure.items()}
    for inspection in contents.inspections:
        name = inspection.name
        tables[f"tables/{name}.findings.csv"] = as_csv(inspection.findings)
        shown = [inspection.accuracy_table(), *map(inspection.table, inspection.estimates)]
        tables |= _tables(name, shown)
        tables |= {f"figures/{name}.{n}.csv": as_csv(t) for n, t in inspection.estimates.items()}
    return tables


def scored_files(contents: Contents) -> _Files:
    """Make the tables that depend on the choice of queries."""
    tables: _Files = {}
    verdicts = []
    for chapter in contents.chapters:
        rows = verdict_rows(chapter.section.title, chapter.tests, contents.baselines(chapter))
        for row in rows:
            model = model_of(str(row["model"]))
            if said := [said for whose, said in chapter.warnings if whose == model]:
                row["warning"] = "; ".join(said)
        verdicts += rows
        name, table = chapter.name, _verdict_table(chapter, contents.learners)._replace(data=rows)
        tables |= _tables(name, [table, *chapter.tables])
        tables[f"figures/{name}.csv"] = as_csv(_figure_rows(chapter))
        tables |= {f"figures/{name}.cases.csv": as_csv(cases) for cases in _cases(chapter)}
    for profile in contents.profiles:
        name, latex = profile.name, latex_table(profile_table(profile), note_below(profile))
        tables |= {f"figures/{name}.csv": as_csv(profile_rows([profile]))}
        tables |= {f"tables/{name}.tex": latex.encode()}
        tables |= _tables(name, [edge_table(profile)] if profile.edges else [])
    tables["tables/verdicts.csv"] = as_csv(verdicts)
    profiles = format_csv(PROFILE_COLUMNS, profile_rows(contents.profiles))
    return tables | {"tables/profile.csv": profiles.encode()}


def gather_and_draw(
    gathering: Callable[..., Contents], jobs: int
) -> tuple[Contents, dict[str, _Files]]:
    """Give the contents, and their files for each choice of queries.

    Other processes draw each part while this one makes the next. It then draws what they have
    not begun, from the last.
    """
    drawings: list[tuple[bool, str, Callable[[], _Files], Future[_Files]]] = []
    with worker_pool(jobs - 1, tuple, "--jobs") if jobs > 1 else nullcontext() as pool:

        def start_drawing(part: Part, is_chosen: bool) -> None:
            for name, figure in figures_of(part, is_chosen).items():
                draw = partial(_drawn, figure, _KINDS if is_chosen else ("svg",))
                drawings.append((is_chosen, name, draw, pool.submit(draw) if pool else Future()))

        contents = gathering(on_part=start_drawing)
        other = contents.other or contents
        files = {contents.queries: table_files(contents)}
        files |= {other.queries: scored_files(other)} if contents.other else {}
        bar = tqdm(drawings[::-1], "Figures", leave=False, disable=None)
        for is_chosen, name, draw, job in bar:
            images = draw() if job.cancel() else job.result()
            own = files[contents.queries if is_chosen else other.queries]
            own |= {f"figures/{name}.{kind}": image for kind, image in images.items()}
    return contents, files


def _drawn(figure: Callable[[], Figure], kinds: Sequence[str]) -> _Files:
    return render_all(figure(), kinds)


def _cases(chapter: Chapter) -> list[Sequence[Record]]:
    return [own.data for own in chapter.tables if own.name == "cases" and own.data]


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


def _verdict_table(chapter: Chapter, learners: Sequence[str]) -> Table:
    def cell(outcome: JudgedScore | None) -> str:
        if not outcome or not outcome.score:
            return outcome.verdict.why if outcome else ""
        basis = " on all queries" if outcome.judged_on == ALL != chapter.judged_on else ""
        return f"{with_interval(*outcome.score[2:])}, {outcome.verdict.word}{basis}"

    rows = [
        [test.condition, *map(cell, (*map(test.outcomes.get, learners), test.ideal, test.shortcut))]
        for test in chapter.tests
    ]
    header = [chapter.section.title, *learners, "ideal", "best shortcut"]
    return Table("verdicts", "", header, rows, judged_on=chapter.judged_on)


def _tables(name: str, tables: Iterable[Table]) -> _Files:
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


# The report's one page, from `page.html`.

_PACKED = (".svg", ".csv", ".tex")


def render_page(contents: Contents, files: Mapping[str, Mapping[str, bytes]]) -> bytes:
    marks = {model_of(model): mark_of(model) for model in contents.learners}
    # The page holds its files, so that it can be sent alone. Its script unpacks them.
    texts = {
        f"{queries}/{path}": content.decode()
        for queries, own in files.items()
        for path, content in own.items()
        if path.endswith(_PACKED)
    }
    data = json.dumps(contents.failures.as_data() | {"files": texts}).encode()

    def tagged(texts: Iterable[str]) -> dict[str, str | None]:
        """The attribute by which an element goes when one of the learners that it names does."""
        own = [marks[name] for name in map(model_of, texts) if name in marks]
        return {"data-of": " ".join(own) or None}

    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"lookup": dict.get, "shell": shlex.join, "portable": paths.portable}
    helpers = tagged, drop, mark_of, model_of, mark_of_finding, edge_table, title_of, signs_of
    wording = about_learner, answers_to_the_title, commands_behind, count_of_failures, describe
    templates.globals |= {helper.__name__: helper for helper in (*helpers, *wording)}
    templates.globals |= vars(contents) | {
        "views": [contents, *filter(None, [contents.other])],
        "Kind": Kind,
        "ORDER_IS": ORDER_IS,
        "QUERIES": QUERIES,
        "CONTROLS": CONTROLS,
        "data": base64.b64encode(gzip.compress(data, 6, mtime=0)).decode(),
        "evidence": EVIDENCE,
        "titles": TITLES,
        "version": package_versions()["mlc-lab"],
    }
    return templates.get_template("page.html").render().encode()


# The report's folder: one page, and beside it each figure and table as files for a paper.

FORMAT_VERSION = 1
_PAGE, _MANIFEST = "index.html", "report.json"


@dataclass(frozen=True)
class Report:
    page: Path
    learners: Sequence[str]
    chapters: Sequence[Chapter]
    inspections: Sequence[Inspection] = ()
    warnings: Sequence[str] = ()
    """What is left out, kept apart or not what it seems, as at the top of the page."""
    profiles: Sequence[Profile] = field(default=(), repr=False)
    """One for each task."""

    @property
    def profile(self) -> DataFrame:
        """`tables/profile.csv`: a row for each model and ability."""
        return DataFrame(profile_rows(self.profiles), columns=PROFILE_COLUMNS)

    @property
    def edges(self) -> DataFrame:
        """`tables/profile.edges.csv`: a row for each learner and sweep."""
        return DataFrame([e for own in self.profiles for e in own.edges], columns=Edge._fields)

    @property
    def sentences(self) -> list[str]:
        """One for each learner and task."""
        return [said for own in self.profiles for said in own.sentences.values()]


def write_report(
    results: Sequence[Result | str | Path] | Result | str | Path,
    out_dir: str | Path,
    *,
    threshold: float = THRESHOLD,
    failures: int = FAILURES,
    overwrite: bool = False,
    queries: str = DETERMINED,
    warnings: Sequence[str] = (),
    jobs: int = 1,
) -> Report:
    """`mlc-report`. It replaces an earlier report in `out_dir`. `jobs` processes draw."""
    folder = Path(out_dir).expanduser()
    check_request(folder, threshold, overwrite=overwrite)
    if queries not in (DETERMINED, ALL):
        raise UserError(f"queries is {queries!r}. Give {DETERMINED!r} or {ALL!r}.")
    opened, left_out = open_results(
        [results] if isinstance(results, Result | str | Path) else results
    )
    gathering = partial(gather, opened, threshold, failures, [*warnings, *left_out], queries)
    contents, drawn = gather_and_draw(gathering, jobs if len(opened) >= _FEWEST_TO_SHARE else 1)
    files = drawn[contents.queries] | {_PAGE: render_page(contents, drawn)}
    with atomic.sole_writer(folder / _MANIFEST):
        manifest: dict[str, object] = {"format_version": FORMAT_VERSION, "threshold": threshold}
        manifest |= {"queries": contents.queries, "profile_version": kinds.VERSION}
        store.publish(folder / _MANIFEST, manifest, files, _earlier_files(folder))
    return Report(
        folder / _PAGE,
        contents.learners,
        contents.chapters,
        contents.inspections,
        contents.warnings,
        contents.profiles,
    )


def check_request(folder: Path, threshold: float, *, overwrite: bool) -> None:
    """Refuse a bad folder or threshold. A command calls this before it runs a long suite."""
    if not 0 < threshold < 1:
        raise UserError(f"The threshold is {threshold}. Give a share between 0 and 1, as in 0.9.")
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out-dir a folder.")
    for name in () if _earlier_files(folder) or overwrite else (_PAGE, "figures", "tables"):
        if (folder / name).exists():
            raise UserError(
                f"{folder / name} is not from a report. Choose another --out-dir, or give "
                "--overwrite."
            )


def _earlier_files(folder: Path) -> list[str]:
    """List the files of the folder's report, or none if it has none or the list is damaged."""
    if (path := folder / _MANIFEST).is_file():
        with suppress(store.DamagedError, TypeError):
            return list(store.read_manifest(path, FORMAT_VERSION, ["files"], "")["files"])
    return []
