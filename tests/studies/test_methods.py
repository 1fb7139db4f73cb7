import copy
import math
from collections import Counter
from functools import partial
from itertools import combinations, permutations
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np
import pytest
import torch
from conftest import TINY_MODELS
from mlc_lab.scripts.train import main as train

from mlc_lab import Example, Task, Vocabulary
from mlc_lab.base.store import as_first_recorded
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import CAPPED, Answer
from mlc_lab.core.trees import Node
from mlc_lab.models import checkpoints, decoding
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.models.contract import check_contract
from mlc_lab.models.lstm import SeparateGates
from mlc_lab.studies import splits as study
from mlc_lab.studies.split_plans import PermutedScan, ShortToLong, as_episodes
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.pairs import scan
from mlc_lab.tasks.pairs.augmentation import recombine
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit, load_fixed_split
from mlc_lab.tasks.pairs.pair_files import Item
from mlc_lab.training import maml as neighbours
from mlc_lab.training import objectives
from mlc_lab.training.config import GRPOConfig, TrainConfig
from mlc_lab.training.maml import MAMLConfig, MetaLoss, Neighbours
from mlc_lab.training.objectives import NextTokenLoss, Reward, Turn
from mlc_lab.training.trainer import Cluster, Trainer


def pair(words, outputs):
    return Example(tuple(words.split()), tuple(outputs.split()))


TOY = [pair("a", "A"), pair("b", "B"), pair("a b", "A B"), pair("b a", "B A")]


def tiny(name="mlc_lstm", **changes):
    torch.manual_seed(0)
    kind = checkpoints.look_up(name).architecture
    config = kind.Config(**TINY_MODELS[name] | {"dropout": 0} | changes)
    return kind(config, Vocabulary(("a", "b"), ("A", "B")))


def supervised(network):
    return NextTokenLoss(network, share_support=True)


def trained(network, objective, steps):
    config = TrainConfig(
        learning_rate=0.01, optimizer="adam", warmup_episodes=0, precision="float32"
    )
    trainer = Trainer(network, objective, config, Cluster(torch.device("cpu")), seed=0)
    for step in range(steps):
        trainer.step(objective.prepare(as_episodes(TOY * 8), Turn(step)))
    return network.eval()


def chances(network, pairs=TOY):
    inputs, outputs = zip(*pairs, strict=True)
    return decoding.chances_of(network, [Task((), inputs)], outputs)


CONKLIN_LSTM = {
    **{"memory": False, "additional_context": False, "decoder_layers": 1, "start_mark": True},
    **{"directions": "concatenated", "decoder_start": "final_states", "attention": "additive"},
    **{"input_feeding": True, "variational_dropout": True, "orthogonal_weights": True},
}
TRANSFORMER_SETTINGS = {
    **{"norm_first": True, "decoder_positions": False},
    **{"small_embeddings": True, "tied_readout": True},
}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(("mlc_lstm", {key: CONKLIN_LSTM[key]}) for key in list(CONKLIN_LSTM)[2:]),
        ("mlc_lstm", CONKLIN_LSTM | {"decoder_layers": 2}),
        ("mlc_lstm", {"input_feeding": True, "separate_gates": True}),
        *(("mlc_transformer", {key: value}) for key, value in TRANSFORMER_SETTINGS.items()),
    ],
    ids=str,
)
def test_each_of_the_papers_settings_changes_the_network_and_keeps_its_contract(name, changes):
    network, usual = tiny(name, **changes, dropout=0.3), tiny(name, dropout=0.3)
    prefixes, _ = network.target.teacher_forcing([pair.output for pair in TOY])
    task = Episode(tuple(TOY), tuple(TOY)).task

    def logits(network):
        torch.manual_seed(1)
        return network(network.make_batch([task]), prefixes)

    assert not torch.allclose(logits(network), logits(usual))
    assert changes.keys() <= network.config.model_dump().keys()
    assert changes.keys() - as_first_recorded(usual.config.model_dump()).keys()
    check_contract(network, [Episode(tuple(TOY), tuple(TOY))] * 2)
    encoded, state = network.encode(network.make_batch([task])), None
    for step in range(2):
        scores, state = network.continue_decoding(encoded, prefixes[:, : step + 1], state)
        torch.testing.assert_close(scores, logits(network)[:, step])


def test_separate_gates_are_an_lstm_cell_with_a_mask_and_an_orthogonal_matrix_each():
    gates, cell = SeparateGates(6, 3), torch.nn.LSTMCell(6, 3)
    for part in (*gates.weight[:, :6], *gates.weight[:, 6:]):
        torch.testing.assert_close(part.T @ part, torch.eye(3))
    stacked = gates.weight.mT.flatten(0, 1)
    biases = {"bias_ih": gates.bias.flatten(), "bias_hh": torch.zeros(12)}
    cell.load_state_dict({"weight_ih": stacked[:, :6], "weight_hh": stacked[:, 6:], **biases})
    x, past, kept = torch.randn(2, 6), tuple(torch.randn(2, 2, 3)), torch.ones(4, 2, 9)
    torch.testing.assert_close(gates(x, past, kept), cell(x, past))
    kept[3] = 0
    state, memory = gates(x, past, kept)
    torch.testing.assert_close(memory, cell(x, past)[1])
    torch.testing.assert_close(state, memory.tanh() / 2)


def test_a_rate_per_pair_is_that_of_a_loss_summed_over_tokens():
    network, episodes = tiny(), as_episodes(TOY)

    def loss(rate, **unit):
        objective = MetaLoss(supervised(network), lambda own, _: (own, own), rate, **unit)
        return objective.loss(network, objective.prepare(episodes, Turn())).item()

    # The four outputs have ten symbols, with their end marks.
    assert loss(0.2, per_pair=True) == pytest.approx(loss(0.5)) != pytest.approx(loss(0.2))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mlc_lstm", {}),
        ("mlc_lstm", CONKLIN_LSTM),
        ("mlc_lstm", {"input_feeding": True, "separate_gates": True}),
        ("mlc_transformer", {}),
    ],
)
def test_the_meta_gradient_agrees_with_finite_differences(name, changes):
    network, rate = tiny(name, **changes).double(), 0.5
    plain, weights = supervised(network), list(network.parameters())
    objective = MetaLoss(plain, lambda own, _: (own, as_episodes(TOY[2:4])), rate)
    batches = objective.prepare(as_episodes(TOY[:2]), Turn())

    def gradient_of(loss):
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss, weights, materialize_grads=True)]
        )

    def by_its_definition(point):
        torch.nn.utils.vector_to_parameters(point, weights)
        before = plain.loss(network, batches.members)
        inner = gradient_of(before)
        torch.nn.utils.vector_to_parameters(point - rate * inner, weights)
        after = plain.loss(network, batches.neighbours)
        return (before + after).item(), inner + gradient_of(after)

    start = torch.nn.utils.parameters_to_vector(weights).detach()
    exact = gradient_of(objective.loss(network, batches))
    _, first_order = by_its_definition(start)
    for direction in torch.randn(3, len(start), dtype=torch.float64):
        up, down = (by_its_definition(start + sign * 1e-6 * direction)[0] for sign in (1, -1))
        assert (exact @ direction).item() == pytest.approx((up - down) / 2e-6, rel=1e-5)
        assert (first_order @ direction).item() != pytest.approx((up - down) / 2e-6, rel=1e-3)


def nodes(tree):
    return [tree, *(node for child in tree.children for node in nodes(child))]


def subset_delta(a, b):
    if a.rule != b.rule:
        return 0
    return math.prod(1 + subset_delta(*both) for both in zip(a.children, b.children, strict=True))


def partial_delta(a, b):
    return (a.rule == b.rule) * (
        1
        + sum(
            math.prod(map(partial_delta, ours, theirs))
            for size in range(1, len(a.children) + 1)
            for ours in combinations(a.children, size)
            for theirs in combinations(b.children, size)
        )
    )


def common_subsequences(a, b):
    sizes = range(1, 5)
    return sum(x == y for n in sizes for x in combinations(a, n) for y in combinations(b, n))


def over_nodes(delta):
    return lambda a, b: sum(delta(x, y) for x in nodes(a) for y in nodes(b))


def random_tree(rng, depth=2):
    children = (random_tree(rng, depth - 1) for _ in range(rng.randint(0, 3) if depth else 0))
    return Node(rng.choice("ab"), tuple(children))


@pytest.mark.parametrize(
    ("features", "by_definition", "draw"),
    [
        (
            neighbours.subsequence_features,
            common_subsequences,
            lambda r: tuple(r.choices("abc", k=r.randint(1, 7))),
        ),
        (
            partial(neighbours.tree_features, keeps_places=True),
            over_nodes(subset_delta),
            lambda r: r.choice([*scan.commands().values()]).tree,
        ),
        (
            partial(neighbours.tree_features, keeps_places=False),
            over_nodes(partial_delta),
            random_tree,
        ),
    ],
)
def test_each_kernel_agrees_with_brute_force(features, by_definition, draw):
    rng = Random(0)
    items = [draw(rng) for _ in range(12)]
    expected = np.array([[by_definition(a, b) for b in items] for a in items])
    assert (
        neighbours.kernel(features(items), normalised=False)(slice(None)).tolist()
        == expected.tolist()
    )
    sizes = np.sqrt(expected.diagonal())
    normalised = neighbours.kernel(features(items), normalised=True)(slice(3, 9))
    assert normalised == pytest.approx((expected / sizes / sizes[:, None])[3:9], rel=1e-5)


def test_neighbours_are_drawn_as_stated_and_cached(monkeypatch):
    train = [pair(words, "A") for words in ("a b c", "a b d", "a d d", "d d d d")]
    split = FixedSplit("own", [*train, pair("a b c", "B")], [])
    config = MAMLConfig(neighbours=2, temperature=2)
    Neighbours(split, config)
    monkeypatch.setattr(neighbours, "nearest", None)
    draw, rng = Neighbours(split, config), Random(0)
    counts = Counter(draw(train[0], rng) for _ in range(8000))
    nearer = 1 / (1 + math.exp(-1 / 2))
    expected = [0.1, 0.1 + nearer / 2, 0.1 + (1 - nearer) / 2, 0.1, 0.1]
    assert [counts[p] / 8000 for p in split.train] == pytest.approx(expected, abs=0.015)


def test_the_grpo_loss_agrees_with_a_case_worked_out_by_hand():
    advantage = objectives.advantages(torch.tensor([[1.0], [0.0]]))[:, 0]
    assert advantage.tolist() == pytest.approx([1, -1], abs=1e-3)
    now, old, reference = torch.tensor(
        [[[0.6, 0.2], [0.1, 1.0]], [[0.4, 0.4], [0.2, 0.01]], [[0.6, 0.4], [0.05, 0.5]]]
    ).log()
    present = torch.tensor([[True, True], [True, False]])
    losses = objectives.sample_losses(now, old, reference, present, advantage.round(), GRPOConfig())
    # Ratio 1.5 is clipped to 1.2; 0.5 stays under a gain, and is clipped to 0.8 under a loss.
    first = (-1.2 - 0.5 + 0.02 * (2 - math.log(2) - 1)) / 2
    second = 0.8 + 0.02 * (0.5 + math.log(2) - 1)
    assert losses.tolist() == pytest.approx([first, second])


@pytest.mark.parametrize("name", ["mlc_lstm", "mlc_transformer", "mlc_relational"])
def test_merging_alike_samples_leaves_the_grpo_loss_as_it_is(name):
    network, config, reward = tiny(name), GRPOConfig(group_size=12), Reward("composite")
    objective = objectives.PolicyLoss(network, supervised(network), config, reward)
    episodes = [Episode(tuple(TOY[:2]), tuple(TOY)), Episode(tuple(TOY[2:3]), tuple(TOY[:2]))]
    prompts = objective.prepare(episodes, Turn())
    torch.manual_seed(1)
    merged = torch.autograd.grad(objective.loss(network, prompts), network.readout.weight)
    torch.manual_seed(1)
    members = decoding.sample_groups(network, prompts.batch, prompts.episodes, 12)
    assert any(len({*group}) < 12 for group in zip(*(m.answers for m in members), strict=True))
    gains = objectives.advantages(
        objectives.rewards_of([m.answers for m in members], prompts.episodes, reward)
    )
    total = 0
    for (_, symbols, old), gain in zip(members, gains, strict=True):
        now = decoding.symbol_scores(network, network.encode(prompts.batch), symbols)
        present = symbols != decoding.NOTHING
        torch.testing.assert_close(now[present], old[present])
        total += objectives.sample_losses(now, old, old, present, gain, config).mean() / 12
    torch.testing.assert_close(merged, torch.autograd.grad(total, network.readout.weight))


@pytest.fixture(scope="module")
def half_trained():
    network = tiny(layers=1, memory=False, additional_context=False)
    return trained(network, supervised(network), 20)


@pytest.mark.parametrize("kind", ["binary", "composite"])
def test_grpo_raises_the_reward_on_a_toy_task(half_trained, kind):
    network = copy.deepcopy(half_trained)
    before = fmean(chance for _, chance in chances(network))
    objective = objectives.PolicyLoss(network, supervised(network), GRPOConfig(), Reward(kind))
    after = fmean(chance for _, chance in chances(trained(network, objective, 20)))
    assert 0.05 < before < after - 0.1


def test_one_pass_tells_what_greedy_decoding_and_sampling_give(half_trained):
    network = half_trained
    pairs = [Example(one.input, other.output) for one in TOY for other in TOY]
    episodes = [Episode((), tuple(pairs) * 200)]
    greedy = decoding.greedy(network, [Task((), tuple(p.input for p in pairs))], cap=4)
    (sampled,) = decoding.sample_groups(
        network, network.make_batch([episodes[0].task]), episodes, 1
    )
    for index, (is_right, chance) in enumerate(chances(network, pairs)):
        target = pairs[index].output
        assert is_right == greedy[index].is_right(target)
        assert chance == pytest.approx(
            fmean(a.is_right(target) for a in sampled.answers[index::16]), abs=0.1
        )
    assert {is_right for is_right, _ in chances(network, pairs)} == {True, False}


def test_the_composite_reward():
    reward, query = Reward("composite", {"W", "R"}), pair("q", "L W L W")
    assert reward(Answer(query.output), query) == 2
    assert reward(Answer(("L", "W", "R")), query) == pytest.approx((0.5 + 0.75) / 2)
    assert reward(Answer(query.output, CAPPED), query) == pytest.approx((1 + 0.8) / 2)
    assert Reward("binary")(Answer(query.output, CAPPED), query) == 0
    grammar = Grammar.from_rules(["a -> A", "b -> B", "u1 x1 -> [u1] [x1]"])
    assert Reward("composite")(
        Answer(("A", "A")), TOY[2], grammar.parse(TOY[2].input)
    ) == pytest.approx((1 / 2 + 1 / 3) / 2)


@pytest.mark.slow
@pytest.mark.usefixtures("two_threads")
def test_grpo_tunes_an_episode_learner_and_resumes_exactly(train_arguments, refusal):
    short = {"epochs": 1, "batch_size": 2, "episodes_per_epoch": 8, "sort_by_length": False}
    short |= {"precision": "float32", "held_out_episodes": 1}
    # The stop falls between two copies of the policy, so resuming needs the saved one.
    settings = {"reward": "composite", "group_size": 2, "steps_per_policy": 2}
    tuning = {**short, "use_dropout": False, "grpo": settings}
    train(train_arguments("parent", **short))
    assert "--init-from" in refusal(train, *train_arguments("whole", **tuning))
    train([*train_arguments("whole", **tuning), "--init-from", "runs/parent.pt"])
    broken = [*train_arguments("broken", **tuning), "--init-from", "runs/parent.pt", "--resume"]
    train([*broken, "--max-steps", "3"])
    train(broken)
    parent, whole, broken = (
        read_checkpoint(Path(f"runs/{n}.pt")) for n in ("parent", "whole", "broken")
    )
    assert all(torch.equal(whole.weights[key], broken.weights[key]) for key in whole.weights)
    assert not torch.equal(whole.weights["readout.weight"], parent.weights["readout.weight"])
    assert "tuned by reinforcement learning" in whole.caveats()
    assert '"no_variance"' in Path("runs/whole.log.jsonl").read_text()


def test_recombination_exchanges_only_fragments_that_share_a_template():
    train = [
        pair("walk", "W"),
        pair("jump", "J"),
        pair("walk left walk", "L W W"),
        pair("run left", "L R"),
    ]
    assert recombine(train) == [pair("jump left jump", "L J J")]
    assert recombine(train, avoided=[("jump", "left", "jump")]) == []


def test_meta_training_never_shows_the_true_meanings_or_a_held_out_command():
    held_out = [command.pair for command in scan.commands().values()][::2]
    source, actions = PermutedScan(held_out, span=50), tuple(scan.ACTIONS.values())
    avoided, seen = {p.input for p in held_out if p.input[1:]}, set()
    for position in range(50, 200):
        episode = source.at(0, position)
        pairs = episode.support + episode.queries
        assert (len(episode.support), len(episode.queries), len(set(pairs))) == (20, 20, 40)
        assert avoided.isdisjoint(p.input for p in pairs)
        (order,) = (
            order
            for order in permutations(actions)
            if all(
                scan.commands()[p.input].pair.rename({}, dict(zip(actions, order, strict=True)))
                == p
                for p in pairs
            )
        )
        seen.add(order)
    assert seen == set(permutations(actions)) - {actions}


def test_the_curriculum_goes_from_short_pairs_to_all():
    source = ShortToLong(load_fixed_split("length", None).train, span=10_000)
    early, late = (
        [len(source.at(0, p).queries[0].output) for p in range(start, start + 300)]
        for start in (0, 10_000)
    )
    assert max(early) <= 6
    assert max(late) == 22


def test_test_items_are_grouped_by_length_frequency_and_case():
    train = [pair("a b c", "A")] * 5 + [pair("b c d", "A")]
    test = [
        Item(pair("a b c", "A"), "cp_recursion"),
        Item(pair("a b c d", "A B C"), "other"),
        Item(pair("c d a", "A B")),
    ]
    assert study.breakdown(FixedSplit("cogs", train, test)) == {
        **{
            "case=cp_recursion": [0],
            "case=other": [1],
            "kind=structural": [0],
            "kind=lexical": [1],
        },
        **{"frequency=high": [0], "frequency=middle": [1], "frequency=low": [2]},
        **{"length=high": [1], "length=middle": [2], "length=low": [0]},
    }
