"""Does training on a failure cure it, or only move the edge? Each arm is a mixture."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import Field

from mlc_lab.base import atomic
from mlc_lab.base.errors import naming
from mlc_lab.base.provenance import own_code_hash
from mlc_lab.base.text import read_text
from mlc_lab.core.conditions import Condition
from mlc_lab.core.learner import Learner
from mlc_lab.evaluation.episode_scores import Marks, by_model_and_condition
from mlc_lab.evaluation.model_spec import IDEALS
from mlc_lab.evaluation.results import finished_predictions
from mlc_lab.evaluation.scoring import score
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.evaluation.trained_on import mark
from mlc_lab.models.devices import choose_device
from mlc_lab.models.learner import NetworkLearner
from mlc_lab.report.images import image_files
from mlc_lab.studies.folder import run_lock
from mlc_lab.studies.sampled_tests import TestedOnEpisodes, sample_tests
from mlc_lab.studies.study import RUNS, Job, Mean, Measurement, Outcome, Request, Study
from mlc_lab.studies.training import train_to_the_end, trained_network, write_result
from mlc_lab.studies.transfer_cells import Cell
from mlc_lab.studies.transfer_figure import transfer_figure
from mlc_lab.tasks.files.datasets import content_hash
from mlc_lab.tasks.mixtures.distributions import whole_distribution
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import Corpus, load_corpus
from mlc_lab.training.plan import Plan, make_plan

_RIGHT = "right.json"
_PARENT = "(parent)"

Right = Mapping[str, Sequence[int]]
"""For each test, the number of right answers in each episode."""


class TransferConfig(TestedOnEpisodes):
    arms: dict[str, list[Any]] = Field(min_length=1)
    init_from: str = "transformer"
    train: TrainConfig


class TransferStudy(Study):
    Config = TransferConfig
    config: TransferConfig
    flags = ("init_from", "task")

    def __init__(self, config: TransferConfig, request: Request) -> None:
        super().__init__(config, request)
        self._device = choose_device(request.device)
        self._start = make_plan(
            init_from=request.init_from or config.init_from,
            train_config_file=config.train,
            task=request.task or config.task,
        )
        assert self._start.parent is not None
        self._parent = self._start.parent
        self._corpora = {arm: self._try_out(arm) for arm in config.arms}
        self._tests = sample_tests(config, self._parent.checkpoint.vocabulary, self._start.family)

    def identity(self, job: Job) -> Mapping[str, Any]:
        corpus = self._corpora[job.arm]
        reads_files = any("data_dir" in item for item in self.config.arms[job.arm])
        return {
            "parent_sha256": self._parent.sha256,
            "train": self.config.train.model_dump(mode="json"),
            "distribution": {part["name"]: part for part in corpus.distribution()},
            **({"data_sha256": corpus.sha256} if reads_files else {}),
            "tests": self._test_hashes,
            **self._start.user_code(),
        }

    def run(self, job: Job) -> Outcome:
        folder = self.folder_of(job)
        dataset = DatasetConfig(mixture=self.config.arms[job.arm])
        plan = replace(self._start, dataset=dataset, seed=job.seed)
        trained = train_to_the_end(plan, folder, self._device)
        result = write_result(folder, plan, job.arm, self._tests, self._device)
        (by_test,) = by_model_and_condition(finished_predictions(result)).values()
        right = {test: [*map(int, Marks.of(own).right.values())] for test, own in by_test.items()}
        atomic.write_text(folder / _RIGHT, json.dumps(right))
        measurements = [
            Measurement(label, "accuracy", sum(right[label]) / sum(asked))
            for label, asked in self._asked.items()
        ]
        return Outcome(measurements, trained.steps, trained.seconds, trained.cpu_seconds)

    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        score_parent = partial(self._score_network, self._start, self._parent.path)
        by_arm = {_PARENT: [self._kept(self._parent.sha256, score_parent)]}
        for job in outcomes:
            by_arm.setdefault(job.arm, []).append(_read_right(self.folder_of(job) / _RIGHT))
        family = self._start.family
        for name in filter(IDEALS.__contains__, family.usual_controls):
            score_ideal = partial(self._score_ideal, family.controls[name]())
            by_arm[f"({name})"] = [self._kept(f"{name} {family.record}", score_ideal)]
        cells = [self._cell(arm, test, by_arm) for arm in by_arm for test in self._tests]
        figure = transfer_figure(cells, self.config.baseline)
        table = as_csv([cell._asdict() for cell in cells])
        return {"transfer.csv": table, **image_files(figure, "transfer")}

    def _try_out(self, arm: str) -> Corpus:
        one_step = TrainConfig(epochs=1, episodes_per_epoch=1, batch_size=1, held_out_episodes=1)
        with naming(f"The arm {arm!r}"):
            dataset = DatasetConfig(mixture=self.config.arms[arm])
            return load_corpus(
                dataset, one_step, 0, self._parent.checkpoint.vocabulary, self._start.family
            )

    @cached_property
    def _asked(self) -> dict[str, list[int]]:
        return {test.label: [len(e.queries) for e in group] for test, group in self._tests.items()}

    @cached_property
    def _test_hashes(self) -> dict[str, str]:
        return {test.label: content_hash(group) for test, group in self._tests.items()}

    def _score_network(self, plan: Plan, path: Path) -> Right:
        learner = NetworkLearner(trained_network(plan, path, self._device))
        return {test.label: learner.count_right(group) for test, group in self._tests.items()}

    def _score_ideal(self, ideal: Learner) -> Right:
        return {
            test.label: [
                sum(prediction.correct for prediction in predictions)
                for predictions in score(ideal, group, test.cap_for(group))
            ]
            for test, group in self._tests.items()
        }

    def _kept(self, learner: str, score_it: Callable[[], Right]) -> Right:
        """A learner that is no arm is scored once, whichever process or rerun asks."""
        facts = [learner, self._test_hashes, own_code_hash()]
        digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        path = self.request.out_dir / RUNS / ".references" / f"{digest[:16]}.json"
        with run_lock(path):
            if not path.exists():
                atomic.write_text(path, json.dumps(score_it()))
        return _read_right(path)

    def _cell(self, arm: str, test: Condition, by_arm: Mapping[str, Sequence[Right]]) -> Cell:
        asked, baseline = self._asked[test.label], self.config.baseline
        marks = {
            name: Marks.pooled([seed[test.label] for seed in seeds], asked)
            for name, seeds in by_arm.items()
            if name in (arm, baseline)
        }
        usual = marks.get(baseline) if baseline and arm != baseline else None
        return Cell.of(arm, test.label, self._trained_on(arm, test), marks[arm], usual)

    def _trained_on(self, arm: str, test: Condition) -> str:
        if arm != _PARENT and arm not in self.config.arms:
            return ""
        seen = [
            *whole_distribution(self._parent.checkpoint.training),
            *(self._corpora[arm].distribution() if arm in self._corpora else ()),
        ]
        assert test.design is not None
        return mark(seen, test.design.record(), self._tests[test])


def _read_right(path: Path) -> Right:
    right: Right = json.loads(read_text(path))
    return right
