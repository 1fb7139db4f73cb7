"""How each method trains on one fixed split."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from filelock import FileLock

from mlc_lab.core.examples import Example
from mlc_lab.core.sources import Source, Stored
from mlc_lab.models import registry
from mlc_lab.studies.folder import digest
from mlc_lab.studies.splits.neighbours import Neighbours, Similarity, similarity
from mlc_lab.studies.splits.recipes import Recipe
from mlc_lab.studies.splits.recombination import recombine
from mlc_lab.studies.splits.sources import (
    BARE_PRIMITIVES,
    PermutedScan,
    PermutedTraining,
    ShortToLong,
    Swapped,
    as_episodes,
    study_examples,
)
from mlc_lab.studies.splits.swapping import SpanSwaps, WordSwaps
from mlc_lab.studies.study import Job, Measurement
from mlc_lab.studies.training import CHECKPOINT, train_to_the_end
from mlc_lab.tasks.mixtures.streams import Mixture
from mlc_lab.tasks.pairs import scan
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.maml import MetaLoss
from mlc_lab.training.plan import Parent, Plan


class Planner:
    """It keeps what arms and seeds share: parents and neighbours in `runs`, the rest in memory."""

    def __init__(self, split: FixedSplit, runs: Path, device: torch.device) -> None:
        self.split, self._runs, self._device = split, runs, device
        self._kernels: dict[str, Similarity] = {}

    def make_kernel(self, recipe: Recipe) -> None:
        """Before any training, since making its features refuses data that are past its limits."""
        kind = recipe.maml.similarity
        if recipe.method == "maml" and kind in ("string", "tree") and kind not in self._kernels:
            self._kernels[kind] = similarity(kind, self.split)

    def plan(self, recipe: Recipe, seed: int) -> Plan:
        train, maml = recipe.train, recipe.maml
        if recipe.method == "grpo":
            train = train.model_copy(update={"grpo": recipe.grpo})
        plan = self._plain_plan(recipe, train, self._source(recipe), self.support(recipe), seed)
        if recipe.method == "maml":
            # The features are large, and later seeds find the neighbours in the folder.
            kernel = self._kernels.pop(maml.similarity, None)
            wrap = partial(
                MetaLoss,
                neighbour=Neighbours(self.split, maml, self._runs / ".neighbours", kernel),
                inner_rate=maml.inner_rate,
                seed=seed,
                per_pair=maml.inner_loss == "per_pair",
            )
            plan = replace(plan, wrap_loss=wrap)
        if recipe.parent:
            plan = replace(plan, parent=Parent.at(self._parent(recipe, recipe.parent, seed)))
        return plan

    def support(self, recipe: Recipe) -> tuple[Example, ...]:
        """What the network is shown beside each query that it is scored on."""
        if recipe.method != "meta_training":
            return ()
        if recipe.episodes_from == "all_commands":
            return BARE_PRIMITIVES
        return study_examples(self.split.train, self._word_swaps.lexicon)

    def what_was_made(self, recipe: Recipe, seed: int) -> Iterator[Measurement]:
        """The pairs that a method adds to training may be false, or be test items."""
        if recipe.method == "recombination":
            where, made = "recombined", set(self._recombined)
        elif recipe.method in ("word_swaps", "span_swaps") or (
            recipe.method == "meta_training" and recipe.episodes_from == "training_split"
        ):
            source, count = self._source(recipe), recipe.train.total_steps * recipe.train.batch_size
            drawn = {pair for at in range(count) for pair in source.at(seed, at).queries}
            where, made = "made", drawn.difference(self.split.train)
        else:
            return
        counts = {"new_pairs": len(made)}
        if self.split.language == "scan":
            counts["true_pairs"] = len(made & scan.pairs())
        counts["test_items_recreated"] = sum(item.pair in made for item in self.split.test)
        for metric, value in counts.items():
            yield Measurement(f"{self.split.name}/{where}", metric, value)

    def _source(self, recipe: Recipe) -> Source:
        split = self.split
        span = round(recipe.curriculum_share * recipe.train.total_steps * recipe.train.batch_size)
        match recipe.method:
            case "curriculum":
                return ShortToLong(split.train, span)
            case "meta_training" if recipe.episodes_from == "all_commands":
                return PermutedScan(split.held_out, span)
            case "meta_training":
                return PermutedTraining(split.train, self._word_swaps.lexicon, span)
            case "word_swaps":
                return Swapped(split.train, self._word_swaps, recipe.swap_share)
            case "span_swaps":
                return Swapped(split.train, self._span_swaps, recipe.swap_share)
            case "recombination":
                return Stored(as_episodes([*split.train, *self._recombined]))
        return Stored(as_episodes(split.train))

    @cached_property
    def _recombined(self) -> list[Example]:
        return recombine(self.split.train, avoided={pair.input for pair in self.split.held_out})

    @cached_property
    def _word_swaps(self) -> WordSwaps:
        return WordSwaps(self.split.train)

    @cached_property
    def _span_swaps(self) -> SpanSwaps:
        return SpanSwaps(self.split.train)

    def _parent(self, recipe: Recipe, train: TrainConfig, seed: int) -> Path:
        split = self.split
        plan = self._plain_plan(recipe, train, Stored(as_episodes(split.train)), (), seed)
        # Named by what it depends on, so that arms share it exactly when they may.
        name = digest((plan.identity() | plan.user_code(), split.sha256))
        folder = self._runs / str(Job(split.name, f".parent_{name}", seed))
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".parent.lock"):
            # A finished one is never saved again, which could change its hash.
            if not (folder / "finished").exists():
                train_to_the_end(plan, folder, self._device)
                (folder / "finished").touch()
        return folder / CHECKPOINT

    def _plain_plan(
        self,
        recipe: Recipe,
        train: TrainConfig,
        source: Source,
        support: tuple[Example, ...],
        seed: int,
    ) -> Plan:
        split, name = self.split, recipe.model_name
        watched = as_episodes(split.held_out[: train.held_out_episodes], support)
        corpus = Corpus(
            *(Mixture.of(source), watched, split.vocabulary, split.sha256),
            components={"": [{"name": split.name, "share": 1.0}]},
            primitives=split.primitives,
            # A split's dev set is something else, and far harder.
            held_out_name="held-out training pairs",
        )
        kind, dataset = registry.look_up(name).architecture, DatasetConfig(data_dir=split.name)
        return Plan(name, kind, recipe.model(train), train, dataset, seed, corpus=corpus)
