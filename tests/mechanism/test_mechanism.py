"""Each analysis finds the mechanism of a network that was built by hand, and its control none."""

from dataclasses import replace
from itertools import permutations
from pathlib import Path

import hand_built
import numpy as np
import pytest
import torch
from conftest import TINY_MODELS

from mlc_lab import UserError
from mlc_lab.core.episodes import Episode
from mlc_lab.evaluation.results import verdict
from mlc_lab.evaluation.scoring import ModelSpec, control
from mlc_lab.mechanism.ablate import ablate
from mlc_lab.mechanism.analyses import check_request, obstacle
from mlc_lab.mechanism.attention import attention
from mlc_lab.mechanism.attribute import attribute, pair_groups
from mlc_lab.mechanism.decode import Samples, _fit_and_test, decode
from mlc_lab.mechanism.findings import EpisodeSums, Tables, best_of
from mlc_lab.mechanism.passes import Alignment, Subject, cases_of, untrained_twin
from mlc_lab.mechanism.patch import patch
from mlc_lab.models.checkpoints import BUILT_IN
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.tasks.choosing import load_task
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


def test_episodes_with_one_support_lie_in_one_half():
    """A file may give each query a line of its own."""
    apart = [
        replace(episode, support=episode.support[::step], queries=(query,))
        for episode in hand_built.episodes(3)
        for query, step in zip(episode.queries, (1, 1, -1), strict=True)
    ]
    assert [case.episode_index for case in cases_of(apart)] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_task_is_decoded_from_its_steps_though_its_episodes_have_grammars(subject):
    class WithSteps:
        def sample(self, rng):
            return rng.choice(hand_built.episodes(8))

        def steps(self, episode, query):
            return episode.parse_steps(query.input)

    cases = cases_of(hand_built.episodes(8), load_task(WithSteps()))
    found = findings(decode(replace(subject, cases=cases)))
    assert list(found) == ["role of a query word", "depth of a query word"]


def test_a_condition_that_is_too_small_is_skipped_and_only_all_of_them_refused():
    spec, episodes = (
        ModelSpec("net", NetworkLearner(hand_built.wired()), {}),
        hand_built.episodes(4),
    )
    check_request([spec], [episodes, episodes[:3]], ["decode"], COLOURS)
    with pytest.raises(UserError, match=r"takes 4 or more\. It has 2"):
        check_request([spec], [episodes[:2] * 2, episodes[:3]], ["decode"], COLOURS)


# On a split of pairs


@pytest.fixture
def split():
    nouns = ("cat", "cow", "dog", "fox", "hen", "pig")
    lines = [
        f"{a} {verb} {b}\t{verb} ( {a} , {b} )\n"
        for verb in ("sees", "likes")
        for a, b in permutations(nouns, 2)
    ]
    Path("split").mkdir()
    Path("split/train.tsv").write_text("".join(lines[::2]))
    Path("split/test.tsv").write_text("".join(lines[1::2]))
    return load_task("split")


def tiny(name, split, **config):
    torch.manual_seed(0)
    kind = BUILT_IN[name].architecture
    return kind(kind.Config(**TINY_MODELS[name] | config), split.vocabulary_for([])).eval()


def patched(split, episodes):
    network = tiny("mlc_relational", split)
    cases = [case._replace(episode_index=n) for n, case in enumerate(cases_of(episodes, split))]
    return patch(Subject(network, network, cases, seed=0, batch_size=64))


def test_a_word_that_fills_two_arguments_has_no_label(split):
    episode = Episode.from_pairs({}, {"cat sees dog": "likes ( cat , sees ( dog , cat ) )"})
    (case,) = cases_of([episode], split)
    alignment = Alignment(case, case.query.output)
    assert [token.text for token in alignment.query if token.path] == ["dog"]
    assert [token.node.rule for token in alignment.answer if token.path] == ["dog"]


def test_a_twin_with_the_same_target_does_not_count(split):
    """A wrong target may lack the token of the word that is replaced."""
    wrong = [
        replace(e, queries=(e.queries[0]._replace(output=("(", ")")),)) for e in split.whole_test()
    ]
    assert patched(split, wrong).estimates == []


def test_no_place_without_tokens_is_patched(split):
    parts = {row["part"] for row in patched(split, split.whole_test()).estimates}
    assert parts == {"", "word in query", "rest of query", "marks", "answer"}


def test_a_memory_that_stays_empty_is_no_head_to_take_away(split):
    network = tiny("mlc_lstm", split, decoder_attention=False)
    spec = ModelSpec("net", NetworkLearner(network), {})
    assert "no activation of the kind" in obstacle("ablate", spec, split.whole_test(), split)
