"""Networks trained from random weights and tested on the same episodes. Each arm is a network."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

from pydantic import Field

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.settings import Settings, read_settings, validate
from mlc_lab.data.datasets import content_hash
from mlc_lab.data.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.data.episodes import Episode
from mlc_lab.evidence.determinacy import determined
from mlc_lab.models import registry
from mlc_lab.models.architecture import ModelConfig
from mlc_lab.models.devices import choose_device
from mlc_lab.models.learner import NetworkLearner
from mlc_lab.report.images import image_files
from mlc_lab.studies.ladder.figures import arms_figure, series_figure
from mlc_lab.studies.sampled_tests import TestedOnEpisodes, sample_tests
from mlc_lab.studies.study import Job, Mean, Measurement, Outcome, Request, Study
from mlc_lab.studies.training import CHECKPOINT, train_to_the_end, trained_network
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

    def __init__(self, config: NetworksConfig, request: Request) -> None:
        super().__init__(config, request)
        self._device = choose_device(request.device)
        self._plans: dict[str, Plan] = {}
        self._scored: dict[str, dict[str, ModelConfig]] = {}
        self._data: dict[str, str] = {}
        for name, arm in config.arms.items():
            with naming(f"The arm {name!r}"):
                plan = self._plans[name] = self._plan(arm)
                self._scored[name] = {_ACCURACY: plan.model} | {
                    f"{_ACCURACY} with {label}": _changed(plan.model, changes)
                    for label, changes in arm.also_scored.items()
                }
                self._data[name] = _try_out(plan, [*self._scored[name].values()])
        tests = sample_tests(config, DEFAULT_VOCABULARY)
        self._tests = {test.label: episodes for test, episodes in tests.items()}

    def identity(self, job: Job) -> Mapping[str, Any]:
        return {
            **{k: v for k, v in self._plans[job.arm].identity().items() if k != "seed"},
            **self._plans[job.arm].user_code(),
            "also_scored": self.config.arms[job.arm].also_scored,
            "data_sha256": self._data[job.arm],
            "tests": {label: content_hash(episodes) for label, episodes in self._tests.items()},
        }

    def run(self, job: Job) -> Outcome:
        folder, plan = self.folder_of(job), replace(self._plans[job.arm], seed=job.seed)
        trained, measurements = train_to_the_end(plan, folder, self._device), []
        for metric, model in self._scored[job.arm].items():
            network = trained_network(replace(plan, model=model), folder / CHECKPOINT, self._device)
            learner = NetworkLearner(network)
            for label, episodes in self._determined.items():
                seen = [learner.respell(episode, f"the arm {job.arm!r}") for episode in episodes]
                asked = sum(len(episode.queries) for episode in episodes)
                measurements.append(
                    Measurement(label, metric, sum(learner.count_right(seen)) / asked)
                )
        return Outcome(measurements, trained.steps, trained.seconds, trained.cpu_seconds)

    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        files = image_files(arms_figure(outcomes), "arms")
        if points := {name: arm.point for name, arm in self.config.arms.items() if arm.point}:
            files |= image_files(series_figure(outcomes, points, self.config.x_label), "series")
        return files

    def notes(self) -> list[str]:
        empty = [label for label in self._tests if label not in self._determined]
        return [
            "Accuracy is on the queries that their supports determine.",
            *(f"The test {label!r} has none, and is left out." for label in empty),
            *super().notes(),
        ]

    def _plan(self, arm: Arm) -> Plan:
        recipe = arm.recipe or registry.look_up(arm.model_name).train_config_file
        values = read_settings(TrainConfig, recipe).model_dump() | arm.train | self.config.for_all
        train = validate(TrainConfig, values, "train")
        plan = make_plan(model_name=arm.model_name, train_config_file=train)
        dataset = DatasetConfig(mixture=[*map(self._holding_out, arm.mixture)])
        return replace(plan, model=_changed(plan.model, arm.model), dataset=dataset)

    def _holding_out(self, item: Any) -> Any:
        match item:
            case {"prior": dict(prior)} if self.config.hold_out:
                return {**item, "prior": {"hold_out": self.config.hold_out, **prior}}
        return item

    @cached_property
    def _determined(self) -> dict[str, list[Episode]]:
        kept = {
            label: [
                replace(episode, queries=queries, tags=())
                for episode in episodes
                if (queries := tuple(compress(episode.queries, determined(episode))))
            ]
            for label, episodes in self._tests.items()
        }
        return {label: episodes for label, episodes in kept.items() if episodes}


def _changed(config: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    return validate(type(config), {**config.model_dump(), **changes}, "model")


def _try_out(plan: Plan, scored: Sequence[ModelConfig]) -> str:
    """The hash of its data, if these can be drawn and its weights fit each model config."""
    one_step = TrainConfig(epochs=1, episodes_per_epoch=1, batch_size=1, held_out_episodes=1)
    corpus = load_corpus(plan.dataset, one_step)
    networks = (
        replace(plan, model=model).initial_network(corpus.vocabulary)[0] for model in scored
    )
    shapes = [{key: value.shape for key, value in n.state_dict().items()} for n in networks]
    if any(own != shapes[0] for own in shapes):
        raise UserError("also_scored may change how a network answers, but not its size.")
    return corpus.sha256
