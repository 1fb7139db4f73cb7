"""The study kind `transfer`: fine-tune on each arm's mixture, and see which tests improve."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from pydantic import Field

from mlc_lab.base import atomic
from mlc_lab.base.errors import naming
from mlc_lab.base.text import read_text
from mlc_lab.core.learner import Learner
from mlc_lab.core.task import YES, Condition
from mlc_lab.evaluation.identity import mark
from mlc_lab.evaluation.intervals import difference_test
from mlc_lab.evaluation.kinds import STORED_DIGITS
from mlc_lab.evaluation.results import finished_predictions
from mlc_lab.evaluation.scoring import IDEALS, score
from mlc_lab.evaluation.summaries import Marks, groups_of, marks_of
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.reporting.plots import image_files
from mlc_lab.studies.networks import (
    ONE_STEP,
    NetworkStudy,
    Setting,
    Trained,
    trained_network,
    without_diverged,
)
from mlc_lab.studies.study import (
    Job,
    Mean,
    Measurement,
    Outcome,
    StudyRequest,
    TestedOnEpisodes,
    hashes_of,
    sample_tests,
)
from mlc_lab.tasks.mixtures import whole_distribution
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import Corpus, load_corpus
from mlc_lab.training.plan import Plan, make_plan

# The rows of `transfer.csv`, whose intervals count both episodes and seeds.


class TransferCell(NamedTuple):
    arm: str
    test: str
    trained_on: str
    episodes: int
    accuracy: float
    ci_low: float
    ci_high: float
    change: float | None = None
    change_ci_low: float | None = None
    change_ci_high: float | None = None

    @staticmethod
    def of(
        arm: str, test: str, trained_on: str, own: Marks, baseline: Marks | None
    ) -> "TransferCell":
        score = own.score()
        assert score is not None
        numbers = [score.value, score.low, score.high]
        if baseline:
            leads = [own.right[episode] - baseline.right[episode] for episode in own.asked]
            *ends, _ = difference_test(leads, [*own.asked.values()], [own.seeds, baseline.seeds])
            numbers += [sum(leads) / score.queries, *ends]
        return TransferCell(
            arm, test, trained_on, score.episodes, *(round(n, STORED_DIGITS) for n in numbers)
        )


# The matrix of what was trained on against what was tested.


def transfer_figure(cells: Sequence[TransferCell], baseline: str | None) -> Figure:
    arms = list(dict.fromkeys(cell.arm for cell in cells))
    tests = list(dict.fromkeys(cell.test for cell in cells))
    figure = Figure(figsize=(3 + 0.62 * len(tests), 2.6 + 0.5 * len(arms)), layout="constrained")
    axes = figure.subplots()
    changes = np.full((len(arms), len(tests)), np.nan)
    for cell in cells:
        row, column = arms.index(cell.arm), tests.index(cell.test)
        # The parent and the ideal learner stand for reference, and are no arms.
        change = None if cell.arm.startswith("(") else cell.change
        label, is_clear = f"{cell.accuracy:.0%}", False
        if (
            change is not None
            and cell.change_ci_low is not None
            and cell.change_ci_high is not None
        ):
            changes[row, column] = 100 * change
            label = f"{round(100 * change):+d}".replace("+0", "0")
            is_clear = cell.change_ci_low > 0 or cell.change_ci_high < 0
        axes.text(
            column,
            row,
            label,
            ha="center",
            va="center",
            weight="bold" if is_clear else "normal",
            color="white" if abs(change or 0) > 0.55 else "black",
        )
        if cell.trained_on == YES:
            axes.add_patch(Rectangle((column - 0.46, row - 0.45), 0.92, 0.9, fill=False, lw=1.5))
    image = axes.imshow(changes, cmap="RdBu", vmin=-100, vmax=100, aspect="auto")
    plain = {"parse_math": False}
    axes.set_xticks(range(len(tests)), tests, rotation=35, ha="right", **plain)
    axes.set_yticks(range(len(arms)), arms, **plain)
    axes.set(xlabel="Tested on", ylabel="Trained on")
    axes.set_title(
        "Accuracy in %, or its change in points. Boxed: trained on. Bold: its interval excludes 0.",
        fontsize=9,
    )
    figure.colorbar(image, label=f"Change from {baseline}" if baseline else "Change", pad=0.015)
    return figure


# The study

_RIGHT = "right.json"
_PARENT = "(parent)"

Right = Mapping[str, Sequence[int]]
"""For each test, the number of right answers in each episode."""


class TransferConfig(TestedOnEpisodes):
    arms: dict[str, list[Any]] = Field(min_length=1)
    init_from: str = "transformer"
    train: TrainConfig


class TransferStudy(NetworkStudy):
    Config = TransferConfig
    config: TransferConfig
    flags = ("init_from", "task")

    def __init__(self, config: TransferConfig, request: StudyRequest) -> None:
        super().__init__(config, request)
        plan_for = partial(
            make_plan,
            init_from=request.init_from or config.init_from,
            train_config_file=config.train,
            task=request.task or config.task,
        )
        self._start = plan_for()
        assert self._start.parent is not None
        self._parent = self._start.parent
        known, family = self._parent.checkpoint.vocabulary, self._start.family
        self._plans: dict[str, Plan] = {}
        self._corpora: dict[str, Corpus] = {}
        for arm, mixture in config.arms.items():
            with naming(f"The arm {arm!r}"):
                self._plans[arm] = plan_for(dataset_config_file=DatasetConfig(mixture=mixture))
                self._corpora[arm] = load_corpus(
                    self._plans[arm].dataset, ONE_STEP, 0, known, family
                )
        self._tests = sample_tests(config, known, family)
        self._test_hashes = hashes_of(self._tests)
        self._asked = {t.label: [len(e.queries) for e in own] for t, own in self._tests.items()}

    def identity(self, job: Job) -> Mapping[str, Any]:
        corpus = self._corpora[job.arm]
        reads_files = any("data_dir" in item for item in self.config.arms[job.arm])
        return {
            "parent_sha256": self._parent.sha256,
            "train": self._plans[job.arm].train.model_dump(mode="json"),
            "distribution": {part["name"]: part for part in corpus.distribution()},
            **({"data_sha256": corpus.sha256} if reads_files else {}),
            "tests": self._test_hashes,
            **self._start.user_code(),
        }

    def plan(self, setting: Setting, seed: int) -> Plan:
        return replace(self._plans[setting.arm], seed=seed)

    def measure(self, run: Trained) -> list[Measurement]:
        rows = finished_predictions(run.write_result(run.setting.arm, self._tests))
        marks = marks_of(rows, groups_of(rows))
        right = {test: [*map(int, own.right.values())] for (_, test), own in marks.items()}
        atomic.write_text(run.folder / _RIGHT, json.dumps(right))
        return [
            Measurement(label, "accuracy", sum(right[label]) / sum(asked))
            for label, asked in self._asked.items()
        ]

    def draw(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> dict[str, bytes]:
        parent = self._parent.sha256, self.device.type
        by_arm = {_PARENT: [self._scored_once(parent, self._score_parent)]}
        for job in without_diverged(outcomes):
            right = json.loads(read_text(self.folder_of(job) / _RIGHT))
            by_arm.setdefault(job.arm, []).append(right)
        family = self._start.family
        for name in filter(IDEALS.__contains__, family.usual_controls):
            score_ideal = partial(self._score_ideal, family.controls[name]())
            by_arm[f"({name})"] = [self._scored_once(name, score_ideal)]
        cells = [self._cell(arm, test, by_arm) for arm in by_arm for test in self._tests]
        figure = transfer_figure(cells, self.config.baseline)
        return {"transfer.csv": as_csv(cells), **image_files(figure, "transfer")}

    def _scored_once(self, learner: object, score_it: Callable[[], Right]) -> Right:
        """Take the scores of a learner that is no arm from the cache, unless a user's code runs."""
        if self._start.user_code():
            return score_it()
        caps = [test.cap_for(group) for test, group in self._tests.items()]
        episodes = [episode for group in self._tests.values() for episode in group]
        return self._start.family.remembered((learner, self._test_hashes, caps), episodes, score_it)

    def _score_parent(self) -> Right:
        learner = NetworkLearner(trained_network(self._start, self._parent.path, self.device))
        return {test.label: learner.count_right(group) for test, group in self._tests.items()}

    def _score_ideal(self, ideal: Learner) -> Right:
        return {
            test.label: [
                sum(prediction.correct for prediction in predictions)
                for predictions in score(ideal, group, test.cap_for(group))
            ]
            for test, group in self._tests.items()
        }

    def _cell(
        self, arm: str, test: Condition, by_arm: Mapping[str, Sequence[Right]]
    ) -> TransferCell:
        asked, baseline = self._asked[test.label], self.config.baseline
        marks = {
            name: Marks.pooled([seed[test.label] for seed in seeds], asked)
            for name, seeds in by_arm.items()
            if name in (arm, baseline)
        }
        usual = marks.get(baseline) if baseline and arm != baseline else None
        return TransferCell.of(arm, test.label, self._trained_on(arm, test), marks[arm], usual)

    def _trained_on(self, arm: str, test: Condition) -> str:
        if arm != _PARENT and arm not in self.config.arms:
            return ""
        seen = [
            *whole_distribution(self._parent.checkpoint.training),
            *(self._corpora[arm].distribution() if arm in self._corpora else ()),
        ]
        assert test.design is not None
        return mark(seen, test.design.record(), self._tests[test])
