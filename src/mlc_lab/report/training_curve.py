"""The picture that stands beside a checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from mlc_lab.report.images import save
from mlc_lab.report.plots.curves import draw_held_out_accuracy, draw_loss


def save_training_curve(records: Sequence[Mapping[str, float]], path: Path, title: str) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2, sharex=True)
    draw_loss(loss_axes, records)
    draw_held_out_accuracy(accuracy_axes, records)
    figure.suptitle(title, parse_math=False)
    save(figure, path)
