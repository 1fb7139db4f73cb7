"""Train a network on episodes or a split. A config flag takes a path or a name in configs/."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from mlc_lab.base.errors import UserError

from .command_line import (
    SEVERAL,
    Parser,
    add_device,
    add_seed,
    add_task,
    assignment,
    positive_number,
    reporting,
    whole_number,
)


def build_parser() -> Parser:
    parser = Parser(prog="mlc-train", description=__doc__)
    add = parser.add_argument
    add(
        "--model_name",
        metavar="NAME",
        help="mlc_transformer, mlc_lstm, mlc_relational, mlc_recursive, mlc_decoder, hf:MODEL to "
        "fine-tune a pretrained one, or your own as file.py:Class (default: that of --init-from, "
        "else mlc_transformer)",
    )
    add(
        "--additional-context",
        action=argparse.BooleanOptionalAction,
        help="put the support in the encoder's input (default: yes, unless the model config or "
        "--init-from says no)",
    )
    add(
        "--model_config_file",
        metavar="FILE",
        help="the network's layers, width and dropout (default: those of --init-from, else the "
        "architecture's own, such as MLC_TRANSFORMER_config.json)",
    )
    add(
        "--train_config_file",
        metavar="FILE",
        help="the recipe: episodes, optimiser and curriculum (default: the architecture's own, "
        "such as train_config_lstm.json, else train_config.json)",
    )
    add(
        "--objective",
        metavar="NAME",
        help="what training minimises: supervised, grpo, maml, or your own as file.py:Class "
        "(default: the recipe's, else supervised)",
    )
    add(
        "--dataset_config_file",
        metavar="FILE",
        default="dataset_config.json",
        help="the dataset or mixture, and the training condition (default: %(default)s)",
    )
    add(
        "--set",
        **SEVERAL,
        type=assignment,
        default=[],
        metavar="KEY=VALUE",
        help="change keys of those three configs, as in width=64 epochs=2 (default: none)",
    )
    add(
        "--dir_model",
        type=Path,
        metavar="DIR",
        default=Path("out_models"),
        help="the folder for the checkpoint and its log (default: %(default)s)",
    )
    add(
        "--fn_out_model",
        metavar="FILE",
        default="net.pt",
        help="the checkpoint's file name (default: %(default)s)",
    )
    add(
        "--resume",
        action="store_true",
        help="go on with this run, or start it if it is new (default: refuse an existing run)",
    )
    add(
        "--init-from",
        metavar="CHECKPOINT",
        help="start a new run from the weights of this file or registered model, such as lstm "
        "(default: new weights)",
    )
    add(
        "--max-steps",
        type=whole_number(1),
        metavar="N",
        help="stop, ready for --resume, once the run has taken N steps in all (default: no limit)",
    )
    add(
        "--max-minutes",
        type=positive_number,
        metavar="M",
        help="stop, ready for --resume, after M more minutes of training (default: no limit)",
    )
    add(
        "--workers",
        type=whole_number(0),
        metavar="N",
        help="processes that prepare batches (default: 4 for CUDA on Linux, "
        "else 0); the weights do not depend on it",
    )
    add(
        "--tensorboard",
        action="store_true",
        help="also log for TensorBoard, beside the checkpoint; needs the extra tensorboard",
    )
    add_task(parser)
    add_seed(parser)
    add_device(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    with reporting("mlc-train"):
        _train(args)


def _train(args: argparse.Namespace) -> None:
    from mlc_lab.models.devices import choose_device
    from mlc_lab.training.loop import RunFiles, train
    from mlc_lab.training.plan import make_plan
    from mlc_lab.training.trainer import tune_process

    device = choose_device(args.device)
    plan = make_plan(
        model_name=args.model_name,
        model_config_file=args.model_config_file,
        train_config_file=args.train_config_file,
        dataset_config_file=args.dataset_config_file,
        additional_context=args.additional_context,
        seed=args.seed,
        init_from=args.init_from,
        objective=args.objective,
        task=args.task,
        changes=dict(args.set),
    )
    if not Path(args.fn_out_model).suffix:
        raise UserError("--fn_out_model needs a file name with an extension, such as net.pt.")
    files = RunFiles(args.dir_model.expanduser() / args.fn_out_model)
    tune_process()
    with _tensorboard(files.tensorboard if args.tensorboard else None) as on_record:
        outcome = train(
            plan,
            files,
            device,
            resume=args.resume,
            max_steps=args.max_steps,
            max_minutes=args.max_minutes,
            workers=args.workers,
            on_record=on_record,
        )
    if outcome.is_leader:
        print(f"Saved {files.checkpoint} after step {outcome.steps} of {plan.train.total_steps}.")
        if not outcome.is_finished:
            print("To go on, repeat the command with --resume, and no --max-steps or a higher one.")
    if outcome.signal_number and not outcome.is_finished:
        raise SystemExit(128 + outcome.signal_number)


@contextmanager
def _tensorboard(folder: Path | None) -> Iterator[Callable[[Mapping[str, float]], None]]:
    if folder is None:
        yield lambda record: None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError(
            "--tensorboard needs an extra. Install it with: uv sync --extra tensorboard"
        ) from None
    writers: list[SummaryWriter] = []

    def write(record: Mapping[str, float]) -> None:
        # Opened at the first record, so that a refused run or another rank leaves no file.
        if not writers:
            writers.append(SummaryWriter(folder, purge_step=int(record["step"])))
        for name, value in record.items():
            if name != "step":
                writers[0].add_scalar(name, value, record["step"])

    try:
        yield write
    finally:
        for writer in writers:
            writer.close()


if __name__ == "__main__":
    main()
