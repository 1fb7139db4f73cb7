"""Each analysis finds the mechanism of a network that was built by hand, and its control none."""

from dataclasses import replace

import hand_built
import numpy as np
import pytest

from mlc_lab.evaluation.results import verdict
from mlc_lab.evaluation.scoring import ModelSpec, control
from mlc_lab.mechanism.ablate import ablate
from mlc_lab.mechanism.attention import attention
from mlc_lab.mechanism.attribute import attribute, pair_groups
from mlc_lab.mechanism.decode import Samples, _fit_and_test, decode
from mlc_lab.mechanism.findings import EpisodeSums, Tables, best_of
from mlc_lab.mechanism.passes import Subject, cases_of, untrained_twin
from mlc_lab.mechanism.patch import patch
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.tasks.colours.family import COLOURS


@pytest.fixture(scope="module")
def subject():
    network = hand_built.wired()
    cases = cases_of(hand_built.episodes(60))
    return Subject(network, untrained_twin(network, {}, 0), cases, seed=0, batch_size=64)


def findings(tables):
    return {row["question"]: row | {"verdict": verdict(row)} for row in tables.findings}


def shares(tables, question, series):
    return {
        f"{row['site']} {row['part']}".strip(): row["value"]
        for row in tables.estimates
        if (row["question"], row["series"]) == (question, series)
    }


def test_decode_reads_colour_and_rule_where_they_are_and_nowhere_else(subject):
    tables = decode(subject)
    for question, chance in (("colour of a query word", 0.35), ("rule of a query word", 0.7)):
        found = findings(tables)[question]
        assert (found["where"], found["value"], found["episodes"]) == ("meanings", 1, 30)
        assert shares(tables, question, "trained")["words"] < chance
        assert max(shares(tables, question, "shuffled labels").values()) < chance + 0.2
    colour = findings(tables)["colour of a query word"]
    assert colour["verdict"] == "shown"
    assert max(colour["control_value"], colour["untrained_value"]) < 0.4


def test_decode_gains_nothing_from_what_only_tells_episodes_apart(subject):
    """The untrained states are the support's mean, which holds the order but no word's colour."""
    found = findings(decode(replace(subject, network=subject.untrained)))
    assert found["colour of a query word"]["verdict"] == "not shown"
    assert found["argument order of a query word"]["verdict"] == "untrained too"


def test_decode_reads_the_same_however_its_sums_are_rounded():
    """Another order of the same states stands in for another processor."""
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(30_000, 64))
    # As in a network, the states vary far more in some directions than in others.
    states = (causes * np.geomspace(1, 0.001, 64) @ rng.normal(size=(64, 64))).astype(np.float32)
    labels = (causes[:, ::8] + rng.normal(size=(30_000, 8))).argmax(1).astype(str)
    samples = Samples(states, labels, np.arange(30_000))
    fitting, testing = (
        samples.where(samples.episodes < 3000),
        samples.where(samples.episodes >= 3000),
    )
    backwards = Samples(*(column[::-1] for column in fitting))
    assert _fit_and_test(backwards, testing).sums == _fit_and_test(fitting, testing).sums


def test_attention_finds_the_heads_that_look_and_uniform_attention_does_not(subject):
    tables = attention(subject)
    found = findings(tables)
    assert {question: (row["where"], row["value"]) for question, row in found.items()} == {
        "next colour to its word": ("copy.pattern 0", 1),
        "next colour to its rule's pairs": ("glance.pattern 0", 1),
        "query word to its pairs": ("look_up.pattern 0", 1),
    }
    assert {row["verdict"] for row in found.values()} == {"shown"}
    # One of three words; one of six pairs; and 14 pairs in all for the nine words of an episode.
    for row, uniform in zip(found.values(), (1 / 3, 1 / 6, 14 / 54), strict=True):
        assert row["control_value"] == pytest.approx(uniform, abs=1e-4)
        assert row["untrained_value"] == pytest.approx(uniform, abs=0.01)
    assert shares(tables, "next colour to its word", "trained")["copy.pattern 1"] == 0.333333


def test_ablation_finds_the_heads_that_are_used_and_not_the_one_that_only_looks(subject):
    tables = ablate(subject)
    assert list(findings(tables)) == ["no operator", "binary operator"]
    for kind, row in findings(tables).items():
        assert set(row["where"].split(", ")) == {"look_up.heads 0", "copy.heads 0"}
        assert (row["value"], row["control_value"], row["verdict"]) == (1, 0, "shown")
        alone = shares(tables, kind, "one head")
        assert {head for head, lost in alone.items() if lost} == set(row["where"].split(", "))
        assert alone["glance.heads 0"] == 0
        assert shares(tables, kind, "right when intact, trained") == {"": 1}


def test_patching_moves_the_answer_from_where_the_meaning_is_and_from_nowhere_else(subject):
    tables = patch(subject)
    for change in ("colour", "rule"):
        question = f"{change}: whole answer"
        moved = {
            place: share for place, share in shares(tables, question, "trained").items() if share
        }
        assert moved == {"memory changed outputs": 1, "meanings word in query": 1}
        controls = [
            shares(tables, question, s)[""] for s in ("nothing", "everything", "the twin itself")
        ]
        assert controls == [0, 1, 1]
        row = findings(tables)[f"{change} at the word: whole answer"]
        assert (row["where"], row["verdict"]) == ("meanings, word in query", "shown")
        assert (row["value"], row["control_value"], row["untrained_value"]) == (1, 0, 0)
        assert findings(tables)[f"{change} elsewhere: whole answer"]["verdict"] == "not shown"


def test_attribution_finds_the_pairs_that_are_looked_up():
    episodes = hand_built.episodes(16)
    groups = [pair_groups(episode, 8, COLOURS) for episode in episodes]
    tables = attribute(
        ModelSpec("net", NetworkLearner(hand_built.wired()), {}), episodes, groups, 8
    )
    # The third query is `d a c`. The ideal learner can get `a` from `a a`; the network guesses.
    assert {(r["rests_on"], r["ideal_needs"]) for r in tables.answers[2::3]} == {
        ("0 2 3", "2 3"),
        ("2 3", "2 3"),
    }
    changed = shares(tables, "answer changes without the pair", "learner")
    assert changed["ideal needs it"] == 1
    assert changed["shares no word"] < 0.15
    ideal, oracle = (attribute(control(name), episodes, groups, 8) for name in ("ideal", "oracle"))
    assert [(r["value"], r["control_value"]) for r in ideal.findings] == [(1, 0)]
    assert {row["rests_on"] for row in oracle.answers} == {""}
    assert [row["verdict"] for row in findings(oracle).values()] == ["not shown"]


def test_a_place_is_chosen_on_some_episodes_and_reported_on_the_others():
    lucky, steady, tables = EpisodeSums(), EpisodeSums(), Tables()
    for index in range(8):
        lucky.add(index, index % 2 == 0)
        steady.add(index, 0.9)
    assert best_of({("steady", ""): steady, ("lucky", ""): lucky}) == ("lucky", "")
    tables.finding("question", "lucky", lucky, {"low": lucky, "high": steady})
    (row,) = tables.findings
    assert (row["value"], row["episodes"], row["control"], row["control_lead"]) == (
        0,
        4,
        "high",
        -0.9,
    )
