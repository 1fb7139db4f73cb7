import csv
import json
from pathlib import Path
from random import Random

import pytest
import torch
from conftest import TINY_MODELS
from mlc_lab.scripts.eval.battery import main as battery
from mlc_lab.scripts.study import main as study
from test_recursive import GRAMMAR, asking, pair, taught

from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import Answer
from mlc_lab.models.contract import check_contract
from mlc_lab.models.layers import additive_mask
from mlc_lab.models.recursion import Span
from mlc_lab.studies.ladder.answers_only import AnswersOnly, Cut, Search
from mlc_lab.studies.ladder.hinted import HintedRelational, HintedTransformer
from mlc_lab.studies.ladder.router import GeometricAttend, Router, RouterConfig
from mlc_lab.studies.ladder.scratchpad import Scratchpad
from mlc_lab.studies.study import read_study
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.training.objectives import OwnLosses, Turn


def small(kind, like):
    torch.manual_seed(0)
    return kind(kind.Config(**TINY_MODELS[like] | {"dropout": 0}), DEFAULT_VOCABULARY)


@pytest.mark.parametrize(
    ("kind", "like"), [(HintedRelational, "mlc_relational"), (HintedTransformer, "mlc_transformer")]
)
def test_hints_are_asked_at_the_supports_own_tokens(kind, like):
    network = small(kind, like)
    supports = [(pair("lug dax fep"),), (pair("wif"), pair("dax kiki lug"))]
    episodes = [taught(Episode(support, (pair("dax"),), GRAMMAR)) for support in supports]
    batch = network.make_training_batch(episodes)
    if kind is HintedTransformer:
        ids, names = batch.tasks.tokens, network.source.names
    else:
        ids, names = batch.tasks.support.symbol, [*network.target.names, *["word"] * 4]
    read = [names[i] for i in ids.flatten()[batch.places]]
    shown = [token for support in supports for p in support for token in p.input + p.output]
    assert [t if t.isupper() else "" for t in read] == [t if t.isupper() else "" for t in shown]
    assert batch.labels[1].tolist() == [1, 2, 2, 1, 2, 2, 2, 0, 0, 1, 0, 2, 2, 1]
    losses = network.losses(batch)
    losses["hint_loss"].backward()
    assert next(network.parameters()).grad.any()


def test_a_scratchpad_holds_the_inner_steps_and_then_the_answer():
    network, query = small(Scratchpad, "mlc_relational"), pair("dax fep kiki lug")
    words = ["lug", "dax", "fep", "kiki"]
    row = network.written_out(query, GRAMMAR.parse(query.input), words)
    assert " ".join([*network.target.names, *words][symbol] for symbol in row) == (
        "dax fep SOS RED RED RED SOS BLUE RED RED RED EOS"
    )
    start = [network.target.start]
    assert network._final_answer(start + row, cap=4) == Answer(query.output)
    assert network._final_answer(start + row, cap=3).status == "capped"
    assert network._final_answer(start + row[:-1], cap=4).status == "capped"
    assert network._final_answer(start + row[:2] + row[-1:], cap=4).status == "special_token"


@pytest.mark.slow
def test_a_scratchpad_network_answers_what_it_has_memorised():
    network, episode = small(Scratchpad, "mlc_relational"), asking("wif fep kiki lug", "lug dax")
    batch = network.make_training_batch([taught(episode)])
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(150):
        optimiser.zero_grad()
        network.losses(batch)["scratchpad_loss"].backward()
        optimiser.step()
    answers = network.eval().decode(batch.tasks, 8)
    assert answers == [Answer(query.output) for query in episode.queries]


def test_the_search_draws_only_ways_that_give_the_answer_and_by_their_chances():
    dax, fep = 0, 1
    span = Span(0, (dax, fep))
    splits = {span: {Cut(2, ((dax,),)): 0.5, Cut(0, ((dax,), (fep,))): 0.5}}
    templates = {
        (0, dax): {("RED",): 0.5, ("BLUE",): 0.5},
        (0, fep): {(1, 1): 0.6, ("RED",): 0.2, (1, 1, 1): 0.2},
        (0, -1): {(1, 2): 1.0},
    }
    search, rng = Search(splits, templates), Random(0)
    assert [*search.draw(span, ("GREEN",), rng)] == []
    assert [way.template for way in search.draw(span, ("BLUE",) * 3, rng)] == [(1, 1, 1), ("BLUE",)]
    tags = [next(search.draw(span, ("RED", "RED"), rng)).split.tags for _ in range(2000)]
    assert tags.count([1, 0]) == pytest.approx(1500, abs=60)
    assert tags.count([1, 0]) + tags.count([1, 2]) == 2000


def test_learning_from_answers_alone_needs_no_grammar():
    network, episode = small(AnswersOnly, "mlc_recursive"), asking("lug dax", "wif fep")
    objective = OwnLosses(network, 0, seed=0)
    batch = objective.prepare([Episode(episode.support, episode.queries)], Turn())
    objective.loss(network, batch).backward()
    assert network.reader.role.weight.grad.any()
    assert network.stepper.pointer.weight.grad.any()


def test_geometric_attention_gives_each_token_its_share_of_what_the_nearer_ones_leave():
    attend = GeometricAttend(heads=1)
    attend.bias.data.zero_()
    # Every token that is seen matches with a chance of one half. The third is hidden.
    mask = additive_mask(torch.tensor([[[[True, True, False, True]]]]))
    read = attend(torch.zeros(1, 1, 1, 4), torch.zeros(1, 1, 4, 4), torch.eye(4)[None, None], mask)
    assert read.flatten().tolist() == pytest.approx([1 / 8, 1 / 4, 0, 1 / 2])


@pytest.mark.parametrize("copy_gate", [True, False])
def test_the_router_keeps_the_contract_of_a_network(validation, copy_gate):
    torch.manual_seed(0)
    sizes = {"width": 16, "layers": 2, "loops": 2, "head_width": 8, "positions": "none"}
    network = Router(RouterConfig(**sizes, copy_gate=copy_gate), DEFAULT_VOCABULARY)
    # Its blocks start as the identity, which would keep any contract.
    for weight in network.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    check_contract(network, validation[:3])
    assert any("gate" in name for name in network.state_dict()) == copy_gate


@pytest.mark.slow
@pytest.mark.parametrize(("name", "figures"), [("ladder", 1), ("breadth", 2), ("length", 1)])
def test_a_quick_run_scores_every_network(name, figures):
    study([name, "--quick", "--out-dir", "out"])
    runs = Path("out/runs.csv").read_text()
    assert all(f"\n{arm},0," in runs for arm in read_study(name)[1].arms)
    assert ",accuracy with 8 " in runs
    assert len([*Path("out").glob("*.png")]) == figures


@pytest.mark.slow
def test_no_arm_of_breadth_trains_on_a_shape_that_it_is_tested_on():
    study(["breadth", "--quick", "--arms", "recursive_0", "recursive_1750", "--out-dir", "out"])
    tested = [test["probe"] for test in read_study("breadth")[1].tests if "probe" in test]
    flags = ["--probes", *tested, "--episodes", "1", "--exclude", "none", "--out-dir", "probes"]
    battery(["--models", "out/runs/recursive_1750/seed_0/net.pt", *flags])
    rows = csv.DictReader(Path("probes/summary.csv").read_text().splitlines())
    assert [row["trained_on"] for row in rows] == ["no"] * 5


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"model": {"widht": 8}}, "width"),
        ({"train": {"free_steps": -1}}, "free_steps"),
        ({"also_scored": {"wider": {"width": 8}}}, "not its size"),
    ],
)
def test_a_wrong_arm_is_refused_before_any_training(refusal, arm, message):
    arms = {"mine": {"model_name": "mlc_recursive", **arm}}
    config = {"kind": "episodes", "arms": arms, "tests": [{"default": True}]}
    Path("study.json").write_text(json.dumps(config))
    assert message in refusal(study, "study.json", "--out-dir", "out")
    assert not Path("out").exists()
