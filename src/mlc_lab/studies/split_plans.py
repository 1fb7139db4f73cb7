"""From the config of a study on fixed splits to each arm's recipe and training plan."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, permutations
from pathlib import Path
from random import Random
from typing import Any, Literal

import torch
from filelock import FileLock
from pydantic import Field, NonNegativeInt

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings, merged, validate
from mlc_lab.base.store import cached, own_code_hash
from mlc_lab.base.user_code import training_code
from mlc_lab.core.episodes import HELD_OUT_PAIRS, Episode, Example, Vocabulary
from mlc_lab.core.task import Source, Stored
from mlc_lab.models import checkpoints
from mlc_lab.models.architecture import ModelConfig
from mlc_lab.models.finetuning import local_weights
from mlc_lab.studies.networks import CHECKPOINT, Trained, check_seeds_apart, train_to_the_end
from mlc_lab.studies.study import (
    FINISHED_PARENT,
    Grid,
    Job,
    StudyConfig,
    digest,
    drop_resume_states,
    points,
)
from mlc_lab.tasks.mixtures import Mixture
from mlc_lab.tasks.pairs import scan
from mlc_lab.tasks.pairs.augmentation import SpanSwaps, WordSwaps, recombine
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit, as_episodes
from mlc_lab.tasks.pairs.novelty import Novelty
from mlc_lab.training.config import SUPERVISED, DatasetConfig, GRPOConfig, TrainConfig
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.maml import MAMLConfig, MetaLoss, Neighbours
from mlc_lab.training.plan import Parent, Plan, look_up
from mlc_lab.training.stream import EpisodeStream

# The config of a study on fixed splits, and the recipe that it gives each arm on each split.

# What the episode recipe does by default, and what has no meaning for a fixed split.
_FOR_EPISODES_ONLY = {
    "rename": False,
    "recut": False,
    "plant_heads": False,
    "curriculum_episodes": 0,
    "checkpoint": "last",
}


class SplitsConfig(StudyConfig):
    arms: dict[str, dict[str, Any]] = Field(min_length=1)
    splits: list[str] = Field(min_length=1)
    recipe: dict[str, Any] = Field(default={})
    by_split: dict[str, dict[str, Any]] = Field(default={})
    """Changes to the recipe. An arm's own come after them."""
    for_all: dict[str, Any] = Field(default={})
    """Changes that come even after an arm's own, as a smoke run needs."""
    held_out_pairs: int = Field(default=HELD_OUT_PAIRS, ge=1)
    dev_share: float = Field(default=0, ge=0, le=0.5)
    """The share of test inputs that become the dev set, and are left out of the test score."""
    tuning_seeds: list[NonNegativeInt] = Field(default=[100], min_length=1)
    most_pairs: int | None = Field(default=None, ge=10)
    """The most pairs to keep of each part of a split, for a smoke run."""


class Recipe(Settings):
    method: Literal[
        "supervised",
        "maml",
        "grpo",
        "curriculum",
        "recombination",
        "word_swaps",
        "span_swaps",
        "grammar_samples",
        "meta_training",
        "parent",
    ] = "supervised"
    model_name: str = "mlc_lstm"
    models: dict[str, dict[str, Any]] = Field(default={})
    """The model config, for each `model_name`."""
    train: TrainConfig
    parent: TrainConfig | None = None
    """Supervised training that comes first, once for each seed, and that the arms share."""
    maml: MAMLConfig = MAMLConfig()
    grpo: GRPOConfig = GRPOConfig()
    curriculum_share: float = Field(default=0.5, ge=0, le=1)
    """The share of the run over which `curriculum` or `meta_training` grows to its full size."""
    episodes_from: Literal["all_commands", "training_split"] = "all_commands"
    swap_share: float = Field(default=0.5, gt=0, le=1)
    drops_test_inputs: bool = False
    """Whether `grammar_samples` throws away a sample whose input is a test or a dev input."""
    grid: Grid | None = None
    """Settings to choose among on the dev set."""

    def model(self, train: TrainConfig) -> ModelConfig:
        kind = checkpoints.look_up(self.model_name).architecture.Config
        values = {"additional_context": False, **self.models.get(self.model_name, {})}
        values |= checkpoints.settings_in(self.model_name)
        return validate(kind, values | ({} if train.use_dropout else {"dropout": 0.0}), "models")

    def code_hashes(self) -> dict[str, str]:
        """Hash the user's classes and the folder of pretrained weights that it names, if any."""
        objectives = (train.objective_name for train in (self.train, self.parent) if train)
        return training_code(self.model_name, *objectives) | local_weights(self.model_name)


def candidates_for(config: SplitsConfig, split: FixedSplit, arm: str) -> dict[str, Recipe]:
    """Give the recipe at each point of the arm's grid. Without a grid, there is one."""
    if grid := recipe_for(config, split, arm).grid:
        if not split.dev:
            raise UserError(
                f"The arm {arm!r} has a grid, and no dev set to choose on. Give the study a "
                '"dev_share", such as 0.2.'
            )
        check_seeds_apart(config.seeds, config.tuning_seeds)
    return {
        label: recipe_for(config, split, arm, changes | {"grid": None})
        for label, changes in points(grid or {}).items()
    }


def recipe_for(
    config: SplitsConfig, split: FixedSplit, arm: str, point: Mapping[str, Any] | None = None
) -> Recipe:
    own = config.arms[arm]
    layers = [config.recipe, config.by_split.get(split.name, {}), own, config.for_all, point or {}]
    if not all(isinstance(layer.get("train", {}), dict) for layer in layers):
        raise UserError(f"The arm {arm!r}: 'train' must be a training config, as in {{}}.")
    values = merged({"train": _FOR_EPISODES_ONLY}, *layers)
    if isinstance(values.get("parent"), dict):
        values["parent"] = _FOR_EPISODES_ONLY | values["parent"]
    recipe = validate(Recipe, values, f"The arm {arm!r}")
    model = recipe.model(recipe.train)
    _check_has_effect(merged(own, point or {}), recipe, arm)
    _check(recipe, model, split, arm)
    return recipe


def _check_has_effect(own: Mapping[str, Any], recipe: Recipe, arm: str) -> None:
    """Refuse settings that the arm's method ignores, as the arm would look like a null result."""
    for name in recipe.models:
        if name != recipe.model_name and ":" not in name:
            checkpoints.look_up(name)
    readers = {
        "maml": ["maml"],
        "grpo": ["grpo"],
        "curriculum_share": ["curriculum", "meta_training"],
        "episodes_from": ["meta_training"],
        "swap_share": ["word_swaps", "span_swaps", "grammar_samples"],
        "drops_test_inputs": ["grammar_samples"],
    }
    for key, methods in readers.items():
        if key in own and recipe.method not in methods:
            raise UserError(
                f"The arm {arm!r} sets {key!r}, which its method {recipe.method} does not use. "
                f'Give it "method": "{methods[0]}", or drop that.'
            )
    if "models" in own and recipe.model_name not in own["models"]:
        raise UserError(
            f"The arm {arm!r} sets 'models', but not for its model_name {recipe.model_name}. "
            "Change one of them."
        )
    drops_out = any(run and run.use_dropout for run in (recipe.train, recipe.parent))
    if own.get("models", {}).get(recipe.model_name, {}).get("dropout") and not drops_out:
        raise UserError(
            f"The arm {arm!r} sets a dropout, which its recipe turns off. Give its 'train' "
            '"use_dropout": true.'
        )


def _check(recipe: Recipe, model: ModelConfig, split: FixedSplit, arm: str) -> None:
    method, runs = recipe.method, [recipe.train, *filter(None, [recipe.parent])]
    sees_support = (
        model.additional_context
        or getattr(model, "memory", False)
        or recipe.model_name not in checkpoints.BUILT_IN
    )
    problems = {
        f"{method} needs 'parent', the supervised training to start from": (
            method in ("grpo", "parent") and not recipe.parent
        ),
        "GRPO samples with dropout off, so set use_dropout to false": (
            method == "grpo" and recipe.train.use_dropout
        ),
        "GRPO's settings go beside 'train', with the method grpo": any(run.grpo for run in runs),
        f"the method {method} has an objective of its own, so leave 'objective' out": (
            method in ("maml", "grpo") and recipe.train.objective != SUPERVISED
        ),
        'under the objective maml each pair would be its own neighbour, so use "method": "maml"': (
            any(run.objective == "maml" for run in runs)
        ),
        "rename would scramble a fixed split, so leave it out": any(run.rename for run in runs),
        "the tree kernel needs SCAN commands, or logical forms of COGS, ReCOGS or SLOG": (
            method == "maml" and recipe.maml.similarity == "tree" and not split.language
        ),
        "meta-training makes SCAN episodes, and needs SCAN's pairs": (
            method == "meta_training" and split.language != "scan"
        ),
        "meta-training needs a network that sees the support, by memory or additional_context": (
            method == "meta_training" and not sees_support
        ),
    }
    for problem, is_the_case in problems.items():
        if is_the_case:
            raise UserError(
                f"The arm {arm!r} cannot run on the split {split.name}: {problem}. Change it, or "
                "name the others with --arms."
            )
    for run in runs:
        look_up(run.objective_name)


# A fixed split as episodes, in the orders and the forms that the methods need.

BARE_PRIMITIVES = tuple(Example((word,), (action,)) for word, action in scan.ACTIONS.items())

_FIRST_SHARE = 0.05
_SUPPORT_SIZE = _QUERY_COUNT = 20
_STUDY_EXAMPLES = 10
_PERMUTED_SHARE = 0.95
_GRAMMAR_SAMPLES = 30_000


class ShortToLong:
    """Draws from the shortest pairs, whose share grows evenly until `span` have been drawn."""

    longest, has_designed = None, True

    def __init__(self, pairs: Sequence[Example], span: int) -> None:
        shuffled = stream(0, "ties").sample(pairs, len(pairs))
        self._episodes = as_episodes(sorted(shuffled, key=lambda p: len(p.input) + len(p.output)))
        self._span = span

    def at(self, seed: int, position: int) -> Episode:
        share = min(1, _FIRST_SHARE + (1 - _FIRST_SHARE) * position / max(1, self._span))
        allowed = max(1, round(share * len(self._episodes)))
        return self._episodes[stream(seed, "source", position).randrange(allowed)]

    def anywhere(self, rng: Random) -> Episode:
        return rng.choice(self._episodes)


class Swapped(Stored):
    """Goes through the pairs again and again, and swaps a random share of them at each use."""

    def __init__(
        self, pairs: Sequence[Example], swap: Callable[[Example, Random], Example], share: float
    ) -> None:
        super().__init__(as_episodes(pairs))
        self._swap, self._share = swap, share

    def at(self, seed: int, position: int) -> Episode:
        episode, rng = super().at(seed, position), stream(seed, "swaps", position)
        if rng.random() >= self._share:
            return episode
        return replace(episode, queries=(self._swap(episode.queries[0], rng),))


def _any_of(samples: Sequence[Example], replaced: Example, rng: Random) -> Example:
    return rng.choice(samples)


def study_examples(train: Sequence[Example], lexicon: Mapping[str, str]) -> tuple[Example, ...]:
    """Give the support for testing: each aligned word's shortest pair, and others drawn once."""
    source = PermutedTraining(train, lexicon)
    return source.unpermuted(stream(0, "study examples"), grown=1).support


class _GrowingSupports(ABC):
    """Episodes whose supports grow to their full size over the first `_span`."""

    longest, has_designed = None, True
    _span: int

    def at(self, seed: int, position: int) -> Episode:
        grown = min(1, position / self._span) if self._span else 1
        return self._draw(stream(seed, "source", position), grown)

    def anywhere(self, rng: Random) -> Episode:
        return self._draw(rng, grown=1)

    @abstractmethod
    def _draw(self, rng: Random, grown: float) -> Episode: ...


class PermutedTraining(_GrowingSupports):
    """Lake & Baroni's (2023) episodes: training pairs, with the aligned words and tokens permuted.

    Every support holds the shortest pair of each aligned word, and grows from those alone to its
    full size over `span` episodes.
    """

    def __init__(self, train: Sequence[Example], lexicon: Mapping[str, str], span: int = 0) -> None:
        pairs = sorted({*train}, key=lambda pair: (len(pair.input), len(pair.output), pair))
        shortest = (next(pair for pair in pairs if word in pair.input) for word in lexicon)
        self._shortest = tuple(dict.fromkeys(shortest))
        self._others = [pair for pair in pairs if pair not in self._shortest]
        self._permuted = Vocabulary(tuple(lexicon), tuple(sorted({*lexicon.values()})))
        self._span = span

    def unpermuted(self, rng: Random, grown: float) -> Episode:
        more = round(grown**3 * max(0, _STUDY_EXAMPLES - len(self._shortest)))
        pairs = rng.sample(self._others, min(len(self._others), _QUERY_COUNT + more))
        queries, shown = tuple(pairs[:_QUERY_COUNT]), pairs[_QUERY_COUNT:]
        return Episode((*self._shortest, *shown), queries or self._shortest, designed=True)

    def _draw(self, rng: Random, grown: float) -> Episode:
        episode = self.unpermuted(rng, grown)
        is_permuted = rng.random() < _PERMUTED_SHARE
        return episode.rename(*self._permuted.permutation(rng)) if is_permuted else episode


class PermutedScan(_GrowingSupports):
    """Lake's (2019) episodes: SCAN's four primitives with any meanings but their true ones.

    Commands come from all of SCAN, test inputs included. With a `span`, every support holds the
    bare primitives, and grows from those alone to its full size over that many episodes.
    """

    def __init__(self, avoided: Collection[Example], span: int = 0) -> None:
        self._bare, self._span = BARE_PRIMITIVES if span else (), span
        left_out = {*avoided, *self._bare}
        self._pairs = [c.pair for c in scan.commands().values() if c.pair not in left_out]
        actions = tuple(scan.ACTIONS.values())
        orders = [order for order in permutations(actions) if order != actions]
        self._meanings = [dict(zip(actions, order, strict=True)) for order in orders]

    def _draw(self, rng: Random, grown: float) -> Episode:
        # Slowly at first: the network must find the memory while little else is in it.
        others = round(grown**3 * (_SUPPORT_SIZE - len(self._bare)))
        pairs = rng.sample(self._pairs, _QUERY_COUNT + others)
        support, queries = (*self._bare, *pairs[:others]), tuple(pairs[others:])
        return Episode(support, queries, designed=True).rename({}, rng.choice(self._meanings))


# The plans

DEV_ACCURACY = "dev_accuracy"
_log = logging.getLogger(__name__)


def _pairs_trained_on(run: Trained) -> set[Example]:
    """Replay a run's batches, from the end of any look-ups to the step of its checkpoint."""
    plan, training = run.plan, checkpoints.read_checkpoint(run.checkpoint).training
    assert plan.corpus is not None
    episodes = EpisodeStream(plan.corpus, plan.train, plan.dataset.condition, plan.seed)
    episodes.first_step = training.get("lookup_episodes", 0) // plan.train.batch_size
    batches = map(episodes.batch, range(episodes.first_step, training["step"]))
    return {pair for batch in batches for episode in batch for pair in episode.queries}


class Planner:
    """Makes a split's training plans. Parents, which arms share, stay in `runs`."""

    def __init__(self, split: FixedSplit, runs: Path, device: torch.device) -> None:
        self.split, self._runs, self._device = split, runs, device

    def check(self, recipe: Recipe) -> None:
        """Find the neighbours by a kernel before any training, since it refuses large data."""
        if recipe.method == "maml" and recipe.maml.similarity in ("string", "tree"):
            Neighbours(self.split, recipe.maml)

    def plan(self, recipe: Recipe, seed: int) -> Plan:
        train, maml = recipe.train, recipe.maml
        if recipe.method == "grpo":
            train = train.model_copy(update={"grpo": recipe.grpo})
        plan = self._plain_plan(recipe, train, self._source(recipe), self.support(recipe), seed)
        if recipe.method == "maml":
            wrap = partial(
                MetaLoss,
                pairing=partial(Neighbours(self.split, maml).pairing, seed),
                inner_rate=maml.inner_rate,
                per_pair=maml.inner_loss == "per_pair",
            )
            plan = replace(plan, wrap_loss=wrap)
        if recipe.parent:
            plan = replace(plan, parent=Parent.at(self._parent(recipe, recipe.parent, seed)))
        return plan

    def support(self, recipe: Recipe) -> tuple[Example, ...]:
        """Give the pairs that the network is shown beside each query that it is scored on."""
        if recipe.method != "meta_training":
            return ()
        if recipe.episodes_from == "all_commands":
            return BARE_PRIMITIVES
        return study_examples(self.split.train, self._word_swaps.lexicon)

    def pairs_made(self, recipe: Recipe, run: Trained) -> set[Example] | None:
        """Give the pairs that an augmentation adds to a run's training, or None without one."""
        if recipe.method == "recombination":
            return set(self._recombined)
        if recipe.method in ("word_swaps", "span_swaps", "grammar_samples") or (
            recipe.method == "meta_training" and recipe.episodes_from == "training_split"
        ):
            return _pairs_trained_on(run).difference(self.split.train)
        return None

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
            case "grammar_samples":
                samples = self._samples_for(recipe)
                return Swapped(split.train, partial(_any_of, samples), recipe.swap_share)
            case "recombination":
                return Stored(as_episodes([*split.train, *self._recombined]))
        return Stored(as_episodes(split.train))

    def _samples_for(self, recipe: Recipe) -> Sequence[Example]:
        """Give the grammar's new pairs, each once, since short ones would otherwise dominate."""
        split = self.split
        avoided = {pair.input for pair in (*split.train, *split.held_out)}
        if recipe.drops_test_inputs:
            avoided |= {pair.input for pair in (*split.dev, *(item.pair for item in split.test))}
        new = [pair for pair in dict.fromkeys(self._samples) if pair.input not in avoided]
        if not new:
            _log.warning("The grammar of %s has no pair to add to its training pairs.", split.name)
        return new or split.train

    @cached_property
    def _samples(self) -> list[Example]:
        def draw() -> list[Example]:
            grammar, rng = Novelty(self.split).grammar, stream(0, "grammar samples")
            count = min(_GRAMMAR_SAMPLES, 4 * len(self.split.train))
            return [*islice(iter(partial(grammar.sample, rng), None), count)]

        return cached(("grammar samples", self.split.train), draw)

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
        name = digest(
            (plan.identity() | plan.user_code() | local_weights(plan.model_name), split.sha256)
        )
        folder = self._runs / str(Job(split.name, f".parent_{name}", seed))
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".parent.lock"):
            # A finished one is never saved again, which could change its hash.
            if not (folder / FINISHED_PARENT).exists():
                train_to_the_end(plan, folder, self._device)
                atomic.write_text(folder / FINISHED_PARENT, own_code_hash())
                drop_resume_states(folder)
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
        # The dev set is watched only where it chooses no checkpoint.
        is_dev = split.dev and train.epochs > 1 and train.checkpoint == "last"
        watched = as_episodes(
            split.dev if is_dev else split.held_out[: train.held_out_episodes], support
        )
        corpus = Corpus(
            Mixture.of(source),
            watched,
            split.vocabulary,
            split.sha256,
            components={"": [{"name": split.name, "share": 1.0}]},
            primitives=split.primitives,
            held_out_name="dev pairs" if is_dev else "held-out training pairs",
            also_logged_as=[DEV_ACCURACY] if is_dev else (),
        )
        kind, dataset = checkpoints.look_up(name).architecture, DatasetConfig(data_dir=split.name)
        return Plan(name, kind, recipe.model(train), train, dataset, seed, corpus=corpus)
