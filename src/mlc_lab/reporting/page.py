"""The report's folder: one page, and each figure and table as files for a paper."""

import base64
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure
from pandas import DataFrame
from tqdm import tqdm

from mlc_lab.base import atomic, paths, store
from mlc_lab.base.errors import UserError
from mlc_lab.base.store import package_versions
from mlc_lab.evaluation import kinds
from mlc_lab.evaluation.kinds import ALL, DETERMINED, FAILURES, THRESHOLD, Kind
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.summaries import model_of
from mlc_lab.evaluation.tables import as_csv, format_csv
from mlc_lab.reporting.chapters import Chapter, JudgedScore, drop, verdict_rows
from mlc_lab.reporting.contents import Contents, gather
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
    PROFILE_COLUMNS,
    Edge,
    Profile,
    edge_table,
    is_standard,
    note_below,
    profile_figure,
    profile_rows,
    profile_table,
    title_of,
)
from mlc_lab.reporting.sections import QUERIES, open_results
from mlc_lab.reporting.tables import Table, latex_table, with_interval

# Each figure and table of a report as files for a paper, by their paths in its folder.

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
    """Make the figures and tables that depend on the choice of queries."""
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
        for cases in (own.data for own in chapter.tables if own.name == "cases" and own.data):
            files |= _images(f"{name}.cases", case_figure(cases), kinds)
            files[f"figures/{name}.cases.csv"] = as_csv(cases)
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


# A line for each built-in probe, change and control, and an example from the episodes.

_PROBES = {
    "swap_span": "An operator swaps two runs of words",
    "swap_token": "An operator swaps two single words",
    "repeat_span": "An operator doubles a run of words",
    "sandwich_span": "An operator puts its left argument on both sides of its right one",
    "swap_span_nested": "The swap of two runs, inside another rule",
    "identity": "An operator changes nothing",
    "keep_left": "An operator drops its right argument",
    "keep_right": "An operator drops its left argument",
    "prefix_repeat": "An operator stands before its argument",
    "postfix_swap": "An operator stands after both its arguments",
    "rotate_three": "An operator has three arguments",
    "append_colour": "An operator adds a colour of its own",
    "synonyms": "Two words have one colour",
    "prim_w2": "A word means two colours, and is shown only alone",
    "prim_w3": "A word means three colours, and is shown only alone",
    "holdout_prim_w1": "A word of one colour is asked alone, and never shown so",
    "holdout_prim_w2": "A word of two colours is asked alone, and never shown so",
    "holdout_prim_w3": "A word of three colours is asked alone, and never shown so",
}
_CHANGES = {
    "original": "The episodes before any change",
    "rename": "Words and colours get each other's names: dax → RED may become lug → BLUE",
    "reorder": "The support is shuffled: its last pair may come first",
    "substitute": "Two primitives change places in the query: dax fep becomes lug fep",
    "localism": "The parts of the query are asked alone: dax fep and lug, for dax fep kiki lug",
    "synonym": "The query uses a new word for a primitive: tufa fep, if tufa and dax are both RED",
    "remove": "The support loses a pair that the query does not need: 14 become 13",
    "resample": "The support is drawn anew: 14 other pairs of the same grammar",
}
CONTROLS = {
    "ideal": "The best that the support allows. For the colours, the likeliest answer over the "
    "grammars of training that fit it: shown dax → RED and dax fep → RED RED, it takes fep "
    "to double.",
    "ideal_open": "The likeliest answer over the grammars that fit the support. It expects just "
    "the odd rules that the built-in probes have, such as a dropped argument. So it shows that a "
    "probe can be solved by a learner that expects such rules, and not that any learner should. "
    "Its search has a budget, so now and then it gives up on a determined query.",
    "word_by_word": "A shortcut that translates each word alone: dax lug gives RED BLUE, and no "
    "operator ever swaps them.",
    "nearest": "A shortcut that copies the output of the most similar support input: for lug fep, "
    "that of dax fep.",
}


def describe(chapter: Chapter, condition: str) -> list[str]:
    section = chapter.section
    if section.kind is Kind.CHANGES:
        return [_CHANGES[condition]] if condition in _CHANGES else []
    is_built_in = (
        section.kind is Kind.PROBES and not section.task and is_standard(chapter, condition)
    )
    lines = [_PROBES[condition]] if is_built_in and condition in _PROBES else []
    lines += section.run["settings"][condition].get("planting", {}).get("entries", ())
    episode = chapter.answers.episodes[condition][0]
    query = min(episode.queries, key=lambda query: len(query.input))
    words, answer = (shorten(" ".join(side), 60, placeholder=" …") for side in query)
    rules = map(str, episode.grammar.rules if episode.grammar else ())
    used = "; ".join(rule for rule in rules if {*rule.split()} & {*query.input})
    lines = [*lines, f"as in {words} → {answer}"]
    return [*lines, f"where {used.replace('->', '→')}"] if used else lines


# The report's one page, from `page.html`.

_TYPES = {"svg": "image/svg+xml", "pdf": "application/pdf", "csv": "text/csv", "tex": "text/x-tex"}


def render_page(contents: Contents, paper_files: Mapping[str, bytes]) -> bytes:
    files = {contents.queries: paper_files}
    if contents.other:
        files[contents.other.queries] = scored_files(contents.other, ("pdf", "svg"))
    marks = {model_of(model): mark_of(model) for model in contents.learners}

    def address(path: str, queries: str = contents.queries) -> str:
        """The page holds its files, so that it can be sent alone. As an image, none can run."""
        encoded = base64.b64encode(files[queries][path]).decode()
        return f"data:{_TYPES[path.rpartition('.')[2]]};base64,{encoded}"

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
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters |= {"lookup": dict.get, "shell": shlex.join, "portable": paths.portable}
    helpers = address, tagged, drop, mark_of, model_of, mark_of_finding, edge_table, title_of
    templates.globals |= {helper.__name__: helper for helper in helpers}
    templates.globals |= vars(contents) | {
        "views": [contents, *filter(None, [contents.other])],
        "Kind": Kind,
        "QUERIES": QUERIES,
        "describe": describe,
        "CONTROLS": CONTROLS,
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
) -> Report:
    """`mlc-report`. An earlier report in `out_dir` is replaced. `warnings` head the page."""
    folder = Path(out_dir).expanduser()
    check_request(folder, threshold, overwrite=overwrite)
    if queries not in (DETERMINED, ALL):
        raise UserError(f"queries is {queries!r}. Give {DETERMINED!r} or {ALL!r}.")
    opened, left_out = open_results(
        [results] if isinstance(results, Result | str | Path) else results
    )
    contents = gather(opened, threshold, failures, [*warnings, *left_out], queries)
    files = paper_files(contents)
    files[_PAGE] = render_page(contents, files)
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
