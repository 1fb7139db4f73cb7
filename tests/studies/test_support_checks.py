import re

import numpy as np
import pytest
import torch

from mlc_lab import UserError
from mlc_lab.studies import support
from mlc_lab.studies.support import check_compositional_support, check_sufficient_support

POINTS = torch.rand(4, 2, 3, generator=torch.Generator().manual_seed(0)) + 0.5


def gate(front, back):
    return front + (1 - front) * back


def failing(verdict):
    return [(failure.slot, failure.value) for failure in verdict.failures]


def test_the_public_names():
    assert support.__all__ == ["check_compositional_support", "check_sufficient_support"]


def test_coverage_equals_a_search_through_all_pairs():
    rng = np.random.default_rng(0)
    train, test = rng.random((60, 3, 2)), rng.random((40, 3, 2))
    distances = np.abs(test[:, None] - train).max(-1).min(1)
    expected = {
        (slot, tuple(test[point, slot])): distances[point, slot]
        for point, slot in np.argwhere(distances > 0.08)
    }
    verdict = check_compositional_support(train, test, tolerance=0.08)
    assert 10 < len(expected) < 110
    assert {(f.slot, f.value): f.distance for f in verdict.failures} == expected
    assert not verdict
    assert "within 0.08" in str(verdict)
    assert check_compositional_support(train, test, tolerance=distances.max())


def test_new_combinations_are_covered_across_slots_but_not_within_one():
    train, test = np.array([[0, 0], [1, 1]]), np.array([[0, 1]])
    assert check_compositional_support(train[:, :, None], test[:, :, None])
    assert failing(check_compositional_support(train[:, None], test[:, None])) == [(0, (0, 1))]


def test_repeated_zeros_are_searched_with_denormals_flushed_as_in_the_commands():
    latents = np.random.default_rng(0).random((3000, 1, 12)) > 0.8
    torch.set_flush_denormal(True)
    try:
        assert check_compositional_support(latents, latents)
    finally:
        torch.set_flush_denormal(False)


def test_points_that_each_hide_something_suffice_together():
    back = [0.5, 0.25]
    left, right = [[1.0, 0.0], back], [[0.0, 1.0], back]
    (failure,) = check_sufficient_support([left, left], gate).failures
    assert (failure.slot, failure.value, failure.points) == (1, (0.5, 0.25), 2)
    assert (failure.rank, failure.full_rank) == (1, 2)
    assert check_sufficient_support([left, left, right], gate)


def test_near_values_are_pooled_only_within_the_radius():
    train = [[[1.0, 0.0], [0.5, 0.5]], [[0.0, 1.0], [0.5, 0.55]]]
    assert len(check_sufficient_support(train, gate, radius=0.04).failures) == 2
    assert check_sufficient_support(train, gate, radius=0.06)


def test_jacobians_of_opposite_sign_do_not_cancel():
    back = [1, 1, 1]
    assert check_sufficient_support([[[1, 1, 0], back], [[-1, 0, 1], back]], torch.mul)


def test_the_tolerance_decides_on_a_faint_part_and_is_reported():
    def faint(a, b):
        return a + 1e-3 * b

    assert check_sufficient_support(POINTS, faint)
    verdict = check_sufficient_support(POINTS, faint, tolerance=0.01)
    assert [failure.slot for failure in verdict.failures] == [1] * 4
    assert verdict.tolerance == 0.01
    assert "over 0.01" in str(verdict)


def test_rounding_error_is_not_taken_for_rank():
    column, row = POINTS[0, 0] * 1e4, POINTS[0, 1]
    verdict = check_sufficient_support(POINTS, lambda a, b: a + column * (row @ b), tolerance=0)
    assert [(failure.slot, failure.rank) for failure in verdict.failures] == [(1, 1)] * 4


def test_jacobians_are_by_the_parts_which_need_not_be_differentiable():
    pictures = np.array([[1.0, 0.0], [0.0, 0.5]])
    parts = [lambda z: pictures[int(z)], lambda z: 0.25 * np.ones(2)]
    assert failing(check_sufficient_support([[[0], [7]], [[1], [8]]], gate, parts)) == [(1, (7,))]


def test_a_sample_of_the_values_is_not_passed_off_as_all():
    verdict = check_sufficient_support(POINTS, torch.add, max_values=3)
    assert (verdict.values, verdict.examined) == ((4, 4), (3, 3))
    assert "holds on a sample" in str(verdict)
    assert "sample" not in str(check_sufficient_support(POINTS, torch.add))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(2 * gradient.numpy())


@pytest.mark.parametrize(
    ("compose", "hidden"),
    [
        (torch.maximum, []),
        (lambda a, b: a.relu() + b, [0]),
        (lambda a, b: torch.where(a > 0, a + 1, b), [0]),
        (lambda a, b: a if a.sum() >= 0 else b, [1]),
        (lambda a, b: a.add_(b), []),
        (lambda a, b: Doubling.apply(a) + b, []),
        (lambda a, b: torch.sin(300 * a + 1) + b, []),
    ],
)
def test_kinks_jumps_and_branches_are_followed(compose, hidden):
    verdict = check_sufficient_support(torch.zeros(1, 2, 3), compose)
    assert [failure.slot for failure in verdict.failures] == hidden


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_check_works_where_gradients_are_off(mode):
    with mode():
        assert check_sufficient_support(POINTS.clone(), torch.mul)


@pytest.mark.parametrize(
    ("compose", "message"),
    [
        (lambda a, b: np.add(a, b), "Autograd cannot follow"),
        (lambda a, b: (a + b).detach(), "has no gradient"),
        (lambda a, b: (a + b).tolist(), "returns list"),
        (lambda a, b: (a + b).argmax(), "returns torch.int64"),
        (lambda a, b: a + b.detach(), "gradient by slot 1 is not"),
        (lambda a, b: a * a.sum().item() + b, "gradient by slot 0 is not"),
        (lambda a, b: (a - a.detach()).sqrt() + b, "derivative by slot 0 is not finite"),
        (lambda a, b: a / 0 + b, "result that is not finite"),
        (lambda a, b: a + b + torch.rand(3), "randomness"),
        (lambda a, b: (a + b).bfloat16(), "half precision"),
        (lambda a, b: (a + b).repeat(4000), "limit of 67,108,864"),
        (lambda both: both, "2 tensors of the shapes (3,), (3,)"),
        ("sum", "Give a function"),
    ],
)
def test_a_composition_that_cannot_be_judged_is_refused(compose, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_sufficient_support(POINTS, compose)


@pytest.mark.parametrize(
    ("latents", "message"),
    [
        ([], "is empty"),
        (np.zeros((0, 2, 3)), "is empty"),
        (np.zeros((4, 2)), "has the shape (4, 2)"),
        ([[[1], [1, 2]]], "is not an array of numbers"),
        ([[["dax"]]], "is not an array of numbers"),
        (None, "is not an array of numbers"),
        (
            [[[0.0], [0.0]], [[0.0], [np.nan]]],
            "is not finite: latent 0 of slot 1 is nan at point 1",
        ),
        (POINTS / 0, "is not finite"),
    ],
)
def test_bad_latents_are_refused_by_name(latents, message):
    for name, check in (
        ("train", lambda: check_compositional_support(latents, POINTS)),
        ("test", lambda: check_compositional_support(POINTS, latents)),
        ("train", lambda: check_sufficient_support(latents, torch.add)),
    ):
        with pytest.raises(UserError, match=re.escape(f"`{name}` {message}")):
            check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": float("nan")}, "`tolerance` is nan"),
        ({"radius": -1}, "`radius` is -1"),
        ({"max_values": 0}, "`max_values` is 0"),
        ({"parts": [torch.exp]}, "a list of 2"),
        ({"parts": lambda z: z[9]}, "IndexError"),
        ({"parts": lambda z: z / 0}, "part of slot 0 is empty, complex or not finite"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_sufficient_support(POINTS, torch.add, **options)


def test_sets_with_different_slots_are_refused():
    with pytest.raises(UserError, match="same slots"):
        check_compositional_support(POINTS, POINTS[:, :1])


def test_the_manual_s_example_prints_what_the_manual_says(root, capsys):
    page = (root / "docs/reference/support-conditions.md").read_text()
    code, printed = re.search("```python\n(.*?)```.*?```text\n(.*?)```", page, re.S).groups()
    exec(code, {})
    assert capsys.readouterr().out == printed
