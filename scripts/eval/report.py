"""Turn result folders into one page of verdicts. With --models, run the standard suite first."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlc_lab.data.limits import MAX_EPISODES

from ..command_line import Parser, print_table, whole_number
from . import evaluating

if TYPE_CHECKING:
    from mlc_lab.evidence.results import Result
    from mlc_lab.report.mechanism import Inspection
    from mlc_lab.report.writing import Report

_WORDS = ("holds", "unclear", "fails")


def build_parser() -> Parser:
    parser = Parser(prog="mlc-report", description=__doc__)
    add = parser.add_argument
    add("results", nargs="*", metavar="RESULT_DIR", help="result folders, or folders of them")
    add(
        "--threshold",
        type=float,
        default=0.9,
        metavar="SHARE",
        help="what an interval must lie above to hold, or below to fail (default: %(default)s)",
    )
    add(
        "--failures",
        type=whole_number(0, 1000),
        default=3,
        metavar="N",
        help="wrong answers to browse for each learner and condition (default: %(default)s)",
    )
    evaluating.add_learner_arguments(parser, required=False)
    add(
        "--episodes",
        type=whole_number(1, MAX_EPISODES),
        default=50,
        metavar="N",
        help="in each of the suite's probes and cells; consistency and the human study get twice "
        "as many, and validation four times (default: %(default)s)",
    )
    add("--preview", action="store_true", dest="dry_run", help="as --dry-run")
    add("--results-dir", type=Path, metavar="DIR", help="for the suite (default: OUT_DIR/results)")
    add("--human-data", metavar="DIR", help="as --data of mlc-score human")
    add("--training-data", nargs="+", metavar="DATASET", help="as for mlc-battery")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args = evaluating.parse(parser, argv)
    if args.out_dir is None or not (args.results or args.models):
        parser.error("give --out-dir, and result folders or --models")
    with evaluating.running(parser.prog):
        from mlc_lab.report.writing import check_request, write_report

        check_request(
            args.results, args.out_dir.expanduser(), args.threshold, overwrite=args.overwrite
        )
        suite = _run_suite(args) if args.models else []
        report = write_report(
            [*suite, *args.results],
            args.out_dir,
            threshold=args.threshold,
            failures=args.failures,
            overwrite=args.overwrite,
        )
        _print(report)
        for result in suite:
            evaluating.check_is_complete(result)


def _run_suite(args: argparse.Namespace) -> list["Result"]:
    from mlc_lab import experiments

    return experiments.suite(
        args.models,
        args.results_dir or args.out_dir / "results",
        episodes=args.episodes,
        human_data=args.human_data,
        drawing=experiments.Drawing(training_data=args.training_data)
        if args.training_data
        else None,
        **evaluating.options(args),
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
    print(f"\nOpen {report.page}")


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
