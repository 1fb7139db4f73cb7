"""Compare training methods over arms and seeds. Run the same command again to resume."""

import argparse
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from mlc_lab.base.errors import UserError
from mlc_lab.studies.study import DIVERGED, Mean, StudyRequest, built_in

from .command_line import (
    SEVERAL,
    Parser,
    add_device,
    add_task,
    assignment,
    print_table,
    reporting,
    whole_number,
)

_FLAG = re.compile(r"(?<![\w/-])--\w[\w-]*")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def build_parser() -> Parser:
    parser = Parser(prog="mlc-study", description=__doc__)
    add = parser.add_argument
    add("study", nargs="?", metavar="STUDY", help="a built-in study, or a JSON config of your own")
    add("--list", action="store_true", help="name the built-in studies, and run nothing")
    add(
        "--out-dir",
        type=_path,
        metavar="DIR",
        help="the folder for results and checkpoints; needed unless --list is given",
    )
    add(
        "--quick",
        action="store_true",
        help="a smoke run of under a minute, whose numbers mean nothing",
    )
    add(
        "--arms",
        **SEVERAL,
        default=[],
        metavar="ARM",
        help="run only these arms (default: all of the study's)",
    )
    add(
        "--seeds",
        **SEVERAL,
        type=whole_number(0, 2**32 - 1),
        default=[],
        metavar="N",
        help="run each arm with these seeds (default: the study's; 0 1 2 in those built in)",
    )
    add(
        "--overwrite",
        action="store_true",
        help="replace the folder's runs that differ from this study's, and remove those that it "
        "lacks (default: refuse)",
    )
    add(
        "--resume",
        action="store_true",
        help="your word that your own architecture, objective or task has not changed, so that the "
        "folder's runs of it are kept (default: refuse)",
    )
    add_device(parser)
    add_task(parser, "the study's")
    add(
        "--data",
        type=_path,
        metavar="DIR",
        help="a folder with scan/, cogs/ or slog/ (default: MLC_DATA; what is missing is "
        "downloaded); for open_ended, the participants' answers",
    )
    add = parser.add_argument_group("several runs at once").add_argument
    add(
        "--jobs",
        type=whole_number(1, 1000),
        metavar="N",
        help="runs at once, which share out the threads and the GPUs (default: 1; all on Slurm)",
    )
    add(
        "--launcher",
        choices=("slurm", "local"),
        help="submit the runs through submitit, and wait for them; local tries that out on this "
        "machine (default: none)",
    )
    add(
        "--launcher-set",
        **SEVERAL,
        type=assignment,
        default=[],
        metavar="KEY=VALUE",
        help="submitit's parameters, as in slurm_partition=gpu gpus_per_node=1 (default: "
        "timeout_min=1440)",
    )
    add = parser.add_argument_group("studies on fixed splits").add_argument
    add(
        "--splits",
        **SEVERAL,
        default=[],
        metavar="SPLIT",
        help="several of the splits that --task takes (default: the study's)",
    )
    add(
        "--train",
        type=_path,
        metavar="FILE",
        help="your own training pairs, in place of the study's splits; needs --test",
    )
    add("--test", type=_path, metavar="FILE", help="your own test pairs; needs --train")
    add = parser.add_argument_group("studies that fine-tune").add_argument
    add(
        "--init-from",
        metavar="CHECKPOINT",
        help="the file or registered model to fine-tune (default: the study's; transformer for "
        "transfer, and transformer_human for open_ended)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    if not args.list and not (args.study and args.out_dir):
        parser.error("name a study and --out-dir, or give --list")
    with reporting("mlc-study"):
        if args.list:
            print_table(("study", "about"), list(built_in().items()), text_columns=2)
        else:
            try:
                _run(args, parser.as_recorded(argv))
            except UserError as error:
                raise UserError(_with_own_advice(str(error), parser)) from error.__cause__


def _with_own_advice(message: str, parser: Parser) -> str:
    """Training and scoring advise the flags of their own commands, which this one lacks."""
    own = set(_FLAG.findall(parser.format_usage()))
    cause, *advice = re.split(r"(?<=\.) (?=[A-Z])", message)
    kept = [sentence for sentence in advice if own.issuperset(_FLAG.findall(sentence))]
    if advice and not kept:
        kept = ["Change the study's config, or start it in another --out-dir."]
    return " ".join([cause, *kept])


def _run(args: argparse.Namespace, command: Sequence[str]) -> None:
    from mlc_lab.studies.running import Launch, run_study
    from mlc_lab.training.trainer import tune_process

    tune_process()
    headlines, notes = run_study(
        args.study,
        StudyRequest(
            args.out_dir,
            args.device,
            args.data,
            args.splits,
            args.train,
            args.test,
            args.init_from,
            args.task,
        ),
        arms=args.arms,
        seeds=args.seeds,
        quick=args.quick,
        overwrite=args.overwrite,
        resume=args.resume,
        command=command,
        launch=Launch(args.jobs, args.launcher, dict(args.launcher_set)),
    )
    header = ["split", "metric", "arm", "mean", "sd", "lead (95%)", "detectable", "published"]
    header += ["steps", "CPU s"]
    rows = list(map(_cells, headlines))
    baselines = {mean.baseline for mean in headlines if mean.baseline}
    if len(baselines) > 1:
        header.append("baseline")
        rows = [[*row, mean.baseline or ""] for row, mean in zip(rows, headlines, strict=True)]
    print_table(header, rows, text_columns=3)
    # Runs that diverged are counted over all splits.
    trained = [mean for mean in headlines if mean.metric != DIVERGED.metric] or headlines
    seeds = max(mean.seeds for mean in trained)
    baseline = f"the arm {min(baselines)}" if len(baselines) == 1 else "the baseline arm"
    print(f"\nOver {seeds} seed(s). A lead is over {baseline}, seed by seed.")
    print("A true lead of the detectable size would show in four of five such studies.")
    for note in notes:
        print(textwrap.fill(note, 100))
    print(f"Wrote runs.csv, summary.csv and figures to {args.out_dir}")
    if (page := args.out_dir / "report/index.html").exists():
        print(f"Open {page}")


def _cells(mean: Mean) -> list[str]:
    def number(value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign}z.4f}"

    lead = number(mean.lead, "+")
    if mean.lead_ci_low is not None:
        lead += f" ({number(mean.lead_ci_low, '+')} to {number(mean.lead_ci_high, '+')})"
    return [
        mean.split,
        mean.metric,
        mean.arm,
        number(mean.mean),
        number(mean.sd),
        lead,
        number(mean.detectable_lead),
        number(mean.published),
        str(mean.steps),
        f"{mean.cpu_seconds:.0f}",
    ]


if __name__ == "__main__":
    main()
