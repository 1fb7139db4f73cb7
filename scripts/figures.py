"""Redraw figures/ from results/. Run it in a checkout: python -m scripts.figures"""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from mlc_lab.base import atomic
from mlc_lab.base.text import read_text
from mlc_lab.evidence.result_folder import read_summaries
from mlc_lab.plots.accuracy import draw_accuracies
from mlc_lab.plots.curves import draw_accuracy_against_time, draw_held_out_accuracy, draw_loss

from .command_line import Parser, reporting


def save(figure: Figure, *paths: Path) -> None:
    for path in paths:
        image = io.BytesIO()
        # Without the date, redrawing changes a file only if the figure changed.
        undated = {"CreationDate": None} if path.suffix == ".pdf" else None
        figure.savefig(image, format=path.suffix[1:], dpi=150, metadata=undated)
        atomic.write_bytes(path, image.getvalue())


def save_training_curve(records: Sequence[Mapping[str, float]], path: Path, title: str) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2, sharex=True)
    draw_loss(loss_axes, records)
    draw_held_out_accuracy(accuracy_axes, records)
    figure.suptitle(title, parse_math=False)
    save(figure, path)


def _validation(results: Path) -> Figure:
    summaries = read_summaries(results / "validation")
    figure = Figure(figsize=(6, 1.1 + 0.35 * len(summaries)), layout="constrained")
    axes = figure.subplots()
    draw_accuracies(axes, summaries)
    axes.set_title(
        f"Validation: {summaries[0].episodes} episodes, {summaries[0].queries:,} queries"
    )
    return figure


def _accuracy_against_time(results: Path) -> Figure:
    runs = json.loads(read_text(results / "benchmarks" / "training.json"))["runs"]
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    draw_accuracy_against_time(figure.subplots(), {name: r["curve"] for name, r in runs.items()})
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m scripts.figures", description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("results"), help="default: results")
    parser.add_argument("--out-dir", type=Path, default=Path("figures"), help="default: figures")
    args = parser.parse_args(argv)
    drawings = {"validation": _validation, "accuracy_against_time": _accuracy_against_time}
    with reporting(parser.prog):
        for name, draw in drawings.items():
            save(draw(args.results), args.out_dir / f"{name}.png", args.out_dir / f"{name}.pdf")
            print(f"Drew {args.out_dir / name}.png and .pdf")


if __name__ == "__main__":
    main()
