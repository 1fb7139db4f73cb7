import csv
import json
import re
from pathlib import Path

import pytest
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.train import main as train

from mlc_lab.experiments import inspect


@pytest.fixture
def example(root):
    return re.search(
        "```python\n(.*?)```", (root / "docs/guides/compare-architectures.md").read_text(), re.S
    )[1]


@pytest.mark.slow
def test_the_manuals_example_trains_and_scores(example, train_arguments, refusal, small_dataset):
    Path("my_net.py").write_text(example)
    train(train_arguments(model="my_net.py:MyNet", episodes_per_epoch=40, plant_heads=True))
    records = map(json.loads, Path("runs/net.log.jsonl").read_text().splitlines())
    losses = [record["loss"] for record in records if "loss" in record]
    assert losses[-1] < 0.9 * losses[0]

    scoring = ["validation", f"--validation={small_dataset}", "--out-dir=out", "--models"]
    assert "--architecture" in refusal(score, *scoring, "runs/net.pt")
    other = ["runs/net.pt", "--architecture=my_net.py:Other"]
    assert "trained as my_net.py:MyNet" in refusal(score, *scoring, *other)
    score([*scoring, "runs/net.pt", "--architecture", "my_net.py:MyNet"])
    Path("configs").mkdir()
    entry = {"checkpoint": "runs/net.pt", "architecture": "my_net.py:MyNet"}
    Path("configs/models.json").write_text(json.dumps({"mine": entry}))
    score([*scoring, "mine"])
    by_path, by_name = csv.DictReader(Path("out/summary.csv").read_text().splitlines())
    assert (by_path["model"], by_path["queries"]) == ("net", "60")
    assert by_name == by_path | {"model": "mine"}

    Path("my_net.py").write_text(example + "\n# edited")
    assert "other weights" in refusal(score, *scoring, "mine")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("class MyNet(Architecture)", "class MyNet", "subclass of mlc_lab.models.Architecture"),
        ("class MyNet(", "class Other(", "no class 'MyNet'"),
        ("import torch\n", "import troch\n", "ModuleNotFoundError"),
        ("def make_batch", "def make_it", "must define make_batch"),
        ("Config = MyConfig", "Config = dict", "Config must be a subclass"),
        ("super().__init__(config, vocabulary)", "pass", "MyNet(config, vocabulary) raised"),
        ("task.queries", "task.questions", "MyNet.make_batch raised AttributeError"),
        ("self.readout(self.writer_states(states))", "states", "shape (query, step, symbol)"),
        ("writer_states(states))", "writer_states(states)).detach()", "no gradient"),
        ("writer_states(states))", "writer_states(states)) * torch.inf", "not finite"),
        ("memory, no_later,", "memory,", "later steps"),
        (", memory_key_padding_mask=padding", "", "batch size"),
        ("tgt_key_padding_mask=padding,", "", "batch size"),
        ("memory_key_padding_mask=supports[task_of_query] == self.source.pad,", "", "batch size"),
    ],
)
def test_a_broken_contract_names_its_part(example, train_arguments, refusal, right, wrong, message):
    assert right in example
    Path("my_net.py").write_text(example.replace(right, wrong))
    assert message in refusal(train, *train_arguments(model="my_net.py:MyNet"))


@pytest.fixture
def with_own_losses(root):
    pages = ("guides/compare-architectures.md", "reference/own-architecture.md")
    text = "".join((root / "docs" / page).read_text() for page in pages)
    return "\n\n".join(re.findall("```python\n(.*?)```", text, re.S))


@pytest.mark.slow
def test_the_manuals_network_with_its_own_losses_trains_and_is_inspected(
    with_own_losses, train_arguments, small_dataset
):
    Path("my_net.py").write_text(with_own_losses)
    train(train_arguments(model="my_net.py:Counting", episodes_per_epoch=40))
    records = map(json.loads, Path("runs/net.log.jsonl").read_text().splitlines())
    losses = [record["answer_loss"] for record in records if "count_loss" in record]
    assert losses[-1] < 0.9 * losses[0]
    options = {"data": small_dataset, "architecture": "my_net.py:Counting", "queries": 2}
    result = inspect("runs/net.pt", "out", analyses=["decode", "patch"], episodes=6, **options)
    assert "from the parse" in " ".join(result.caveats()["net"])
    assert "writer.first" in Path("out/patch.csv").read_text()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("def losses", "def loss", "must define losses"),
        ("learns_from_parse = True", "pass", "Counting.make_training_batch raised KeyError"),
        ("rules.float())", 'rules.float(), reduction="none")', "tensors of one number"),
        ("return answers", "return answers[1:]", "for each of the 7 queries"),
        ("if has_ended else cap]", "if has_ended else None] + [0] * cap", "at most 6 tokens"),
        ('"ok" if has_ended else "capped"', "str(len(written))", "batch size"),
    ],
)
def test_broken_losses_or_decoding_are_named(
    with_own_losses, train_arguments, refusal, right, wrong, message
):
    assert right in with_own_losses
    Path("my_net.py").write_text(with_own_losses.replace(right, wrong))
    assert message in refusal(train, *train_arguments(model="my_net.py:Counting"))
