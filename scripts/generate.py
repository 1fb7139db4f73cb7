"""Sample a dataset of episodes, and write it as train/ and val/ folders of text files."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import validate
from mlc_lab.core.episodes import MAX_GENERATED_EPISODES
from mlc_lab.tasks.colours.datasets_grammar import (
    PARSE_COUNTS,
    RULE_COUNTS,
    TRAINING_EPISODES,
    VALIDATION_EPISODES,
    Parameters,
)
from mlc_lab.tasks.colours.structure import describe_tally
from mlc_lab.tasks.datasets import DatasetPlan, generate_dataset

from .command_line import Parser, add_seed, add_task, number_or_range, reporting, whole_number


def build_parser() -> Parser:
    parser = Parser(prog="mlc-generate", description=__doc__)
    parser.usage = "%(prog)s --data_dir DIR [options]"
    add = parser.add_argument
    add("--data_dir", type=Path, required=True, metavar="DIR", help="the folder to write")
    for split, default in (("train", TRAINING_EPISODES), ("val", VALIDATION_EPISODES)):
        add(
            f"--nsamp_{split}",
            type=whole_number(0, MAX_GENERATED_EPISODES),
            default=default,
            metavar="N",
            help=f"episodes in {split}/ (default: {default})",
        )
    add(
        "--sampler",
        choices=("fast", "original"),
        default="fast",
        help="both draw from one distribution; original with seed 0 gives Lake & Baroni's "
        "dataset (default: fast)",
    )
    add(
        "--mixture",
        metavar="FILE",
        help="draw both splits from the weighted items in this file (docs/reference/mixtures.md)",
    )
    add_task(parser)
    add_seed(parser)
    add(
        "--workers",
        type=whole_number(1, 60),
        default=min(8, os.cpu_count() or 1),
        metavar="N",
        help="processes for the fast sampler; the files do not depend on it (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="replace train/ and val/ if they exist")
    for split in ("train", "val"):
        group = parser.add_argument_group(f"episodes in {split}/")
        for name, field in Parameters.model_fields.items():
            default_note = "" if field.default is None else f" (default: {field.default})"
            group.add_argument(
                f"--{name}_grammar_{split}",
                type=number_or_range,
                metavar="N[-M]" if name in PARSE_COUNTS + RULE_COUNTS else "N",
                help=f"{field.description}{default_note}",
            )
    return parser


def _parameters(args: argparse.Namespace, split: str) -> Parameters:
    flags = {name: getattr(args, f"{name}_grammar_{split}") for name in Parameters.model_fields}
    given = {name: value for name, value in flags.items() if value is not None}
    return validate(Parameters, given, f"The flags for {split}/")


def _mixed(plan: DatasetPlan, args: argparse.Namespace) -> DatasetPlan:
    from mlc_lab.tasks.choosing import load_task
    from mlc_lab.tasks.mixtures import ORDINARY, MixedPlan, read_mixture, read_mixture_file

    for flag, value in vars(args).items():
        if "_grammar_" in flag and value is not None:
            raise UserError(
                f"--{flag} has no effect on a mixture or a task. Set it in the params of an item "
                "of --mixture."
            )
    family = load_task(args.task)
    if args.mixture:
        return MixedPlan(**vars(plan), items=read_mixture_file(args.mixture, family))
    return MixedPlan(**vars(plan), items=read_mixture([*ORDINARY], family))


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    with reporting("mlc-generate"):
        plan = DatasetPlan(
            sampler=args.sampler,
            seed=args.seed,
            training_episodes=args.nsamp_train,
            validation_episodes=args.nsamp_val,
            training=_parameters(args, "train"),
            validation=_parameters(args, "val"),
        )
        if args.mixture or args.task not in (None, "colours"):
            plan = _mixed(plan, args)
        folder = args.data_dir.expanduser()
        description = generate_dataset(folder, plan, workers=args.workers, overwrite=args.overwrite)
        _print(args, folder, description)


def _print(args: argparse.Namespace, folder: Path, description: Mapping[str, Any]) -> None:
    print(f"Wrote {args.nsamp_train} training and {args.nsamp_val} validation episodes to {folder}")
    print(*describe_tally(description["train"]["came_out"]), sep="\n")
    for split in ("train", "val"):
        if share := description[split].get("share_redrawn"):
            print(f"For {split}/, {share:.1%} of grammars could not meet the parameters.")


if __name__ == "__main__":
    main()
