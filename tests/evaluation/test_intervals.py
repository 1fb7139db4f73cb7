import numpy as np
import pytest
from scipy import stats

from mlc_lab.evaluation import intervals
from mlc_lab.evaluation.intervals import accuracy_interval


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ([10] * 20, (0.832, 1)),
        ([10] * 19 + [9], (0.828, 1)),
        ([10] * 10 + [0] * 10, (0.272, 0.728)),
        ([9] * 20, (0.749, 0.917)),
        ([0] * 20, (0, 0.168)),
    ],
)
def test_twenty_episodes_of_ten_queries(right, expected):
    assert accuracy_interval(right, [10] * 20) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(("hits", "episodes"), [(0, 1), (3, 7), (150, 200), (4000, 5000)])
def test_all_or_nothing_episodes_give_clopper_pearson(hits, episodes):
    exact = stats.binomtest(hits, episodes).proportion_ci(method="exact")
    right = [1] * hits + [0] * (episodes - hits)
    assert accuracy_interval(right, [1] * episodes) == pytest.approx(exact, abs=0.001)


def test_repeating_queries_does_not_narrow_the_interval():
    repeated = accuracy_interval([1000] * 10 + [0] * 10, [1000] * 20)
    assert repeated == pytest.approx(accuracy_interval([10] * 10 + [0] * 10, [10] * 20))


@pytest.fixture
def few_draws(monkeypatch):
    monkeypatch.setattr(intervals, "_RANDOM_WEIGHTS", 40_000)


def test_mending_an_answer_never_lowers_an_end(few_draws):
    asked, right = [1, 5, 10, 3], [0, 0, 0, 0]
    ends = [accuracy_interval(right, asked)]
    for episode in np.random.default_rng(0).permutation(np.repeat(range(4), asked)):
        right[episode] += 1
        ends.append(accuracy_interval(right, asked))
    assert (np.diff(ends, axis=0) >= 0).all()


@pytest.mark.parametrize("skill", [(0.2, 0.2), (9, 1), (0.95, 0.05)])
def test_covers_the_truth_when_queries_of_an_episode_go_together(few_draws, skill):
    rng, truth = np.random.default_rng(0), skill[0] / sum(skill)
    samples = rng.binomial(10, rng.beta(*skill, size=(400, 20)))
    ends = np.array([accuracy_interval(right, [10] * 20) for right in samples])
    assert ((ends[:, 0] <= truth) & (truth <= ends[:, 1])).mean() >= 0.95


@pytest.mark.parametrize(("share", "size"), [(0.05, 100), (0.1, 30), (0.2, 10)])
def test_covers_the_truth_when_a_few_episodes_hold_most_queries(few_draws, share, size):
    """The large episodes are all wrong, and the others, of one query, all right."""
    truth = (1 - share) / (1 - share + share * size)
    samples = np.random.default_rng(0).random((200, 80)) < share
    ends = np.array([accuracy_interval([*1 * ~s], [*np.where(s, size, 1)]) for s in samples])
    assert ((ends[:, 0] <= truth) & (truth <= ends[:, 1])).mean() >= 0.95
