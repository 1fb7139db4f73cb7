"""Write a row for each query, with its prompt, for other tools to ask or to train on."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.evaluation.kinds import EPISODES

from .command_line import Parser, add_seed, add_task, reporting
from .eval import design_commands, flags

if TYPE_CHECKING:
    from mlc_lab.experiments.export import ByCondition

_LM_EVAL = "lm-eval"
_TAKEN_BY = {
    "probe_file": ("probes",),
    "sweep_file": ("sweep",),
    "max_len": ("sweep",),
    "episodes": ("probes", "sweep", "validation"),
    **dict.fromkeys(("training_data", "exclude"), ("probes", "sweep")),
    **dict.fromkeys(("params", "support", "query", "sampler"), ("probes", "sweep", "train")),
}


def build_parser() -> Parser:
    parser = Parser(prog="mlc-export", description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True).add_argument
    which(
        "--probes",
        nargs="*",
        action="extend",
        metavar="NAME",
        help="the queries of mlc-battery; with no name, of --probe-file or else of all probes",
    )
    which("--sweep", metavar="NAME", help="the queries of mlc-sweep")
    which(
        "--validation",
        nargs="?",
        const="datasets/data_algebraic/val",
        metavar="PATH",
        help="the queries of mlc-score validation; with no path, the benchmark's or the task's",
    )
    which(
        "--train",
        type=flags.EPISODE_COUNT,
        metavar="N",
        help="N new episodes of the training distribution",
    )
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        required=True,
        metavar="PATH",
        help="the JSON Lines file to write, or the folder for --format lm-eval (required)",
    )
    add("--overwrite", action="store_true", help="replace other content at --out")
    add(
        "--format",
        choices=("jsonl", _LM_EVAL),
        default="jsonl",
        help="lm-eval writes a task for lm-evaluation-harness (default: %(default)s)",
    )
    add(
        "--episodes",
        type=flags.EPISODE_COUNT,
        metavar="N",
        help=f"episodes in each condition (default: {EPISODES}, or all of validation)",
    )
    add_task(parser)
    add_seed(parser)
    flags.add_vocabulary(parser)
    flags.add_prompt(add)
    design_commands.add_probe_file(parser)
    design_commands.add_sweep_choices(parser)
    design_commands.add_drawing(parser, "condition")
    parser.set_defaults(decoder_cap=None)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    for flag, owners in _TAKEN_BY.items():
        is_given = getattr(args, flag) != parser.get_default(flag)
        if is_given and all(getattr(args, owner) is None for owner in owners):
            parser.error(f"--{flag.replace('_', '-')} goes only with --{' or --'.join(owners)}")
    with reporting(parser.prog):
        from mlc_lab.experiments import export
        from mlc_lab.tasks.choosing import load_task

        family = args.task = load_task(args.task)
        episodes, out = _episodes(args), args.out.expanduser()
        rows = list(export.query_rows(episodes, family, args.prompt, args.support_order or "given"))
        name = "mlc_lab_" + re.sub(r"\W", "_", out.resolve().name, flags=re.ASCII)
        is_task = args.format == _LM_EVAL
        files = export.lm_eval_task(rows, out, name) if is_task else {out: export.as_lines(rows)}
        if is_task and out.is_file():
            raise UserError(f"{out} is a file, and --format lm-eval writes a folder. Change --out.")
        for path, content in files.items():
            if path.is_file() and path.read_bytes() != content and not args.overwrite:
                raise UserError(f"{path} holds something else. Give another --out, or --overwrite.")
        atomic.write_together(files)
        print(
            f"Wrote {len(rows):,} queries of {sum(map(len, episodes.values())):,} episodes to {out}"
        )
        if is_task:
            print(f"Give lm-eval: --include_path {out} --tasks {name} --log_samples")


def _episodes(args: argparse.Namespace) -> "ByCondition":
    from mlc_lab import experiments
    from mlc_lab.experiments.export import for_training, of_probes, of_validation

    shared = {"seed": args.seed, "vocabulary": args.vocabulary, "task": args.task}
    if args.train:
        return for_training(args.train, design_commands.drawing(args), **shared)
    if args.validation is not None:
        return of_validation(args.validation, args.episodes, **shared)
    args.episodes = args.episodes or EPISODES
    if args.sweep is not None:
        return experiments.sample_sweep(**design_commands.sweep_design(args), **shared)
    return of_probes(**design_commands.battery_design(args), **shared)


if __name__ == "__main__":
    main()
