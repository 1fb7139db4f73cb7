"""Training methods on fixed splits. Every arm runs through the one training loop."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlc_lab.base.errors import naming
from mlc_lab.base.user_code import training_code
from mlc_lab.core.conditions import VALIDATION, Condition
from mlc_lab.core.episodes import Episode
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.models.architecture import Architecture
from mlc_lab.models.devices import choose_device
from mlc_lab.report.images import image_files
from mlc_lab.studies.splits import measuring
from mlc_lab.studies.splits.choosing import choose_splits
from mlc_lab.studies.splits.figures import cases_figure, splits_figure
from mlc_lab.studies.splits.plans import Planner
from mlc_lab.studies.splits.recipes import Recipe, SplitsConfig, candidates_for, recipe_for
from mlc_lab.studies.splits.sources import as_episodes
from mlc_lab.studies.study import RUNS, Job, Mean, Outcome, Request, Study
from mlc_lab.studies.training import CHECKPOINT, train_to_the_end, trained_network, write_result
from mlc_lab.studies.tuning import Tuning
from mlc_lab.tasks.pairs.fixed_splits import FILES

_log = logging.getLogger(__name__)


class SplitsStudy(Study):
    Config = SplitsConfig
    config: SplitsConfig
    flags = ("data", "splits", "train", "test")

    def __init__(self, config: SplitsConfig, request: Request) -> None:
        super().__init__(config, request)
        self._device = choose_device(request.device)
        self._splits, self._left_out = choose_splits(config, request)
        self._planners = {
            name: Planner(split, request.out_dir / RUNS, self._device)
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
                    self._planners[name].make_kernel(recipe)
        self._tunings = {key: self._tuning(*key) for key, own in self._recipes.items() if own.grid}
        for note in self._data_notes():
            _log.info(note)

    def tasks(self) -> Sequence[str]:
        return list(self._splits)

    def identity(self, job: Job) -> Mapping[str, Any]:
        recipe = self._recipes[job.task, job.arm]
        tuning = {"tuning_seeds": self.config.tuning_seeds} if recipe.grid else {}
        return self._identity(job.task, recipe) | tuning

    def forecast(self, pending: Sequence[Job]) -> str:
        tunings = self._tunings.values()
        left = sum(own.runs_left(label) for own in tunings for label in own.identities)
        return f"Before them, {left} more choose the settings." * bool(left)

    def run(self, job: Job) -> Outcome:
        planner = self._planners[job.task]
        recipe = self._candidates[job.task, job.arm][self._chosen(job.task, job.arm)]
        network, outcome = self._train(job, recipe, self.folder_of(job))
        self._write_result(job, recipe)
        found = list(measuring.accuracies(network, planner.split, planner.support(recipe)))
        if recipe.parent:
            size = recipe.grpo.group_size
            found += measuring.groups_without_variance(network, planner.split, size, job.seed)
        return outcome._replace(measurements=[*found, *planner.what_was_made(recipe, job.seed)])

    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        tuning = [row for own in self._tunings.values() for row in own.rows("accuracy", "pass@1")]
        files = image_files(splits_figure(outcomes, means), "accuracy")
        for name in self._splits:
            if by_case := cases_figure(means, name):
                files |= image_files(by_case, f"{name}_by_case")
        return files | ({"tuning.csv": as_csv(tuning)} if tuning else {})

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

    def notes_on(self, outcomes: Mapping[Job, Outcome]) -> list[str]:
        return [tuning.note() for tuning in self._tunings.values()]

    def _identity(self, split: str, recipe: Recipe) -> dict[str, Any]:
        objectives = (train.objective_name for train in (recipe.train, recipe.parent) if train)
        code = training_code(recipe.model_name, *objectives)
        return {**recipe.model_dump(mode="json"), "data_sha256": self._splits[split].sha256, **code}

    def _train(self, job: Job, recipe: Recipe, folder: Path) -> tuple[Architecture, Outcome]:
        plan = self._planners[job.task].plan(recipe, job.seed)
        if recipe.method == "parent":
            assert plan.parent is not None
            return trained_network(plan, plan.parent.path, self._device), Outcome([], 0, 0.0, 0.0)
        trained = train_to_the_end(plan, folder, self._device)
        outcome = Outcome([], trained.steps, trained.seconds, trained.cpu_seconds)
        return trained_network(plan, folder / CHECKPOINT, self._device), outcome

    def _write_result(self, job: Job, recipe: Recipe) -> None:
        planner = self._planners[job.task]
        items, plan = planner.split.test, planner.plan(recipe, job.seed)
        episodes = as_episodes((item.pair for item in items), planner.support(recipe))
        tests: dict[Condition, list[Episode]] = {}
        for item, episode in zip(items, episodes, strict=True):
            tests.setdefault(Condition(VALIDATION, item.case or job.task), []).append(episode)
        label = f"{job.arm} on {job.task}" if len(self._splits) > 1 else job.arm
        parent = plan.parent.path if plan.parent and recipe.method == "parent" else None
        write_result(self.folder_of(job), plan, label, tests, self._device, parent)

    def _chosen(self, split: str, arm: str) -> str:
        tuning = self._tunings.get((split, arm))
        return tuning.chosen if tuning else next(iter(self._candidates[split, arm]))

    def _tuning(self, split: str, arm: str) -> Tuning:
        planner, recipes = self._planners[split], self._candidates[split, arm]

        def attempt(job: Job, label: str) -> Outcome:
            network, outcome = self._train(job, recipes[label], self.folder_of(job))
            chances = measuring.chances(network, planner.split.dev, planner.support(recipes[label]))
            return outcome._replace(measurements=measuring.scores(planner.split, "dev", chances))

        identities = {label: self._identity(split, recipe) for label, recipe in recipes.items()}
        return Tuning(split, arm, identities, self.config.tuning_seeds, self.folder_of, attempt)

    def _is_as_published(self) -> bool:
        """The notes of a config that quotes figures set its scale against theirs, on their data."""
        quoted = {figure.split.partition("/")[0] for figure in self.config.published}
        return not quoted or not quoted.isdisjoint(self._splits)

    def _data_notes(self) -> list[str]:
        lacking = [
            f"{name} is left out: it needs --data DIR with {FILES[name][0]} and its fellows."
            for name in self._left_out
        ]
        return [*(split.overlap() for split in self._splits.values()), *lacking]
