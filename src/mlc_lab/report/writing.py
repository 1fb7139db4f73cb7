"""The report's folder: one page, and beside it each figure and table as files for a paper."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pandas import DataFrame

from mlc_lab.base import atomic, store
from mlc_lab.base.errors import UserError
from mlc_lab.evaluation import abilities
from mlc_lab.evaluation.defaults import ALL, DETERMINED, FAILURES, THRESHOLD
from mlc_lab.evaluation.results import Result
from mlc_lab.report.chapters import Chapter
from mlc_lab.report.contents import gather
from mlc_lab.report.mechanism import Inspection
from mlc_lab.report.page import render_page
from mlc_lab.report.paper_files import paper_files
from mlc_lab.report.profile import Edge, Profile
from mlc_lab.report.profile_tables import PROFILE_COLUMNS, profile_rows
from mlc_lab.report.sections import open_results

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
        manifest |= {"queries": contents.queries, "profile_version": abilities.VERSION}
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
    """Apart, so that a command can fail before it runs a long suite."""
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
    """Empty if the folder holds no report, or one whose list is damaged."""
    if (path := folder / _MANIFEST).is_file():
        with suppress(store.DamagedError, TypeError):
            return list(store.read_manifest(path, FORMAT_VERSION, ["files"], "")["files"])
    return []
