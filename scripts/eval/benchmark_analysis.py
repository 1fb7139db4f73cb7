"""What a dataset is made of, and how new its validation episodes are."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..command_line import Parser, print_table
from . import evaluating

if TYPE_CHECKING:
    from mlc_lab.evidence.results import Result

_SHIPPED = ("transformer", "lstm", "relational")
_COMMONEST = 8


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m scripts.eval.benchmark_analysis", description=__doc__)
    about = "Rule shapes, lengths and counts; overlap with training; accuracy by what was seen."
    structure = parser.add_subparsers(dest="analysis", required=True).add_parser(
        "structure", help=about, description=about
    )
    structure.add_argument(
        "--dataset", metavar="DATASET", help="with train/ and val/ (default: data_algebraic)"
    )
    structure.add_argument("--against", metavar="DATASET", help="another dataset to compare with")
    note = " (default: the shipped networks, or for another dataset, ideal)"
    evaluating.add_learner_arguments(structure, required=False, note=note)
    args = evaluating.parse(parser, argv)
    if args.out_dir is None:
        structure.error("the following arguments are required: --out-dir")
    with evaluating.running("benchmark_analysis"):
        from mlc_lab import experiments
        from mlc_lab.data.datasets import BENCHMARK

        dataset = args.dataset or BENCHMARK
        models = args.models or (_SHIPPED if Path(dataset).name == BENCHMARK else ["ideal"])
        result = experiments.structure(
            models, args.out_dir, dataset=dataset, against=args.against, **evaluating.options(args)
        )
        if result.summaries:
            _print(result)
        evaluating.finish(result)


def _print(result: "Result") -> None:
    def show(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> None:
        if rows:
            print_table(header, rows, text_columns)
            print()

    ours = [
        r
        for r in result.table("distributions.csv")
        if r["dataset"] == result.run["design"]["datasets"][0]
    ]
    shares = {(r["feature"], r["value"], r["split"]): float(r["share"]) for r in ours}
    shapes = list(dict.fromkeys(r["value"] for r in ours if r["feature"] == "rule_shape"))
    splits = ("train", "val")
    show(
        (f"commonest of {len(shapes)} rule shapes", *splits),
        [
            [s, *(f"{shares.get(('rule_shape', s, x), 0):.2%}" for x in splits)]
            for s in shapes[:_COMMONEST]
        ],
        1,
    )

    def mean(feature: str, split: str) -> str:
        terms = (int(v) * p for (f, v, s), p in shares.items() if (f, s) == (feature, split))
        return f"{sum(terms):.2f}"

    features = dict.fromkeys(r["feature"] for r in ours if r["feature"] != "rule_shape")
    show(("mean over pairs", *splits), [[f, *(mean(f, x) for x in splits)] for f in features], 1)
    show(
        ("validation found in training, by", "found", "of"),
        [[row["by"], row["seen"], row["of"]] for row in result.table("overlap.csv")],
        1,
    )
    if result.run["design"]["datasets"][1:]:
        rows = [list(row.values()) for row in result.table("distances.csv")]
        show(("between", "feature", "total variation"), rows, 2)
    show(
        ("model", "by", "group", "episodes", "queries", "accuracy", "95% interval"),
        [
            [
                *(row[key] for key in ("model", "by", "group", "episodes", "queries")),
                evaluating.percent(float(row["accuracy"])),
                evaluating.interval(float(row["ci_low"]), float(row["ci_high"])),
            ]
            for row in result.table("accuracy_by_group.csv")
        ],
        3,
    )


if __name__ == "__main__":
    main()
