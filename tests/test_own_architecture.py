import csv
import json
import re
from pathlib import Path

import pytest
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.train import main as train


@pytest.fixture
def example(root):
    return re.search("```python\n(.*?)```", (root / "docs/own-architecture.md").read_text(), re.S)[
        1
    ]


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
        ("return self.readout(states + read)", "return states", "shape (query, step, symbol)"),
        ("(states + read)", "(states + read).detach()", "no gradient"),
        ("(states + read)", "(states + read) * torch.inf", "not finite"),
        ("(states + read)", "(states + read.mean(1, keepdim=True))", "later steps"),
        (", key_padding_mask=padding", "", "batch size"),
    ],
)
def test_a_broken_contract_names_its_part(example, train_arguments, refusal, right, wrong, message):
    assert right in example
    Path("my_net.py").write_text(example.replace(right, wrong))
    assert message in refusal(train, *train_arguments(model="my_net.py:MyNet"))
