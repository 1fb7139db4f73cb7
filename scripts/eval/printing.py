"""What the evaluation commands print: scores, caveats, and the costs that a dry run found."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mlc_lab.base.errors import IncompleteError
from mlc_lab.report.tables import interval, percent

from ..command_line import print_table, reporting

if TYPE_CHECKING:
    from mlc_lab.evaluation.results import Result
    from mlc_lab.evaluation.summaries import Summary
    from mlc_lab.experiments.costs import Cost


@contextmanager
def running(program: str) -> Iterator[None]:
    """`reporting`, and a dry run ends by printing what it found."""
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


def _share_determined(summary: "Summary") -> float | None:
    return summary.determined_queries / summary.queries if summary.determined_queries else None
