import errno
import json
import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from shutil import copytree

import pytest
import torch
from mlc_lab.scripts import figures
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.train import main as train

from mlc_lab.base import atomic
from mlc_lab.base.provenance import file_hash
from mlc_lab.base.settings import read_settings
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.models.registry import BUILT_IN
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.objectives import NextTokenLoss
from mlc_lab.training.optimisers import StackedMuon
from mlc_lab.training.run import Run
from mlc_lab.training.trainer import Trainer

draw_curve = figures.save_training_curve


@pytest.fixture(autouse=True)
def no_curve(monkeypatch):
    """Drawing takes longer than these runs do, so only one test does it."""
    monkeypatch.setattr(figures, "save_training_curve", lambda *_, **__: None)


def checkpoint(name="net"):
    return read_checkpoint(Path("runs", f"{name}.pt"))


def log(name="net", key="loss"):
    records = map(json.loads, Path("runs", f"{name}.log.jsonl").read_text().splitlines())
    return {record["step"]: record[key] for record in records if key in record}


def assert_same_run(one, other):
    states = [torch.load(f"runs/{name}.state", weights_only=True) for name in (one, other)]
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(*(state["trainer"]["network"] for state in states), **exactly)
    torch.testing.assert_close(checkpoint(one).weights, checkpoint(other).weights, **exactly)
    assert checkpoint(one).training["step"] == checkpoint(other).training["step"]


def after_step(monkeypatch, number, action):
    step = Trainer.step

    def wrapped(trainer, prepared):
        loss = step(trainer, prepared)
        if trainer.steps_done == number:
            action()
        return loss

    monkeypatch.setattr(Trainer, "step", wrapped)


@pytest.mark.parametrize("model", BUILT_IN)
def test_resumed_run_equals_uninterrupted_run(train_arguments, model):
    data = {"condition": "algebraic+biases"}
    train(train_arguments("whole", model, data))
    train([*train_arguments("broken", model, data), "--resume", "--max-steps", "7"])
    assert max(log("broken")) == 7
    assert not checkpoint("broken").training["finished"]
    train([*train_arguments("broken", model, data), "--resume"])
    assert_same_run("whole", "broken")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_stops_cleanly_and_the_same_line_goes_on(train_arguments, monkeypatch, number):
    train(train_arguments("whole"))
    after_step(monkeypatch, 8, lambda: os.kill(os.getpid(), number))
    line = [*train_arguments("broken"), "--resume"]
    with pytest.raises(SystemExit) as stop:
        train(line)
    assert (stop.value.code, max(log("broken"))) == (128 + number, 8)
    train(line)
    train(line)
    assert_same_run("whole", "broken")


def test_a_crash_loses_only_the_steps_since_the_last_save(train_arguments, monkeypatch):
    train_arguments = partial(train_arguments, episodes_per_epoch=8, epochs=3)
    train(train_arguments("whole"))
    with monkeypatch.context() as patch:
        after_step(patch, 5, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(train_arguments("broken"))
    assert max(log("broken")) == 4
    train([*train_arguments("broken"), "--resume"])
    assert_same_run("whole", "broken")
    assert log("whole") == log("broken")


@pytest.mark.parametrize(("keep", "step"), [("best", 10), ("last", 20)])
def test_the_best_checkpoint_is_an_epochs_and_survives_a_stop(
    train_arguments, monkeypatch, keep, step
):
    accuracies, validate = {5: 0.2, 7: 0.9, 10: 0.6, 15: 0.5, 20: 0.4}, Run.validate

    def scripted(run, **options):
        monkeypatch.setattr("mlc_lab.training.run._accuracy", lambda *_: accuracies[run.step])
        validate(run, **options)

    monkeypatch.setattr(Run, "validate", scripted)
    train([*train_arguments(checkpoint=keep), "--max-steps", "7"])
    assert checkpoint().training["step"] == 7
    train([*train_arguments(checkpoint=keep), "--resume"])
    assert checkpoint().training["step"] == step


def test_max_minutes_stops_early(train_arguments):
    train([*train_arguments(), "--max-minutes", "1e-9"])
    assert list(log()) == [1]


@pytest.mark.slow
def test_training_learns_and_leaves_its_log_curve_and_record(train_arguments, monkeypatch):
    monkeypatch.setattr(figures, "save_training_curve", draw_curve)
    recipe = {"episodes_per_epoch": 100, "muon_learning_rate": 0.02, "learning_rate": 0.01}
    arguments = train_arguments(model="mlc_relational", data={"condition": "retrieve"}, **recipe)
    train([*arguments, "--seed", "3", "--tensorboard"])
    assert log()[100] < 0.75 * log()[25]
    assert list(log(key="held_out_accuracy")) == [25, 50, 75, 100]
    assert Path("runs/net.loss.png").read_bytes().startswith(b"\x89PNG")
    assert b"held_out_accuracy" in next(Path("runs/net.tensorboard").iterdir()).read_bytes()
    record = checkpoint().training
    assert (record["seed"], record["planted_heads"]) == (3, False)
    assert record["episodes"] == 4 * record["step"]
    assert record["dataset_config"]["condition"] == "retrieve"


@pytest.mark.parametrize("model", ["mlc_transformer", "mlc_lstm"])
@pytest.mark.parametrize("context", [True, False])
def test_the_checkpoint_records_additional_context(train_arguments, model, context):
    flag = "--additional-context" if context else "--no_additional_context"
    train([*train_arguments(model=model), flag, "--max-steps=1"])
    assert checkpoint().model_config["additional_context"] is context


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.slow
def test_workers_do_not_change_the_weights(train_arguments, precision):
    train(train_arguments("alone", precision=precision))
    train([*train_arguments("helped", precision=precision), "--workers", "2"])
    assert_same_run("alone", "helped")


@pytest.mark.slow
def test_two_processes_have_the_loss_of_one(train_arguments):
    recipe = {
        "use_dropout": False,
        "precision": "float32",
        "batch_size": 5,
        "sort_by_length": False,
    }
    train(train_arguments("one", **recipe))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [*torchrun, "-m", "mlc_lab.scripts.train", *train_arguments("two", **recipe)]
    subprocess.run(command, check=True, env=os.environ | loopback, timeout=240)
    assert checkpoint("two").training["hardware"]["processes"] == 2
    assert log("two") == pytest.approx(log("one"), rel=1e-4)


@pytest.mark.slow
def test_init_from_takes_the_weights_and_records_the_parent(train_arguments):
    train(train_arguments("parent", "mlc_lstm", use_dropout=False))
    still = {"learning_rate": 1e-9, "muon_learning_rate": 1e-9, "rename": False}
    arguments = train_arguments("child", "mlc_lstm", **still)
    for flag in ("--model_name", "--model_config_file"):
        del arguments[arguments.index(flag) : arguments.index(flag) + 2]
    train([*arguments, "--init-from", "runs/parent.pt", "--max-steps", "2"])
    child = checkpoint("child")
    torch.testing.assert_close(child.weights, checkpoint("parent").weights)
    assert child.training["parent"]["sha256"] == file_hash(Path("runs/parent.pt"))
    assert child.training["step"] == 2
    assert "trained on renamed episodes" in child.caveats()
    assert child.model_config["dropout"] == 0.5


def test_a_dataset_with_its_own_tokens_trains_and_scores(train_arguments, small_dataset):
    for path in copytree(small_dataset, Path("datasets/mine")).rglob("*.txt"):
        path.write_text(path.read_text().replace("dax", "éé").replace("RED", "=1+1"))
    train([*train_arguments(data={"data_dir": "mine"}), "--max-steps=1"])
    assert "=1+1" in checkpoint().vocabulary.colours
    score(["validation", "--validation=mine", "--models=runs/net.pt", "--out-dir=out"])
    assert ",'=1+1" in Path("out/predictions.csv").read_text()


def test_an_existing_run_is_never_overwritten(train_arguments, refusal, small_dataset):
    copytree(small_dataset, "data")
    data = {"data_dir": "data"}
    train([*train_arguments(data=data), "--max-steps=2"])
    before = file_hash(Path("runs/net.pt"))
    assert "net.pt exists" in refusal(train, *train_arguments(data=data))
    changed = train_arguments(data=data, learning_rate=0.5)
    assert re.search("learning_rate was .* is now 0.5", refusal(train, *changed, "--resume"))
    arguments = [*train_arguments(data=data), "--resume"]
    assert "seed was 0 and is now 1" in refusal(train, *arguments, "--seed=1")
    with atomic.sole_writer(Path("runs/net.state")):
        assert "Another process" in refusal(train, *arguments)
    Path("data/train/000007.txt").unlink()
    assert "training data" in refusal(train, *arguments)
    Path("runs/net.state").unlink()
    assert "--init-from" in refusal(train, *arguments)
    assert file_hash(Path("runs/net.pt")) == before


def test_checkpoints_that_differ_only_in_extension_share_no_state(train_arguments, refusal):
    train([*train_arguments(), "--max-steps=1"])
    Path("runs/net.pth").write_text("another run")
    refusal(train, *train_arguments(), "--fn_out_model=net.pth", "--resume")
    assert Path("runs/net.pth").read_text() == "another run"


def fill_the_disk(monkeypatch):
    def no_space(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)


def spoil_the_loss(monkeypatch):
    loss = NextTokenLoss.loss
    monkeypatch.setattr(NextTokenLoss, "loss", lambda *arguments: loss(*arguments) * torch.nan)


@pytest.mark.parametrize(
    ("fault", "message"), [(fill_the_disk, "No space left"), (spoil_the_loss, "at step 3")]
)
def test_a_fault_leaves_the_last_good_files(train_arguments, refusal, monkeypatch, fault, message):
    train([*train_arguments(epochs=1), "--max-steps=2"])
    before = {path: path.read_bytes() for path in Path("runs").iterdir()}
    fault(monkeypatch)
    assert message in refusal(train, *train_arguments(epochs=1), "--resume")
    assert {path: path.read_bytes() for path in Path("runs").iterdir()} == before


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"learning_rat": 1}, [], "Unknown key 'learning_rat'. Did you mean 'learning_rate'?"),
        ({"batch_size": 0}, [], "'batch_size' is 0"),
        ({"model_config": {"heads": 3}}, [], "multiple of heads"),
        ({"plant_heads": True}, [], '"plant_heads": false'),
        ({"data": {"data_dir": "nowhere"}}, [], "no dataset or folder nowhere"),
        ({"data": {"data_dir": "data_algebraic/val"}}, [], "a validation split"),
        ({"data": {"condition": "noisy"}}, [], "algebraic_noise"),
        ({"model": "mlc_transfomer"}, [], "Did you mean 'mlc_transformer'?"),
        ({"model": "mlc_relational"}, ["--no-additional-context"], "Leave out"),
        ({}, ["--train_config_file", "train_confg.json"], "Did you mean 'train_config.json'?"),
        ({}, ["--init-from", "lstm"], "holds mlc_lstm, not mlc_transformer"),
        ({}, ["--device", "gpu"], "auto, cpu, cuda"),
    ],
)
def test_bad_input_is_refused_before_training(train_arguments, refusal, options, flags, message):
    assert message in refusal(train, *train_arguments(**options), *flags)
    assert not list(Path().glob("runs/*"))


def test_a_malformed_episode_stops_the_run_before_it_starts(
    train_arguments, refusal, small_dataset
):
    copytree(small_dataset, "data")
    Path("data/train/000040.txt").write_text("*QUERY*\nIN: dax RED")
    message = refusal(train, *train_arguments(data={"data_dir": "data"}), "--max-steps=1")
    assert "000040.txt, line 2" in message


def test_every_shipped_recipe_is_complete(root):
    recipes = list((root / "configs").glob("train_config*.json"))
    assert len(recipes) >= 9
    for path in recipes:
        keys = read_settings(TrainConfig, path).model_fields_set
        assert keys | {"grpo"} == set(TrainConfig.model_fields)


def test_published_schedules():
    transformer = read_settings(TrainConfig, "train_config_published")
    rates = [1e-3 * transformer.rate_factor(step) for step in (1999, 4000, 102_000, 199_999)]
    assert rates == pytest.approx([5e-4, 1e-3, 5.25e-4, 5e-5], rel=1e-3)
    lstm = read_settings(TrainConfig, "train_config_published_lstm")
    assert [lstm.rate_factor(step) for step in (0, 4999, 5000)] == pytest.approx([1, 1, 0.1])
    assert (transformer.total_steps, lstm.total_steps) == (200_000, 10_000)


def test_stacked_muon_takes_the_steps_of_torchs_muon():
    torch.manual_seed(0)
    shapes = [(16, 48), (48, 16), (16, 48)]
    ours, theirs = ([torch.zeros(shape, requires_grad=True) for shape in shapes] for _ in range(2))
    optimisers = (
        StackedMuon(ours, lr=0.1, weight_decay=0.5, dtype=torch.float32),
        torch.optim.Muon(theirs, lr=0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).norm() < 0.03 * other.norm()
