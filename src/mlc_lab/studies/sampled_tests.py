"""The tests of a study whose networks answer sampled episodes."""

from typing import Any

from pydantic import Field

from mlc_lab.base.errors import UserError, naming
from mlc_lab.data.datasets import BENCHMARK
from mlc_lab.data.episodes import Episode
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.designs.conditions import Condition
from mlc_lab.designs.mixture_items import read_mixture
from mlc_lab.experiments import Drawing
from mlc_lab.studies.study import StudyConfig

_TEST_SEED = 0


class TestedOnEpisodes(StudyConfig):
    tests: list[dict[str, Any]] = Field(min_length=1)
    """Written as the items of a mixture, without weights."""
    episodes: int = Field(default=100, ge=1)
    training_data: list[str] = Field(default=[BENCHMARK])
    """The tests leave out the grammars of these datasets."""


def sample_tests(
    config: TestedOnEpisodes, vocabulary: Vocabulary
) -> dict[Condition, list[Episode]]:
    with naming("The tests"):
        items = read_mixture([{"weight": 1, **test} for test in config.tests])
        if any(item.data_dir for item in items):
            raise UserError("A test is sampled, and cannot be a data_dir. Use mlc-score.")
    conditions = [Condition(config.kind, item.name, item.design) for item in items]
    datasets = config.training_data
    drawing = Drawing(training_data=datasets) if datasets else Drawing(exclude="none")
    samples = drawing.sample(conditions, config.episodes, _TEST_SEED, vocabulary)
    return {condition: sample.episodes for condition, sample in samples.items()}
