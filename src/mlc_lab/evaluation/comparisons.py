"""The rows of `comparisons.csv`: each two models, paired by episode."""

from itertools import combinations
from typing import NamedTuple

from mlc_lab.evaluation.defaults import STORED_DIGITS
from mlc_lab.evaluation.episode_scores import Marks, by_model_and_condition
from mlc_lab.evaluation.intervals import difference_test, holm
from mlc_lab.evaluation.tables import Frame

LEVEL = 0.05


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
        tests = [difference(marks[a][condition], marks[b][condition]) for condition in shared]
        corrected = holm([test[-1] for test in tests])
        for condition, test, p_holm in zip(shared, tests, corrected, strict=True):
            row = (str(rows["experiment"].iloc[0]), condition, a, b, *test)
            comparisons.append(Comparison._make([*row, _rounded(p_holm, p_holm < LEVEL)]))
    return comparisons


def difference(a: Marks, b: Marks) -> tuple[int, float, float, float, float]:
    """Episodes, a's lead, its interval and p. Rounding never moves one across 0 or 0.05."""
    leads = [a.right[episode] - b.right[episode] for episode in a.asked]
    asked = list(a.asked.values())
    low, high, p_value = difference_test(leads, asked, (a.seeds, b.seeds))
    ends = (
        max(round(low, 3), 0.001) if low > 0 else round(low, 3) + 0.0,
        min(round(high, 3), -0.001) if high < 0 else round(high, 3),
    )
    lead = round(sum(leads) / sum(asked), STORED_DIGITS)
    return len(asked), lead, *ends, _rounded(p_value, low > 0 or high < 0)


def _rounded(p_value: float, is_significant: bool) -> float:
    rounded = float(f"{p_value:.2g}")
    return min(rounded, 0.049) if is_significant else max(rounded, LEVEL)
