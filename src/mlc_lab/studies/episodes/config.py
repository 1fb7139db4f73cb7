"""The config of a study on episodes, the training plans of its arms, and what they cost."""

import re
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.settings import Settings, merged, read_settings, validate
from mlc_lab.evaluation.kinds import SUITE_EPISODES
from mlc_lab.evaluation.scoring import is_reference
from mlc_lab.models import checkpoints
from mlc_lab.models.architecture import Architecture, ModelConfig
from mlc_lab.models.devices import keep_recurrent_layers_unmixed
from mlc_lab.studies.study import Grid, TestedOnEpisodes, combinations
from mlc_lab.studies.training import check_seeds_apart
from mlc_lab.tasks.family import Family
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.hardware import Cluster
from mlc_lab.training.objectives import Turn
from mlc_lab.training.plan import Plan, by_config, make_plan
from mlc_lab.training.stream import EpisodeStream
from mlc_lab.training.trainer import Trainer

# What a recipe costs, and how it is cut to a given length.

_FEWEST_STEPS_IN_AN_EPOCH = 100
_MOST_FOR_WARM_UP, _MOST_FOR_CURRICULUM = 1 / 10, 1 / 3
_PLACES_TIMED, _STEPS_AT_A_PLACE = 4, 16


class EpisodeCost(NamedTuple):
    """Of one episode."""

    seconds: float
    cpu_seconds: float


def of_length(plan: Plan, episodes: int) -> Plan:
    """To within half a batch in each epoch. The drills keep their place in the run."""
    train = plan.train
    steps = max(1, round(episodes / train.batch_size))
    epochs = max(1, min(train.epochs, steps // _FEWEST_STEPS_IN_AN_EPOCH))
    scale = steps / train.total_steps
    shorter = {
        "epochs": epochs,
        "episodes_per_epoch": round(steps / epochs) * train.batch_size,
        "warmup_episodes": min(train.warmup_episodes, int(_MOST_FOR_WARM_UP * episodes)),
        "curriculum_episodes": min(train.curriculum_episodes, int(_MOST_FOR_CURRICULUM * episodes)),
        "drill_episodes": tuple(round(scale * count) for count in train.drill_episodes),
    }
    return replace(plan, train=train.model_copy(update=shorter))


def episodes_within(cpu_seconds: float, plan: Plan, corpus: Corpus, device: torch.device) -> int:
    """A rough timing gives the run's shape, and a longer one, spread over that run, its length."""
    draft = of_length(plan, round(cpu_seconds / rough_cost(plan, corpus, device).cpu_seconds))
    middles = [(place + 0.5) / _PLACES_TIMED for place in range(_PLACES_TIMED)]
    firsts = [int(share * draft.train.total_steps) // _STEPS_AT_A_PLACE for share in middles]
    steps = [first * _STEPS_AT_A_PLACE + i for first in firsts for i in range(_STEPS_AT_A_PLACE)]
    return max(1, round(cpu_seconds / _timed(draft, corpus, device, steps).cpu_seconds))


def rough_cost(plan: Plan, corpus: Corpus, device: torch.device) -> EpisodeCost:
    # Sorting would draw many batches for these few.
    unsorted = replace(plan, train=plan.train.model_copy(update={"sort_by_length": False}))
    middle = plan.train.total_steps // 2
    return _timed(unsorted, corpus, device, [middle, middle + 1])


def _timed(plan: Plan, corpus: Corpus, device: torch.device, steps: list[int]) -> EpisodeCost:
    network: Architecture = plan.initial_network(corpus.vocabulary)[0]
    keep_recurrent_layers_unmixed(network)
    stream = EpisodeStream(corpus, plan.train, plan.dataset.condition, plan.seed)
    objective = plan.objective(network, corpus)
    trainer = Trainer(network, objective, plan.train, Cluster(device), plan.seed)

    def take(step: int) -> None:
        trainer.step(objective.prepare(stream.batch(step), Turn(step))).item()

    take(steps[-1] + 1)  # The first step pays for what later ones reuse.
    start = time.perf_counter(), time.process_time()
    for step in steps:
        take(step)
    count = len(steps) * plan.train.batch_size
    # Windows counts CPU time in ticks, and may count none.
    cpu_seconds = max(time.process_time() - start[1], 1e-3)
    return EpisodeCost((time.perf_counter() - start[0]) / count, cpu_seconds / count)


# The config of such a study, and the training plans of its arms.

_LENGTH_KEYS = {"epochs", "episodes_per_epoch"}
_SMOKE_RUN = {
    "seeds": [0],
    "match": {"episodes": 1, "cpu_minutes": None},
    "for_all": {"batch_size": 2, "held_out_episodes": 1},
    "episodes": 1,
    "dev_episodes": 2,
    "training_data": [],
}


class Arm(Settings):
    model_name: str
    model_config_file: str | None = None
    model: dict[str, Any] = Field(default={})
    """Changes to `model_config_file`, which defaults to the architecture's own."""
    recipe: str | None = None
    train: dict[str, Any] = Field(default={})
    """Changes to `recipe`, which defaults to the architecture's own."""
    mixture: list[Any] = Field(default=[{"weight": 1, "default": True}])
    grid: Grid = Field(default={})
    also_scored: dict[str, dict[str, Any]] = Field(default={})
    """By name, further changes to the model config under which the same weights answer."""
    point: tuple[str, str] | None = None
    """Its line and its place on the x axis, in a figure of several lines."""


class Match(Settings):
    """What each run may spend on training."""

    episodes: int | None = Field(default=None, ge=1)
    cpu_minutes: float | None = Field(default=None, gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _has_one_measure(self) -> Self:
        if (self.episodes is None) == (self.cpu_minutes is None):
            raise ValueError("Give either episodes or cpu_minutes, and leave the other out or null")
        return self


class EpisodesConfig(TestedOnEpisodes):
    arms: dict[str, Arm] = Field(min_length=1)
    tests: list[dict[str, Any]] = Field(default=[])
    """In place of the standard suite."""
    suite: Literal["full", "quick"] = "full"
    episodes: int = Field(default=SUITE_EPISODES, ge=1)
    for_all: dict[str, Any] = Field(default={})
    """Changes to every arm's recipe, which win over its own."""
    match: Match | None = None
    grid: Grid = Field(default={})
    choose: bool = True
    """Whether the dev set chooses one setting of the grid, or each is an arm of its own."""
    tuning_seeds: list[NonNegativeInt] = Field(default=[100], min_length=1)
    dev: list[dict[str, Any]] = Field(default=[{"default": True}], min_length=1)
    dev_episodes: int = Field(default=100, ge=1)
    hold_out: list[str] = Field(default=[])
    """Given to each `prior` in the arms' mixtures that has none of its own."""
    x_label: str = ""

    def settings_of(self, arm: str) -> dict[str, dict[str, Any]]:
        """Every combination of the values in its grid, by a label. No grid is one setting."""
        return combinations(self.grid | self.arms[arm].grid)

    def when_quick(self) -> dict[str, Any]:
        return self.quick or _SMOKE_RUN | ({} if self.tests else {"suite": "quick"})

    def resolved(self) -> Self:
        if self.tests and "suite" in self.model_fields_set:
            raise UserError("tests take the place of the suite. Drop either tests or suite.")
        if not self.tests and any(arm.also_scored for arm in self.arms.values()):
            raise UserError("also_scored needs tests, in place of the standard suite.")
        for name in filter(is_reference, self.arms):
            raise UserError(f"{name!r} names a control. Give the arm another name.")
        if not self.choose:
            return self._with_an_arm_for_each_setting()
        if any(len(self.settings_of(arm)) > 1 for arm in self.arms):
            check_seeds_apart(self.seeds, self.tuning_seeds)
        return self

    def _with_an_arm_for_each_setting(self) -> Self:
        arms: dict[str, Arm] = {}
        # Names that are no arms stay, to be refused with a suggestion.
        baselines = {arm: other for arm, other in self.baselines.items() if arm not in self.arms}
        for name, arm in self.arms.items():
            for label, setting in self.settings_of(name).items():
                if (own := _arm_name(name, label)) in arms:
                    raise UserError(f"Two arms would have the name {own!r}. Rename one.")
                arms[own] = arm.model_copy(update={"grid": {k: [v] for k, v in setting.items()}})
                if paired := self._baseline_at(name, label):
                    baselines.setdefault(own, paired)
        changes = {"arms": arms, "grid": {}, "baseline": None, "baselines": baselines}
        return self.model_copy(update=changes)

    def _baseline_at(self, arm: str, label: str) -> str | None:
        """The arm's baseline at the same setting, or at its only one."""
        other = self.baselines.get(arm, self.baseline)
        if other is None or other not in self.arms:
            return other
        labels = [*self.settings_of(other)]
        if len(labels) == 1:
            return _arm_name(other, labels[0])
        return _arm_name(other, label) if label in labels else None

    def plan(self, arm: Arm, setting: Mapping[str, Any], family: Family) -> Plan:
        """At the recipe's own length."""
        entry = checkpoints.look_up(arm.model_name)
        with naming("grid (a key of one architecture belongs in that arm's own grid)"):
            own = by_config(setting, entry.architecture.Config)
            if self.match and (lengths := sorted(_LENGTH_KEYS & own["train"].keys())):
                raise UserError(f"match sets the length of a run. Drop it, or {lengths[0]}.")
        recipe = read_settings(TrainConfig, arm.recipe or entry.train_config_file)
        values = recipe.model_dump(exclude_unset=True) | arm.train | self.for_all
        source = "train or for_all" if self.for_all else "train"
        train = validate(TrainConfig, merged(values, own["train"]), source)
        mixture = {"mixture": [*map(self._holding_out, arm.mixture)]}
        plan = make_plan(
            model_name=arm.model_name,
            model_config_file=arm.model_config_file,
            train_config_file=train,
            dataset_config_file=validate(DatasetConfig, merged(mixture, own["dataset"]), "grid"),
            task=family,
        )
        model = merged(arm.model, own["model"])
        # An arm's own dropout outranks the recipe, but not the arm's own word against it.
        if (arm.train | self.for_all | own["train"]).get("use_dropout") is False:
            model["dropout"] = 0.0
        return replace(plan, model=changed(plan.model, model))

    def _holding_out(self, item: Any) -> Any:
        match item:
            case {"prior": dict(prior)} if self.hold_out:
                return {**item, "prior": {"hold_out": self.hold_out, **prior}}
        return item


def _arm_name(arm: str, label: str) -> str:
    parts = (arm, *label.replace("=", "-").split())
    return "+".join(re.sub(r"[^\w.+-]", "", part) for part in parts) if label else arm


def changed(config: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    return validate(type(config), {**config.model_dump(), **changes}, "model")
