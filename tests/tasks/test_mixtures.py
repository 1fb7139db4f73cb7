import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from mlc_lab.scripts.generate import main as generate
from mlc_lab.scripts.train import main as train

from mlc_lab import UserError
from mlc_lab.core.episodes import Vocabulary
from mlc_lab.evaluation.identity import mark
from mlc_lab.experiments import Drawing, battery, sample_probe
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.drawing import Sampling
from mlc_lab.tasks.colours.grammar.grammars import shape
from mlc_lab.tasks.colours.sampler import Exclusion
from mlc_lab.tasks.datasets import load_split
from mlc_lab.tasks.mixtures import (
    Mixture,
    Part,
    distribution_of,
    open_mixture,
    read_mixture,
    whole_distribution,
)
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import Corpus, load_corpus
from mlc_lab.training.stream import EpisodeStream

DEFAULT, KEEP_LEFT = {"weight": 3, "default": True}, {"weight": 1, "probe": "keep_left"}
WIDE = {"weight": 1, "probe": "prim_w2"}
LONG = {"weight": 2, "sweep": "length_x", "values": [9, 10]}


def opened(*items):
    return open_mixture(read_mixture(list(items)), "train", Sampling(), stored=None)


def on_mixture(arguments, name, *items):
    Path(f"{name}.dataset.json").write_text(json.dumps({"mixture": items}))
    return arguments


def test_proportions_come_out_as_weighted():
    items = read_mixture(
        [DEFAULT | {"weight": 6}, LONG, KEEP_LEFT, {"weight": 1, "params": {"nrules": 4}}]
    )
    mixture = Mixture([Part(item.name, item.share, None) for item in items])
    counts = Counter(mixture.part_at(0, position).name for position in range(20_000))
    others = dict.fromkeys(["length_x 9", "length_x 10", "keep_left", "nrules 4"], 0.1)
    shares = {name: count / 20_000 for name, count in counts.items()}
    assert shares == pytest.approx({"default": 0.6, **others}, abs=0.01)


def test_each_item_gives_what_it_names():
    in_place = {"weight": 2, "name": "mine", "entries": [["x1 f1", "[x1] c1"]]}
    mixture = opened(DEFAULT, LONG, {"weight": 2, "params": {"nrules": 4}}, in_place)
    tests = {
        "default": lambda e: not e.designed and max(len(q.input) for q in e.queries) <= 8,
        "length_x 9": lambda e: {len(q.input) for q in e.queries} == {9},
        "length_x 10": lambda e: {len(q.input) for q in e.queries} == {10},
        "nrules 4": lambda e: len(e.grammar.operators) == 4,
        "mine": lambda e: "x1 f1 -> [x1] c1" in map(shape, e.grammar.rules),
    }
    drawn = [mixture.at(0, position) for position in range(40)]
    assert {name for name, _ in drawn} == tests.keys()
    assert all(tests[name](episode) for name, episode in drawn)
    assert drawn[17] == opened(DEFAULT, LONG, {"weight": 2, "params": {"nrules": 4}}, in_place).at(
        0, 17
    )


def test_a_designed_episode_keeps_its_cut_and_its_share_under_every_device():
    mixture = opened(DEFAULT, WIDE | {"weight": 3}, LONG)
    config = TrainConfig(
        **{"batch_size": 30, "sort_by_length": False, "rename": False, "extra_queries": 4},
        **{"curriculum_episodes": 30, "drill_share": 0.5, "drill_episodes": (0, 500)},
    )
    stream = EpisodeStream(Corpus(mixture, [], DEFAULT_VOCABULARY, ""), config, "algebraic", 0)
    for position, episode in enumerate(stream.batch(0) + stream.batch(1)):
        name, drawn = mixture.at(0, position)
        is_kept = (set(episode.support), set(episode.queries)) == (
            {*drawn.support},
            {*drawn.queries},
        )
        assert is_kept == (name != "default")
        if name == "default":
            assert max(len(query.input) for query in episode.queries) <= 8


def test_a_mixture_never_streams_the_episodes_of_a_probe_or_those_set_aside():
    tested = sample_probe("prim_w2", 20, drawing=Drawing(exclude="none"))
    config = TrainConfig(epochs=1, episodes_per_epoch=16, held_out_episodes=20)
    corpus = load_corpus(DatasetConfig(mixture=[WIDE]), config)
    trained = Exclusion(corpus.mixture.at(0, position)[1].grammar for position in range(20))
    assert not any(episode.grammar in trained for episode in [*tested, *corpus.held_out])


@pytest.mark.slow
@pytest.mark.usefixtures("two_threads")
def test_a_resumed_run_on_a_mixture_equals_an_unbroken_one(
    train_arguments, small_dataset, capsys, refusal
):
    items = DEFAULT, WIDE, {"weight": 1, "data_dir": str(small_dataset)}
    whole, broken = (
        on_mixture(train_arguments(name, epochs=2, sort_by_length=False), name, *items)
        for name in ("whole", "broken")
    )
    train(whole)
    assert re.search(r"Episodes by item\. .*prim_w2: \d+", capsys.readouterr().err)
    train([*broken, "--max-steps", "3"])
    train([*broken, "--resume"])
    one, other = (read_checkpoint(Path(f"runs/{name}.pt")) for name in ("whole", "broken"))
    assert all(torch.equal(one.weights[key], other.weights[key]) for key in one.weights)
    assert [part["share"] for part in one.training["distribution"]] == [0.6, 0.2, 0.2]
    assert "training data" in refusal(train, *on_mixture(broken, "broken", DEFAULT), "--resume")


def test_a_written_mixture_keeps_its_designs_whatever_the_workers(monkeypatch, capsys):
    monkeypatch.setattr("mlc_lab.tasks.datasets._EPISODES_PER_JOB", 10)
    Path("mix.json").write_text(f"\ufeff// pasted\r\n{json.dumps({'mixture': [DEFAULT, WIDE]})}")
    for workers in "12":
        sizes = ["--nsamp_train", "30", "--nsamp_val", "3", "--workers", workers]
        generate(["--mixture", "mix.json", "--data_dir", workers, *sizes])
    episodes = list(load_split("1", "train"))
    assert episodes == list(load_split("2", "train"))
    is_wide = ["f1 -> c1 c2" in map(shape, e.grammar.rules) for e in episodes]
    assert [episode.designed for episode in episodes] == is_wide
    assert f"prim_w2: {sum(is_wide) / 30:.1%}" in capsys.readouterr().out
    corpus = load_corpus(DatasetConfig(data_dir="1"), TrainConfig())
    assert [part["name"] for part in corpus.distribution()] == ["1: default", "1: prim_w2"]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (KEEP_LEFT | {"weight": -1}, "Item 2.*keep_left.*greater than or equal to 0"),
        (KEEP_LEFT | {"weight": "2"}, "Item 2.*'weight' is '2'"),
        (KEEP_LEFT | {"weight": True}, "Item 2.*'weight' is True"),
        (KEEP_LEFT | {"weight": float("nan")}, "Item 2.*'weight' is nan"),
        ({"probe": "keep_left"}, "Item 2.*'weight' is missing"),
        ({"weight": 1}, "Item 2.*Give it one of"),
        (KEEP_LEFT | {"default": True}, "Item 2.*Give it one of"),
        (KEEP_LEFT | {"values": [1]}, "Item 2.*values goes with sweep"),
        (DEFAULT, "Item 2.*twice"),
        (DEFAULT | {"params": {"nrules": 2}}, "Item 2.*params goes with"),
        ({"weight": 1, "probe": "keep_lft"}, "Item 2.*Did you mean 'keep_left'"),
        (LONG | {"values": [99]}, "Item 2.*has no cell '99'"),
        ({"weight": 1, "params": {"maxlen_input": 2, "func_count": 3}}, "Item 2.*No pair can"),
        (
            {"weight": 1, "params": {"nprims": 7, "nrules": 1}},
            "item 'nprims 7, nrules 1'.*6 colours",
        ),
        ({"weight": 1, "params": {"nprims": 1, "maxlen": 1}}, "item 'nprims 1, maxlen 1'.*too few"),
        ({"weight": 1, "data_dir": "data_algebraic/val"}, "Item 2.*a validation split"),
        ({"weight": 1, "data_dir": "nowhere"}, "item 'nowhere'.*no dataset"),
    ],
)
def test_a_bad_item_is_refused_by_name_before_training(train_arguments, refusal, item, message):
    assert re.search(message, refusal(train, *on_mixture(train_arguments(), "net", DEFAULT, item)))
    assert not Path("runs/net.pt").exists()


def test_an_item_that_was_never_drawn_is_not_recorded_as_trained_on(small_dataset, refusal):
    items = [DEFAULT | {"weight": 1e6}, KEEP_LEFT]
    Path("mix.json").write_text(json.dumps(items))
    flags = ["--mixture", "mix.json", "--nsamp_train", "4", "--nsamp_val", "1", "--data_dir"]
    generate([*flags, "rare"])
    config = TrainConfig(epochs=1, episodes_per_epoch=4, held_out_episodes=1)
    for dataset in (DatasetConfig(data_dir="rare"), DatasetConfig(mixture=items)):
        (only,) = load_corpus(dataset, config).distribution(seed=0, episodes=4)
        assert only["name"].endswith("default")
    Path("mix.json").write_text(json.dumps([{"weight": 1, "data_dir": f"{small_dataset}/train"}]))
    assert "no val/ of its own" in refusal(generate, *flags, "leaky")


def test_an_item_that_needs_tokens_which_the_parent_lacks_is_refused(small_dataset):
    small = Vocabulary(DEFAULT_VOCABULARY.words[:7], DEFAULT_VOCABULARY.colours[:4])
    for item, message in (
        (WIDE, "item 'prim_w2'.*5 colours"),
        ({"weight": 1, "data_dir": str(small_dataset)}, "item '.*small'.*does not know"),
    ):
        with pytest.raises(UserError, match=message):
            load_corpus(DatasetConfig(mixture=[DEFAULT, item]), TrainConfig(), known=small)


@pytest.mark.parametrize(
    ("test", "on_default", "on_more"),
    [
        ({"default": True}, "yes", "yes"),
        ({"probe": "swap_token"}, "in_range", "in_range"),
        ({"sweep": "length_x", "values": [8]}, "in_range", "in_range"),
        ({"sweep": "length_x", "values": [9]}, "no", "yes"),
        ({"sweep": "length_x", "values": [11]}, "no", "no"),
        ({"query": {"minlen_input": 7, "maxlen_input": 10}}, "partly", "in_range"),
        ({"probe": "keep_left"}, "no", "yes"),
        ({"probe": "keep_right"}, "no", "no"),
        ({"probe": "synonyms"}, "no", "no"),
        ({"params": {"nrules": 4}}, "no", "no"),
    ],
)
def test_the_mark_says_whether_training_held_a_condition(test, on_default, on_more):
    (item,) = read_mixture([{"weight": 1, **test}])
    mixture = opened({"weight": 1, **test})
    tested = item.design.record(), [mixture.at(0, position)[1] for position in range(4)]
    parent = {"dataset_config": {"data_dir": "data_algebraic"}}
    child = {
        "distribution": distribution_of(read_mixture([LONG, KEEP_LEFT])),
        "parent": {"training": parent},
    }
    assert mark(whole_distribution(parent), *tested) == on_default
    assert mark(whole_distribution(child), *tested) == on_more
    assert mark(whole_distribution({}), *tested) == "unknown"
    parent["dataset_config"]["condition"] = "retrieve"
    assert mark(whole_distribution(parent), *tested) == "no"


def test_results_mark_what_a_checkpoint_and_its_parent_trained_on(train_arguments, drawing):
    short = {"epochs": 1, "episodes_per_epoch": 4, "sort_by_length": False}
    train(on_mixture(train_arguments("parent", **short), "parent", KEEP_LEFT))
    child = on_mixture(train_arguments("child", **short), "child", WIDE)
    train([*child, "--init-from", "runs/parent.pt"])
    models, probes = ["runs/parent.pt", "runs/child.pt", "nearest"], ["keep_left", "prim_w2"]
    result = battery(models, "out", probes=probes, episodes=1, drawing=drawing)
    assert [s.trained_on for s in result.summaries] == ["yes", "no", "yes", "yes", None, None]
