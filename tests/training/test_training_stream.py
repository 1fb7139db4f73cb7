from collections import Counter
from dataclasses import replace
from random import Random
from statistics import fmean

import pytest

from mlc_lab import Example
from mlc_lab.core.task import Longest, Stored
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Rule
from mlc_lab.tasks.colours.people import target_under, with_noise
from mlc_lab.tasks.episode_files import parse_episode
from mlc_lab.tasks.mixtures import Mixture
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import Corpus, load_corpus
from mlc_lab.training.stream import EpisodeStream

COLOURS = DEFAULT_VOCABULARY.colours


def stream_of(episodes, condition="algebraic", seed=0, **recipe):
    corpus = Corpus(Mixture.of(Stored(episodes, Longest(8, 8))), [], DEFAULT_VOCABULARY, "")
    config = TrainConfig(**{"batch_size": 4, "curriculum_episodes": 0} | recipe)
    return EpisodeStream(corpus, config, condition, seed)


def first_episodes(stream, steps=16):
    return [episode for step in range(steps) for episode in stream.batch(step)]


def test_a_batch_depends_on_the_seed_and_the_step_alone(validation):
    walked = stream_of(validation, curriculum_episodes=300)
    first_episodes(walked, 70)
    assert walked.batch(37) == stream_of(validation, curriculum_episodes=300).batch(37)
    assert walked.batch(37) != stream_of(validation, curriculum_episodes=300, seed=1).batch(37)


@pytest.mark.parametrize("sort_by_length", [False, True])
def test_a_process_draws_only_its_share(validation, monkeypatch, sort_by_length):
    corpus = Corpus(Mixture.of(Stored(validation, Longest(8, 8))), [], DEFAULT_VOCABULARY, "")
    config = TrainConfig(batch_size=5, sort_by_length=sort_by_length)
    whole = first_episodes(EpisodeStream(corpus, config, "algebraic", 0))
    drawn, draw = [], Stored.at
    monkeypatch.setattr(Stored, "at", lambda *given: drawn.append(given[-1]) or draw(*given))
    shares = [
        first_episodes(EpisodeStream(corpus, config, "algebraic", 0, rank=rank, processes=2))
        for rank in range(2)
    ]
    assert [len(share) for share in shares] == [48, 32]
    assert sorted(drawn) == list(range(80))
    assert Counter(shares[0] + shares[1]) == Counter(whole)


def test_each_episode_is_used_once_before_any_is_used_again(validation):
    uses = Counter(episode.id for episode in first_episodes(stream_of(validation[:32])))
    assert uses == {episode.id: 2 for episode in validation[:32]}


def test_renamed_and_recut_episodes_stay_true_to_their_grammar(validation):
    episodes = first_episodes(stream_of(validation[:1], extra_queries=6))
    for episode in episodes:
        pairs = episode.support + episode.queries
        assert (len(episode.support), len(episode.queries), len(set(pairs))) == (14, 16, 30)
        assert all(episode.grammar.interpret(pair.input) == pair.output for pair in pairs)
        assert max(len(side) for pair in pairs for side in pair) <= 8
    assert len({episode.grammar for episode in episodes}) == len(episodes)


@pytest.mark.parametrize(
    ("change", "recut", "keeps_its_cut"),
    [
        (lambda e: e, True, False),
        (lambda e: e, False, True),
        (lambda e: replace(e, designed=True), True, True),
        (lambda e: replace(e, grammar=None), True, True),
        (lambda e: replace(e, queries=e.queries * 2), True, True),
        (lambda e: replace(e, queries=(e.queries[0]._replace(output=("PINK",)),)), True, True),
    ],
)
def test_designed_episodes_and_peoples_answers_are_never_recut(
    validation, change, recut, keeps_its_cut
):
    stored = change(validation[0])
    episodes = first_episodes(stream_of([stored], rename=False, recut=recut))
    assert all(set(e.support) == set(stored.support) for e in episodes) == keeps_its_cut
    assert len({episode.support for episode in episodes}) == len(episodes)


def test_the_curriculum_grows_from_three_short_pairs_to_the_full_size(validation):
    stream = stream_of(validation, curriculum_episodes=128)
    early, late = first_episodes(stream), stream.batch(32)
    assert {len(episode.support) for episode in early} == {3}
    assert max(len(side) for e in early for pair in e.support for side in pair) == 3
    assert all(set(e.support) < set(e.queries) for e in early)
    assert all(len(e.support) == 14 and set(e.support).isdisjoint(e.queries) for e in late)


def test_drills_ask_new_uses_of_a_shown_binary_operator_and_then_end(validation):
    stream = stream_of(validation, drill_share=1, drill_episodes=(0, 128))
    drills = [episode for episode in first_episodes(stream) if len(episode.support) < 14]
    assert len(drills) > 60
    for episode in drills:
        grammar = episode.grammar
        assert all(grammar.interpret(i) == o for i, o in episode.support + episode.queries)
        assert set(episode.support).isdisjoint(episode.queries)
        (rule,) = {grammar.parse(query.input).rule for query in episode.queries}
        assert len(rule.variables) == 2
        shown = {grammar.parse(pair.input).rule for pair in episode.support}
        assert shown >= {rule, *grammar.primitives}
    assert {len(episode.support) for episode in stream.batch(32)} == {14}


def test_a_designed_episode_yields_neither_drills_nor_extra_queries(validation):
    designed = [replace(episode, designed=True) for episode in validation]
    stream = stream_of(designed, drill_share=1, drill_episodes=(0, 128), extra_queries=5)
    assert {(len(e.support), len(e.queries)) for e in first_episodes(stream)} == {(14, 10)}


def test_drills_and_extra_queries_use_no_token_that_the_network_lacks(validation):
    unused = Rule.parse("wug -> ORANGE")
    episodes = [replace(e, grammar=Grammar((unused, *e.grammar.rules))) for e in validation]
    stream = stream_of(episodes, drill_share=0.5, drill_episodes=(0, 128), extra_queries=5)
    assert not any("wug" in episode.words() for episode in first_episodes(stream))


def test_retrieve_asks_only_the_support(validation):
    episodes = first_episodes(stream_of(validation, "retrieve"))
    assert all(sorted(e.queries) == sorted(e.support) for e in episodes)


@pytest.mark.parametrize("condition", ["algebraic_noise", "algebraic+biases"])
def test_support_pairs_stay_clean_when_they_are_queries(validation, condition):
    episodes = first_episodes(stream_of(validation, condition, support_as_queries=True))
    assert all(len(e.queries) == 24 and set(e.support) < set(e.queries) for e in episodes)
    assert all(e.grammar.interpret(p.input) == p.output for e in episodes for p in e.support)
    assert any(e.grammar.interpret(q.input) != q.output for e in episodes for q in e.queries)


def test_noise_changes_or_cuts_at_its_stated_rate():
    rng = Random(0)
    targets = [with_noise(("RED", "RED"), COLOURS, rng) for _ in range(200_000)]
    assert min(map(len, targets)) == 1
    assert fmean(t[0] != "RED" for t in targets) == pytest.approx(0.01 * 5 / 6, rel=0.1)
    assert fmean(len(t) == 1 for t in targets) == pytest.approx(0.01 / 7, rel=0.2)


def test_biases_replace_a_fifth_of_the_targets(monkeypatch):
    monkeypatch.setattr("mlc_lab.tasks.colours.people.NOISE_PROBABILITY", 0)
    episode = parse_episode(
        "*SUPPORT*\nIN: dax OUT: RED\nIN: lug OUT: BLUE\n*QUERY*\nIN: dax fep lug OUT: RED BLUE\n"
        "*GRAMMAR*\ndax -> RED\nlug -> BLUE\nu1 fep x1 -> [u1] [x1]\nu1 x1 -> [u1] [x1]",
        id="e",
        source="e",
    )
    rng = Random(0)

    def shares(query):
        draws = (
            target_under("algebraic+biases", query, episode, COLOURS, rng) for _ in range(20_000)
        )
        return {target: n / 20_000 for target, n in Counter(draws).items()}

    expected = {("RED", colour, "BLUE"): 0.1 / 6 for colour in COLOURS}
    expected |= {("RED", "BLUE"): 0.85, ("BLUE", "RED"): 0.05}
    assert shares(episode.queries[0]) == pytest.approx(expected, abs=0.006)
    too_long = Example(("dax", "fep", *["lug"] * 8), ("RED", *["BLUE"] * 8))
    assert not any(target[0] == "BLUE" for target in shares(too_long))


def test_episodes_set_aside_are_never_trained_on(small_dataset):
    corpus = load_corpus(DatasetConfig(data_dir=str(small_dataset)), TrainConfig())
    trained, aside = (
        {e.id for e in episodes}
        for episodes in (corpus.mixture.parts[0].source.episodes, corpus.held_out)
    )
    assert (len(trained), len(aside), trained & aside) == (54, 6, set())
    assert all("train" in episode.source for episode in corpus.held_out)


def test_a_shortened_support_leaves_something_to_retrieve(validation):
    episodes = first_episodes(stream_of(validation, "retrieve", small_support_share=1))
    assert min(len(episode.queries) for episode in episodes) == 1
