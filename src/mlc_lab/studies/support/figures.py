"""The supports, the images, the errors and the scores of the support study."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from mlc_lab.report.plots.palette import COLOURS
from mlc_lab.studies.study import Mean
from mlc_lab.studies.support.views import Views

_SPLITS = {"in_distribution": "In distribution", "cube": "Whole cube"}
_COLUMNS = 3
_ERROR_RANGE = (1e-3, 3.0)


def scores_figure(means: Sequence[Mean]) -> Figure:
    arms = list(dict.fromkeys(mean.arm for mean in means))
    figure = Figure(figsize=(9, 1.3 + 0.35 * len(arms)), layout="constrained")
    panels = figure.subplots(1, len(_SPLITS), sharey=True)
    for axes, (split, title) in zip(panels, _SPLITS.items(), strict=True):
        _draw_scores(axes, [mean for mean in means if mean.split == split], arms)
        axes.set(title=title, xlabel="R²")
    panels[0].set_yticks(range(len(arms)), arms)
    panels[0].set_ylim(len(arms) - 0.5, -0.5)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def supports_figure(
    supports: Mapping[str, Float[np.ndarray, "point slot latent"]], verdicts: Mapping[str, str]
) -> Figure:
    figure, panels = _planes(list(supports), height=3.2)
    for axes, (arm, latents) in zip(panels, supports.items(), strict=True):
        front, back = latents[:, :, 0].T
        axes.scatter(front, back, s=2, color=COLOURS[0], linewidths=0, rasterized=True)
        axes.set_title(f"{arm}\n{verdicts[arm]}", fontsize="small")
        axes.set(xlim=(0, 1), ylim=(0, 1))
    figure.suptitle("Training points, by two of their ten latents")
    return figure


def errors_figure(errors: Mapping[str, Float[np.ndarray, "back_x front_x"]]) -> Figure:
    figure, panels = _planes(list(errors), height=2.7)
    scale = LogNorm(*_ERROR_RANGE)
    for axes, plane in zip(panels, errors.values(), strict=True):
        xs = np.linspace(0, 1, len(plane))
        mesh = axes.pcolormesh(xs, xs, plane, norm=scale, cmap="magma", rasterized=True)
    label = "Squared error / variance of the cube's images"
    figure.colorbar(mesh, ax=panels, label=label, extend="both", aspect=30, format="{x:g}")
    figure.suptitle("Error, with the other latents fixed")
    return figure


def images_figure(views: Mapping[str, Views]) -> Figure:
    figure = Figure(figsize=(8.5, 0.5 + 1.15 * len(views)), layout="compressed")
    is_seen = next(iter(views.values())).is_in_distribution
    groups = (is_seen, ~is_seen)
    widths = [int(group.sum()) for group in groups]
    rows = figure.subplots(len(views), len(groups), width_ratios=widths, squeeze=False)
    for row, (arm, view) in zip(rows, views.items(), strict=True):
        for axes, group in zip(row, groups, strict=True):
            axes.imshow(_sheet(view.true[group], view.predicted[group]), interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
        side = view.true.shape[1]
        row[0].set_yticks([side / 2, 1.5 * side + 1], ["true", "predicted"], fontsize="small")
        row[0].tick_params(length=0)
        row[0].set_ylabel(arm.replace("_", "\n", 1), rotation=0, ha="right", va="center", size=9)
    for axes, title in zip(rows[0], _SPLITS.values(), strict=True):
        axes.set_title(title)
    return figure


def _draw_scores(axes: Axes, means: Sequence[Mean], arms: Sequence[str]) -> None:
    rows = [arms.index(mean.arm) - 0.15 for mean in means]
    label = f"Mean of {means[0].seeds} seeds, with 95% interval" if means[0].seeds > 1 else "1 seed"
    axes.plot([m.mean for m in means], rows, "o", color=COLOURS[0], markersize=4, label=label)
    for row, mean in zip(rows, means, strict=True):
        if mean.ci_low is not None and mean.ci_high is not None:
            axes.hlines(row, mean.ci_low, mean.ci_high, color=COLOURS[0])
    if quoted := [
        (m.published, arms.index(m.arm) + 0.15) for m in means if m.published is not None
    ]:
        label = "Published, at another scale"
        axes.plot(*zip(*quoted, strict=True), "x", color=COLOURS[1], markersize=5, label=label)
    for row in range(1, len(arms)):
        axes.axhline(row - 0.5, color="#DDDDDD", linewidth=0.5)
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _planes(arms: Sequence[str], height: float) -> tuple[Figure, list[Axes]]:
    """A panel for each arm, with the two sprites' x on its axes."""
    columns, rows = min(len(arms), _COLUMNS), math.ceil(len(arms) / _COLUMNS)
    figure = Figure(figsize=(1 + 2.7 * columns, 0.4 + height * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(len(arms))]
    for axes, arm in zip(panels, arms, strict=True):
        axes.set(xlabel="Front x", ylabel="Back x", aspect="equal")
        axes.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        axes.set_title(arm, fontsize="small")
    return figure, panels


def _sheet(
    *rows: UInt8[np.ndarray, "point row column channel"],
) -> UInt8[np.ndarray, "height width channel"]:
    framed = np.pad(np.stack(rows), [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in framed])
