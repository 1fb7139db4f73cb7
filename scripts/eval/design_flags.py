"""The flags of mlc-battery and mlc-sweep."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlc_lab.base.errors import UserError
from mlc_lab.evaluation.defaults import EPISODES

from ..command_line import Parser, add_task, number_or_range, whole_number
from . import flags

if TYPE_CHECKING:
    from mlc_lab.experiments import Drawing

_PREVIEWED = 1
_LAYERS = {"params": "support and queries", "support": "the support", "query": "the queries"}


def battery_parser(description: str | None) -> Parser:
    parser = Parser(prog="mlc-battery", description=description)
    add = parser.add_argument
    add(
        "--probes",
        **flags.SEVERAL,
        metavar="NAME",
        help="the probes to run; --list names them "
        "(default: those of --probe-file, or else all that are built in)",
    )
    add_probe_file(parser)
    _add_shared(parser, "probe")
    return parser


def add_probe_file(parser: Parser) -> None:
    about = "a JSON list of your own probes"
    parser.add_argument("--probe-file", type=Path, metavar="FILE", help=about)


def sweep_parser(description: str | None) -> Parser:
    parser = Parser(prog="mlc-sweep", description=description)
    add = parser.add_argument
    add(
        "--sweep",
        metavar="NAME",
        help="the sweep to run; --list names them (required unless --sweep-file holds just one)",
    )
    add_sweep_choices(parser)
    _add_shared(parser, "cell")
    return parser


def add_sweep_choices(parser: Parser) -> None:
    add = parser.add_argument
    add("--sweep-file", type=Path, metavar="FILE", help="a JSON object of your own sweeps by name")
    add(
        "--max-len",
        type=whole_number(1),
        metavar="N",
        help="the last cell of length_x, length_x_free or length_y, at most 15 (default: 12)",
    )


def parse(parser: Parser, argv: Sequence[str] | None) -> argparse.Namespace:
    args = flags.parse(parser, argv)
    if not (args.list or args.preview or (args.models and args.out_dir)):
        parser.error("give --models and --out-dir, or else --list or --preview")
    args.episodes = args.episodes or (_PREVIEWED if args.preview else EPISODES)
    return args


def drawing(args: argparse.Namespace) -> "Drawing":
    layers = {layer: dict(getattr(args, layer)) for layer in _LAYERS}
    overrides = {**layers, "decoder_cap": args.decoder_cap}
    return flags.drawing(args, sampler=args.sampler, exclude=args.exclude, overrides=overrides)


def read_sweep_file(path: Path | None) -> dict[str, Any]:
    from mlc_lab.base.settings import read_object

    sweeps = read_object(path.expanduser()) if path else {}
    if isinstance(sweeps.get("cells"), list):
        raise UserError(f'{path} holds a sweep with no name. Write {{"name": {{...}}}}.')
    return sweeps


def _add_shared(parser: Parser, condition: str) -> None:
    add = parser.add_argument
    add(
        "--episodes",
        "--number-samples",
        type=flags.EPISODE_COUNT,
        metavar="N",
        help=f"episodes for each {condition} (default: {EPISODES}, or {_PREVIEWED} with --preview)",
    )
    add("--list", action="store_true", help="print what there is to run, and stop")
    add(
        "--preview",
        action="store_true",
        help="print episodes, with the first prompt for each language model in --models, and stop",
    )
    add_task(parser)
    unless = "required without --list or --preview"
    flags.add_learners(parser, optional=unless)
    flags.add_out_dir(parser, optional=unless)
    flags.add_shuffle_support(parser)
    flags.add_decoder_cap(parser, f"the longest target that the {condition} allows")
    add_drawing(parser, condition)


def add_drawing(parser: Parser, condition: str) -> None:
    add = parser.add_argument
    flags.add_training_data(parser)
    add(
        "--exclude",
        choices=("exact", "structure", "none"),
        default="exact",
        help="which grammars of --training-data to leave out: those with the same rules, those "
        "with the same operator rules under any names, or none (default: %(default)s)",
    )
    add(
        "--sampler",
        choices=("fast", "original"),
        default="fast",
        help="how pairs are drawn; original is plain rejection, and too slow for tight "
        "constraints (default: %(default)s)",
    )
    for layer, whose in _LAYERS.items():
        add(
            f"--{layer}",
            **flags.SEVERAL,
            type=_assignment,
            default=[],
            metavar="KEY=N",
            help=f"sampling parameters for {whose}, as in maxlen=10 or func_count=1-3 "
            f"(default: the {condition}'s own)",
        )


def _assignment(text: str) -> tuple[str, object]:
    """A task's parameters may be any JSON or plain text. Those of the colours are checked later."""
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=N, as in nquery=4, not {text!r}")
    key = key.replace("-", "_")
    with suppress(argparse.ArgumentTypeError):
        return key, number_or_range(value)
    with suppress(ValueError):
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    return key, value
