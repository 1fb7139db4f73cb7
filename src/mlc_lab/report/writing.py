"""The report: one page, and beside it each figure and table as files for a paper."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure
from tqdm import tqdm

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.provenance import package_versions
from mlc_lab.base.text import read_text
from mlc_lab.evidence import consistency
from mlc_lab.evidence.entrants import IDEALS, SHORTCUTS
from mlc_lab.evidence.marks import seed_groups
from mlc_lab.evidence.results import Result
from mlc_lab.evidence.summaries import summarise
from mlc_lab.evidence.tables import as_csv
from mlc_lab.evidence.trained_on import trained_on
from mlc_lab.report import hierarchy, mechanism
from mlc_lab.report.failures import Failures
from mlc_lab.report.figures import experiment_figure
from mlc_lab.report.hierarchy import Outcome, Test
from mlc_lab.report.images import render
from mlc_lab.report.latex import latex_table
from mlc_lab.report.mechanism import Inspection
from mlc_lab.report.mechanism_figures import TITLES, analysis_figure
from mlc_lab.report.mechanism_files import is_inspection, with_signed_leads
from mlc_lab.report.sections import Labels, Section, group_into_sections, load
from mlc_lab.report.side_tables import Table, side_tables, with_interval
from mlc_lab.report.structure_figure import structure_figure
from mlc_lab.report.verdicts import THRESHOLD

PAGE, _MANIFEST = "index.html", "report.json"
FAILURES = 3


@dataclass(frozen=True)
class Chapter:
    section: Section
    name: str
    """Safe as a file name and as an anchor."""
    tests: Sequence[Test]
    tables: Sequence[Table]
    images: Sequence[str]


@dataclass(frozen=True)
class Report:
    page: Path
    learners: Sequence[str]
    chapters: Sequence[Chapter]
    inspections: Sequence[Inspection] = ()


def write_report(
    results: Sequence[Result | str | Path],
    out_dir: str | Path,
    *,
    threshold: float = THRESHOLD,
    failures: int = FAILURES,
    overwrite: bool = False,
) -> Report:
    """`mlc-report`. An earlier report in `out_dir` is replaced."""
    folder = Path(out_dir).expanduser()
    check_request(results, folder, threshold, overwrite=overwrite)
    earlier = _earlier_files(folder)
    opened = [found for result in results for found in _open(result)]
    labels, files, browsed = Labels(opened), dict[str, bytes](), Failures(failures)
    named = [label for label in labels.models if label not in (*IDEALS, *SHORTCUTS)]
    named = named or list(labels.models)
    learners = list(seed_groups(named))
    chapters: list[Chapter] = []
    scored = [result for result in opened if not is_inspection(result)]
    for section in tqdm(group_into_sections(scored), "Report", leave=False, disable=None):
        episodes, rows = load(section, labels)
        if not rows:
            continue
        name = _unused_name(section.title, [chapter.name for chapter in chapters])
        summaries = summarise(rows)
        if section.experiment == consistency.EXPERIMENT:
            table = consistency.consistency_rows(rows, episodes)
            summaries = consistency.with_consistency(summaries, table)
        files[f"figures/{name}.csv"] = as_csv([summary._asdict() for summary in summaries])
        figures = {
            name: experiment_figure(section.run, summaries),
            **_structure(section, name, files),
        }
        images = [_add_figure(files, own_name, figure) for own_name, figure in figures.items()]
        training = trained_on(labels.models, section.run["settings"], episodes)
        tests = hierarchy.judge_section(section, episodes, rows, learners, threshold, training)
        chapters.append(
            Chapter(
                section,
                name,
                tests,
                side_tables(section, labels, rows, summaries, learners),
                images,
            )
        )
        browsed.add(section.title, episodes, rows, named)
    inspections = _inspections(opened, labels, [chapter.name for chapter in chapters])
    inspection_images = {own.name: _add_inspection(files, own) for own in inspections}
    if not chapters and not inspections:
        raise UserError("No model has finished in these folders. Run their commands again.")
    validations = [c.tests[0].outcomes for c in chapters if c.section.experiment == "validation"]
    baselines = {model: own for outcomes in validations[::-1] for model, own in outcomes.items()}
    files |= _table_files(chapters, learners, baselines)
    files[PAGE] = _render_page(
        chapters=chapters,
        inspections=inspections,
        inspection_images=inspection_images,
        evidence=mechanism.EVIDENCE,
        titles=TITLES,
        learners=learners,
        models=labels.models,
        baselines=baselines,
        threshold=threshold,
        failures=browsed.as_data(),
        incomplete=[
            (labels.of(r, m), r.run["experiment"])
            for r in opened
            for m in r.run.get("incomplete", ())
        ],
    )
    manifest = {"format_version": 1, "threshold": threshold, "files": sorted(files)}
    for name, content in {_MANIFEST: json.dumps(manifest, indent=1).encode(), **files}.items():
        atomic.write_bytes(folder / name, content)
    for name in set(earlier) - files.keys():
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink(missing_ok=True)
    return Report(folder / PAGE, learners, chapters, inspections)


def check_request(
    results: Sequence[Result | str | Path], folder: Path, threshold: float, *, overwrite: bool
) -> None:
    """Apart, so that a command can fail before it runs a long suite."""
    if not 0 < threshold < 1:
        raise UserError(f"The threshold is {threshold}. Give a share between 0 and 1, as in 0.9.")
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out-dir a folder.")
    for result in results:
        _open(result)
    for name in () if overwrite or _earlier_files(folder) else (PAGE, "figures", "tables"):
        if (folder / name).exists():
            raise UserError(
                f"{folder / name} is not from a report. Choose another --out-dir, or give "
                "--overwrite."
            )


def _earlier_files(folder: Path) -> list[str]:
    with suppress(UserError, ValueError, KeyError, TypeError):
        return list(json.loads(read_text(folder / _MANIFEST))["files"])
    return []


def _open(result: Result | str | Path) -> list[Result]:
    """A result folder, or those directly in a folder."""
    if isinstance(result, Result):
        return [result]
    path = Path(result).expanduser()
    inner = [] if (path / "run.json").exists() else sorted(path.glob("[!.]*/run.json"))
    return [Result(run.parent) for run in inner] or [Result(path)]


def _unused_name(title: str, taken: Sequence[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9-]+", "_", title).strip("_").lower() or "sweep"
    while name in taken or name in ("verdicts", "failures", "learners"):
        name += "_"
    return name


def _structure(section: Section, name: str, files: dict[str, bytes]) -> dict[str, Figure]:
    for result in section.results:
        if "overlap.csv" in result.run.get("more_files", ()):
            tables = {
                t: result.table(f"{t}.csv")
                for t in ("overlap", "distributions", "accuracy_by_group")
            }
            files |= {
                f"figures/{name}.structure.{t}.csv": as_csv(rows) for t, rows in tables.items()
            }
            return {f"{name}.structure": structure_figure(*tables.values())}
    return {}


def _inspections(results: Sequence[Result], labels: Labels, taken: list[str]) -> list[Inspection]:
    inspections = []
    for section in group_into_sections(list(filter(is_inspection, results))):
        taken.append(_unused_name(section.title, taken))
        inspections.append(mechanism.merge(section.results, labels, section.title, taken[-1]))
    return [inspection for inspection in inspections if inspection.accuracies]


def _add_inspection(files: dict[str, bytes], inspection: Inspection) -> dict[str, str]:
    """Returns the figure of each analysis, as an address for the page."""
    name, images = inspection.name, {}
    for analysis, rows in inspection.estimates.items():
        files[f"figures/{name}.{analysis}.csv"] = as_csv(rows)
        images[analysis] = _add_figure(files, f"{name}.{analysis}", analysis_figure(analysis, rows))
    for table in (inspection.accuracy_table(), *map(inspection.table, inspection.estimates)):
        text = latex_table(table.header, table.rows, table.text_columns)
        files[f"tables/{name}.{table.name}.tex"] = text.encode()
    files[f"tables/{name}.findings.csv"] = as_csv([*map(with_signed_leads, inspection.findings)])
    return images


def _add_figure(files: dict[str, bytes], name: str, figure: Figure) -> str:
    """Returns it as an address for the page. As an image, its labels can run nothing."""
    files |= {f"figures/{name}.{kind}": render(figure, kind) for kind in ("pdf", "svg", "png")}
    return f"data:image/svg+xml;base64,{base64.b64encode(files[f'figures/{name}.svg']).decode()}"


def _table_files(
    chapters: Sequence[Chapter], learners: Sequence[str], baselines: Mapping[str, Outcome]
) -> dict[str, bytes]:
    def cell(outcome: Outcome | None) -> str:
        return f"{with_interval(*outcome.shown[2:])}, {outcome.verdict.word}" if outcome else ""

    files, verdicts = {}, []
    for chapter in chapters:
        verdicts += hierarchy.verdict_rows(chapter.section.title, chapter.tests, baselines)
        rows = [
            [
                test.condition,
                *map(cell, (*map(test.outcomes.get, learners), test.ideal, test.shortcut)),
            ]
            for test in chapter.tests
        ]
        main = Table(
            "verdicts", "", [chapter.section.title, *learners, "ideal", "best shortcut"], rows
        )
        for table in (main, *chapter.tables):
            text = latex_table(table.header, table.rows, table.text_columns)
            files[f"tables/{chapter.name}.{table.name}.tex"] = text.encode()
    return files | {"tables/verdicts.csv": as_csv(verdicts)}


def _render_page(**context: object) -> bytes:
    loader = FileSystemLoader(Path(__file__).parent)
    templates = Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters["lookup"] = dict.get
    page = templates.get_template("page.html")
    return page.render(
        drop=hierarchy.drop, version=package_versions()["mlc-lab"], **context
    ).encode()
