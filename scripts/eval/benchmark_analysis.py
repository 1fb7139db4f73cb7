"""What a dataset is made of, and how new its validation episodes are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlc_lab.reporting.tables import interval, percent

from ..command_line import Parser, print_table
from . import flags

if TYPE_CHECKING:
    from mlc_lab.evaluation.results import Result

_SHIPPED = ("transformer", "lstm", "relational")
_SPLITS = ("train", "val")
_COMMONEST = 8


def build_parser() -> Parser:
    parser = Parser(prog="python -m scripts.eval.benchmark_analysis", description=__doc__)
    about = "Rule shapes, lengths and counts; overlap with training; accuracy by what was seen."
    structure = parser.add_subparsers(dest="analysis", required=True).add_parser(
        "structure", help=about, description=about
    )
    structure.add_argument(
        "--dataset",
        metavar="DATASET",
        help="a folder with train/ and val/, or its name in datasets/ (default: data_algebraic)",
    )
    structure.add_argument(
        "--against",
        metavar="DATASET",
        help="another dataset, to compare their distributions (default: none)",
    )
    flags.add_learners(
        structure, optional="default: the shipped networks, or ideal for another dataset"
    )
    flags.add_out_dir(structure)
    flags.add_shuffle_support(structure)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = flags.parse(build_parser(), argv)
    with flags.running("benchmark_analysis"):
        from mlc_lab import experiments
        from mlc_lab.tasks.colours.benchmark import BENCHMARK

        dataset = args.dataset or BENCHMARK
        models = args.models or (_SHIPPED if Path(dataset).name == BENCHMARK else ["ideal"])
        result = experiments.structure(
            models, args.out_dir, dataset=dataset, against=args.against, **flags.options(args)
        )
        if result.summaries:
            _print(result)
        flags.finish(result)


def _print(result: "Result") -> None:
    ours, *others = result.run["design"]["datasets"]
    _print_distributions([r for r in result.table("distributions.csv") if r["dataset"] == ours])
    overlap = [[row["by"], row["seen"], row["of"]] for row in result.table("overlap.csv")]
    _show(("validation found in training, by", "found", "of"), overlap)
    if others:
        distances = [list(row.values()) for row in result.table("distances.csv")]
        _show(("between", "feature", "total variation"), distances, text_columns=2)
    keys = ("model", "by", "group", "episodes", "queries")
    accuracies = [
        [*map(str, names), percent(accuracy), interval(low, high)]
        for *names, accuracy, low, high in result.frame("accuracy_by_group.csv").to_numpy()
    ]
    _show((*keys, "accuracy", "95% interval"), accuracies, text_columns=3)


def _print_distributions(rows: Sequence[Mapping[str, str]]) -> None:
    shares = {(r["feature"], r["value"], r["split"]): float(r["share"]) for r in rows}
    shapes = list(dict.fromkeys(r["value"] for r in rows if r["feature"] == "rule_shape"))
    commonest = [
        [shape, *(percent(shares.get(("rule_shape", shape, split), 0), 2) for split in _SPLITS)]
        for shape in shapes[:_COMMONEST]
    ]
    _show((f"commonest of {len(shapes)} rule shapes", *_SPLITS), commonest)

    def mean(feature: str, split: str) -> str:
        terms = (int(v) * p for (f, v, s), p in shares.items() if (f, s) == (feature, split))
        return f"{sum(terms):.2f}"

    features = dict.fromkeys(r["feature"] for r in rows if r["feature"] != "rule_shape")
    _show(("mean over pairs", *_SPLITS), [[f, *(mean(f, s) for s in _SPLITS)] for f in features])


def _show(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    if rows:
        print_table(header, rows, text_columns)
        print()


if __name__ == "__main__":
    main()
