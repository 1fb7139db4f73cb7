"""Score learners, print a table, and write a result folder."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlc_lab.data.limits import MAX_EPISODES

from ..command_line import Parser, print_table, whole_number
from . import evaluating

if TYPE_CHECKING:
    from mlc_lab.evidence.results import Result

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
        evaluating.add_learner_arguments(command)
        command.add_argument("--preview", action="store_true", dest="dry_run", help="as --dry-run")
    for command in (validation, consistency):
        command.add_argument(
            "--validation",
            default="datasets/data_algebraic/val",
            metavar="PATH",
            help="a folder of episodes, a dataset, or an episodes.jsonl (default: %(default)s)",
        )
        command.add_argument(
            "--episodes", type=whole_number(1, MAX_EPISODES), metavar="N", help="only the first N"
        )
        evaluating.add_decoder_cap(command)
    consistency.add_argument(
        "--changes",
        nargs="+",
        metavar="NAME",
        help="of rename, reorder, substitute, localism, synonym, remove, resample (default: all)",
    )
    consistency.add_argument(
        "--variants",
        type=whole_number(1, 100),
        default=3,
        metavar="N",
        help="how often to make each change to an episode (default: %(default)s)",
    )
    human.add_argument("--data", metavar="DIR", help="the participants' answers, to compare with")
    human.add_argument(
        "--namings",
        "--episodes",
        type=whole_number(1, MAX_EPISODES),
        default=100,
        metavar="N",
        help="random assignments of words and colours (default: %(default)s)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = evaluating.parse(build_parser(), argv)
    with evaluating.running("mlc-score"):
        result = _run(args)
        evaluating.print_summaries(result)
        if args.experiment == "human":
            _print_comparison_with_people(result)
        evaluating.finish(result)


def _run(args: argparse.Namespace) -> "Result":
    from mlc_lab import experiments

    options = evaluating.options(args)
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
            [row["model"], *(row[k] and format(float(row[k]), f) for k, (_, f) in formats.items())]
            for row in result.table("people.csv")
        ]
        print()
        print_table(["", *(name for name, _ in formats.values())], rows, text_columns=1)
    if "biases.csv" in files:
        table = result.table("biases.csv")
        counts = {(r["task"], r["bias"], r["model"]): f"{r['shown']} of {r['of']}" for r in table}
        models = list(dict.fromkeys(row["model"] for row in table))
        tasks = dict.fromkeys((row["task"], row["bias"]) for row in table)
        rows = [[*task, *(counts.get((*task, model), "") for model in models)] for task in tasks]
        print()
        print_table(["task", "bias shown", *models], rows, text_columns=2)


if __name__ == "__main__":
    main()
