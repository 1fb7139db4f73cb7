"""The tests of a study whose networks answer sampled episodes."""

from typing import Any

from pydantic import Field

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.settings import unrecorded_default
from mlc_lab.core.conditions import Condition
from mlc_lab.core.episodes import Episode
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.experiments import Drawing
from mlc_lab.studies.study import StudyConfig
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.files.datasets import BENCHMARK
from mlc_lab.tasks.mixtures.items import read_mixture

_TEST_SEED = 0


class TestedOnEpisodes(StudyConfig):
    tests: list[dict[str, Any]] = Field(min_length=1)
    """Written as the items of a mixture, without weights."""
    episodes: int = Field(default=100, ge=1)
    training_data: list[str] = Field(default=[BENCHMARK])
    """The tests leave out the grammars of these datasets."""
    task: str | None = unrecorded_default(None)

    def drawing(self, family: Family) -> Drawing:
        if family is not COLOURS:
            return Drawing()
        datasets = self.training_data
        return Drawing(training_data=datasets) if datasets else Drawing(exclude="none")


def sample_tests(
    config: TestedOnEpisodes, vocabulary: Vocabulary, family: Family = COLOURS, stream: str = ""
) -> dict[Condition, list[Episode]]:
    with naming("The tests"):
        items = read_mixture([{"weight": 1, **test} for test in config.tests], family)
        if any(item.data_dir for item in items):
            raise UserError("A test is sampled, and cannot be a data_dir. Use mlc-score.")
    conditions = [Condition(stream or config.kind, item.name, item.design) for item in items]
    samples = family.draw(
        conditions, config.episodes, _TEST_SEED, config.drawing(family), vocabulary
    )
    return {condition: sample.episodes for condition, sample in samples.items()}
