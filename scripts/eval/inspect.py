"""Look inside networks: what they hold of the parts and the rules, and whether they use it."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlc_lab.data.limits import MAX_EPISODES

from ..command_line import Parser, print_table, whole_number
from . import evaluating

if TYPE_CHECKING:
    from mlc_lab.evidence.results import Result


def build_parser() -> Parser:
    parser = Parser(prog="mlc-inspect", description=__doc__)
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add(
        "--analyses",
        **several,
        metavar="NAME",
        help="of decode, attention, ablate, patch, attribute (default: all that apply)",
    )
    add(
        "--episodes",
        type=whole_number(1, MAX_EPISODES),
        default=100,
        metavar="N",
        help="in each condition; half choose a place, half report on it (default: %(default)s)",
    )
    add(
        "--queries",
        type=whole_number(1),
        default=5,
        metavar="N",
        help="the first N of each episode (default: %(default)s)",
    )
    add(
        "--validation",
        default="datasets/data_algebraic/val",
        metavar="PATH",
        help="the first condition: a folder of episodes, a dataset, or an episodes.jsonl "
        "(default: %(default)s)",
    )
    add("--probes", **several, default=[], metavar="NAME", help="probes as further conditions")
    add(
        "--cells",
        **several,
        default=[],
        metavar="SWEEP=VALUE",
        help="cells of sweeps as further conditions, as in length_x=10",
    )
    add("--probe-file", type=Path, metavar="FILE", help="as for mlc-battery")
    add("--sweep-file", type=Path, metavar="FILE", help="as for mlc-sweep, for --cells to name")
    add("--training-data", **several, metavar="DATASET", help="as for mlc-battery")
    evaluating.add_learner_arguments(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = evaluating.parse(build_parser(), argv)
    with evaluating.running("mlc-inspect"):
        from mlc_lab import experiments
        from mlc_lab.base.settings import read_object

        datasets = {"training_data": args.training_data} if args.training_data else {}
        result = experiments.inspect(
            args.models,
            args.out_dir,
            analyses=args.analyses,
            episodes=args.episodes,
            queries=args.queries,
            data=args.validation,
            probes=_probes(args),
            cells=args.cells,
            sweeps=read_object(args.sweep_file.expanduser()) if args.sweep_file else None,
            drawing=experiments.Drawing(**datasets),
            **evaluating.options(args),
        )
        evaluating.print_summaries(result)
        _print_findings(result)
        evaluating.finish(result)


def _probes(args: argparse.Namespace) -> list[Any]:
    """Without --probes, all of a file's."""
    from mlc_lab.designs.probes import read_probe_file, read_probes

    own = read_probes(read_probe_file(args.probe_file)) if args.probe_file else {}
    names = dict.fromkeys(args.probes or own)
    return [own[name].model_dump() if name in own else name for name in names]


def _print_findings(result: "Result") -> None:
    from mlc_lab.report.mechanism_figures import TITLES
    from mlc_lab.report.mechanism_files import FINDINGS, notes_of, table_of, verdict
    from mlc_lab.report.side_tables import percent

    findings = table_of(result, FINDINGS)
    header = ("model", "condition", "question", "verdict", "share", "95% interval", "control")
    for analysis, title in TITLES.items():
        rows = [
            [
                *(row["model"], row["condition"], row["question"], verdict(row)),
                percent(row["value"]),
                evaluating.interval(float(row["ci_low"]), float(row["ci_high"])),
                *(percent(row["control_value"]), percent(row["untrained_value"]), row["where"]),
            ]
            for row in findings
            if row["analysis"] == analysis
        ]
        if rows:
            print(f"\n{analysis}: {title}")
            print_table((*header, "untrained", "where"), rows, text_columns=4)
    if findings:
        print("\nshown: above the highest control and the untrained network, at 95%.")
    for model, note in notes_of(result):
        print(f"{model}: {note}.")


if __name__ == "__main__":
    main()
