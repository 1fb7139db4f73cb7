"""Turn result folders into a profile and verdicts. With --models, run the standard suite first."""

import argparse
import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from mlc_lab.base.workers import import_for_workers
from mlc_lab.evaluation import kinds

from ..command_line import Parser, add_task, print_table, whole_number
from . import flags

if TYPE_CHECKING:
    from mlc_lab.experiments import Result
    from mlc_lab.reporting.mechanism import Inspection
    from mlc_lab.reporting.page import Report
    from mlc_lab.reporting.profile import Profile

_log = logging.getLogger("mlc_lab")
_MOST_JOBS_TO_DRAW = 4
_WORDS = ("holds", "unclear", "fails")


def build_parser() -> Parser:
    parser = Parser(prog="mlc-report", description=__doc__)
    add = parser.add_argument
    add(
        "results",
        nargs="*",
        metavar="RESULT_DIR",
        help="result folders, folders that hold some, or a study's folder "
        "(required without --models)",
    )
    add(
        "--out-dir",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for index.html, figures/ and tables/ (required)",
    )
    add(
        "--overwrite",
        action="store_true",
        help="replace files of those names that no report wrote; with --models, also replace "
        "the suite's earlier results",
    )
    flags.add_resume(parser)
    add(
        "--threshold",
        type=float,
        default=kinds.THRESHOLD,
        metavar="SHARE",
        help="what an interval must lie above to hold, or below to fail (default: %(default)s)",
    )
    add(
        "--queries",
        choices=(kinds.DETERMINED, kinds.ALL),
        default=kinds.DETERMINED,
        help="the queries that the numbers are on; the page can switch (default: %(default)s)",
    )
    add(
        "--failures",
        type=whole_number(0, 1000),
        default=kinds.FAILURES,
        metavar="N",
        help="wrong answers to browse for each learner and condition (default: %(default)s)",
    )
    flags.add_learners(parser, optional="default: none, and the suite is not run")
    add(
        "--episodes",
        type=flags.EPISODE_COUNT,
        metavar="N",
        help="episodes in each of the suite's probes and cells; consistency and the human study "
        "get up to twice as many, and validation up to four times; of a fixed split, items of each "
        f"case (default: {kinds.SUITE_EPISODES}, {kinds.QUICK_EPISODES} with --quick, or a split's "
        "whole test set)",
    )
    add(
        "--quick",
        action="store_true",
        help="a rough profile: only its conditions, with one query from each episode",
    )
    add(
        "--jobs",
        type=whole_number(1, 64),
        metavar="N",
        help="experiments of the suite to run at once, with 1 to 2 GB each, and figures to draw "
        "(default: one for each core, up to 4; experiments only for checkpoints on a CPU)",
    )
    add(
        "--results-dir",
        type=Path,
        metavar="DIR",
        help="where the suite's result folders go "
        "(default: results/ in --out-dir, or results_quick/ with --quick)",
    )
    add(
        "--human-data",
        metavar="DIR",
        help="a folder of the participants' answers, for the suite to compare with "
        "(default: no comparison)",
    )
    add_task(parser)
    flags.add_training_data(parser)
    flags.add_shuffle_support(parser)
    flags.add_preview_as_dry_run(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args = flags.parse(parser, argv)
    if not (args.results or args.models):
        parser.error("give result folders or --models")
    if args.task and not args.models:
        parser.error("--task is for the suite, which needs --models; folders know their own task")
    if args.quick and not args.models:
        parser.error("--quick is for the suite, which needs --models")
    if args.quick and (args.episodes or 0) > kinds.QUICK_EPISODES:
        parser.error(f"--quick takes at most {kinds.QUICK_EPISODES} --episodes; drop one flag")
    if args.dry_run and not args.models:
        parser.error("a dry run counts the requests of --models; give some, or drop the flag")
    is_long = args.models and not (args.task or args.dry_run or args.episodes)
    if is_long and (args.jobs or os.cpu_count() or 1) > 1:
        # Before our own imports, which then take no further time.
        import_for_workers("mlc_lab.scripts.eval.preload")
    with flags.running(parser.prog):
        from mlc_lab.reporting.page import write_report

        for flag in ("episodes", "human_data", "results_dir") if not args.models else ():
            if getattr(args, flag):
                _log.warning("Without --models, --%s has no effect.", flag.replace("_", "-"))
        suite = _run_suite(args) if args.models else []
        report = write_report(
            [*suite, *args.results],
            args.out_dir,
            threshold=args.threshold,
            failures=args.failures,
            overwrite=args.overwrite,
            queries=args.queries,
            jobs=args.jobs or min(os.cpu_count() or 1, _MOST_JOBS_TO_DRAW),
        )
        _print(report)
        for result in suite:
            flags.check_is_complete(result)


def _run_suite(args: argparse.Namespace) -> list["Result"]:
    from mlc_lab import experiments
    from mlc_lab.reporting.page import check_request
    from mlc_lab.reporting.sections import open_results

    # Whatever would stop the report is found before the long run.
    check_request(args.out_dir.expanduser(), args.threshold, overwrite=args.overwrite)
    open_results(args.results)
    return experiments.suite(
        args.models,
        args.results_dir or args.out_dir / ("results_quick" if args.quick else "results"),
        episodes=args.episodes,
        human_data=args.human_data,
        quick=args.quick,
        jobs=args.jobs,
        drawing=flags.drawing(args),
        **flags.options(args) | {"with_figures": False},  # The report draws them.
    )


def _print(report: "Report") -> None:
    def tally(words: Counter[str]) -> str:
        return " / ".join(str(words[word]) for word in _WORDS) if words else "not run"

    rows = [
        [
            chapter.section.title,
            *(
                tally(Counter(t.outcomes[m].verdict.word for t in chapter.tests if m in t.outcomes))
                for m in report.learners
            ),
        ]
        for chapter in report.chapters
    ]
    if rows:
        print_table([" / ".join(_WORDS), *report.learners], rows, text_columns=1)
    for inspection in report.inspections:
        _print_inspection(inspection)
    for profile in report.profiles:
        _print_profile(profile)
    if report.warnings:
        print("", *report.warnings, sep="\n")
    print(f"\nOpen {report.page}")


def _print_profile(profile: "Profile") -> None:
    from mlc_lab.reporting.profile import note_below, profile_table

    table = profile_table(profile)
    print()
    print_table(table.header, table.rows, table.text_columns)
    print(note_below(profile), "", sep="\n")
    for said in filter(None, (*profile.sentences.values(), profile.ranking)):
        print(fill(said, 100, subsequent_indent="  "))


def _print_inspection(inspection: "Inspection") -> None:
    asked = Counter((row["evidence"], row["model"]) for row in inspection.findings)
    shown = Counter(
        (row["evidence"], row["model"]) for row in inspection.findings if row["verdict"] == "shown"
    )
    rows = [
        [kind, *(f"{shown[kind, m]} of {asked[kind, m]}" for m in inspection.models)]
        for kind in dict.fromkeys(kind for kind, _ in asked)
    ]
    print()
    print_table([f"{inspection.title}: shown", *inspection.models], rows, text_columns=1)


if __name__ == "__main__":
    main()
