"""Score learners, print a table, and write a result folder."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlc_lab.evaluation import kinds

from ..command_line import SEVERAL, Parser, add_task, print_table, whole_number
from . import flags

if TYPE_CHECKING:
    from mlc_lab.evaluation.results import Result

_EXPERIMENTS = {
    "validation": "Answer held-out episodes by greedy decoding, and count exactly right answers.",
    "consistency": "Change episodes in ways that must not change an answer, and see if it does.",
    "human": "Run the tasks of Lake & Baroni's human study, and compare with its participants.",
}


def build_parser() -> Parser:
    parser = Parser(prog="mlc-score", description=__doc__)
    experiments = parser.add_subparsers(dest="experiment", required=True)
    validation, consistency, human = commands = [
        experiments.add_parser(name, help=about, description=about)
        for name, about in _EXPERIMENTS.items()
    ]
    for command in commands:
        flags.add_learners(command)
        flags.add_out_dir(command)
        flags.add_shuffle_support(command)
        flags.add_preview_as_dry_run(command)
    for command in (validation, consistency):
        add_task(command)
        flags.add_validation(command, "the episodes")
        command.add_argument(
            "--episodes",
            type=flags.EPISODE_COUNT,
            metavar="N",
            help="take only N episodes of each condition, or N items of each case of a fixed "
            "split (default: all, or 200 of a task that draws them)",
        )
        flags.add_decoder_cap(command, "the longest target")
    consistency.add_argument(
        "--changes",
        **SEVERAL,
        metavar="NAME",
        help="some of rename, reorder, substitute, localism, synonym, remove and resample "
        "(default: all that the task has)",
    )
    consistency.add_argument(
        "--variants",
        type=whole_number(1, 100),
        default=kinds.VARIANTS,
        metavar="N",
        help="most variants of an episode under each change (default: %(default)s)",
    )
    human.add_argument(
        "--data",
        metavar="DIR",
        help="a folder of the participants' answers, to compare with (default: no comparison)",
    )
    human.add_argument(
        "--namings",
        "--episodes",
        type=flags.EPISODE_COUNT,
        default=kinds.NAMINGS,
        metavar="N",
        help="random assignments of words and colours to each task (default: %(default)s)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = flags.parse(build_parser(), argv)
    with flags.running("mlc-score"):
        result = _run(args)
        flags.print_summaries(result)
        flags.print_cases(result)
        if args.experiment == "human":
            _print_comparison_with_people(result)
        flags.finish(result)


def _run(args: argparse.Namespace) -> "Result":
    from mlc_lab import experiments

    options = flags.options(args)
    if args.experiment == "human":
        return experiments.human(
            args.models, args.out_dir, data=args.data, namings=args.namings, **options
        )
    episodes = {"data": args.validation, "limit": args.episodes, "decoder_cap": args.decoder_cap}
    if args.experiment == "validation":
        return experiments.validation(args.models, args.out_dir, **episodes, **options)
    changes = {"variants": args.variants} | ({"changes": args.changes} if args.changes else {})
    return experiments.consistency(args.models, args.out_dir, **episodes, **changes, **options)


def _print_comparison_with_people(result: "Result") -> None:
    from mlc_lab.evaluation.tables import records
    from mlc_lab.reporting.chapters import bias_table

    files = result.run["more_files"]
    if "people.csv" in files:
        formats = {
            "accuracy": ("accuracy", ".3%"),
            "accuracy_on_longest": ("two longest", ".1%"),
            "correlation": ("r by item", ".3f"),
            "sampled_accuracy": ("sampling", ".1%"),
            "sampled_correlation": ("its r", ".3f"),
            "lapse": ("lapse", ".3f"),
            "log_likelihood": ("log-likelihood", ".1f"),
        }
        rows = [
            [
                row["model"],
                *("" if row[k] is None else format(row[k], f) for k, (_, f) in formats.items()),
            ]
            for row in records(result.frame("people.csv"))
        ]
        print()
        print_table(["", *(name for name, _ in formats.values())], rows, text_columns=1)
    if "biases.csv" in files:
        biases = bias_table(result.table("biases.csv"))
        print()
        print_table(["task", "bias shown", *biases.header[2:]], biases.rows, biases.text_columns)


if __name__ == "__main__":
    main()
