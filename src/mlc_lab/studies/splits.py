"""Training methods on fixed splits. Every arm runs through the one training loop."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode, Example, Task, Words
from mlc_lab.core.task import VALIDATION, Condition
from mlc_lab.evaluation.results import STUDY_RUNS
from mlc_lab.models import decoding
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.reporting.plots import draw_arms, image_files, model_styles, series_figure, tidy
from mlc_lab.studies.networks import NetworkStudy, Setting, Trained, without_diverged
from mlc_lab.studies.split_plans import (
    DEV_ACCURACY,
    Planner,
    Recipe,
    SplitsConfig,
    candidates_for,
    recipe_for,
)
from mlc_lab.studies.study import Job, Mean, Measurement, Outcome, StudyRequest, by_measure
from mlc_lab.tasks.pairs import fixed_splits, scan
from mlc_lab.tasks.pairs.cogs import STRUCTURAL_CASES
from mlc_lab.tasks.pairs.fixed_splits import OWN, FixedSplit, as_episodes, read_fixed_split
from mlc_lab.training.objectives import Reward, rewards_of, share_without_variance
from mlc_lab.training.plan import Plan

# What is measured of a network that was trained on a fixed split.

THIRDS = ("low", "middle", "high")

_PAIRS_AT_ONCE = 128
_TRIES = 8
_PHRASE_LENGTH = 3
_INPUTS_SAMPLED = 256


def accuracies(
    network: Architecture, split: FixedSplit, support: tuple[Example, ...], made: Set[Example]
) -> Iterator[Measurement]:
    """Score each part of the split. A pair that the method `made` does not count as held out."""
    tested = chances(network, [item.pair for item in split.test], support)
    if held_out := [pair for pair in split.held_out if pair not in made]:
        yield from scores(split, "held_out", chances(network, held_out, support))
    if made and split.held_out:
        yield Measurement(f"{split.name}/held_out", "items", len(held_out))
    if split.dev:
        yield from scores(split, "dev", chances(network, split.dev, support))
    yield from scores(split, "test", tested)
    for name, members in breakdown(split).items():
        where = f"{split.name}/test/{name}"
        yield Measurement(where, "accuracy", fmean(tested[index][0] for index in members))
        yield Measurement(where, "items", len(members))


def scores(split: FixedSplit, part: str, found: Sequence[tuple[bool, float]]) -> list[Measurement]:
    metrics: dict[str, Sequence[float]] = {
        "accuracy": [is_right for is_right, _ in found],
        "pass@1": [chance for _, chance in found],
        f"pass@{_TRIES}": [1 - (1 - chance) ** _TRIES for _, chance in found],
    }
    return [Measurement(f"{split.name}/{part}", name, fmean(v)) for name, v in metrics.items()]


def breakdown(split: FixedSplit) -> dict[str, list[int]]:
    """Find the test items of each depth (or length, without trees), frequency and case."""
    counts = Counter(phrase for pair in split.train for phrase in set(_phrases(pair.input)))
    usage = [fmean(counts[phrase] for phrase in _phrases(item.pair.input)) for item in split.test]
    lengths = [len(item.pair.output) for item in split.test]
    groups: dict[tuple[str, int | str], list[int]] = defaultdict(list)
    items = zip(split.test, _thirds(usage), _thirds(lengths), strict=True)
    for index, ((pair, case), frequency, length) in enumerate(items):
        kind = "structural" if case in STRUCTURAL_CASES else "lexical"
        labels = {
            "depth": split.depth(pair),
            "length": None if split.language else length,
            "frequency": frequency,
            "kind": kind if case and split.name.startswith("cogs") else None,
            "case": case or None,
        }
        for key, value in labels.items():
            if value is not None:
                groups[key, value].append(index)
    return {f"{key}={value}": groups[key, value] for key, value in sorted(groups)}


def _thirds(values: Sequence[float]) -> list[str]:
    ranked = sorted(values)
    ends = [ranked[(third * len(ranked) - 1) // 3] for third in (1, 2)]
    return [THIRDS[bisect_left(ends, value)] for value in values]


def count_made(split: FixedSplit, recipe: Recipe, made: Set[Example]) -> Iterator[Measurement]:
    """Count the pairs that a method added, those that are true, and those that are test items."""
    counts = {"new_pairs": len(made)}
    if split.language == "scan":
        counts["true_pairs"] = len(made & scan.pairs())
    counts["test_items_recreated"] = sum(item.pair in made for item in split.test)
    where = "recombined" if recipe.method == "recombination" else "made"
    for metric, value in counts.items():
        yield Measurement(f"{split.name}/{where}", metric, value)


def groups_without_variance(
    network: Architecture, split: FixedSplit, size: int, seed: int
) -> Iterator[Measurement]:
    """Measure how often all samples of a training input get the same reward."""
    pairs = stream(0, "groups").sample(split.train, min(_INPUTS_SAMPLED, len(split.train)))
    episodes = [Episode((), tuple(pairs))]
    torch.manual_seed(stream(seed, "groups").getrandbits(63))
    batch = to_device(network.make_batch([episodes[0].task]), network.device)
    answers = [sample.answers for sample in decoding.sample_groups(network, batch, episodes, size)]
    for reward in (Reward("binary"), Reward("composite", split.primitives)):
        share = share_without_variance(rewards_of(answers, episodes, reward))
        yield Measurement(f"{split.name}/train", f"no_variance_{reward.kind}", share)


def _phrases(words: Words) -> list[Words]:
    return [words[i : i + _PHRASE_LENGTH] for i in range(max(1, len(words) - _PHRASE_LENGTH + 1))]


def chances(
    network: Architecture, pairs: Sequence[Example], support: tuple[Example, ...]
) -> list[tuple[bool, float]]:
    """Give for each pair whether the greedy answer is right, and the chance that a sample is."""
    distinct = sorted(dict.fromkeys(pairs), key=lambda pair: len(pair.output))
    found: dict[Example, tuple[bool, float]] = {}
    for start in range(0, len(distinct), _PAIRS_AT_ONCE):
        some = distinct[start : start + _PAIRS_AT_ONCE]
        inputs, outputs = zip(*some, strict=True)
        found |= zip(
            some, decoding.chances_of(network, [Task(support, inputs)], outputs), strict=True
        )
    return [found[pair] for pair in pairs]


# Each arm's seeds as dots, beside their mean and any published figure.

_MOST_CASES = 60
_AT_STEP = "/dev/step="
# A panel is as wide as its groups and this margin. Past the limit, level labels would overlap.
_MARGIN, _MOST_WIDTH_FOR_LEVEL_LABELS = 3, 14
_BREAKDOWNS = {
    "depth": "Depth of the test item",
    "length": "Length of its output",
    "frequency": "Frequency of its phrases\nin training",
    "kind": "Kind of\ngeneralisation",
}


def splits_figure(outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Figure:
    splits, seeds = list(dict.fromkeys(job.task for job in outcomes)), by_measure(outcomes)
    figure = Figure(figsize=(10, 6.4 * len(splits)), layout="constrained")
    for name, part in zip(splits, figure.subfigures(len(splits), squeeze=False).flat, strict=True):
        part.suptitle(name)
        upper, lower = part.subfigures(2)
        for axes, where in zip(
            upper.subplots(1, 2, sharey=True), ("held_out", "test"), strict=True
        ):
            split = f"{name}/{where}", "accuracy"
            quoted = {
                m.arm: m.published for m in means if m[1:3] == split and m.published is not None
            }
            draw_arms(axes, [*seeds[f"{name}/test", "accuracy"]], seeds[split], quoted, True)
            axes.set_xlabel(f"Accuracy on the {where.replace('_', '-')} pairs")
        upper.supxlabel("A bar is the mean, a dot a seed, and a cross a published figure.", size=10)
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
    """Draw the accuracy on each case, if the test set names its cases as COGS does."""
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
    labels = [f"{case} (structural)" if case in STRUCTURAL_CASES else case for case in cases]
    axes.set_yticks(range(len(cases)), labels, parse_math=False)
    axes.set(xlabel="Test accuracy, mean of seeds", xlim=(0, 1), ylim=(len(cases) - 0.5, -0.5))
    tidy(axes, "x")
    figure.legend(axes.get_lines(), list(styles), loc="outside upper right", ncols=3, frameon=False)
    return figure


def dev_figure(outcomes: Mapping[Job, Outcome]) -> Figure | None:
    """Draw the accuracy on the dev set after each epoch, if any arm has several."""
    panels: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    measured = by_measure(outcomes)
    steps = {key: key[0].partition(_AT_STEP) for key in measured if _AT_STEP in key[0]}
    for key, (split, _, step) in steps.items():
        for arm, seeds in measured[key].items():
            panels[split][arm][step] = seeds
    return series_figure(panels, "Steps", "Dev accuracy", [], order=int) if panels else None


def _of_breakdown(means: Sequence[Mean], prefix: str) -> dict[str, dict[str, float]]:
    """Give each arm's accuracies, by a label that says how many items a group has."""
    own = [mean for mean in means if mean.split.startswith(prefix)]
    order = {prefix + name: index for index, name in enumerate(THIRDS)}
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
    tidy(axes, "y")


# Which splits a study runs on, given its config and the flags.


def choose_splits(config: SplitsConfig, request: StudyRequest) -> dict[str, FixedSplit]:
    known = [*fixed_splits.NAMES, OWN]
    if unknown := config.by_split.keys() - known:
        name = min(unknown)
        raise UserError(f"by_split has {name!r}, which is no split. {suggest(name, known)}")
    if bool(request.train) != bool(request.test):
        raise UserError("--train and --test go together. Give both.")
    if sum(map(bool, (request.train, request.splits, request.task))) > 1:
        raise UserError("--task, --splits and --train each name the data. Give one of them.")
    if request.data and not request.data.is_dir():
        raise UserError(f"--data {request.data} is no folder. Name the one above scan/ and cogs/.")
    if request.train and request.test:
        splits = [read_fixed_split(OWN, request.train, request.test)]
    else:
        names = dict.fromkeys([request.task] if request.task else request.splits or config.splits)
        splits = [fixed_splits.split_named(name, request.data) for name in names]
    named = [own if own.name in fixed_splits.NAMES else replace(own, name=OWN) for own in splits]
    if sum(split.name == OWN for split in named) > 1:
        raise UserError("A study takes one folder of your own. Give each its own --out-dir.")
    return {split.name: _with_pairs_set_aside(split.apart_from_dev(), config) for split in named}


def _with_pairs_set_aside(split: FixedSplit, config: SplitsConfig) -> FixedSplit:
    if most := config.most_pairs:
        rng = stream(0, "most pairs")
        parts = {"train": split.train, "test": split.test, "dev": split.dev}
        fewer: dict[str, Any] = {k: rng.sample(v, min(most, len(v))) for k, v in parts.items()}
        split = replace(split, **fewer)
    if config.dev_share:
        split = split.cutting_dev(config.dev_share)
    return split.holding_out(config.held_out_pairs)


# The study

_log = logging.getLogger(__name__)


class SplitsStudy(NetworkStudy):
    Config = SplitsConfig
    config: SplitsConfig
    flags = ("data", "splits", "task", "train", "test")
    dev_metrics = ("accuracy", "pass@1")

    def __init__(self, config: SplitsConfig, request: StudyRequest) -> None:
        super().__init__(config, request)
        self._splits = choose_splits(config, request)
        self._planners = {
            name: Planner(split, request.out_dir / STUDY_RUNS, self.device)
            for name, split in self._splits.items()
        }
        self._recipes: dict[tuple[str, str], Recipe] = {}
        self._candidates: dict[tuple[str, str], dict[str, Recipe]] = {}
        for name, split in self._splits.items():
            for arm in config.arms:
                self._recipes[name, arm] = recipe_for(config, split, arm)
                self._candidates[name, arm] = candidates_for(config, split, arm)
        for (name, arm), candidates in self._candidates.items():
            for recipe in candidates.values():
                with naming(f"The arm {arm!r}"):
                    self._planners[name].check(recipe)
            if self._recipes[name, arm].grid:
                identities = {k: self._identity(name, own) for k, own in candidates.items()}
                self.tune(name, arm, identities, config.tuning_seeds, self._measure_on_dev)
        for note in self._data_notes():
            _log.info(note)

    def tasks(self) -> Sequence[str]:
        return list(self._splits)

    def identity(self, job: Job) -> Mapping[str, Any]:
        recipe = self._recipes[job.task, job.arm]
        identity = self._identity(job.task, recipe)
        if recipe.grid:
            identity["tuning_seeds"] = self.config.tuning_seeds
        # A grid may name an architecture or an objective that the recipe does not.
        for label, candidate in self._candidates[job.task, job.arm].items():
            if (code := candidate.code_hashes()) and code != recipe.code_hashes():
                identity[label] = code
        return identity

    def labels(self, task: str, arm: str) -> Iterable[str]:
        return self._candidates[task, arm]

    def plan(self, setting: Setting, seed: int) -> Plan:
        return self._planners[setting.task].plan(self._recipe(setting), seed)

    def is_only_its_parent(self, setting: Setting) -> bool:
        return self._recipe(setting).method == "parent"

    def measure(self, run: Trained) -> list[Measurement]:
        task, arm, _ = run.setting
        planner, recipe, network = self._planners[task], self._recipe(run.setting), run.network()
        split, support, seed = planner.split, planner.support(recipe), run.plan.seed
        tests: dict[Condition, list[Episode]] = {}
        episodes = as_episodes((item.pair for item in split.test), support)
        for item, episode in zip(split.test, episodes, strict=True):
            tests.setdefault(Condition(VALIDATION, item.case or task), []).append(episode)
        run.write_result(f"{arm} on {task}" if len(self._splits) > 1 else arm, tests)
        # Decoding gave the answers. The chances of sampled ones take a pass over the targets.
        made = planner.pairs_made(recipe, run)
        found = [*accuracies(network, split, support, made or set())]
        if recipe.parent:
            found += groups_without_variance(network, split, recipe.grpo.group_size, seed)
        for record in run.log:
            if DEV_ACCURACY in record and not record["step"] % recipe.train.steps_per_epoch:
                where = f"{task}{_AT_STEP}{record['step']}"
                found.append(Measurement(where, "accuracy", record[DEV_ACCURACY]))
        return found if made is None else [*found, *count_made(split, recipe, made)]

    def draw(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> dict[str, bytes]:
        outcomes = without_diverged(outcomes)
        files = image_files(splits_figure(outcomes, means), "accuracy")
        for name in self._splits:
            if by_case := cases_figure(means, name):
                files |= image_files(by_case, f"{name}_by_case")
        curves = dev_figure(outcomes)
        return files | (image_files(curves, "dev_accuracy") if curves else {})

    def is_headline(self, mean: Mean) -> bool:
        is_sampled = any(recipe.parent for recipe in self._recipes.values())
        is_whole = "=" not in mean.split or ("/kind=" in mean.split and mean.metric != "items")
        return is_whole and (
            not mean.metric.startswith("pass@") or (is_sampled and mean.split.endswith("test"))
        )

    def notes(self) -> list[str]:
        privileged = dict.fromkeys(
            f"The arm {arm} is privileged: it trains on the test inputs. Only the true assignment "
            "of all four primitives is held out, so some test items come with their true output."
            for (_, arm), candidates in self._candidates.items()
            for recipe in candidates.values()
            if recipe.method == "meta_training" and recipe.episodes_from == "all_commands"
        )
        own = super().notes() if self._is_as_published() else []
        return [*self._data_notes(), *privileged, *own]

    def _identity(self, split: str, recipe: Recipe) -> dict[str, Any]:
        data = {"data_sha256": self._splits[split].sha256}
        return recipe.model_dump(mode="json") | data | recipe.code_hashes()

    def _recipe(self, setting: Setting) -> Recipe:
        return self._candidates[setting.task, setting.arm][setting.label]

    def _measure_on_dev(self, run: Trained) -> list[Measurement]:
        planner = self._planners[run.setting.task]
        support = planner.support(self._recipe(run.setting))
        return scores(planner.split, "dev", chances(run.network(), planner.split.dev, support))

    def _is_as_published(self) -> bool:
        """Tell whether the config's notes apply: it quotes no figures, or some on these splits."""
        quoted = {figure.split.partition("/")[0] for figure in self.config.published}
        return not quoted or not quoted.isdisjoint(self._splits)

    def _data_notes(self) -> list[str]:
        return [split.overlap() for split in self._splits.values()]
