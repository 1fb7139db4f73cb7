import json
import math
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from mlc_lab.scripts.study import main

from mlc_lab import UserError
from mlc_lab.evaluation.tables import read_csv
from mlc_lab.studies.study import Job, StudyRequest, read_study
from mlc_lab.studies.support import check_compositional_support, check_sufficient_support, networks
from mlc_lab.studies.support.networks import (
    blend,
    composition_of,
    count_parameters,
    draw_scenes,
    draw_sprites,
    generator,
    occlude,
    sample_cube,
    sample_support,
)

TINY = {"resolution": 4, "training_points": 90, "test_points": 30, "width": 8, "steps": 6}
TINY |= {"checks": {"values": 1, "resolution": 4}}


@pytest.fixture(scope="module")
def arms():
    return read_study("support")[1].arms


def run(folder, arm="compositional_orthogonal", seed=0, **changes):
    kind, config = read_study("support", changes=TINY | changes)
    return kind(config, StudyRequest(Path(folder), "cpu")).run(Job("", arm, seed))


def cube_scores(folder):
    rows = read_csv(folder / "summary.csv")
    return {row["arm"]: float(row["mean"]) for row in rows if row["split"] == "cube"}


def conditions_failed(folder):
    rows = read_csv(folder / "checks.csv")
    return {(r["arm"], r["condition"], r["slot"]) for r in rows if int(r["failing"])}


BROKEN = {
    ("compositional_gap", "compositional", "front"),
    ("compositional_occluded", "sufficient", "back"),
}


def test_a_sprite_has_the_place_area_and_colour_of_its_latents():
    circle = torch.tensor([0.25, 1.0, 1 / 3, 0.5, 1 / 3])
    diamond = torch.tensor([0.5, 0.5, 0.0, 1.0, 0.0])
    images = draw_sprites(torch.stack([circle, diamond]), 64)
    coverage, pixels = images.sum(1) / 1.5, (torch.arange(64) + 0.5) / 64
    assert coverage.mean((1, 2)).tolist() == pytest.approx([math.pi * 0.18**2, 2 * 0.24**2], 0.01)
    centre = [float(coverage[0].sum(axis) @ pixels / coverage[0].sum()) for axis in (0, 1)]
    assert centre == pytest.approx([0.35, 0.8], abs=0.001)
    assert images.amax((2, 3)).flatten().tolist() == pytest.approx([0.25, 1, 0.25, 1, 0.25, 0.25])


def test_the_compositions_are_those_of_the_manual():
    latents = sample_cube(600, generator(0))
    a, b = draw_sprites(latents, 8).unbind(1)
    s = a.sum(1, keepdim=True).expand_as(a)
    torch.testing.assert_close(draw_scenes(latents, blend, 8), a * s.sigmoid() + b * (-s).sigmoid())
    assert torch.equal(occlude(a, b)[s >= 1], a[s >= 1])
    assert torch.equal(occlude(a, b)[s == 0], b[s == 0])


def test_the_supports_are_what_their_names_say(arms):
    def sample(name):
        latents = sample_support(arms[f"compositional_{name}"], 3001, generator(0))
        assert latents.shape == (3001, 2, 5)
        assert 0 <= latents.min() < latents.max() <= 1
        return latents

    def anchors(latents):
        counts = [latents[:, slot].unique(dim=0, return_inverse=True)[1] for slot in (0, 1)]
        is_front, is_back = (index.bincount()[index] > 100 for index in counts)
        assert (is_front ^ is_back).all()
        return len(counts[0][is_front].unique()), len(counts[1][is_back].unique())

    assert anchors(sample("orthogonal")) == anchors(sample("gap")) == (2, 1)
    assert anchors(sample("occluded")) == (1, 1)
    assert sample("gap")[:, 0, 0].histc(10, 0, 1).eq(0).nonzero().flatten().tolist() == [3, 4, 5, 6]
    widest = sample("diagonal_0.1").diff(dim=1).abs().amax(0).flatten()
    assert widest.tolist() == pytest.approx([math.sqrt(2) * 0.1] * 5, abs=0.001)


@pytest.mark.parametrize(
    ("name", "uncovered", "hidden"),
    [
        ("orthogonal", set(), set()),
        ("diagonal_0.1", set(), set()),
        ("gap", {0}, set()),
        ("occluded", set(), {1}),
        ("occluded_two_anchors", set(), set()),
    ],
)
def test_each_check_fails_only_on_the_support_built_to_break_it(arms, name, uncovered, hidden):
    arm = arms[f"compositional_{name}"]
    train, cube = sample_support(arm, 30_000, generator(0)), sample_cube(300, generator(1))
    coverage = check_compositional_support(train, cube, tolerance=0.175)
    assert {failure.slot for failure in coverage.failures} == uncovered
    assert all(0.3 < failure.value[0] < 0.7 for failure in coverage.failures)
    draw, few = partial(draw_sprites, resolution=6), sample_support(arm, 12, generator(0))
    sufficiency = check_sufficient_support(few, composition_of(arm), draw)
    assert {failure.slot for failure in sufficiency.failures} == hidden
    covered = int((draw(few[0, 0]).sum(0) >= 1).sum())
    assert all(failure.full_rank - failure.rank == 3 * covered for failure in sufficiency.failures)


@pytest.mark.parametrize("name", ["support", "support_published"])
def test_the_monolithic_model_has_as_many_parameters(name):
    config = read_study(name)[1]
    monolithic, compositional = (
        count_parameters(config.arms[f"{model}_orthogonal"], config)
        for model in ("monolithic", "compositional")
    )
    assert 1 <= monolithic / compositional < 1.01


def test_r_squared_weights_each_pixel_by_its_variance():
    rng = np.random.default_rng(0)
    true = rng.normal(size=(50, 3, 2, 2)) * rng.random((3, 2, 2)) + rng.random((3, 2, 2))
    predicted = true + rng.normal(0.1, 0.2, true.shape)
    each = 1 - ((true - predicted) ** 2).mean(0) / true.var(0)
    found = networks.r_squared(torch.tensor(predicted), torch.tensor(true))
    assert found == pytest.approx(np.average(each, weights=true.var(0)))


@pytest.mark.slow
def test_a_killed_run_goes_on_and_equals_an_unbroken_one(monkeypatch):
    unbroken = run("unbroken").measurements
    assert run("other", seed=1).measurements != unbroken
    steps = []

    def batches(seed, name, step):
        steps.append(step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return generator(seed, name, step)

    monkeypatch.setattr(networks, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(networks, "generator", batches)
    with pytest.raises(KeyboardInterrupt):
        run("killed")
    assert run("killed").measurements == unbroken
    assert steps == [0, 1, 2, 3, 3, 4, 5]
    next(Path("killed").rglob("*.state")).write_text("cut off")
    with pytest.raises(UserError, match="is damaged"):
        run("killed")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arms": {"a": {"model": "monolithic", "support": "diagonal"}}}, "needs the key 'delta'"),
        ({"arms": {"compositional_random": {"delta": 0.1}}}, "only for the support 'diagonal'"),
        ({"arms": {"compositional_gap": {"gap": [0.7, 0.3]}}}, "part of the range"),
        ({"arms": {"compositional_gap": {"gap": [0.1, 0.4]}}}, "holds the front anchor"),
        ({"resolution": 128}, "limit is 8"),
    ],
)
def test_a_bad_config_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        read_study("support", changes=changes)


@pytest.mark.slow
def test_a_quick_run_writes_its_tables_and_figures():
    main(["support", "--quick", "--out-dir", "out", "--device", "cpu"])
    assert len(list(read_csv(Path("out/runs.csv")))) == 18
    assert conditions_failed(Path("out")) == BROKEN
    drawn = {path.stem for path in Path("out").glob("*.png")}
    assert drawn == {"r2", "supports", "images", "errors"}


@pytest.mark.slow
def test_only_the_compositional_model_generalises_from_orthogonal_support():
    sizes = {"resolution": 8, "training_points": 6000, "test_points": 1000, "width": 64}
    (_, compositional), (fitted, monolithic) = (
        [m.value for m in run(model, f"{model}_orthogonal", steps=1500, **sizes).measurements]
        for model in ("compositional", "monolithic")
    )
    assert min(compositional, fitted) > 0.9
    assert monolithic < compositional - 0.3


@pytest.mark.slow
def test_the_shipped_results_are_of_the_shipped_config_and_are_those_of_the_manual(root):
    shipped = root / "results/studies/support"
    shutil.copytree(shipped, "out")
    main(["support", "--out-dir", "out", "--device", "cpu"])
    assert not list(Path("out").rglob("*.state"))
    for name in ("runs.csv", "summary.csv", "checks.csv"):
        assert Path("out", name).read_text() == (shipped / name).read_text()
    assert json.loads((shipped / "study.json").read_text())["config"]["seeds"] == [0, 1, 2]
    assert conditions_failed(shipped) == BROKEN
    scores = cube_scores(shipped)
    assert scores["compositional_orthogonal"] >= max(0.9, scores["monolithic_orthogonal"] + 0.3)
    lines = (root / "docs/findings/support-conditions.md").read_text().splitlines()
    for row in read_csv(shipped / "summary.csv"):
        (line,) = (line for line in lines if line.startswith(f"| `{row['arm']}` |"))
        assert f"{float(row['mean']):.3f} ± {float(row['sd']):.3f}" in line
