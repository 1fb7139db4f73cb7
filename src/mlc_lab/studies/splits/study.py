"""Training methods on fixed splits. Every arm runs through the one training loop."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from mlc_lab.base.errors import naming
from mlc_lab.base.user_code import training_code
from mlc_lab.data import scan
from mlc_lab.data.fixed_splits import FILES, FixedSplit
from mlc_lab.data.sources import Source, Stored
from mlc_lab.designs.mixtures import Mixture
from mlc_lab.grammar.examples import Example
from mlc_lab.models import registry
from mlc_lab.models.devices import choose_device
from mlc_lab.report.images import image_files
from mlc_lab.studies.splits import measuring
from mlc_lab.studies.splits.choosing import choose_splits
from mlc_lab.studies.splits.figures import splits_figure
from mlc_lab.studies.splits.neighbours import Neighbours, Similarity, similarity
from mlc_lab.studies.splits.recipes import Recipe, SplitsConfig, recipe_for
from mlc_lab.studies.splits.recombination import recombine
from mlc_lab.studies.splits.sources import BARE_PRIMITIVES, PermutedScan, ShortToLong, as_episodes
from mlc_lab.studies.study import RUNS, Job, Mean, Measurement, Outcome, Request, Study
from mlc_lab.studies.training import CHECKPOINT, train_to_the_end, trained_network
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.maml import MetaLoss
from mlc_lab.training.plan import Parent, Plan

_log = logging.getLogger(__name__)


class SplitsStudy(Study):
    Config = SplitsConfig
    config: SplitsConfig
    flags = ("data", "splits", "train", "test")

    def __init__(self, config: SplitsConfig, request: Request) -> None:
        super().__init__(config, request)
        self._device = choose_device(request.device)
        self._splits, self._left_out = choose_splits(config, request)
        self._recipes = {
            (name, arm): recipe_for(config, split, arm)
            for name, split in self._splits.items()
            for arm in config.arms
        }
        self._kernels = self._make_kernels()
        self._recombined = cache(self._recombine)
        for note in self._data_notes():
            _log.info(note)

    def tasks(self) -> Sequence[str]:
        return list(self._splits)

    def identity(self, job: Job) -> Mapping[str, Any]:
        recipe, data = self._recipes[job.task, job.arm], self._splits[job.task].sha256
        objectives = (train.objective_name for train in (recipe.train, recipe.parent) if train)
        code = training_code(recipe.model_name, *objectives)
        return {**recipe.model_dump(mode="json"), "data_sha256": data, **code}

    def run(self, job: Job) -> Outcome:
        split, recipe = self._splits[job.task], self._recipes[job.task, job.arm]
        plan = self._plan(job, recipe)
        if recipe.method == "parent":
            assert plan.parent is not None
            path, effort = plan.parent.path, (0, 0.0, 0.0)
        else:
            trained = train_to_the_end(plan, self.folder_of(job), self._device)
            path = self.folder_of(job) / CHECKPOINT
            effort = trained.steps, trained.seconds, trained.cpu_seconds
        network = trained_network(plan, path, self._device)
        found = list(measuring.accuracies(network, split, _support_for(recipe)))
        if recipe.parent:
            size = recipe.grpo.group_size
            found += measuring.groups_without_variance(network, split, size, job.seed)
        if recipe.method == "recombination":
            found += _what_was_made(self._recombined(split.name), split)
        return Outcome(found, *effort)

    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        return image_files(splits_figure(outcomes, means), "accuracy")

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
            for (_, arm), recipe in self._recipes.items()
            if recipe.method == "meta_training"
        )
        own = super().notes() if self._is_as_published() else []
        return [*self._data_notes(), *privileged, *own]

    def _is_as_published(self) -> bool:
        """The notes of a config that quotes figures set its scale against theirs, on their data."""
        quoted = {figure.split.partition("/")[0] for figure in self.config.published}
        return not quoted or not quoted.isdisjoint(self._splits)

    def _make_kernels(self) -> dict[tuple[str, str], Similarity]:
        """Now, since making their features refuses data that are past a kernel's limits."""
        kernels: dict[tuple[str, str], Similarity] = {}
        for (name, arm), recipe in self._recipes.items():
            kind = recipe.maml.similarity
            if (
                recipe.method == "maml"
                and kind in ("string", "tree")
                and (name, kind) not in kernels
            ):
                with naming(f"The arm {arm!r}"):
                    kernels[name, kind] = similarity(kind, self._splits[name])
        return kernels

    def _data_notes(self) -> list[str]:
        lacking = [
            f"{name} is left out: it needs --data DIR with {FILES[name][0]} and its fellows."
            for name in self._left_out
        ]
        return [*(split.overlap() for split in self._splits.values()), *lacking]

    def _plan(self, job: Job, recipe: Recipe) -> Plan:
        split, train = self._splits[job.task], recipe.train
        if recipe.method == "grpo":
            train = train.model_copy(update={"grpo": recipe.grpo})
        source = self._source(split, recipe)
        plan = _plain_plan(split, recipe, train, source, _support_for(recipe), job.seed)
        if recipe.method == "maml":
            # The features are large, and later seeds find the neighbours in the folder.
            kernel = self._kernels.pop((job.task, recipe.maml.similarity), None)
            folder = self.request.out_dir / RUNS / ".neighbours"
            neighbours = Neighbours(split, recipe.maml, folder, kernel)
            rate = recipe.maml.inner_rate
            wrap = partial(MetaLoss, neighbour=neighbours, inner_rate=rate, seed=job.seed)
            plan = replace(plan, wrap_loss=wrap)
        if recipe.parent:
            plan = replace(plan, parent=Parent.at(self._trained_parent(job, recipe, recipe.parent)))
        return plan

    def _source(self, split: FixedSplit, recipe: Recipe) -> Source:
        span = round(recipe.curriculum_share * recipe.train.total_steps * recipe.train.batch_size)
        if recipe.method == "curriculum":
            return ShortToLong(split.train, span)
        if recipe.method == "meta_training":
            return PermutedScan(split.held_out, span)
        more = self._recombined(split.name) if recipe.method == "recombination" else []
        return Stored(as_episodes([*split.train, *more]))

    def _recombine(self, name: str) -> list[Example]:
        split = self._splits[name]
        return recombine(split.train, avoided={pair.input for pair in split.held_out})

    def _trained_parent(self, job: Job, recipe: Recipe, train: TrainConfig) -> Path:
        split = self._splits[job.task]
        plan = _plain_plan(split, recipe, train, Stored(as_episodes(split.train)), (), job.seed)
        # Named by what it depends on, so that arms share it exactly when they may.
        identity = plan.identity() | plan.user_code()
        digest = hashlib.sha256(repr((identity, split.sha256)).encode()).hexdigest()[:12]
        folder = self.folder_of(job._replace(arm=f".parent_{digest}"))
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".parent.lock"):
            # A finished one is never saved again, which could change its hash.
            if not (folder / "finished").exists():
                train_to_the_end(plan, folder, self._device)
                (folder / "finished").touch()
        return folder / CHECKPOINT


def _support_for(recipe: Recipe) -> tuple[Example, ...]:
    return BARE_PRIMITIVES if recipe.method == "meta_training" else ()


def _plain_plan(
    split: FixedSplit,
    recipe: Recipe,
    train: TrainConfig,
    source: Source,
    support: tuple[Example, ...],
    seed: int,
) -> Plan:
    watched = as_episodes(split.held_out[: train.held_out_episodes], support)
    corpus = Corpus(
        *(Mixture.of(source), watched, split.vocabulary, split.sha256),
        components={"": [{"name": split.name, "share": 1.0}]},
        primitives=split.primitives,
    )
    architecture = registry.look_up(recipe.model_name).architecture
    dataset = DatasetConfig(data_dir=split.name)
    return Plan(
        recipe.model_name, architecture, recipe.model(train), train, dataset, seed, corpus=corpus
    )


def _what_was_made(made: Sequence[Example], split: FixedSplit) -> Iterator[Measurement]:
    where, pairs = f"{split.name}/recombined", set(made)
    yield Measurement(where, "new_pairs", len(made))
    if split.language == "scan":
        yield Measurement(where, "true_pairs", len(pairs & scan.pairs()))
    yield Measurement(where, "test_items_recreated", sum(item.pair in pairs for item in split.test))
