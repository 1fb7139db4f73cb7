"""What the evaluation commands share: their flags, and the table that they print."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from mlc_lab.base.errors import IncompleteError
from mlc_lab.learners.protocol import DEFAULT_BATCH_SIZE

from ..command_line import Parser, add_device, add_seed, print_table, reporting, whole_number

if TYPE_CHECKING:
    from mlc_lab.evidence.results import Result
    from mlc_lab.evidence.summaries import Summary
    from mlc_lab.experiments import LanguageOptions
    from mlc_lab.experiments.running import Options


def add_learner_arguments(parser: Parser, *, required: bool = True, note: str = "") -> None:
    add = parser.add_argument
    add(
        "--models",
        nargs="+",
        action="extend",
        required=required,
        metavar="MODEL",
        help="names from configs/models.json (transformer, lstm, relational), checkpoint paths, "
        "file.py:Class, module:Class, hf:MODEL, openai:MODEL, or the controls oracle, ideal, "
        "ideal_open, word_by_word and "
        f"nearest; label=MODEL names one, and labels like mine@0, mine@1 are seeds{note}",
    )
    add("--out-dir", type=Path, required=required, metavar="DIR", help="the folder to write")
    add("--overwrite", action="store_true", help="replace what another run left in --out-dir")
    add("--shuffle-support", action="store_true", help="give learners another episode's support")
    add(
        "--reference-model",
        metavar="NAME",
        help="the one of --models whose words and colours new episodes use "
        "(default: transformer if it is among them, or else the usual ones)",
    )
    add(
        "--batch-size",
        type=whole_number(1),
        default=DEFAULT_BATCH_SIZE,
        metavar="N",
        help="queries that a network answers at once (default: %(default)s)",
    )
    add("--architecture", metavar="FILE.py:CLASS", help="for a checkpoint that is not built in")
    add(
        "--vocabulary",
        metavar="fresh|FILE",
        help="other names, for learners that take any: new words in each episode, or a file's",
    )
    add_seed(parser)
    add_device(parser)
    _add_language_arguments(parser)


def _add_language_arguments(parser: Parser) -> None:
    about = "These win over an entry in configs/models.json."
    add = parser.add_argument_group("language models", about).add_argument
    add("--prompt", metavar="FILE", help="a template with {support} and {query}")
    add(
        "--support-order",
        choices=("given", "sorted", "shuffled"),
        help="of the pairs in a prompt; sorted is by length (default: given)",
    )
    add("--temperature", type=float, metavar="T", help="default: 0")
    add(
        "--max-tokens",
        type=whole_number(1),
        metavar="N",
        help="in a reply (default: 64 local, 2048 served)",
    )
    add(
        "--concurrency",
        type=whole_number(1, 256),
        metavar="N",
        help="requests at once (default: 4)",
    )
    add(
        "--constrain",
        action="store_true",
        default=None,
        help="let a local model give only the support's colours",
    )
    add("--max-requests", type=whole_number(0), metavar="N", help="stop there, ready to go on")
    add(
        "--dry-run",
        action="store_true",
        help="print a prompt, the requests and their tokens; ask nothing",
    )
    add(
        "--replies",
        type=Path,
        metavar="FILE",
        help="where replies are kept (default: in --out-dir)",
    )


@contextmanager
def running(program: str) -> Iterator[None]:
    """`reporting`, and a dry run ends by printing what it found."""
    with reporting(program):
        from mlc_lab.experiments import DryRun

        try:
            yield
        except DryRun as dry:
            for model, prompt in {
                cost.model: cost.first_prompt for cost in dry.costs[::-1]
            }.items():
                print(f"# The first prompt for {model}\n{prompt}\n")
            rows = [(*cost[:2], *(f"{n:,}" for n in cost[2:5])) for cost in dry.costs]
            header = (
                "experiment",
                "model",
                "requests",
                "prompt tokens, about",
                "reply tokens, at most",
            )
            print_table(header, rows, text_columns=2)
            print(f"\n{dry} Nothing was asked or written.")


def language_options(args: argparse.Namespace) -> "LanguageOptions":
    from mlc_lab.experiments import LanguageOptions

    keys = ("prompt", "support_order", "temperature", "max_tokens", "concurrency", "constrain")
    settings = {key: value for key in keys if (value := getattr(args, key)) is not None}
    return LanguageOptions(settings, args.max_requests, args.dry_run, args.replies)


def add_decoder_cap(parser: Parser) -> None:
    parser.add_argument(
        "--decoder-cap",
        type=whole_number(1),
        metavar="N",
        help="most tokens in an answer (default: 2 more than the longest possible target)",
    )


def parse(parser: Parser, argv: Sequence[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    args.command = parser.as_recorded(argv)
    return args


def options(args: argparse.Namespace) -> "Options":
    return {
        "seed": args.seed,
        "device": args.device,
        "batch_size": args.batch_size,
        "architecture": args.architecture,
        "reference_model": args.reference_model,
        "vocabulary": args.vocabulary,
        "language": language_options(args),
        "shuffle_support": args.shuffle_support,
        "overwrite": args.overwrite,
        "command": args.command,
    }


def print_summaries(result: "Result") -> None:
    summaries, cells = result.summaries, result.run["settings"].values()
    columns = {
        "model": [s.model for s in summaries],
        "condition": [s.condition for s in summaries],
        "episodes": [str(s.episodes) for s in summaries],
        "queries": [str(s.queries) for s in summaries],
        "trained on": [(s.trained_on or "").replace("_", " ") for s in summaries],
        "accuracy": [percent(s.accuracy, 2) for s in summaries],
        "95% interval": [interval(s.ci_low, s.ci_high) for s in summaries],
        "determined": [percent(_share_determined(s)) for s in summaries],
        "right of those": [percent(s.determined_accuracy) for s in summaries],
        "SD of seeds": [percent(s.seed_sd) for s in summaries],
        "consistency": [percent(s.consistency) for s in summaries],
        "always right": [percent(s.always_right) for s in summaries],
    }
    if len({cell.get("support", {}).get("nsupport") for cell in cells}) > 1:
        columns["right with no unseen word"] = [percent(s.seen_accuracy) for s in summaries]
    columns = {name: column for name, column in columns.items() if any(column)}
    if summaries:
        print_table(list(columns), list(zip(*columns.values(), strict=True)), text_columns=2)


def finish(result: "Result") -> None:
    """Print the caveats and the folder, and fail if the run is incomplete."""
    print()
    for model, caveats in result.caveats().items():
        if caveats:
            print(f"{model}: {'; '.join(caveats)}.")
    print(f"Results are in {result.path}")
    check_is_complete(result)


def check_is_complete(result: "Result") -> None:
    if lacking := result.run.get("incomplete"):
        counts = ", ".join(f"{model} lacks {n} episodes" for model, n in lacking.items())
        raise IncompleteError(f"{counts}, and so has no score. What was answered is kept.")


def percent(share: float | None, digits: int = 1) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def interval(low: float, high: float) -> str:
    return f"{low:.1%} to {high:.1%}"


def _share_determined(summary: "Summary") -> float | None:
    return summary.determined_queries / summary.queries if summary.determined_queries else None
