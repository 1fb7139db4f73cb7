"""Activations stand at the tokens that their names say, and hooks leave nothing behind."""

from dataclasses import replace
from random import Random

import hand_built
import pytest
import torch
from conftest import TINY_MODELS
from mlc_lab.scripts.train import main as train

from mlc_lab import UserError
from mlc_lab.mechanism import Inspector
from mlc_lab.mechanism.passes import Batch, cases_of
from mlc_lab.models import HookPoint, Site
from mlc_lab.models.checkpoints import BUILT_IN
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.variants import TWIN_CHANGES, twin_of

SHIPPED = ("transformer", "lstm", "relational")
VARIANTS = [
    *((name, {}) for name in BUILT_IN),
    ("mlc_transformer", {"additional_context": False}),
    ("mlc_transformer", {"support_sees_query": False}),
    ("mlc_lstm", {"additional_context": False}),
    ("mlc_lstm", {"memory": False, "decoder_attention": False}),
]


def tiny(name, **config):
    torch.manual_seed(0)
    kind = BUILT_IN[name].architecture
    return Inspector(kind(kind.Config(**TINY_MODELS[name] | config), DEFAULT_VOCABULARY))


def hooked(network):
    return [
        point for point in network.modules() if isinstance(point, HookPoint) and point.is_hooked
    ]


@pytest.mark.parametrize(("name", "config"), VARIANTS)
def test_a_batch_holds_each_cases_own_activations_and_a_pattern_sums_to_one(
    name, config, validation
):
    inspector = tiny(name, **config)
    cases = cases_of(validation[:3])[::7]
    together, _ = Batch(inspector.network, cases).read(inspector.names)
    for row, case in enumerate(cases):
        for site, alone in inspector.read(case.episode, case.query_index).items():
            own = together[site][row, ..., : len(alone.tokens), : len(alone.seen) or None]
            assert torch.allclose(own, alone.values, atol=1e-5), site
            assert alone.values.shape[-2] == len(alone.tokens)
            if alone.seen:
                assert torch.allclose(alone.values.sum(-1), torch.tensor(1.0)), site


def test_tokens_are_those_that_the_transformer_embedded(validation):
    inspector, episode = tiny("mlc_transformer"), validation[0]
    network = inspector.network
    batch = network.make_batch([replace(episode, queries=episode.queries[1:2]).task])
    tokens = inspector.read(episode, 1)["encoder.embedding"].tokens
    given = [network.source.names[symbol] for symbol in batch.tokens[0].tolist()]
    assert [token.text or "SOS" for token in tokens] == [name for name in given if name != "PAD"]


def test_a_symbol_head_sees_just_the_tokens_that_are_labelled_with_its_symbol(validation):
    pattern = tiny("mlc_relational").read(validation[0], 1)["query.0.symbol.pattern"]
    for token, weights in zip(pattern.tokens, pattern.values[0], strict=True):
        assert (weights > 0).tolist() == [
            s.part == "mark" or s.text == token.text for s in pattern.seen
        ]


def test_tokens_carry_their_nodes(validation):
    # wif gazzer kiki lug, which is (wif gazzer) kiki lug -> wif wif wif lug wif wif wif
    pattern = tiny("mlc_transformer").read(validation[0], 1)["decoder.0.cross.pattern"]
    words = [token for token in pattern.seen if token.part == "query"]
    assert [token.node.rule.words[0] for token in words] == ["wif", "gazzer", "kiki", "lug"]
    assert [len(token.operators_above) for token in words] == [2, 1, 0, 1]
    assert [t.node and t.node.input_span[0] for t in pattern.tokens] == [0, 0, 0, 3, 0, 0, 0, None]


@pytest.mark.parametrize("name", SHIPPED)
def test_patching_nothing_changes_nothing_and_everything_gives_the_twins_answer(name, validation):
    inspector, episode = (
        Inspector.load(name),
        replace(validation[0], queries=validation[0].queries[:3]),
    )
    learner = NetworkLearner(inspector.network)
    before = learner.answer(*episode.task)
    nothing = dict.fromkeys(inspector.names, lambda activation: activation.values)
    assert [inspector.answer(episode, query, nothing) for query in range(3)] == before
    cases = cases_of([episode])
    for outcome in (
        Batch(inspector.network, cases).run(),
        Batch(inspector.network, cases).read(inspector.names)[1],
    ):
        assert outcome.right == [
            a == q.output for a, q in zip(before, episode.queries, strict=True)
        ]
    twin = twin_of(TWIN_CHANGES[0], episode, DEFAULT_VOCABULARY, Random(0)).episode
    theirs = learner.answer(*twin.task)
    query = next(i for i in range(3) if theirs[i] != before[i])
    donated = inspector.read(twin, query, answer=theirs[query])

    def moving(site):
        return lambda own: donated[site].values[..., : len(own.tokens), : len(own.seen) or None]

    assert (
        inspector.answer(episode, query, {s: moving(s) for s in inspector.names}) == theirs[query]
    )
    assert learner.answer(*episode.task) == before


@pytest.mark.parametrize("name", BUILT_IN)
def test_hooks_are_gone_after_an_exception(name, validation):
    inspector, episode = tiny(name), validation[0]
    before = inspector.read(episode)
    for site in (inspector.names[0], inspector.names[-1]):
        edits = dict.fromkeys(inspector.names, lambda own: 0 * own.values) | {site: lambda _: 1 / 0}
        with pytest.raises(ZeroDivisionError):
            inspector.answer(episode, 0, edits)
        assert hooked(inspector.network) == []
    assert all(
        torch.equal(a.values, before[site].values) for site, a in inspector.read(episode).items()
    )


def test_a_twin_differs_in_one_rule_and_in_no_length(validation):
    twins = [
        (episode, twin)
        for episode in validation[:20]
        for change in TWIN_CHANGES
        if (twin := twin_of(change, episode, DEFAULT_VOCABULARY, Random(0)))
    ]
    assert len(twins) > 30
    for episode, (twin, word) in twins:
        (changed,) = set(twin.grammar.rules) - set(episode.grammar.rules)
        assert changed.words == (word,)
        for old, new in zip(
            episode.support + episode.queries, twin.support + twin.queries, strict=True
        ):
            assert (old.input, len(old.output)) == (new.input, len(new.output))
            assert word in old.input or old == new


@pytest.mark.slow
def test_the_untrained_network_is_the_one_that_training_began_with(train_arguments):
    wide = {"width": 128, "heads": 8}
    still = {"learning_rate": 1e-12, "optimizer": "adam", "plant_heads": True, "epochs": 1}
    still |= {"episodes_per_epoch": 4, "held_out_episodes": 1}
    train([*train_arguments("first", model_config=wide, **still), "--seed=3"])
    train([*train_arguments(model_config=wide, **still), "--seed=4", "--init-from=runs/first.pt"])
    inspector = Inspector.load("runs/net.pt")
    torch.testing.assert_close(
        inspector.untrained().network.state_dict(), inspector.network.state_dict()
    )


def test_a_published_checkpoint_has_the_transformers_names(shared, validation):
    inspector = Inspector.load(shared / "original_checkpoint" / "net-small.pt")
    assert inspector.names == Inspector.load("transformer").names
    assert inspector.read(validation[0])["decoder.2.cross.heads"].values.shape == (8, 7, 16)
    (answer, *_) = NetworkLearner(inspector.network).answer(*validation[0].task)
    assert inspector.answer(validation[0]) == answer


def test_bad_requests_say_what_is_wrong(validation):
    inspector, episode = tiny("mlc_lstm"), validation[0]
    with pytest.raises(UserError, match=r"Did you mean 'memory\.keys'.*decoder\.states"):
        inspector.read(episode, names=["memory.key"])
    with pytest.raises(UserError, match=r"shape \(14, 16\), but returned \(16,\)"):
        inspector.answer(episode, 0, {"memory.keys": lambda own: own.values[0]})
    with pytest.raises(UserError, match="index below 10"):
        inspector.read(episode, 10)
    with pytest.raises(UserError, match="no network"):
        Inspector.load("ideal")
    assert inspector.read(replace(episode, grammar=None))["encoder.states"].tokens[0].node is None


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (lambda net: Site(net.words, ("query", "support")), "Mend its kind or its layout"),
        (lambda net: Site(net.words, ("query",), "heads"), "Mend its kind or its layout"),
        (lambda net: Site(net.words, "query"), "Give a tuple of these"),
        (lambda net: Site(net.copy.pattern, ("answer",), "pattern"), "one for `seen` too"),
        (lambda net: Site(net.words, ("query",), "state"), "Did you mean 'states'"),
        (lambda net: Site(HookPoint(), ("query",)), "never passed 'mine'"),
        (lambda net: net.words, "must give a Site"),
    ],
)
def test_a_wrong_site_is_named(site, message):
    network = hand_built.wired()
    network.sites = lambda: {"mine": site(network)}
    with pytest.raises(UserError, match=message):
        Inspector(network).read(hand_built.episodes(1)[0])
    assert hooked(network) == []
