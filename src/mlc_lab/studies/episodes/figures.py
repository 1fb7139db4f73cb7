"""The arms' accuracies: in a table, and for each seed by arm and along lines of arms."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import ceil
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from mlc_lab.report.plots.palette import COLOURS, model_styles
from mlc_lab.report.tables import Table
from mlc_lab.studies.study import Job, Mean, Outcome

_MOST_COLUMNS = 4
_NOTE_HEIGHT = 0.17


def _by_test(outcomes: Mapping[Job, Outcome]) -> dict[str, dict[tuple[str, str], list[float]]]:
    """The seeds' percentages, by the arm and by what else was changed for scoring."""
    found: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for job, outcome in outcomes.items():
        for test, metric, value in outcome.measurements:
            found[test][job.arm, metric.removeprefix("accuracy")].append(100 * value)
    return found


def arms_table(means: Sequence[Mean]) -> Table:
    tests = list(dict.fromkeys(mean.split for mean in means))
    rows: dict[str, dict[str, Mean]] = defaultdict(dict)
    for mean in means:
        rows[mean.arm + mean.metric.removeprefix("accuracy")][mean.split] = mean

    def cell(mean: Mean | None) -> str:
        spread = f" ({100 * mean.sd:.1f})" if mean and mean.sd is not None else ""
        return f"{100 * mean.mean:.1f}{spread}" if mean else ""

    def line(name: str, own: Mapping[str, Mean]) -> list[str]:
        first = next(iter(own.values()))
        costs = str(first.seeds), f"{first.cpu_seconds / 60:.1f}"
        return [name, *(cell(own.get(test)) for test in tests), *costs]

    header = ["Arm", *tests, "Seeds", "CPU minutes"]
    return Table("arms", "", header, [line(*row) for row in rows.items()])


def arms_figure(outcomes: Mapping[Job, Outcome], queries: str, notes: Sequence[str]) -> Figure:
    tests = _by_test(outcomes)
    rows = list(dict.fromkeys(row for arms in tests.values() for row in arms))
    height = 1.4 + 0.3 * len(rows) + _NOTE_HEIGHT * len(notes)
    figure = Figure(figsize=(3 + 1.7 * len(tests), height), layout="constrained")
    panels = figure.subplots(1, max(1, len(tests)), sharey=True, squeeze=False)[0]
    for axes, (test, arms) in zip(panels, tests.items(), strict=False):
        for row, seeds in arms.items():
            axes.barh(rows.index(row), fmean(seeds), color=COLOURS[5])
            # Apart, or equal scores would show as one seed.
            offsets = np.linspace(-0.5, 0.5, len(seeds) + 2)[1:-1]
            axes.plot(seeds, rows.index(row) + offsets, "k.", clip_on=False)
        axes.set_title(test, fontsize=10, parse_math=False)
        axes.set(xlim=(0, 100), xticks=(0, 50, 100))
    panels[0].set_yticks(range(len(rows)), map("".join, rows), parse_math=False)
    panels[0].invert_yaxis()
    label = f"{queries} right, %. A bar is the mean, and a dot a seed."
    figure.supxlabel("\n".join([label, *notes]), size=10, parse_math=False)
    return figure


def series_figure(
    outcomes: Mapping[Job, Outcome],
    points: Mapping[str, tuple[str, str]],
    x_label: str,
    queries: str,
    notes: Sequence[str],
) -> Figure:
    tests, places = _by_test(outcomes), list(dict.fromkeys(place for _, place in points.values()))
    columns = max(1, min(len(tests), _MOST_COLUMNS))
    rows = max(1, ceil(len(tests) / columns))
    height = 1.2 + 2.2 * rows + _NOTE_HEIGHT * len(notes)
    figure = Figure(figsize=(1 + 2.6 * columns, height), layout="constrained")
    for number, (test, arms) in enumerate(tests.items(), start=1):
        axes = figure.add_subplot(rows, columns, number)
        lines: dict[str, dict[int, list[float]]] = defaultdict(dict)
        for (arm, change), seeds in arms.items():
            if arm in points:
                lines[points[arm][0] + change][places.index(points[arm][1])] = seeds
        for line, style in model_styles(lines).items():
            xs, colour = sorted(lines[line]), style.colour
            means = [fmean(lines[line][x]) for x in xs]
            axes.plot(xs, means, color=colour, marker=style.marker, label=line, clip_on=False)
            for x, seeds in lines[line].items():
                axes.plot([x] * len(seeds), seeds, ".", color=colour, alpha=0.5, clip_on=False)
        axes.set_xticks(range(len(places)), places, parse_math=False)
        axes.set_title(test, fontsize=10, parse_math=False)
        axes.set_ylim(0, 100)
        if number == 1 and lines:
            for text in figure.legend(loc="outside upper center", ncols=len(lines)).get_texts():
                text.set_parse_math(False)
    figure.supxlabel("\n".join([x_label, *notes]), size=10, parse_math=False)
    figure.supylabel(f"{queries} right, %", size=10)
    return figure
