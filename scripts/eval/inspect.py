"""Look inside networks: what they hold of the parts and the rules, and whether they use it."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlc_lab.base.errors import UserError
from mlc_lab.evaluation import kinds
from mlc_lab.reporting.tables import interval, percent

from ..command_line import SEVERAL, Parser, add_task, print_table, whole_number
from . import flags
from .design_commands import add_probe_file, chosen_probes, own_sweeps

if TYPE_CHECKING:
    from mlc_lab.evaluation.results import Result


def build_parser() -> Parser:
    parser = Parser(prog="mlc-inspect", description=__doc__)
    flags.add_learners(parser)
    flags.add_out_dir(parser, optional="required, except with --steps")
    add_task(parser)
    add = parser.add_argument
    add(
        "--steps",
        action="store_true",
        help="only print the steps behind each answer, of a network such as recursive",
    )
    add(
        "--analyses",
        **SEVERAL,
        metavar="NAME",
        help="some of decode, attention, ablate, patch and attribute (default: all that apply)",
    )
    add(
        "--episodes",
        type=flags.EPISODE_COUNT,
        metavar="N",
        help="episodes in each condition; an analysis that chooses a place does so on half, and "
        f"reports on the other half (default: {kinds.EPISODES}, or 600 items of a fixed split)",
    )
    add(
        "--queries",
        type=whole_number(1),
        default=kinds.INSPECTED_QUERIES,
        metavar="N",
        help="take only the first N queries of each episode (default: %(default)s)",
    )
    flags.add_validation(parser, "the first condition")
    add(
        "--probes",
        **SEVERAL,
        default=[],
        metavar="NAME",
        help="probes as further conditions; mlc-battery --list names them "
        "(default: those of --probe-file)",
    )
    add(
        "--cells",
        **SEVERAL,
        default=[],
        metavar="SWEEP=VALUE",
        help="cells of sweeps as further conditions, as in length_x=10; mlc-sweep --list names "
        "them (default: none)",
    )
    add_probe_file(parser)
    add(
        "--sweep-file",
        type=Path,
        metavar="FILE",
        help="a JSON object of your own sweeps by name, whose cells --cells may name",
    )
    flags.add_training_data(parser)
    # Taken, so that the library can say why it does not apply here.
    add("--shuffle-support", action="store_true", help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args = flags.parse(parser, argv)
    if not (args.steps or args.out_dir):
        parser.error("the following arguments are required: --out-dir")
    with flags.running("mlc-inspect"):
        from mlc_lab.experiments.inspection import inspect, steps_behind_answers

        request: dict[str, Any] = {
            "episodes": args.episodes,
            "queries": args.queries,
            "data": args.validation,
            "probes": chosen_probes(args),
            "cells": args.cells,
            "sweeps": own_sweeps(args.sweep_file),
            "drawing": flags.drawing(args),
            **flags.options(args),
        }
        if args.steps:
            if args.out_dir or args.analyses or args.shuffle_support:
                raise UserError(
                    "--steps only prints, and takes no --out-dir, --analyses or --shuffle-support."
                )
            for text in steps_behind_answers(args.models, **request):
                print(text, end="\n\n")
            return
        result = inspect(args.models, args.out_dir, analyses=args.analyses, **request)
        flags.print_summaries(result)
        _print_findings(result)
        flags.finish(result)


def _print_findings(result: "Result") -> None:
    from mlc_lab.evaluation.results import FINDINGS, notes_of, table_of, verdict
    from mlc_lab.evaluation.tables import records
    from mlc_lab.reporting.mechanism import TITLES

    table = table_of(result, FINDINGS)
    findings = [] if table is None else records(table)
    header = (
        "model",
        "condition",
        "question",
        "verdict",
        "episodes",
        "share",
        "95% interval",
        "control",
    )
    for analysis, title in TITLES.items():
        rows = [
            [
                *(row["model"], row["condition"], row["question"], verdict(row)),
                *(str(row["episodes"]), percent(row["value"])),
                interval(row["ci_low"], row["ci_high"]),
                *(percent(row["control_value"]), percent(row["untrained_value"]), row["where"]),
            ]
            for row in findings
            if row["analysis"] == analysis
        ]
        if rows:
            print(f"\n{analysis}: {title}")
            print_table((*header, "untrained", "where"), rows, text_columns=4)
    if findings:
        print("\nshown: above the highest control and any untrained network, at 95%.")
        print("not shown: no proof of absence, least of all on few episodes.")
    for model, note in notes_of(result):
        print(f"{model}: {note}.")


if __name__ == "__main__":
    main()
