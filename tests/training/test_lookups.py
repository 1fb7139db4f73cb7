import json
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
import torch
from mlc_lab.scripts.train import main as train

from mlc_lab.base.errors import UserError
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.practice import ALL_LEVELS, LOOKUP_LEVELS, drill, level_episode
from mlc_lab.training import stream as lookups
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import load_corpus
from mlc_lab.training.plan import make_plan
from mlc_lab.training.stream import EpisodeStream, Lookups, levels_of, starts_with_lookups


@pytest.mark.parametrize("level", range(LOOKUP_LEVELS))
def test_the_support_answers_every_query_word_by_word(level):
    episodes = [level_episode(level, DEFAULT_VOCABULARY, Random(seed)) for seed in range(200)]
    for episode in episodes:
        shown = {both for pair in episode.support for both in zip(*pair, strict=True)}
        assert len(dict(shown)) == len(shown)
        assert all(shown >= {*zip(*query, strict=True)} for query in episode.queries)
    longest = (
        max(len(p.input) for e in episodes for p in getattr(e, s)) for s in ("support", "queries")
    )
    assert tuple(longest) == {3: (1, 3), 4: (3, 3)}.get(level, (1, 1))


@pytest.mark.parametrize(
    ("level", "operators", "right_sides"),
    [(5, 1, 4), (6, 1, 2), (7, 2, 4), (8, 1, 2 + 6), (9, 1, 2 + 6 + 14), (10, 2, 4 + 2 + 6)],
)
def test_each_operator_is_asked_about_the_rule_that_its_one_use_shows(
    level, operators, right_sides
):
    seen = set()
    for seed in range(400):
        episode = level_episode(level, DEFAULT_VOCABULARY, Random(seed))
        colour = {p.input[0]: p.output[0] for p in episode.support if len(p.input) == 1}

        def rule(pair, colour=colour):
            arguments = [colour[word] for word in pair.input[::2]]
            return pair.input[1], len(arguments), tuple(map(arguments.index, pair.output))

        shown = [rule(pair) for pair in episode.support if len(pair.input) > 1]
        assert len({word for word, *_ in shown} - {*colour}) == len(shown) == operators
        assert {*map(rule, episode.queries)} == {*shown}
        assert not {*episode.queries} & {*episode.support}
        seen |= {own[1:] for own in shown}
    assert len(seen) == right_sides


def test_a_level_of_rules_is_given_up_in_time_and_a_look_up_never(caplog):
    caplog.set_level("INFO")
    rules, words = Lookups(10_000, LOOKUP_LEVELS, levels=ALL_LEVELS), Lookups.within(20_000)
    for step in range(1, 2401):
        rules.take(1.0, step)
        words.take(1.0, step)
    assert (rules.level, words.level) == (LOOKUP_LEVELS + 2, 0)
    assert "Step 1200: look-up level 6 of 11 is given up" in caplog.text


def test_only_a_run_that_reached_the_rules_says_so():
    assert Lookups(9, LOOKUP_LEVELS, levels=ALL_LEVELS).has_reached_rules
    assert not Lookups(9, LOOKUP_LEVELS - 1, levels=ALL_LEVELS).has_reached_rules
    assert not Lookups(9, LOOKUP_LEVELS).has_reached_rules


def test_rules_are_not_taught_where_the_data_may_hold_them_back(small_dataset):
    def levels(**dataset):
        plan = make_plan(changes={"rule_levels": True})
        return levels_of(replace(plan, dataset=DatasetConfig(**dataset)))

    assert levels() == levels(mixture=[{"weight": 1, "default": True}]) == ALL_LEVELS
    for dataset in ({"data_dir": str(small_dataset)}, {"mixture": [{"weight": 1, "prior": {}}]}):
        with pytest.raises(UserError, match="may hold back"):
            levels(**dataset)


def test_unary_rules_are_drilled_only_on_request(validation):
    def lengths(**options):
        drills = [drill(e, 8, Random(n), **options) for n, e in enumerate(validation)]
        return {len(query.input) for own in drills if own for query in own.queries}

    assert (lengths(), lengths(unary=True)) == ({3}, {2, 3})


def test_it_climbs_only_on_a_low_mean_loss_and_ends_at_the_top(caplog):
    state, losses = Lookups.within(1000), [0.01] * 24 + [2.0] + [0.07] * 125
    levels = []
    for step, loss in enumerate(losses, start=1):
        state.take(loss, step)
        levels.append(state.level)
    assert levels[24::25] == [0, 1, 2, 3, 4, 5]
    assert state.last_step == 150
    assert "After half" not in caplog.text


def test_the_rate_is_lower_during_them_and_then_warms_up_again():
    train = TrainConfig(batch_size=10, warmup_episodes=100)
    rates = [Lookups(50).rate_factor(train, step) for step in (20, 49, 50, 60)]
    assert rates == pytest.approx([0.25, 0.25, 0.35, 1])
    slow = train.model_copy(update={"muon_learning_rate": 0.0001})
    assert Lookups(50).rate_factor(slow, 20) == 1
    assert Lookups().rate_factor(train, 3) == train.rate_factor(3)


@pytest.mark.parametrize(
    ("model", "changes", "is_planted", "expected"),
    [
        ("mlc_transformer", {}, False, True),
        ("mlc_transformer", {}, True, False),
        ("mlc_transformer", {"lookups": True}, True, True),
        ("mlc_transformer", {"lookups": False}, False, False),
        ("mlc_transformer", {"curriculum_episodes": 0}, False, False),
        ("mlc_transformer", {"additional_context": False}, False, False),
        ("mlc_transformer", {"condition": "retrieve"}, False, False),
        ("mlc_lstm", {}, False, False),
        ("mlc_relational", {}, False, False),
        ("mlc_recursive", {}, False, False),
    ],
)
def test_who_starts_with_them(small_dataset, model, changes, is_planted, expected):
    plan = make_plan(model_name=model, changes=changes)
    corpus = load_corpus(DatasetConfig(data_dir=str(small_dataset)), plan.train)
    assert starts_with_lookups(plan, corpus, is_planted) is expected
    if "lookups" not in changes:
        bare = replace(corpus, held_out=[replace(e, grammar=None) for e in corpus.held_out])
        assert not starts_with_lookups(plan, bare, is_planted)


def test_a_network_with_its_own_losses_is_refused(train_arguments, refusal):
    assert "mastery" in refusal(train, *train_arguments(model="mlc_recursive", lookups=True))


def test_the_usual_episodes_then_start_from_their_beginning(small_dataset):
    plan = make_plan(changes={"batch_size": 2})
    corpus = load_corpus(DatasetConfig(data_dir=str(small_dataset)), plan.train)
    usual, later = (EpisodeStream(corpus, plan.train, "algebraic", 0) for _ in range(2))
    later.first_step = 75
    assert [later.batch(75 + step) for step in range(3)] == list(map(usual.batch, range(3)))


def test_a_run_stopped_within_or_after_them_resumes_exactly(train_arguments, monkeypatch):
    monkeypatch.setattr("mlc_lab.reporting.plots.save_training_curve", lambda *_, **__: None)
    monkeypatch.setattr(lookups, "_STEPS_PER_CHECK", 2)
    monkeypatch.setattr(lookups, "_MASTERED_BELOW", 99)
    recipe = {"lookups": None, "epochs": 1, "episodes_per_epoch": 96}
    train(train_arguments("whole", **recipe))
    for stop in (3, 10, 13, 24):
        train([*train_arguments("broken", **recipe), "--resume", "--max-steps", str(stop)])
    whole, broken = (read_checkpoint(Path(f"runs/{name}.pt")) for name in ("whole", "broken"))
    torch.testing.assert_close(whole.weights, broken.weights, rtol=0, atol=0)
    assert broken.training["lookup_episodes"] == 40
    assert any("look-ups" in caveat for caveat in broken.caveats())
    records = list(map(json.loads, Path("runs/broken.log.jsonl").read_text().splitlines()))
    assert {r["step"]: r["lookup_levels"] for r in records if "lookup_levels" in r} == {3: 1, 10: 5}


def test_a_network_that_masters_nothing_goes_on_after_half_of_its_run(train_arguments, capsys):
    train(train_arguments(lookups=None, epochs=1, episodes_per_epoch=16))
    assert read_checkpoint(Path("runs/net.pt")).training["lookup_episodes"] == 8
    assert "still on level 1 of the 5" in capsys.readouterr().err
