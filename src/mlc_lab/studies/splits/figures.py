"""Each arm's seeds as dots, beside their mean and any published figure."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mlc_lab.report.plots.palette import COLOURS, model_styles
from mlc_lab.studies.splits.measuring import FREQUENCIES
from mlc_lab.studies.study import Job, Mean, Outcome
from mlc_lab.tasks.pairs.cogs import STRUCTURAL_CASES

_MOST_CASES = 60
# A panel is as wide as its groups and this margin. Past the limit, level labels would overlap.
_MARGIN, _MOST_WIDTH_FOR_LEVEL_LABELS = 3, 14
_BREAKDOWNS = {
    "depth": "Depth of the test item",
    "frequency": "Frequency of its phrases\nin training",
    "kind": "Kind of\ngeneralisation",
}


def splits_figure(outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Figure:
    splits = list(dict.fromkeys(job.task for job in outcomes))
    figure = Figure(figsize=(10, 6.4 * len(splits)), layout="constrained")
    for name, part in zip(splits, figure.subfigures(len(splits), squeeze=False).flat, strict=True):
        part.suptitle(name)
        upper, lower = part.subfigures(2)
        for axes, where in zip(
            upper.subplots(1, 2, sharey=True), ("held_out", "test"), strict=True
        ):
            _draw_arms(axes, f"{name}/{where}", outcomes, means)
            axes.set_xlabel(f"Accuracy on the {where.replace('_', '-')} pairs")
        groups = {key: _of_breakdown(means, f"{name}/test/{key}=") for key in _BREAKDOWNS}
        varied = [key for key, group in groups.items() if any(len(v) > 1 for v in group.values())]
        keys = varied or ["frequency"]
        widths = [max(map(len, groups[key].values())) + _MARGIN for key in keys]
        panels = lower.subplots(1, len(keys), sharey=True, squeeze=False, width_ratios=widths)[0]
        for axes, key in zip(panels, keys, strict=True):
            _draw_breakdown(axes, groups[key], _BREAKDOWNS[key])
            if sum(widths) > _MOST_WIDTH_FOR_LEVEL_LABELS:
                labels = [label.get_text().replace("\n", ", ") for label in axes.get_xticklabels()]
                axes.set_xticks(axes.get_xticks(), labels, rotation=90, fontsize="small")
        panels[0].set_ylabel("Test accuracy, mean of seeds")
        # Named outright, or an arm whose name starts with _ would be left out.
        arms = list(groups[keys[0]])
        lower.legend(panels[0].get_lines(), arms, loc="outside right center", frameon=False)
    return figure


def cases_figure(means: Sequence[Mean], split: str) -> Figure | None:
    """For a test set that names the case of each item, as COGS does."""
    prefix = f"{split}/test/case="
    own = [m for m in means if m.split.startswith(prefix) and m.metric == "accuracy"]
    cases = sorted(
        {mean.split.removeprefix(prefix) for mean in own},
        key=lambda case: (case in STRUCTURAL_CASES, case),
    )
    if not 2 <= len(cases) <= _MOST_CASES:
        return None
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(cases)), layout="constrained")
    axes, styles = figure.subplots(), model_styles(dict.fromkeys(mean.arm for mean in own))
    for index, (arm, style) in enumerate(styles.items()):
        shift = 0.5 * ((index + 0.5) / len(styles) - 0.5)
        points = [
            (m.mean, cases.index(m.split.removeprefix(prefix)) + shift) for m in own if m.arm == arm
        ]
        x, y = zip(*points, strict=True)
        axes.plot(x, y, color=style.colour, marker=style.marker, linestyle="", clip_on=False)
    labels = [case + " (structural)" * (case in STRUCTURAL_CASES) for case in cases]
    axes.set_yticks(range(len(cases)), labels, parse_math=False)
    axes.set(xlabel="Test accuracy, mean of seeds", xlim=(0, 1), ylim=(len(cases) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(axes.get_lines(), list(styles), loc="outside upper right", ncols=3, frameon=False)
    return figure


def _draw_arms(
    axes: Axes, split: str, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]
) -> None:
    own = [mean for mean in means if (mean.split, mean.metric) == (split, "accuracy")]
    row = {mean.arm: index for index, mean in enumerate(own)}
    seeds = [
        (measurement.value, row[job.arm])
        for job, outcome in outcomes.items()
        for measurement in outcome.measurements
        if measurement[:2] == (split, "accuracy")
    ]
    axes.barh(list(row.values()), [m.mean for m in own], 0.6, color="#C9DFEE", label="mean")
    x, y = zip(*seeds, strict=True)
    axes.scatter(x, y, s=16, c=COLOURS[0], label="a seed", clip_on=False)
    if quoted := [(m.published, row[m.arm]) for m in own if m.published is not None]:
        x, y = zip(*quoted, strict=True)
        axes.scatter(x, y, s=220, c=COLOURS[1], marker="|", label="published", clip_on=False)
    axes.set_yticks(list(row.values()), list(row))
    axes.set(xlim=(0, 1), ylim=(len(own) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    if split.endswith("test"):
        axes.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 1))


def _of_breakdown(means: Sequence[Mean], prefix: str) -> dict[str, dict[str, float]]:
    """Each arm's accuracies, by a label that says how many items a group has."""
    own = [mean for mean in means if mean.split.startswith(prefix)]
    order = {prefix + name: index for index, name in enumerate(FREQUENCIES)}
    sizes = {mean.split: mean.mean for mean in own if mean.metric == "items"}
    by_arm: dict[str, dict[str, float]] = {}
    for mean in sorted(own, key=lambda mean: order.get(mean.split, 0)):
        if mean.metric == "accuracy":
            label = f"{mean.split.removeprefix(prefix)}\nn = {sizes[mean.split]:.0f}"
            by_arm.setdefault(mean.arm, {})[label] = mean.mean
    return by_arm


def _draw_breakdown(axes: Axes, by_arm: Mapping[str, Mapping[str, float]], label: str) -> None:
    for arm, style in model_styles(by_arm).items():
        names, accuracies = list(by_arm[arm]), list(by_arm[arm].values())
        axes.plot(names, accuracies, color=style.colour, marker=style.marker, clip_on=False)
    axes.set(xlabel=label, ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
