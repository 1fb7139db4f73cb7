"""Redraw figures/ from results/. Run it in a checkout: python -m scripts.figures"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from mlc_lab.base.text import read_text
from mlc_lab.evaluation.results import Result
from mlc_lab.reporting.figures import (
    TABLES,
    Scores,
    experiment_figure,
    overview_figure,
    points,
    structure_figure,
)
from mlc_lab.reporting.mechanism import TITLES, analysis_figure
from mlc_lab.reporting.plots import draw_accuracy_against_time, save

from .command_line import Parser, reporting


def _accuracy_against_time(results: Path) -> Figure:
    runs = json.loads(read_text(results / "benchmarks" / "training.json"))["runs"]
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    draw_accuracy_against_time(figure.subplots(), {name: r["curve"] for name, r in runs.items()})
    return figure


def _figures(results: Path) -> Iterator[tuple[str, Figure]]:
    suite = {
        path.parent.name: Result(path.parent) for path in sorted(results.glob("suite/*/run.json"))
    }
    for name, result in suite.items():
        yield name, experiment_figure(result.run, result.summaries)
    for name in ("battery", "long_queries"):
        result = Result(results / "recursive" / name)
        marks = points(result.summaries, "determined_accuracy")
        scores = Scores(marks, "Exact answers, on determined queries")
        yield f"recursive_{name}", experiment_figure(result.run, result.summaries, scores)
    yield "overview", overview_figure(suite["validation"], suite["length_x"], suite["battery"])
    analysis = Result(results / "benchmark_analysis")
    yield "structure", structure_figure(*(analysis.frame(f"{name}.csv") for name in TABLES))
    inspected = Result(results / "mechanism")
    for name in TITLES:
        yield name, analysis_figure(name, inspected.frame(f"{name}.csv"))
    yield "accuracy_against_time", _accuracy_against_time(results)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m scripts.figures", description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("results"), help="default: results")
    parser.add_argument("--out-dir", type=Path, default=Path("figures"), help="default: figures")
    args = parser.parse_args(argv)
    with reporting(parser.prog):
        for name, figure in _figures(args.results):
            save(figure, args.out_dir / f"{name}.png", args.out_dir / f"{name}.pdf")
            print(f"Drew {args.out_dir / name}.png and .pdf")


if __name__ == "__main__":
    main()
