import json
from pathlib import Path

import pytest
from conftest import TINY_RECIPE
from mlc_lab.scripts.study import main as study

from mlc_lab.evaluation.tables import read_csv
from mlc_lab.experiments import human
from mlc_lab.studies import open_ended
from mlc_lab.studies.study import read_study
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.people import People
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import load_corpus
from mlc_lab.training.stream import EpisodeStream


@pytest.fixture
def flags(shared, small_dataset, root):
    recipe = {"epochs": 1, "episodes_per_epoch": 4, "learning_rate": 1e-12, "optimizer": "adam"}
    config = {
        **{"kind": "open_ended", "seeds": [0], "folds": 2, "namings": 2},
        "init_from": str(root / "out_models/lstm.pt"),
        "train": TINY_RECIPE | recipe | {"precision": "float32", "sort_by_length": False},
        "dataset": {"data_dir": str(small_dataset), "condition": "algebraic+biases"},
        "arms": {"none": {"open_ended_share": 0}, "joint": {"open_ended_share": 0.9}},
    }
    Path("study.json").write_text(json.dumps(config))
    return ["study.json", "--out-dir", "out", "--data", str(shared / "human")]


@pytest.mark.slow
def test_a_quick_run_builds_no_dataset(shared):
    study(["open_ended", "--quick", "--data", str(shared / "human"), "--out-dir", "out"])
    assert Path("out/people.png").exists()
    assert not Path("datasets").exists()


def test_a_quick_run_keeps_the_dataset_that_a_config_names(root):
    own = {"extends": str(root / "configs/studies/open_ended.json"), "dataset": {"data_dir": "own"}}
    Path("study.json").write_text(json.dumps(own))
    _, config = read_study("study.json", quick=True)
    assert (config.dataset.data_dir, config.dataset.mixture, config.folds) == ("own", None, 2)


@pytest.mark.slow
def test_each_person_is_scored_once_by_a_network_that_never_saw_them(flags, monkeypatch, shared):
    seen, scored, kind = [], [], open_ended.OpenEndedStudy
    mixed, chances = kind._mixed, kind._open_ended_chances

    def noting_who_is_seen(self, answers, share):
        seen[:] = [person.id for person in answers]
        return mixed(self, answers, share)

    def noting_who_is_scored(self, network, person):
        assert person.id not in seen
        scored.append((person.id, len(seen)))
        return chances(self, network, person)

    monkeypatch.setattr(kind, "_mixed", noting_who_is_seen)
    monkeypatch.setattr(kind, "_open_ended_chances", noting_who_is_scored)
    study(flags)
    assert len(set(scored)) == len(scored) == 2 * 29
    assert {others for _, others in scored} == {0, 14, 15}
    found = {
        (row["arm"], row["split"]): float(row["value"])
        for row in read_csv(Path("out/runs.csv"))
        if row["metric"] == "log_likelihood"
    }
    # The rate is too small to change the network, so the folds must add up to the whole.
    assert found["joint", "open_ended"] == pytest.approx(found["none", "open_ended"], abs=0.01)
    table = human(["lstm"], "human", data=shared / "human", namings=2).table("people.csv")
    assert found["none", "few_shot"] == pytest.approx(float(table[-1]["log_likelihood"]), abs=0.06)


@pytest.mark.slow
def test_a_parent_that_has_seen_the_answers_is_refused(flags, refusal):
    assert "--data" in refusal(study, *flags[:3])
    study([*flags, "--arms", "joint"])
    parent = "out/runs/joint/seed_0/fold_1/net.pt"
    assert "none would be held out" in refusal(study, *flags, "--init-from", parent)


def test_an_open_ended_episode_shows_up_to_six_answers_and_asks_all_seven(shared):
    people = People.read(shared / "human").open_ended
    source = open_ended.OpenEndedEpisodes(people[:1], DEFAULT_VOCABULARY)
    episodes = [source.at(0, position) for position in range(100)]
    assert {len(episode.support) for episode in episodes} == {*range(7)}
    assert all({*e.support} < {*e.queries} and len({*e.queries}) == 7 for e in episodes)
    assert len({frozenset(episode.queries) for episode in episodes}) == 100


def test_small_supports_have_every_size_from_nothing(small_dataset):
    def sizes(share):
        config = TrainConfig(small_support_share=share, curriculum_episodes=0, held_out_episodes=1)
        corpus = load_corpus(DatasetConfig(data_dir=str(small_dataset)), config)
        stream = EpisodeStream(corpus, config, "algebraic", seed=0)
        return [len(episode.support) for step in range(32) for episode in stream.batch(step)]

    assert {*sizes(0)} == {14}
    assert {*sizes(0.5)} == {*range(15)}
    assert sizes(0.5).count(14) / 512 == pytest.approx(0.5 + 0.5 / 15, abs=0.06)
