import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mlc_lab.scripts.train import main as train

from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.maml import MetaLoss, within_episodes
from mlc_lab.training.objectives import Objective, Turn
from mlc_lab.training.plan import make_plan

SHORT = {"model": "mlc_relational", "epochs": 1, "episodes_per_epoch": 8, "sort_by_length": False}


@pytest.fixture
def example(root):
    return re.search(
        "```python\n(.*?)```", (root / "docs/reference/training.md").read_text(), re.S
    )[1]


def trained(train_arguments, name, *flags, **recipe):
    train([*train_arguments(name, **SHORT | recipe), *flags])
    return read_checkpoint(Path(f"runs/{name}.pt"))


def size(checkpoint):
    return sum(weight.abs().sum() for weight in checkpoint.weights.values())


def test_the_manuals_objective_shrinks_the_weights(example, train_arguments):
    Path("mine.py").write_text(example)
    usual = trained(train_arguments, "usual")
    options = {"objective": "mine.py:SmallWeights", "objective_options": {"strength": 1}}
    small = trained(train_arguments, "small", **options)
    assert size(small) < size(usual) - 1
    assert "trained with the objective mine.py:SmallWeights" in small.caveats()
    assert "weight_size" in json.loads(Path("runs/small.log.jsonl").read_text().splitlines()[0])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlc_relational", "mlc_recursive"])
def test_mamls_inner_step_changes_what_is_learned(train_arguments, model):
    none, some = (
        trained(
            *(train_arguments, f"rate{rate}"),
            **{"model": model, "objective": "maml", "objective_options": {"inner_rate": rate}},
        )
        for rate in (0, 1)
    )
    assert not all(torch.equal(none.weights[key], some.weights[key]) for key in none.weights)


def test_mamls_neighbours_are_other_queries_of_the_episode_and_the_nearest_when_cold(validation):
    class Unchanged(Objective):
        loss = None

        def prepare(self, episodes, turn):
            return episodes

    def gap(temperature):
        objective = MetaLoss(Unchanged(), partial(within_episodes, temperature, 0), 1e-3)
        batches, total = objective.prepare(validation[:20], Turn()), 0
        for whole, own, near in zip(validation, *batches[:2], strict=False):
            assert {*near.queries} <= {*whole.queries} - {*own.queries}
            pairs = zip(own.queries, near.queries, strict=True)
            total += sum(abs(len(a.input) - len(b.input)) for a, b in pairs)
        return total

    assert gap(0.01) < 0.7 * gap(100)


def test_grpo_by_name_is_the_same_recipe_as_by_its_block():
    by_name, by_block = TrainConfig(objective="grpo"), TrainConfig(grpo={})
    assert by_name.model_dump() == by_block.model_dump() != TrainConfig().model_dump()


@pytest.mark.parametrize(
    ("recipe", "flag", "message"),
    [
        ({}, "mamml", "maml"),
        ({"use_dropout": False}, "grpo", "--init-from"),
        ({"grpo": {}, "use_dropout": False}, "maml", "grpo holds settings"),
        ({"objective_options": {"strength": 1}}, "supervised", "takes no objective_options"),
        ({"objective": "maml", "objective_options": {"rate": 1}}, "maml", "rate"),
        ({}, "mine.py:Objective", "must define loss and prepare"),
        ({}, "pathlib:Path", "must be a subclass"),
    ],
)
def test_a_wrong_objective_is_refused(example, train_arguments, refusal, recipe, flag, message):
    Path("mine.py").write_text(example)
    assert message in refusal(train, *train_arguments(**SHORT | recipe), "--objective", flag)


@pytest.mark.parametrize("objective", ["supervised", "maml"])
@pytest.mark.parametrize("model", ["mlc_lstm", "mlc_transformer"])
def test_length_groups_change_neither_the_loss_nor_its_gradient(validation, model, objective):
    episodes = [replace(e, queries=e.queries[:1]) for e in validation[:12]]
    corpus = SimpleNamespace(primitives=None)
    found = []
    for groups in (1, 3):
        changes = {"length_groups": groups, "plant_heads": False, "use_dropout": False}
        plan = make_plan(model_name=model, changes=changes | {"width": 16}, objective=objective)
        network = plan.initial_network(DEFAULT_VOCABULARY)[0].double()
        own = plan.objective(network, corpus)
        prepared = own.prepare(episodes, Turn())
        loss = own.loss(network, prepared)
        found.append((loss, torch.autograd.grad(loss, network.readout.weight)))
    assert len(getattr(prepared, "members", prepared)) == 3
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("flags", [["--objective=grpo"], ["--model_name=mlc_recursive"]])
def test_length_groups_are_refused_where_they_would_have_no_effect(refusal, flags):
    assert "length_groups" in refusal(train, *flags, "--set", "length_groups=2", "--max-steps=1")
