"""Print a result folder as a row for each probe and a column for each model; write accuracy.csv."""

from collections.abc import Sequence
from pathlib import Path

from ..command_line import Parser, print_table, reporting
from .evaluating import check_is_complete


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m scripts.eval.battery_accuracy", description=__doc__)
    parser.add_argument("--dir", type=Path, required=True, help="the --out-dir of mlc-battery")
    args = parser.parse_args(argv)
    with reporting("battery_accuracy"):
        from mlc_lab.base import atomic
        from mlc_lab.evidence.results import Result
        from mlc_lab.evidence.summaries import accuracy_table
        from mlc_lab.evidence.tables import as_csv

        result = Result(args.dir)
        if summaries := result.summaries:
            table = accuracy_table(summaries)
            atomic.write_bytes(result.path / "accuracy.csv", as_csv(table))
            cells = {
                (
                    s.condition,
                    s.model,
                ): f"{s.accuracy:.1%} ({100 * s.ci_low:.1f} to {100 * s.ci_high:.1f})"
                for s in summaries
            }
            models = list(dict.fromkeys(summary.model for summary in summaries))
            rows = [
                [name, *(cells[name, model] for model in models)] for name in result.run["settings"]
            ]
            print_table([next(iter(table[0])), *models], rows, text_columns=1)
            print(f"\nIn brackets, the 95% interval. Wrote {result.path / 'accuracy.csv'}")
        check_is_complete(result)


if __name__ == "__main__":
    main()
