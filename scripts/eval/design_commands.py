"""What mlc-battery and mlc-sweep do. Their own files hold the probes and sweeps."""

import argparse
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.evaluation.kinds import EPISODES

from ..command_line import SEVERAL, Parser, add_task, number_or_range, print_table, whole_number
from . import flags

if TYPE_CHECKING:
    from mlc_lab.core.episodes import Episode
    from mlc_lab.core.task import Condition
    from mlc_lab.evaluation.results import Result
    from mlc_lab.experiments import Drawing
    from mlc_lab.tasks.family import Family


# The flags of mlc-battery and mlc-sweep.

_PREVIEWED = 1
_LAYERS = {"params": "support and queries", "support": "the support", "query": "the queries"}


def battery_parser(description: str | None) -> Parser:
    parser = Parser(prog="mlc-battery", description=description)
    add = parser.add_argument
    add(
        "--probes",
        **SEVERAL,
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
            **SEVERAL,
            type=_assignment,
            default=[],
            metavar="KEY=N",
            help=f"sampling parameters for {whose}, as in maxlen=10 or func_count=1-3 "
            f"(default: the {condition}'s own)",
        )


def _assignment(text: str) -> tuple[str, object]:
    """Parse `KEY=VALUE`, where the value is a number, a range, any JSON or plain text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=N, as in nquery=4, not {text!r}")
    key = key.replace("-", "_")
    with suppress(argparse.ArgumentTypeError):
        return key, number_or_range(value)
    with suppress(ValueError):
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return key, value


# The commands


def run_battery(args: argparse.Namespace) -> None:
    from mlc_lab import experiments
    from mlc_lab.experiments.export import of_probes

    if args.list:
        _list_probes(args)
    elif args.preview:
        _preview(args, of_probes(**battery_design(args), **_naming(args)).values())
    else:
        design = battery_design(args)
        _print(experiments.battery(args.models, args.out_dir, **design, **flags.options(args)))


def battery_design(args: argparse.Namespace) -> dict[str, Any]:
    """Give the arguments of `experiments.battery` that decide its episodes."""
    _task_unless_colours(args, args.probe_file)
    probes = chosen_probes(args) or None
    return {"probes": probes, "episodes": args.episodes, "drawing": drawing(args)}


def chosen_probes(args: argparse.Namespace) -> list[Any]:
    """Give the probes that `--probes` names, or else all of `--probe-file`."""
    from mlc_lab.tasks.colours.conditions import probe_named

    if not args.probe_file:
        return args.probes or []
    known, built_in = _known_probes(args.probe_file), _known_probes(None)
    names = args.probes or [name for name in known if name not in built_in]
    return [probe_named(known, name).model_dump() for name in dict.fromkeys(names)]


def _known_probes(file: Path | None) -> dict[str, Any]:
    from mlc_lab.tasks.colours.conditions import built_in_probes, read_probe_file, read_probes

    return read_probes([*built_in_probes(), *(read_probe_file(file) if file else [])])


def _naming(args: argparse.Namespace) -> dict[str, Any]:
    return {"vocabulary": args.vocabulary, "seed": args.seed, "task": args.task}


def _list_probes(args: argparse.Namespace) -> None:
    if family := _task_unless_colours(args, args.probe_file):
        listed = [(c.label, _parameters(c)) for c in family.probe_conditions(family.probe_names)]
        print_table(("probe", "parameters"), listed, text_columns=2)
        return
    known = _known_probes(args.probe_file)
    rows = [(n, "; ".join(map(_entry, p.entries)), _brief(p.options)) for n, p in known.items()]
    print_table(("probe", "entries", "options"), rows, text_columns=3)


def run_sweep(args: argparse.Namespace) -> None:
    from mlc_lab import experiments

    if args.list:
        _list_sweeps(args)
    elif args.preview:
        _preview(args, experiments.sample_sweep(**sweep_design(args), **_naming(args)).values())
    else:
        design = sweep_design(args)
        _print(experiments.sweep(args.models, args.out_dir, **design, **flags.options(args)))


def sweep_design(args: argparse.Namespace) -> dict[str, Any]:
    """Give the arguments of `experiments.sweep` that decide its episodes."""
    _task_unless_colours(args, args.sweep_file)
    own = own_sweeps(args.sweep_file)
    name = args.sweep or (next(iter(own)) if len(own) == 1 else "")
    if (known := [*args.task.sweep_names, *own]) and name not in known:
        problem = f"There is no sweep {name!r}." if name else "Give --sweep NAME."
        raise UserError(f"{problem} {suggest(name, known)}")
    return {
        "name": name,
        "definition": own.get(name),
        "max_len": args.max_len,
        "episodes": args.episodes,
        "drawing": drawing(args),
    }


def own_sweeps(path: Path | None) -> dict[str, Any]:
    from mlc_lab.base.settings import read_object
    from mlc_lab.tasks.colours.conditions import built_in_sweeps

    sweeps = read_object(path.expanduser()) if path else {}
    if isinstance(sweeps.get("cells"), list):
        raise UserError(f'{path} holds a sweep with no name. Write {{"name": {{...}}}}.')
    for taken in sweeps.keys() & built_in_sweeps().keys():
        raise UserError(f"2 sweeps are named {taken!r}. Rename the one in {path}.")
    return sweeps


def _list_sweeps(args: argparse.Namespace) -> None:
    from mlc_lab.tasks.colours.conditions import built_in_sweeps, read_sweep

    if family := _task_unless_colours(args, args.sweep_file):
        cells = {name: family.sweep_cells(name).conditions for name in family.sweep_names}
        listed = [(name, " ".join(cell.label for cell in own)) for name, own in cells.items()]
        print_table(("sweep", "cells"), listed, text_columns=2)
        return
    known = {**built_in_sweeps(), **own_sweeps(args.sweep_file)}
    sweeps = {name: read_sweep(known, name) for name in known}
    rows = [(n, s.about, " ".join(str(c.get("value")) for c in s.cells)) for n, s in sweeps.items()]
    print_table(("sweep", "what varies", "cells"), rows, text_columns=3)


def _task_unless_colours(args: argparse.Namespace, own_file: object) -> "Family | None":
    """Load `--task` into `args`, so that it is imported once. Give it, or None for the colours."""
    from mlc_lab.tasks.choosing import load_task

    family = args.task = load_task(args.task)
    if family.benchmark:
        return None
    if own_file:
        raise UserError(f"The probes and sweeps of {family.name} are its own. Drop {own_file}.")
    return family


def _parameters(probe: "Condition") -> str:
    return _brief(probe.design.record()["parameters"]) if probe.design else ""


def _entry(entry: object) -> str:
    return " -> ".join(map(str, entry)) if isinstance(entry, list | tuple) else str(entry)


def _brief(options: Mapping[str, Any]) -> str:
    return " ".join(
        f"{key}.{_brief(value)}" if isinstance(value, dict) else f"{key}={value}"
        for key, value in options.items()
    )


def _preview(args: argparse.Namespace, conditions: Iterable[Sequence["Episode"]]) -> None:
    from mlc_lab.learners.prompts import make_prompt
    from mlc_lab.loading import labelled, language_settings, registered_models, template_of
    from mlc_lab.tasks.episode_files import format_episode

    registry, options = registered_models() if args.models else {}, flags.language_options(args)
    prompting = {
        label: (template_of(settings, args.task), settings.support_order)
        for label, item in (labelled(args.models, registry) if args.models else {}).items()
        if (settings := language_settings(str(item), options, registry))
    }
    for episode in chain.from_iterable(conditions):
        print(f"# {episode.id}\n{format_episode(episode)}")
        for label, (template, order) in prompting.items():
            prompt = make_prompt(template, episode.support, episode.queries[0].input, order)
            print(f"# Its first prompt for {label}\n{prompt}\n")


def _print(result: "Result") -> None:
    flags.print_summaries(result)
    if "measures.csv" in result.run["more_files"]:
        _print_redrawn(result)
    flags.finish(result)


def _print_redrawn(result: "Result") -> None:
    cells = result.run["settings"].values()
    low, high = (extreme(cell["share_redrawn"] for cell in cells) for extreme in (min, max))
    print()
    if population := next(iter(cells)).get("population"):
        common = "All cells drew from the grammars that can meet every cell."
        apart = "Under 5% of grammars can meet every cell, so each cell drew its own."
        print(common if population == "common" else apart)
    share = f"{low:.0%}" if f"{low:.0%}" == f"{high:.0%}" else f"{low:.0%} to {high:.0%}"
    print(f"Grammars redrawn: {share}. measures.csv shows what came out in each condition.")
