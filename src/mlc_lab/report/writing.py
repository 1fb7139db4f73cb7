"""The report's folder: one page, and beside it each figure and table as files for a paper."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlc_lab.base import atomic, store
from mlc_lab.base.errors import UserError
from mlc_lab.evaluation.defaults import FAILURES, THRESHOLD
from mlc_lab.evaluation.results import Result
from mlc_lab.report.contents import Chapter, gather
from mlc_lab.report.mechanism import Inspection
from mlc_lab.report.page import render_page
from mlc_lab.report.paper_files import paper_files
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


def write_report(
    results: Sequence[Result | str | Path] | Result | str | Path,
    out_dir: str | Path,
    *,
    threshold: float = THRESHOLD,
    failures: int = FAILURES,
    overwrite: bool = False,
) -> Report:
    """`mlc-report`. An earlier report in `out_dir` is replaced."""
    folder = Path(out_dir).expanduser()
    check_request(folder, threshold, overwrite=overwrite)
    opened, left_out = open_results(
        [results] if isinstance(results, Result | str | Path) else results
    )
    contents = gather(opened, threshold, failures, left_out)
    files = paper_files(contents)
    files[_PAGE] = render_page(contents, files)
    with atomic.sole_writer(folder / _MANIFEST):
        manifest = {"format_version": FORMAT_VERSION, "threshold": threshold}
        store.publish(folder / _MANIFEST, manifest, files, _earlier_files(folder))
    return Report(
        folder / _PAGE,
        contents.learners,
        contents.chapters,
        contents.inspections,
        contents.warnings,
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
