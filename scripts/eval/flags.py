"""What the evaluation commands share: their flags, and how they print a result."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlc_lab.base.errors import IncompleteError
from mlc_lab.core.episodes import MAX_EPISODES
from mlc_lab.core.task import CLUSTER
from mlc_lab.reporting.tables import interval, percent

from ..command_line import (
    SEVERAL,
    Parser,
    add_device,
    add_seed,
    print_table,
    reporting,
    whole_number,
)

if TYPE_CHECKING:
    from mlc_lab.evaluation.results import Result
    from mlc_lab.evaluation.summaries import Summary
    from mlc_lab.experiments import Drawing, LanguageOptions
    from mlc_lab.experiments.running import Cost, Options


# The flags that the evaluation commands share, and the library's options that they give.

EPISODE_COUNT = whole_number(1, MAX_EPISODES)
_NO_TEMPERATURE = "none"


def add_learners(parser: Parser, *, optional: str = "") -> None:
    """Add --models and its flags. If it is not required, `optional` says what holds without."""
    add = parser.add_argument
    add(
        "--models",
        **SEVERAL,
        required=not optional,
        metavar="MODEL",
        help="names from configs/models.json (such as transformer or recursive), checkpoint paths, "
        "file.py:Class, module:Class, hf:MODEL, openai:MODEL, answers:FILE, or the controls "
        "oracle, ideal, ideal_open, induced, word_by_word and nearest; label=MODEL names one, and "
        f"labels like mine@0 and mine@1 are seeds of one model ({optional or 'required'})",
    )
    add_architecture(parser)
    add(
        "--batch-size",
        type=whole_number(1),
        metavar="N",
        help="queries that a network answers at once (default: 128, or 64 for an hf: model)",
    )
    add(
        "--reference-model",
        metavar="NAME",
        help="the one of --models whose words and colours new episodes use "
        "(default: transformer if it is among them, or else the benchmark's names)",
    )
    add_vocabulary(parser)
    add_seed(parser)
    add_device(parser)
    _add_language_models(parser)


def add_vocabulary(parser: Parser) -> None:
    parser.add_argument(
        "--vocabulary",
        metavar="fresh|FILE",
        help="other names, for learners that take any: new words in each episode, or those of a "
        "file (default: episodes keep their names)",
    )


def add_architecture(parser: Parser) -> None:
    parser.add_argument(
        "--architecture",
        metavar="FILE.py:CLASS",
        help="the class of a checkpoint whose architecture is neither built in nor named in "
        "configs/models.json",
    )


def add_out_dir(parser: Parser, *, optional: str = "") -> None:
    """Add --out-dir and its flags. If it is not required, `optional` says when."""
    parser.add_argument(
        "--out-dir",
        type=Path,
        required=not optional,
        metavar="DIR",
        help=f"the result folder to write, or to go on with ({optional or 'required'})",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the result that --out-dir holds, and reuse none of its answers",
    )
    add_resume(parser)


def add_resume(parser: Parser) -> None:
    parser.add_argument(
        "--resume",
        action="store_true",
        help="your word that your own learner, architecture or task has not changed, so that its "
        "stored answers are reused (default: it answers again)",
    )


def add_shuffle_support(parser: Parser) -> None:
    parser.add_argument(
        "--shuffle-support",
        action="store_true",
        help="as a control, give learners the support of another episode",
    )


def add_preview_as_dry_run(parser: Parser) -> None:
    parser.add_argument(
        "--preview", action="store_true", dest="dry_run", help="the same as --dry-run"
    )


def add_validation(parser: Parser, role: str) -> None:
    parser.add_argument(
        "--validation",
        default="datasets/data_algebraic/val",
        metavar="PATH",
        help=f"{role}: a folder of episodes, a dataset, an episodes.jsonl, or a table of pairs "
        "(default: %(default)s)",
    )


def add_training_data(parser: Parser) -> None:
    parser.add_argument(
        "--training-data",
        **SEVERAL,
        metavar="DATASET",
        help="probes and sweeps leave out the grammars in these datasets' train/ "
        "(default: data_algebraic)",
    )


def add_decoder_cap(parser: Parser, longest: str) -> None:
    parser.add_argument(
        "--decoder-cap",
        type=whole_number(1),
        metavar="N",
        help="most tokens in an answer; one that goes on is wrong "
        f"(default: 2 more than {longest})",
    )


def add_prompt(add: Callable[..., object]) -> None:
    add(
        "--prompt",
        metavar="FILE",
        help="a template with {support} and {query}, or plain for one that asks for no mark "
        "(default: one that asks for the output between <answer> and </answer>)",
    )
    add(
        "--support-order",
        choices=("given", "sorted", "shuffled"),
        help="the order of the pairs in a prompt; sorted is by length (default: given)",
    )


def _add_language_models(parser: Parser) -> None:
    about = "For hf: and openai: models. These flags win over an entry in configs/models.json."
    add = parser.add_argument_group("language models", about).add_argument
    add_prompt(add)
    add(
        "--temperature",
        type=temperature,
        metavar="T",
        help="for sampling; 0 is greedy, and none leaves it to a server (default: 0)",
    )
    add(
        "--max-tokens",
        type=whole_number(1),
        metavar="N",
        help="most tokens in a reply (default: 64 for hf:, 2048 for openai:)",
    )
    add(
        "--concurrency",
        type=whole_number(1, 256),
        metavar="N",
        help="requests to a server at once (default: 4)",
    )
    add(
        "--constrain",
        action="store_true",
        default=None,
        help="let a model give only the support's colours; a server is sent a JSON schema",
    )
    add(
        "--max-requests",
        type=whole_number(0),
        metavar="N",
        help="stop after N requests; the same command goes on from there (default: no limit)",
    )
    add(
        "--dry-run",
        action="store_true",
        help="print the first prompt, and count the requests and their tokens; ask and write "
        "nothing",
    )
    add(
        "--replies",
        type=Path,
        metavar="FILE",
        help="where replies are kept, so that none is asked for twice "
        "(default: .replies.sqlite in the result folder)",
    )


def temperature(text: str) -> float | str:
    return _NO_TEMPERATURE if text.lower() == _NO_TEMPERATURE else float(text)


def language_options(args: argparse.Namespace) -> "LanguageOptions":
    from mlc_lab.experiments import LanguageOptions

    keys = ("prompt", "support_order", "temperature", "max_tokens", "concurrency", "constrain")
    settings = {key: value for key in keys if (value := getattr(args, key)) is not None}
    if args.temperature == _NO_TEMPERATURE:
        settings["temperature"] = None
    return LanguageOptions(settings, args.max_requests, args.dry_run, args.replies)


def drawing(args: argparse.Namespace, **choices: Any) -> "Drawing":
    from mlc_lab.experiments import Drawing

    return Drawing(training_data=args.training_data or Drawing.training_data, **choices)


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
        "resume": args.resume,
        "command": args.command,
        "task": getattr(args, "task", None),
    }


# What the evaluation commands print: scores, caveats, and the costs that a dry run found.

# Caveats on how the usual recipes train. They are not printed; `run.json` and the report have them.
_ROUTINE = re.compile("look-ups|(renamed|practice|tiny) episodes")


@contextmanager
def running(program: str) -> Iterator[None]:
    """Do what `reporting` does, and end a dry run by printing its costs."""
    with reporting(program):
        from mlc_lab.experiments import DryRun

        try:
            yield
        except DryRun as dry:
            _print_costs(dry.costs)
            print(f"\n{dry} Nothing was asked or written.")


def _print_costs(costs: Sequence["Cost"]) -> None:
    for model, prompt in {cost.model: cost.first_prompt for cost in costs[::-1]}.items():
        print(f"# The first prompt for {model}\n{prompt}\n")
    header = ("experiment", "model", "requests", "prompt tokens, about", "reply tokens, at most")
    rows = [(*cost[:2], *(f"{count:,}" for count in cost[2:5])) for cost in costs]
    print_table(header, rows, text_columns=2)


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
        "unread": [percent(s.unread) for s in summaries],
        "strict": [percent(s.strict_accuracy, 2) for s in summaries],
        "determined": [percent(_share_determined(s)) for s in summaries],
        "right of those": [percent(s.determined_accuracy) for s in summaries],
        "SD of seeds": [percent(s.seed_sd) for s in summaries],
        "consistency": [percent(s.consistency) for s in summaries],
        "its interval": [interval(s.consistency_ci_low, s.consistency_ci_high) for s in summaries],
        "always right": [percent(s.always_right) for s in summaries],
    }
    if len({cell.get("support", {}).get("nsupport") for cell in cells}) > 1:
        columns["right with no unseen word"] = [percent(s.seen_accuracy) for s in summaries]
    columns = {name: column for name, column in columns.items() if any(column)}
    if summaries:
        print_table(list(columns), list(zip(*columns.values(), strict=True)), text_columns=2)


def print_cases(result: "Result") -> None:
    from mlc_lab.evaluation.results import CASES
    from mlc_lab.evaluation.tables import records
    from mlc_lab.reporting.tables import case_table

    if CASES in result.run["more_files"]:
        table = case_table(records(result.frame(CASES)))
        print()
        print_table(table.header, table.rows, table.text_columns)
        print(f"{table.caption}.")


def finish(result: "Result") -> None:
    """Print the caveats and the folder, and fail if the run is incomplete."""
    from mlc_lab.evaluation.results import PREDICTIONS

    print()
    for model, caveats in result.caveats().items():
        if said := [own for own in caveats if not _ROUTINE.search(own)]:
            print(f"{model}: {'; '.join(said)}.")
    if CLUSTER in result.run.get("columns", ()):
        count = result.frame(PREDICTIONS)[CLUSTER].nunique()
        print(f"The intervals take items of one template as one unit. Templates here: {count:,}.")
    print(f"Results are in {result.path}")
    check_is_complete(result)


def check_is_complete(result: "Result") -> None:
    if lacking := result.run.get("incomplete"):
        counts = ", ".join(f"{model} lacks {n} episodes" for model, n in lacking.items())
        raise IncompleteError(f"{counts}, and so has no score. What was answered is kept.")


def _share_determined(summary: "Summary") -> float | None:
    return summary.determined_queries / summary.queries if summary.determined_queries else None
