"""The suite in several processes."""

from multiprocessing import active_children
from pathlib import Path

import pytest

from mlc_lab import UserError, experiments
from mlc_lab.experiments.standard import usual_jobs
from mlc_lab.tasks.shortcuts import Nearest


@pytest.mark.slow
def test_two_jobs_write_what_one_does_and_a_refusal_ends_them_all():
    few = {
        "episodes": 1,
        "quick": True,
        "drawing": experiments.Drawing(exclude="none", training_data=[]),
    }
    alone, shared = (experiments.suite(["nearest"], f"{n}", jobs=n, **few) for n in (1, 2))
    assert [r.path.name for r in shared] == [r.path.name for r in alone]
    assert [r.table() for r in shared] == [r.table() for r in alone]
    with pytest.raises(UserError, match="with the seed 0, not 1"):
        experiments.suite(["nearest"], "2", jobs=2, seed=1, **few)
    assert not active_children()


def test_a_users_class_gets_one_process_unless_more_are_asked_for():
    assert usual_jobs({"m": "mine.py:Mine"}, "cpu") == 1


@pytest.mark.parametrize("model", [Nearest(), "openai:any"])
def test_what_may_not_bear_a_second_process_gets_none(model):
    assert usual_jobs({"m": model}, "cpu") == 1
    with pytest.raises(UserError, match="--jobs is for"):
        experiments.suite([model], "out", jobs=2)
    assert not Path("out").exists()
