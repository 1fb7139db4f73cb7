"""The flags and the running of mlc-battery and mlc-sweep, whose own files hold their data."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.data.limits import MAX_EPISODES

from ..command_line import Parser, number_or_range, print_table, whole_number
from . import evaluating

if TYPE_CHECKING:
    from mlc_lab.data.episodes import Episode
    from mlc_lab.evidence.results import Result
    from mlc_lab.experiments import Drawing

_EPISODES, _PREVIEWED = 100, 1


def run_battery(
    built_in: Sequence[Any], argv: Sequence[str] | None, description: str | None
) -> None:
    parser = Parser(prog="mlc-battery", description=description)
    add = parser.add_argument
    add("--probes", nargs="+", action="extend", metavar="NAME", help="default: all of them")
    add(
        "--probe-file",
        type=Path,
        metavar="FILE",
        help="a JSON list of further probes; without --probes, just these run",
    )
    args = _parse(parser, argv)
    with evaluating.running(parser.prog):
        from mlc_lab import experiments
        from mlc_lab.designs.probes import probe_named, read_probe_file, read_probes

        own = read_probe_file(args.probe_file) if args.probe_file else []
        known = read_probes([*built_in, *own])
        if args.list:
            rows = [
                (n, "; ".join(map(_entry, p.entries)), _brief(p.options)) for n, p in known.items()
            ]
            print_table(("probe", "entries", "options"), rows, text_columns=3)
            return
        names = list(dict.fromkeys(args.probes or list(known)[len(built_in) if own else 0 :]))
        probes, drawing = [probe_named(known, name).model_dump() for name in names], _drawing(args)
        if args.preview:
            for probe in probes:
                _preview(
                    args,
                    experiments.sample_probe(
                        probe,
                        args.episodes,
                        vocabulary=args.vocabulary,
                        seed=args.seed,
                        drawing=drawing,
                    ),
                )
            return
        options = evaluating.options(args)
        _print(
            experiments.battery(
                args.models,
                args.out_dir,
                probes=probes,
                episodes=args.episodes,
                drawing=drawing,
                **options,
            )
        )


def run_sweep(
    built_in: Mapping[str, Any], argv: Sequence[str] | None, description: str | None
) -> None:
    parser = Parser(prog="mlc-sweep", description=description)
    add = parser.add_argument
    add("--sweep", metavar="NAME", help="the sweep to run; --list names them")
    add("--sweep-file", type=Path, metavar="FILE", help="a JSON object of further sweeps, by name")
    add(
        "--max-len",
        type=whole_number(1),
        metavar="N",
        help="the last cell of length_x, length_x_free or length_y (default: 12, at most 15)",
    )
    args = _parse(parser, argv)
    with evaluating.running(parser.prog):
        from mlc_lab import experiments
        from mlc_lab.base.settings import read_object
        from mlc_lab.designs.sweeps import read_sweep

        own = read_object(args.sweep_file.expanduser()) if args.sweep_file else {}
        if "cells" in own and isinstance(own["cells"], list):
            raise UserError(
                f'{args.sweep_file} holds a sweep with no name. Write {{"name": {{...}}}}.'
            )
        for taken in own.keys() & built_in.keys():
            raise UserError(f"2 sweeps are named {taken!r}. Rename the one in {args.sweep_file}.")
        known = {**built_in, **own}
        if args.list:
            sweeps = {name: read_sweep(known, name) for name in known}
            rows = [
                (n, s.about, " ".join(str(c.get("value")) for c in s.cells))
                for n, s in sweeps.items()
            ]
            print_table(("sweep", "what varies", "cells"), rows, text_columns=3)
            return
        name = args.sweep or (next(iter(own)) if len(own) == 1 else None)
        if name is None:
            raise UserError(f"Give --sweep NAME. {suggest('', known)}")
        read_sweep(known, name)
        design = {"definition": known[name], "max_len": args.max_len, "drawing": _drawing(args)}
        if args.preview:
            for episodes in experiments.sample_sweep(
                name, args.episodes, vocabulary=args.vocabulary, seed=args.seed, **design
            ).values():
                _preview(args, episodes)
            return
        options = evaluating.options(args)
        _print(
            experiments.sweep(
                args.models, args.out_dir, name=name, episodes=args.episodes, **design, **options
            )
        )


def _parse(parser: Parser, argv: Sequence[str] | None) -> argparse.Namespace:
    add = parser.add_argument
    add(
        "--episodes",
        "--number-samples",
        type=whole_number(1, MAX_EPISODES),
        metavar="N",
        help=f"episodes in each condition (default: {_EPISODES}, or {_PREVIEWED} for --preview)",
    )
    add("--list", action="store_true", help="print what there is to run")
    add("--preview", action="store_true", help="print episodes; it needs no model")
    evaluating.add_learner_arguments(parser, required=False)
    evaluating.add_decoder_cap(parser)
    add(
        "--training-data",
        nargs="+",
        action="extend",
        metavar="DATASET",
        help="leave out the grammars of these datasets' train/ (default: data_algebraic)",
    )
    add(
        "--exclude",
        choices=("exact", "structure", "none"),
        default="exact",
        help="leave out the same rules, the same under any names, or nothing (default: exact)",
    )
    add(
        "--sampler",
        choices=("fast", "original"),
        default="fast",
        help="original is plain rejection, and too slow for tight cells (default: fast)",
    )
    for layer, whose in (
        ("params", "both sides"),
        ("support", "the support"),
        ("query", "queries"),
    ):
        add(
            f"--{layer}",
            nargs="+",
            action="extend",
            type=_assignment,
            default=[],
            metavar="KEY=N",
            help=f"parameters for {whose}, as in maxlen=10 or func_count=1-3; these win",
        )
    args = evaluating.parse(parser, argv)
    if not (args.list or args.preview or (args.models and args.out_dir)):
        parser.error("give --models and --out-dir, or else --list or --preview")
    args.episodes = args.episodes or (_PREVIEWED if args.preview else _EPISODES)
    return args


def _assignment(text: str) -> tuple[str, int | list[int]]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=N, as in nquery=4, not {text!r}")
    return key.replace("-", "_"), number_or_range(value)


def _drawing(args: argparse.Namespace) -> "Drawing":
    from mlc_lab.data.datasets import BENCHMARK
    from mlc_lab.experiments import Drawing

    overrides = {layer: dict(getattr(args, layer)) for layer in ("params", "support", "query")}
    datasets = args.training_data or [BENCHMARK]
    return Drawing(
        args.sampler, args.exclude, datasets, {**overrides, "decoder_cap": args.decoder_cap}
    )


def _entry(entry: object) -> str:
    return " -> ".join(map(str, entry)) if isinstance(entry, list | tuple) else str(entry)


def _brief(options: Mapping[str, Any]) -> str:
    return " ".join(
        f"{key}.{_brief(value)}" if isinstance(value, dict) else f"{key}={value}"
        for key, value in options.items()
    )


def _preview(args: argparse.Namespace, episodes: Sequence["Episode"]) -> None:
    from mlc_lab.data.episode_text import format_episode
    from mlc_lab.learners.language.prompts import make_prompt
    from mlc_lab.loading.entrants import labelled
    from mlc_lab.loading.language_models import language_settings, template_of

    items, options = labelled(args.models) if args.models else {}, evaluating.language_options(args)
    for episode in episodes:
        print(f"# {episode.id}\n{format_episode(episode)}")
        for label, item in items.items():
            if settings := language_settings(str(item), options):
                query, order = episode.queries[0].input, settings.support_order
                prompt = make_prompt(template_of(settings), episode.support, query, order)
                print(f"# Its first prompt for {label}\n{prompt}\n")


def _print(result: "Result") -> None:
    evaluating.print_summaries(result)
    cells = result.run["settings"].values()
    low, high = (extreme(cell["share_redrawn"] for cell in cells) for extreme in (min, max))
    print()
    if population := next(iter(cells)).get("population"):
        common = "All cells drew from the grammars that can meet every cell."
        apart = "Under 5% of grammars can meet every cell, so each cell drew its own."
        print(common if population == "common" else apart)
    share = f"{low:.0%}" if f"{low:.0%}" == f"{high:.0%}" else f"{low:.0%} to {high:.0%}"
    print(f"Grammars redrawn: {share}. measures.csv shows what came out in each condition.")
    evaluating.finish(result)
