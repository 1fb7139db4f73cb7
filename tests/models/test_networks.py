import json
import pickle
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
import torch
from conftest import TINY_MODELS

from mlc_lab import Example, Task, UserError, Vocabulary
from mlc_lab.core.learner import Answer
from mlc_lab.models import Architecture, ModelConfig, TrainingEpisode, transformer
from mlc_lab.models.checkpoints import (
    BUILT_IN,
    Checkpoint,
    build_network,
    read_checkpoint,
    write_checkpoint,
)
from mlc_lab.models.contract import check_contract
from mlc_lab.models.decoding import NetworkLearner, greedy, symbol_log_likelihoods
from mlc_lab.models.layers import HookPoint, MultiHeadAttention, additive_mask
from mlc_lab.models.transformer import Transformer, TransformerConfig
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.datasets import open_split

VARIANTS = [
    ("mlc_transformer", {}),
    ("mlc_transformer", {"support_sees_query": False}),
    ("mlc_transformer", {"additional_context": False}),
    ("mlc_lstm", {}),
    ("mlc_lstm", {"additional_context": False, "dropout": 0}),
    ("mlc_lstm", {"memory": False}),
    ("mlc_lstm", {"additional_context": False, "decoder_attention": False}),
    ("mlc_relational", {}),
    ("mlc_decoder", {}),
    ("mlc_decoder", {"positions": "sinusoidal", "convolution": 0, "sort_support": False}),
    ("mlc_decoder", {"positions": "none", "loops": 2}),
]
every_variant = pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)


def tiny(name, changes=None, vocabulary=DEFAULT_VOCABULARY):
    torch.manual_seed(0)
    kind = BUILT_IN[name].architecture
    network = kind(kind.Config(**TINY_MODELS[name] | (changes or {})), vocabulary).eval()
    # A matrix that starts at zero would hide all that comes before it.
    for weight in network.parameters():
        if weight.ndim == 2 and not weight.any():
            torch.nn.init.normal_(weight, std=0.3)
    return network


def load(path):
    return build_network(read_checkpoint(path), path, None).eval()


def likelihoods(network, episodes):
    outputs = [query.output for episode in episodes for query in episode.queries]
    return list(map(sum, symbol_log_likelihoods(network, [e.task for e in episodes], outputs)))


@pytest.fixture
def mixed(validation):
    sizes = [(14, 8), (0, 2), (5, 1), (14, 3), (1, 3)]
    return [
        replace(episode, support=episode.support[:nsupport], queries=episode.queries[:nquery])
        for episode, (nsupport, nquery) in zip(validation, sizes, strict=False)
    ]


@every_variant
def test_decoding_step_by_step_gives_the_scores_of_one_pass(name, changes, mixed):
    network = tiny(name, changes)
    prefixes, _ = network.target.teacher_forcing([q.output for e in mixed for q in e.queries])
    encoded, state = network.encode(network.make_batch([e.task for e in mixed])), None
    whole = network.next_token_logits(encoded, prefixes)
    for step in range(prefixes.shape[1]):
        scores, state = network.continue_decoding(encoded, prefixes[:, : step + 1], state)
        going = prefixes[:, step] != network.target.pad
        assert torch.allclose(scores[going], whole[going, step], atol=1e-5)


def test_the_cache_passes_by_no_hook_and_no_subclass(mixed):
    class Silent(Transformer):
        def next_token_logits(self, encoded, prefixes):
            ends = torch.full_like(prefixes, self.target.end)
            return torch.nn.functional.one_hot(ends, self.target.size).float()

    network, widths = tiny("mlc_transformer"), []
    silent = Silent(network.config, DEFAULT_VOCABULARY)
    assert set(greedy(silent, [mixed[0].task], cap=4)) == {Answer(())}
    network.embedded_target.register_forward_hook(lambda _, __, x: widths.append(x.shape[1]))
    greedy(network, [mixed[0].task], cap=4)
    assert min(widths) > 1


@pytest.mark.parametrize("count", [5, pytest.param(50, marks=pytest.mark.slow)])
def test_published_checkpoint_gives_the_published_codes_answers(shared, count):
    network = load(shared / "original_checkpoint" / "net-small.pt")
    lines = (shared / "original_checkpoint" / "expected.jsonl").read_text().splitlines()
    expected = [json.loads(line) for line in lines[: 10 * count]]
    episodes = list(open_split(shared / "algebraic", "val")[:count])
    asked = [(e.id, " ".join(q.input)) for e in episodes for q in e.queries]
    assert asked == [(row["episode"], row["input"]) for row in expected]
    answers = NetworkLearner(network).answer_tasks([episode.task for episode in episodes], cap=10)
    assert [" ".join(a.words) for each in answers for a in each] == [
        row["prediction"] for row in expected
    ]
    ours = [value for episode in episodes for value in likelihoods(network, [episode])]
    assert ours == pytest.approx([row["target_log_likelihood"] for row in expected], abs=1e-3)


def test_default_transformer_has_the_published_size_and_ids():
    network = Transformer(TransformerConfig(), DEFAULT_VOCABULARY)
    assert sum(weight.numel() for weight in network.parameters()) == 1_393_801
    support = (Example(("dax",), ("RED",)),)
    tokens = network.make_batch([Task(support, (("dax", "fep"),))]).tokens[0]
    assert " ".join(network.source.names[i] for i in tokens) == "dax fep SOS dax IO RED SOS EOS"
    assert tokens.tolist() == [8, 9, 16, 8, 2, 5, 16, 17]


def test_a_shared_support_computes_its_first_query_in_the_published_way(mixed):
    network = tiny("mlc_transformer")
    tasks = [episode.task for episode in mixed]
    outputs = [query.output for episode in mixed for query in episode.queries]
    prefixes, _ = network.target.teacher_forcing(outputs)
    published = network(network.make_batch(tasks), prefixes)
    shared = network(network.make_shared_batch(tasks), prefixes)
    firsts = [0, 8, 10, 11, 14]
    torch.testing.assert_close(shared[firsts], published[firsts])
    assert not torch.allclose(shared[1], published[1])


@every_variant
def test_a_query_is_scored_the_same_alone_and_in_any_batch(name, changes, mixed):
    network = tiny(name, changes)
    alone = [replace(e, queries=(query,)) for e in mixed for query in e.queries]
    one_by_one = [likelihoods(network, [episode])[0] for episode in alone]
    assert likelihoods(network, mixed) == pytest.approx(one_by_one, abs=1e-4)
    check_contract(network, mixed)


@pytest.mark.parametrize("name", ["transformer", "lstm", "relational", "recursive"])
def test_batch_size_does_not_change_a_shipped_networks_answers(root, name, mixed):
    network = load(root / "out_models" / f"{name}.pt")
    tasks = [episode.task for episode in mixed]
    one, seven, many = (NetworkLearner(network, n).answer_tasks(tasks, 10) for n in (1, 7, 64))
    assert one == seven == many
    assert len({len(answer.words) for answers in one for answer in answers}) > 3
    right = [
        sum(answer.is_right(query.output) for answer, query in zip(own, e.queries, strict=True))
        for own, e in zip(one, mixed, strict=True)
    ]
    assert NetworkLearner(network, 7).count_right(mixed) == right
    assert 0 < sum(right) < sum(map(len, one))


@pytest.mark.parametrize(
    ("name", "changes", "depends"),
    [
        ("mlc_transformer", {}, True),
        ("mlc_transformer", {"additional_context": False}, False),
        ("mlc_lstm", {"additional_context": False}, True),
        ("mlc_lstm", {"memory": False}, True),
        ("mlc_lstm", {"memory": False, "additional_context": False}, False),
    ],
)
def test_the_support_arrives_only_by_context_or_memory(name, changes, depends, validation):
    network, episode = tiny(name, changes), validation[0]
    misled = replace(episode, support=validation[1].support)
    assert (likelihoods(network, [episode]) != likelihoods(network, [misled])) == depends


def test_lstm_reader_equals_torchs_bidirectional_lstm(mixed):
    network = tiny("mlc_lstm")
    reader, stock = network.input_reader, torch.nn.LSTM(16, 16, 2, bidirectional=True)
    stock.load_state_dict(
        {
            key.replace("l0", f"l{layer}") + suffix: weight
            for suffix, layers in (("", reader.forwards), ("_reverse", reader.backwards))
            for layer, lstm in enumerate(layers)
            for key, weight in lstm.state_dict().items()
        }
    )
    for bucket in network.make_batch([episode.task for episode in mixed]).inputs:
        for tokens, length, steps, final in zip(*bucket, *reader(bucket), strict=True):
            states, (last, _) = stock(reader.embedding(tokens[:length]))
            torch.testing.assert_close(steps[:length], states[:, :16] + states[:, 16:])
            torch.testing.assert_close(final, last[-2] + last[-1])


def test_relational_is_indifferent_to_names_and_order_but_not_to_content(validation):
    network, episode = tiny("mlc_relational"), validation[0]
    before = likelihoods(network, [episode])
    renamed = episode.rename({word: f"never-met-{word}" for word in episode.words()}, {})
    assert likelihoods(network, [NetworkLearner(network).respell(renamed, "it")]) == before
    shuffled = replace(episode, support=tuple(Random(0).sample(episode.support, 14)))
    assert likelihoods(network, [shuffled]) == pytest.approx(before, abs=1e-5)
    other = replace(episode, support=validation[1].support)
    assert likelihoods(network, [other]) != pytest.approx(before, abs=1e-3)


def test_the_decoder_is_taught_each_pairs_output_and_nothing_else(mixed):
    network = tiny("mlc_decoder", {"sort_support": False})
    episodes = [TrainingEpisode(e.support, e.queries, {}) for e in mixed]
    # Each pair is a query of the support's pairs before it.
    asked = [
        replace(e, support=e.support[:shown], queries=(pair,))
        for e in mixed
        for shown, pair in [*enumerate(e.support), *((99, query) for query in e.queries)]
    ]
    batch = network.make_training_batch(episodes)
    taught = [network.target.names[i] for i in batch.following.flatten() if i != network.target.pad]
    assert taught == [token for e in asked for token in (*e.queries[0].output, "EOS")]
    chances = network._read(batch.tokens).log_softmax(-1).gather(-1, batch.following[..., None])
    of_queries = (batch.tokens.owner > 0) & (batch.following != network.target.pad)
    assert chances[of_queries].sum().item() == pytest.approx(sum(likelihoods(network, mixed)), 1e-4)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_only_a_sorting_decoder_is_indifferent_to_where_short_pairs_stand(validation, is_sorted):
    network, episode = tiny("mlc_decoder", {"sort_support": is_sorted}), validation[0]
    moved = replace(episode, support=tuple(sorted(episode.support, key=lambda p: -len(p.input))))
    is_same = likelihoods(network, [moved]) == pytest.approx(likelihoods(network, [episode]))
    assert is_same == is_sorted


def test_tokens_may_be_spelt_like_marks_or_be_both_word_and_colour():
    network = tiny("mlc_transformer", vocabulary=Vocabulary(("IO", "SOS", "1"), ("1", "EOS")))
    source, target = network.source, network.target
    marks = {source.separator, source.start, source.end, source.pad}
    assert len({*source.ids(("IO", "SOS", "EOS", "1")), *marks}) == source.size == 8
    assert target.ids(("EOS",)) != [target.end]


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_hook_fires_in_evaluation_mode_and_changes_nothing(name, mixed):
    network = tiny(name)

    def run():
        if network.defines("next_token_logits"):
            return likelihoods(network, mixed)
        answers = NetworkLearner(network).answer_tasks([e.task for e in mixed], 10)
        return [str(answer) for own in answers for answer in own]

    before, fired = run(), set()
    points = [module for module in network.modules() if isinstance(module, HookPoint)]
    for point in points:
        point.register_forward_hook(lambda module, *_: fired.add(module))
    assert run() == pytest.approx(before, abs=1e-4)
    assert fired == set(points)
    assert len(points) > 4


def test_planted_heads_look_at_their_offsets(validation):
    torch.manual_seed(0)
    network = Transformer(TransformerConfig(), DEFAULT_VOCABULARY).eval()
    network.plant_heads(carry_tokens=True)
    patterns = []
    network.encoder[0].attention.attend.pattern.register_forward_hook(
        lambda _module, _inputs, pattern: patterns.append(pattern)
    )
    network.encode(network.make_batch([validation[0].task]))
    offsets = patterns[0][0, :, 10:90].argmax(-1) - torch.arange(10, 90)
    assert offsets.mode().values.tolist() == [-3, -2, -1, 1, 2, 3, 4, 5]


class Reciter(Architecture):
    """Emits a fixed script, and then its last symbol for ever."""

    def __init__(self, script):
        super().__init__(ModelConfig(), DEFAULT_VOCABULARY)
        self.scores = torch.nn.Parameter(torch.eye(self.target.size))
        self.script = torch.tensor([self.target.names.index(name) for name in script.split()])

    def make_batch(self, tasks):
        return None

    def next_token_logits(self, encoded, prefixes):
        steps = torch.arange(prefixes.shape[1]).clamp(max=len(self.script) - 1)
        return self.scores[self.script[steps]].expand(len(prefixes), -1, -1)


@pytest.mark.parametrize(
    ("script", "status"),
    [("RED BLUE EOS", "ok"), ("RED BLUE", "capped"), ("RED BLUE PAD EOS", "special_token")],
)
def test_an_answer_must_end_by_itself_even_with_the_cap_at_the_targets_length(script, status):
    (answer,) = greedy(Reciter(script), [Task((), (("dax",),))], cap=2)
    assert answer == Answer(("RED", "BLUE"), status)
    assert answer.is_right(("RED", "BLUE")) == (status == "ok")


def test_a_network_answers_through_the_plain_protocol():
    learner = NetworkLearner(Reciter("RED BLUE EOS"))
    assert learner.answer([], [("dax",)]) == [("RED", "BLUE")]


def save(name, changes=None, path=Path("net.pt")):
    network = tiny(name, changes)
    config = network.config.model_dump()
    write_checkpoint(path, Checkpoint(name, config, network.vocabulary, network.state_dict(), {}))
    return network, path


@every_variant
def test_a_checkpoint_gives_back_its_network(name, changes, mixed):
    network, path = save(name, changes)
    assert torch.load(path, weights_only=True)["format_version"] == 1
    assert likelihoods(load(path), mixed) == likelihoods(network, mixed)


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("code-ran"),)


@pytest.mark.parametrize("write", [torch.save, pickle.dump])
def test_a_checkpoint_that_would_run_code_is_refused(write):
    with Path("net.pt").open("wb") as file:
        write({"weights": RunsCode()}, file)
    with pytest.raises(UserError, match=r"net\.pt is refused"):
        read_checkpoint(Path("net.pt"))
    assert not Path("code-ran").exists()


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_cut_off_checkpoint_is_refused(share):
    _, path = save("mlc_lstm")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=r"net\.pt is cut off"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(format_version=2), "Upgrade mlc-lab"),
        (lambda content: content.pop("weights"), "lacks 'weights'"),
        (lambda content: content["model_config"].update(width=8), "do not fit"),
        (lambda content: content["weights"]["readout.bias"].fill_(torch.nan), "not finite"),
        (lambda content: content.update(architecture="mine.py:Net"), "--architecture"),
    ],
)
def test_an_unusable_checkpoint_says_why(change, message):
    _, path = save("mlc_lstm")
    content = torch.load(path, weights_only=True)
    change(content)
    torch.save(content, path)
    with pytest.raises(UserError, match=message):
        load(path)


def test_a_token_reads_unprojected_states_as_it_reads_their_keys_and_values():
    torch.manual_seed(0)
    attention = MultiHeadAttention(12, 3, dropout=0.0, head_width=2)
    for weight in attention.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    token, seen = torch.randn(4, 1, 12), torch.randn(4, 7, 12)
    mask = additive_mask(torch.arange(7) < torch.tensor([7, 1, 3, 5]).view(4, 1, 1, 1))
    usual = attention(token, attention.project(seen), mask)
    torch.testing.assert_close(attention(token, seen, mask), usual)


def test_scoring_without_gradients_leaves_the_encoder_its_gradient(validation):
    network = Transformer(TransformerConfig(**TINY_MODELS["mlc_transformer"]), DEFAULT_VOCABULARY)
    encoded = network.encode(network.make_batch([validation[0].task]))
    prefixes, _ = network.target.teacher_forcing([q.output for q in validation[0].queries])
    with torch.no_grad():
        network.next_token_logits(encoded, prefixes)
    network.next_token_logits(encoded, prefixes).square().sum().backward()
    assert network.source_embedding.weight.grad.any()


@pytest.mark.parametrize("shape", [(300, 8), (3, 100, 8), (3, 8)])
def test_the_linear_layer_for_amd_gives_the_usual_one(monkeypatch, shape):
    monkeypatch.setattr(transformer, "_onednn_multiplies_faster", lambda: True)
    layer, states = transformer.Linear(8, 5), torch.randn(2, *shape)
    usual = layer(states)
    with torch.no_grad():
        torch.testing.assert_close(layer(states), usual)
        torch.testing.assert_close(layer(states.mT.contiguous().mT), usual)
        torch.testing.assert_close(torch.vmap(layer)(states), usual)


def test_a_convolution_may_span_more_tokens_than_the_sequence_has(mixed):
    network = tiny("mlc_decoder", {"convolution": 16})
    bare = replace(mixed[0], support=(), queries=(Example(("dax",), ("RED",)),))
    beside_a_long_one = likelihoods(network, [bare, mixed[0]])[:1]
    assert likelihoods(network, [bare]) == pytest.approx(beside_a_long_one, abs=1e-4)
