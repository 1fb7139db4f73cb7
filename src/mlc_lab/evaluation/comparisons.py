"""The rows of `comparisons.csv`: each two models, paired by episode."""

from itertools import combinations
from typing import NamedTuple

from mlc_lab.evaluation.episode_scores import Marks, by_model_and_condition
from mlc_lab.evaluation.intervals import difference_interval, holm, sign_flip_test
from mlc_lab.evaluation.tables import Frame


class Comparison(NamedTuple):
    experiment: str
    condition: str
    model_a: str
    model_b: str
    episodes: int
    difference: float
    """The accuracy of a, less that of b."""
    ci_low: float
    ci_high: float
    p_value: float
    p_holm: float


def compare(rows: Frame) -> list[Comparison]:
    marks = {
        model: {condition: Marks.of(seeds) for condition, seeds in conditions.items()}
        for model, conditions in by_model_and_condition(rows, pool_seeds=True).items()
    }
    comparisons = []
    for a, b in combinations(marks, 2):
        shared = [condition for condition in marks[a] if condition in marks[b]]
        tests = [_test(marks[a][condition], marks[b][condition]) for condition in shared]
        corrected = holm([test[-1] for test in tests])
        for condition, (episodes, *numbers), p_holm in zip(shared, tests, corrected, strict=True):
            difference, low, high, p_value = numbers
            comparisons.append(
                Comparison(
                    *(rows["experiment"].iloc[0], condition, a, b),
                    episodes,
                    *(round(difference, 6), round(low, 3), round(high, 3)),
                    *(float(f"{p_value:.2g}"), float(f"{p_holm:.2g}")),
                )
            )
    return comparisons


def _test(a: Marks, b: Marks) -> tuple[int, float, float, float, float]:
    leads = [a.right[episode] - b.right[episode] for episode in a.asked]
    asked, seeds = list(a.asked.values()), (a.seeds, b.seeds)
    low, high = difference_interval(leads, asked, seeds)
    return len(asked), sum(leads) / sum(asked), low, high, sign_flip_test(leads, asked, seeds)
