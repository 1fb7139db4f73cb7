"""The matrix of what was trained on against what was tested."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from mlc_lab.core.conditions import YES
from mlc_lab.studies.transfer_cells import Cell


def transfer_figure(cells: Sequence[Cell], baseline: str | None) -> Figure:
    arms = list(dict.fromkeys(cell.arm for cell in cells))
    tests = list(dict.fromkeys(cell.test for cell in cells))
    figure = Figure(figsize=(3 + 0.62 * len(tests), 2.6 + 0.5 * len(arms)), layout="constrained")
    axes = figure.subplots()
    changes = np.full((len(arms), len(tests)), np.nan)
    for cell in cells:
        row, column = arms.index(cell.arm), tests.index(cell.test)
        # The parent and the ideal learner stand for reference, and are no arms.
        change = None if cell.arm.startswith("(") else cell.change
        label, is_clear = f"{cell.accuracy:.0%}", False
        if (
            change is not None
            and cell.change_ci_low is not None
            and cell.change_ci_high is not None
        ):
            changes[row, column] = 100 * change
            label = f"{round(100 * change):+d}".replace("+0", "0")
            is_clear = cell.change_ci_low > 0 or cell.change_ci_high < 0
        axes.text(
            *(column, row, label),
            ha="center",
            va="center",
            weight="bold" if is_clear else "normal",
            color="white" if abs(change or 0) > 0.55 else "black",
        )
        if cell.trained_on == YES:
            axes.add_patch(Rectangle((column - 0.46, row - 0.45), 0.92, 0.9, fill=False, lw=1.5))
    image = axes.imshow(changes, cmap="RdBu", vmin=-100, vmax=100, aspect="auto")
    plain = {"parse_math": False}
    axes.set_xticks(range(len(tests)), tests, rotation=35, ha="right", **plain)
    axes.set_yticks(range(len(arms)), arms, **plain)
    axes.set(xlabel="Tested on", ylabel="Trained on")
    axes.set_title(
        "Accuracy in %, or its change in points. Boxed: trained on. Bold: its interval excludes 0.",
        fontsize=9,
    )
    figure.colorbar(image, label=f"Change from {baseline}" if baseline else "Change", pad=0.015)
    return figure
