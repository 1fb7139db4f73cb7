"""Networks trained from random weights and tested on the same episodes. Each arm is a network."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic import Field

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.settings import Settings, read_settings, validate
from mlc_lab.evaluation.episode_scores import model_of
from mlc_lab.models import registry
from mlc_lab.models.architecture import ModelConfig
from mlc_lab.models.devices import choose_device
from mlc_lab.report.images import image_files
from mlc_lab.studies.ladder.figures import arms_figure, series_figure
from mlc_lab.studies.sampled_tests import TestedOnEpisodes, sample_tests
from mlc_lab.studies.study import Job, Mean, Measurement, Outcome, Request, Study
from mlc_lab.studies.training import train_to_the_end, write_result
from mlc_lab.tasks.choosing import load_task
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.files.datasets import content_hash
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import load_corpus
from mlc_lab.training.plan import Plan, make_plan

_ACCURACY = "accuracy"


class Arm(Settings):
    model_name: str
    model: dict[str, Any] = Field(default={})
    """Changes to the architecture's own model config."""
    recipe: str | None = None
    train: dict[str, Any] = Field(default={})
    """Changes to `recipe`, which defaults to the architecture's own."""
    mixture: list[Any] = Field(default=[{"weight": 1, "default": True}])
    also_scored: dict[str, dict[str, Any]] = Field(default={})
    """By name, further changes to the model config under which the same weights answer."""
    point: tuple[str, str] | None = None
    """Its line and its place on the x axis, in a figure of several lines."""


class NetworksConfig(TestedOnEpisodes):
    arms: dict[str, Arm] = Field(min_length=1)
    for_all: dict[str, Any] = Field(default={})
    """Changes to every arm's recipe, which win over its own."""
    hold_out: list[str] = Field(default=[])
    """Given to each `prior` in the arms' mixtures that has none of its own."""
    x_label: str = ""


class NetworksStudy(Study):
    Config = NetworksConfig
    config: NetworksConfig
    flags = ("task",)

    def __init__(self, config: NetworksConfig, request: Request) -> None:
        super().__init__(config, request)
        self._device = choose_device(request.device)
        self._family = load_task(request.task or config.task)
        self._plans: dict[str, Plan] = {}
        self._data: dict[str, str] = {}
        for name, arm in config.arms.items():
            with naming(f"The arm {name!r}"):
                plan = self._plans[name] = self._plan(arm)
                others = (_changed(plan.model, changes) for changes in arm.also_scored.values())
                self._data[name] = _try_out(plan, [plan.model, *others])
        self._tests = sample_tests(config, DEFAULT_VOCABULARY, self._family)

    def identity(self, job: Job) -> Mapping[str, Any]:
        return {
            **{k: v for k, v in self._plans[job.arm].identity().items() if k != "seed"},
            **self._plans[job.arm].user_code(),
            "also_scored": self.config.arms[job.arm].also_scored,
            "data_sha256": self._data[job.arm],
            "tests": {test.label: content_hash(group) for test, group in self._tests.items()},
        }

    def run(self, job: Job) -> Outcome:
        folder, plan = self.folder_of(job), replace(self._plans[job.arm], seed=job.seed)
        trained = train_to_the_end(plan, folder, self._device)
        also = self.config.arms[job.arm].also_scored
        also = {f"{job.arm} with {name}": changes for name, changes in also.items()}
        result = write_result(folder, plan, job.arm, self._tests, self._device, also_scored=also)
        measurements = [
            Measurement(row.condition, _ACCURACY + model_of(row.model).removeprefix(job.arm), score)
            for row in result.summaries
            if (score := row.determined_accuracy if self._is_judged else row.accuracy) is not None
        ]
        return Outcome(measurements, trained.steps, trained.seconds, trained.cpu_seconds)

    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        files = image_files(arms_figure(outcomes), "arms")
        if points := {name: arm.point for name, arm in self.config.arms.items() if arm.point}:
            files |= image_files(series_figure(outcomes, points, self.config.x_label), "series")
        return files

    def notes(self) -> list[str]:
        if not self._is_judged:
            return [
                "Accuracy is on all queries: the task does not say which are determined.",
                *super().notes(),
            ]
        empty = [label for label, found in self._verdicts.items() if True not in found]
        return [
            "Accuracy is on the queries that their supports determine.",
            *(f"The test {label!r} has none, and is left out." for label in empty),
            *super().notes(),
        ]

    def _plan(self, arm: Arm) -> Plan:
        recipe = arm.recipe or registry.look_up(arm.model_name).train_config_file
        values = read_settings(TrainConfig, recipe).model_dump() | arm.train | self.config.for_all
        train = validate(TrainConfig, values, "train")
        plan = make_plan(model_name=arm.model_name, train_config_file=train, task=self._family)
        dataset = DatasetConfig(mixture=[*map(self._holding_out, arm.mixture)])
        return replace(plan, model=_changed(plan.model, arm.model), dataset=dataset)

    def _holding_out(self, item: Any) -> Any:
        match item:
            case {"prior": dict(prior)} if self.config.hold_out:
                return {**item, "prior": {"hold_out": self.config.hold_out, **prior}}
        return item

    @cached_property
    def _verdicts(self) -> dict[str, set[bool | None]]:
        return {
            test.label: {verdict for e in group for verdict in self._family.determined(e)}
            for test, group in self._tests.items()
        }

    @property
    def _is_judged(self) -> bool:
        return any(found != {None} for found in self._verdicts.values())


def _changed(config: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    return validate(type(config), {**config.model_dump(), **changes}, "model")


def _try_out(plan: Plan, scored: Sequence[ModelConfig]) -> str:
    """The hash of its data, if these can be drawn and its weights fit each model config."""
    one_step = TrainConfig(epochs=1, episodes_per_epoch=1, batch_size=1, held_out_episodes=1)
    corpus = load_corpus(plan.dataset, one_step, family=plan.family)
    networks = (
        replace(plan, model=model).initial_network(corpus.vocabulary)[0] for model in scored
    )
    shapes = [{key: value.shape for key, value in n.state_dict().items()} for n in networks]
    if any(own != shapes[0] for own in shapes):
        raise UserError("also_scored may change how a network answers, but not its size.")
    return corpus.sha256
