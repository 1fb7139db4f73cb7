"""The figures that studies share: each arm's seeds as dots, and scores along lines of arms."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mlc_lab.reporting.plots import COLOURS, add_legend, model_styles, tidy
from mlc_lab.studies.study import Job, Outcome

Seeds = Mapping[str, Sequence[float]]
"""Each arm's value with each of its seeds."""

_MOST_COLUMNS = 4
_NOTE_HEIGHT = 0.17


def by_measure(outcomes: Mapping[Job, Outcome]) -> dict[tuple[str, str], dict[str, list[float]]]:
    """Gather the seeds' values by split and metric, and then by arm."""
    found: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for job, outcome in outcomes.items():
        for split, metric, value in outcome.measurements:
            found[split, metric][job.arm].append(value)
    return found


def draw_arms(
    axes: Axes, arms: Sequence[str], seeds: Seeds, quoted: Mapping[str, float], is_share: bool
) -> None:
    """Draw a row for each arm: a dot for each seed, their mean, and any figure from elsewhere."""
    for arm, values in seeds.items():
        row = arms.index(arm)
        if is_share:
            axes.barh(row, fmean(values), color=COLOURS[5])
        else:
            axes.vlines(fmean(values), row - 0.4, row + 0.4, color=COLOURS[5], lw=3)
        # Apart, or equal scores would show as one seed.
        offsets = np.linspace(-0.5, 0.5, len(values) + 2)[1:-1]
        axes.plot(values, row + offsets, "k.", clip_on=False)
        if arm in quoted:
            axes.plot(quoted[arm], row, "x", color=COLOURS[1], clip_on=False)
    axes.set_yticks(range(len(arms)), arms, parse_math=False)
    axes.set_ylim(max(1, len(arms)) - 0.5, -0.5)
    if is_share:
        axes.set(xlim=(0, 1), xticks=(0, 0.5, 1))
    else:
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.locator_params(axis="x", nbins=4)
    tidy(axes, "x", in_percent=is_share)


def arms_figure(
    panels: Mapping[str, Seeds],
    notes: Sequence[str],
    quoted: Mapping[str, Mapping[str, float]] | None = None,
    shares: Sequence[str] | None = None,
) -> Figure:
    """Draw a panel for each title. Those in `shares`, by default all, run from 0 to 100%."""
    arms = list(dict.fromkeys(arm for seeds in panels.values() for arm in seeds))
    size = 3 + 1.9 * max(2, len(panels)), 1.2 + 0.3 * len(arms) + _NOTE_HEIGHT * len(notes)
    figure = Figure(figsize=size, layout="constrained")
    row = figure.subplots(1, max(1, len(panels)), sharey=True, squeeze=False)[0]
    for axes, (title, seeds) in zip(row, panels.items(), strict=False):
        draw_arms(
            axes, arms, seeds, (quoted or {}).get(title, {}), shares is None or title in shares
        )
        axes.set_title(title, fontsize=10, parse_math=False)
    figure.supxlabel("\n".join(notes), size=10, parse_math=False)
    return figure


def series_figure(
    panels: Mapping[str, Mapping[str, Seeds]],
    x_label: str,
    y_label: str,
    notes: Sequence[str],
    order: Callable[[str], int] | None = None,
) -> Figure:
    """Draw in each panel a line for each name, through the seeds at each place on the x axis."""
    columns = max(1, min(len(panels), _MOST_COLUMNS))
    rows = max(1, ceil(len(panels) / columns))
    height = 1.2 + 2.2 * rows + _NOTE_HEIGHT * len(notes)
    figure = Figure(figsize=(1 + 2.6 * max(2, columns), height), layout="constrained")
    for number, (title, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, number)
        places = list(dict.fromkeys(place for line in lines.values() for place in line))
        places = sorted(places, key=order) if order else places
        drawn = []
        for name, (colour, marker, *_) in model_styles(lines).items():
            seeds = sorted((places.index(place), own) for place, own in lines[name].items())
            xs, means = [x for x, _ in seeds], [fmean(own) for _, own in seeds]
            drawn += axes.plot(xs, means, color=colour, marker=marker, label=name, clip_on=False)
            for x, own in seeds:
                axes.plot([x] * len(own), own, ".", color=colour, alpha=0.5, clip_on=False)
        axes.set_xticks(range(len(places)), places, parse_math=False)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set_ylim(0, 1)
        tidy(axes, "y")
        if number == 1 and drawn:
            add_legend(figure, drawn, loc="outside upper center", ncols=len(drawn))
    figure.supxlabel("\n".join([x_label, *notes]), size=10, parse_math=False)
    figure.supylabel(y_label, size=10)
    return figure
