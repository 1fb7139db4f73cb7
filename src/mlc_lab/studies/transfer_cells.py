"""The rows of `transfer.csv`, whose intervals count both episodes and seeds."""

from typing import NamedTuple

from mlc_lab.evaluation.defaults import STORED_DIGITS
from mlc_lab.evaluation.episode_scores import Marks
from mlc_lab.evaluation.intervals import difference_interval


class Cell(NamedTuple):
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
    def of(arm: str, test: str, trained_on: str, own: Marks, baseline: Marks | None) -> "Cell":
        score = own.score()
        assert score is not None
        numbers = [score.value, score.low, score.high]
        if baseline:
            leads = [own.right[episode] - baseline.right[episode] for episode in own.asked]
            ends = difference_interval(leads, [*own.asked.values()], [own.seeds, baseline.seeds])
            numbers += [sum(leads) / score.queries, *ends]
        return Cell(
            arm, test, trained_on, score.episodes, *(round(n, STORED_DIGITS) for n in numbers)
        )
