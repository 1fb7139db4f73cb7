"""Score learners, print a table, and write a result folder."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlc_lab.base import paths
from mlc_lab.learners.protocol import DEFAULT_BATCH_SIZE

from ..command_line import Parser, add_device, add_seed, print_table, reporting, whole_number

if TYPE_CHECKING:
    from mlc_lab.evidence.tables import Summary


def build_parser() -> Parser:
    parser = Parser(prog="mlc-score", description=__doc__)
    experiments = parser.add_subparsers(dest="experiment", required=True)
    about = "Answer held-out episodes by greedy decoding, and count the exactly right answers."
    validation = experiments.add_parser("validation", help=about, description=about)
    add = validation.add_argument
    add(
        "--models",
        nargs="+",
        action="extend",
        required=True,
        metavar="MODEL",
        help="names from configs/models.json (transformer, lstm, relational), checkpoint paths, "
        "or oracle; label=MODEL names one",
    )
    add("--out-dir", type=Path, required=True, metavar="DIR", help="the result folder")
    add(
        "--validation",
        default="datasets/data_algebraic/val",
        metavar="PATH",
        help="a folder of episodes, a dataset, or an episodes.jsonl (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="replace what another run left in --out-dir")
    add(
        "--decoder-cap",
        type=whole_number(1),
        metavar="N",
        help="most tokens in an answer (default: 2 more than the longest target)",
    )
    add(
        "--batch-size",
        type=whole_number(1),
        default=DEFAULT_BATCH_SIZE,
        metavar="N",
        help="queries that a network answers at once (default: %(default)s)",
    )
    add("--architecture", metavar="FILE.py:CLASS", help="for a checkpoint that is not built in")
    add_seed(validation)
    add_device(validation)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_args(arguments)
    with reporting("mlc-score"):
        _score_validation(args, command=["mlc-score", *map(_portable_argument, arguments)])


def _score_validation(args: argparse.Namespace, command: Sequence[str]) -> None:
    from mlc_lab.data.datasets import load_split
    from mlc_lab.designs.conditions import Condition
    from mlc_lab.evidence.evaluation import evaluate
    from mlc_lab.evidence.result_folder import read_caveats
    from mlc_lab.loading import load_entrants

    episodes = list(load_split(args.validation, "val"))
    entrants = load_entrants(
        args.models, device=args.device, batch_size=args.batch_size, architecture=args.architecture
    )
    condition = Condition("validation", "validation", decoder_cap=args.decoder_cap)
    out_dir = args.out_dir.expanduser()
    summaries = evaluate(
        entrants,
        {condition: episodes},
        out_dir,
        seed=args.seed,
        command=command,
        overwrite=args.overwrite,
    )
    _print_summaries(summaries)
    print()
    for model, caveats in read_caveats(out_dir).items():
        if caveats:
            print(f"{model}: {'; '.join(caveats)}.")
    print(f"Results are in {args.out_dir}")


def _portable_argument(argument: str) -> str:
    parts = argument.split("=", 1)
    return "=".join(paths.portable(part) if Path(part).is_absolute() else part for part in parts)


def _print_summaries(summaries: Sequence["Summary"]) -> None:
    header = ("model", "condition", "episodes", "queries", "accuracy", "95% interval")
    rows = [
        (
            *(s.model, s.condition, str(s.episodes), str(s.queries)),
            *(f"{s.accuracy:.2%}", f"{s.ci_low:.1%} to {s.ci_high:.1%}"),
        )
        for s in summaries
    ]
    print_table(header, rows, text_columns=2)


if __name__ == "__main__":
    main()
