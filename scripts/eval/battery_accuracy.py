"""Print a result folder as a row for each probe and a column for each model; write accuracy.csv."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlc_lab.reporting.tables import with_interval

from ..command_line import Parser, print_table, reporting
from .flags import check_is_complete

if TYPE_CHECKING:
    from mlc_lab.evaluation.summaries import Summary


def build_parser() -> Parser:
    parser = Parser(prog="python -m scripts.eval.battery_accuracy", description=__doc__)
    parser.add_argument(
        "--dir", type=Path, required=True, help="the --out-dir of mlc-battery (required)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    with reporting("battery_accuracy"):
        from mlc_lab.base import atomic
        from mlc_lab.evaluation.results import Result, finished_predictions
        from mlc_lab.evaluation.summaries import accuracy_table, summarise
        from mlc_lab.evaluation.tables import as_csv

        result = Result(args.dir)
        # From the predictions, whose hash is on record: a spreadsheet may have rounded the summary.
        if summaries := summarise(finished_predictions(result)):
            table = accuracy_table(summaries)
            atomic.write_bytes(result.path / "accuracy.csv", as_csv(table))
            _print(next(iter(table[0])), summaries)
            print(f"\nIn brackets, the 95% interval. Wrote {result.path / 'accuracy.csv'}")
        check_is_complete(result)


def _print(corner: str, summaries: Sequence["Summary"]) -> None:
    rows: dict[str, dict[str, str]] = {}
    for s in summaries:
        rows.setdefault(s.condition, {})[s.model] = with_interval(s.accuracy, s.ci_low, s.ci_high)
    header = [corner, *next(iter(rows.values()))]
    print_table(header, [[name, *cells.values()] for name, cells in rows.items()], text_columns=1)


if __name__ == "__main__":
    main()
