"""The config of a study on fixed splits, and the recipe that it gives each arm on each split."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, NonNegativeInt

from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import Settings, merged, validate
from mlc_lab.models import checkpoints
from mlc_lab.models.architecture import ModelConfig
from mlc_lab.studies.splits.neighbours import MAMLConfig
from mlc_lab.studies.study import Grid, StudyConfig, points
from mlc_lab.studies.training import check_seeds_apart
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit
from mlc_lab.training.config import GRPOConfig, TrainConfig

# What the episode recipe does by default, and what has no meaning for a fixed split.
_FOR_EPISODES_ONLY = {
    **{"rename": False, "recut": False, "plant_heads": False},
    **{"curriculum_episodes": 0, "checkpoint": "last"},
}


class SplitsConfig(StudyConfig):
    arms: dict[str, dict[str, Any]] = Field(min_length=1)
    splits: list[str] = Field(min_length=1)
    recipe: dict[str, Any] = Field(default={})
    by_split: dict[str, dict[str, Any]] = Field(default={})
    """Changes to the recipe. An arm's own come after them."""
    for_all: dict[str, Any] = Field(default={})
    """Changes that come even after an arm's own, as a smoke run needs."""
    held_out_pairs: int = Field(default=300, ge=1)
    dev_share: float = Field(default=0, ge=0, le=0.5)
    """Of the test inputs, which then choose settings and are left out of the score."""
    tuning_seeds: list[NonNegativeInt] = Field(default=[100], min_length=1)
    most_pairs: int | None = Field(default=None, ge=10)
    """For a smoke run: only this many of each part of a split."""


class Recipe(Settings):
    method: Literal[
        "supervised",
        "maml",
        "grpo",
        "curriculum",
        "recombination",
        "word_swaps",
        "span_swaps",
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
    """Of the run, for the methods `curriculum` and `meta_training`."""
    episodes_from: Literal["all_commands", "training_split"] = "all_commands"
    swap_share: float = Field(default=0.5, gt=0, le=1)
    grid: Grid | None = None
    """Settings to choose among on the dev set."""

    def model(self, train: TrainConfig) -> ModelConfig:
        kind = checkpoints.look_up(self.model_name).architecture.Config
        values = {"additional_context": False, **self.models.get(self.model_name, {})}
        return validate(kind, values | ({} if train.use_dropout else {"dropout": 0.0}), "models")


def candidates_for(config: SplitsConfig, split: FixedSplit, arm: str) -> dict[str, Recipe]:
    """The recipe at each point of the arm's grid. Without a grid, there is one."""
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
    """An arm whose settings were passed over would pass for a null result."""
    for name in recipe.models:
        if name != recipe.model_name and ":" not in name:
            checkpoints.look_up(name)
    readers = {
        "maml": ["maml"],
        "grpo": ["grpo"],
        "curriculum_share": ["curriculum", "meta_training"],
        "episodes_from": ["meta_training"],
        "swap_share": ["word_swaps", "span_swaps"],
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
