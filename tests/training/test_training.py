import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import copytree

import pytest
import torch
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.train import main as train

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import read_settings
from mlc_lab.base.store import file_hash
from mlc_lab.core.episodes import Vocabulary
from mlc_lab.models import Architecture, ModelConfig, contract
from mlc_lab.models.checkpoints import BUILT_IN, read_checkpoint, write_checkpoint
from mlc_lab.reporting import plots
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.datasets import DatasetPlan, generate_dataset
from mlc_lab.training import trainer as optimisers
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.loop import Run, rise_of_loss
from mlc_lab.training.objectives import NextTokenLoss
from mlc_lab.training.trainer import StackedMuon, Trainer, inner_matrices

draw_curve = plots.save_training_curve


@pytest.fixture(autouse=True)
def no_curve(monkeypatch):
    """Drawing takes longer than these runs do, so only one test does it."""
    monkeypatch.setattr(plots, "save_training_curve", lambda *_, **__: None)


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
@pytest.mark.slow
@pytest.mark.usefixtures("two_threads")
def test_resumed_run_equals_uninterrupted_run(train_arguments, model):
    needs_parse = BUILT_IN[model].architecture.learns_from_parse
    data = {"condition": "algebraic" if needs_parse else "algebraic+biases"}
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
        monkeypatch.setattr("mlc_lab.training.loop._accuracy", lambda *_: accuracies[run.step])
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
    monkeypatch.setattr(plots, "save_training_curve", draw_curve)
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
@pytest.mark.usefixtures("two_threads")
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


def generate_anew(seed, episodes):
    plan = DatasetPlan(seed=seed, training_episodes=episodes, validation_episodes=6)
    generate_dataset(Path("data"), plan, overwrite=True)


@pytest.mark.parametrize(
    ("data", "episodes", "flags"),
    [
        ({"data_dir": "data"}, 60, []),
        pytest.param({"data_dir": "data"}, 1, [], marks=pytest.mark.slow),
        pytest.param(
            {"mixture": [{"weight": 1, "data_dir": "data"}]}, 60, [], marks=pytest.mark.slow
        ),
        pytest.param({"data_dir": "data"}, 60, ["--workers=1"], marks=pytest.mark.slow),
    ],
)
def test_a_dataset_that_is_generated_anew_stops_the_run(
    train_arguments, refusal, monkeypatch, small_dataset, data, episodes, flags
):
    copytree(small_dataset, "data")
    arguments = train_arguments(sort_by_length=False, episodes_per_epoch=4, epochs=8)
    Path("net.dataset.json").write_text(json.dumps(data))
    with monkeypatch.context() as patch:
        after_step(patch, 2, partial(generate_anew, 6, episodes))
        assert "The dataset data changed during the run" in refusal(train, *arguments, *flags)
    generate_anew(5, 60)
    train([*arguments, "--resume"])
    assert checkpoint().training["finished"]


def test_a_dataset_that_is_generated_again_the_same_does_no_harm(
    train_arguments, monkeypatch, small_dataset
):
    copytree(small_dataset, "data")
    after_step(monkeypatch, 1, partial(generate_anew, 5, 60))
    train([*train_arguments(data={"data_dir": "data"}, sort_by_length=False), "--max-steps=3"])
    assert list(log()) == [3]


def test_adam_decays_only_if_asked():
    assert TrainConfig(optimizer="adam").weight_decay == 0
    assert TrainConfig(optimizer="adam", weight_decay=0.01).weight_decay == 0.01
    assert TrainConfig(optimizer="adamw").weight_decay == TrainConfig().weight_decay == 0.01


def test_a_run_begun_with_adams_decay_goes_on_only_with_it(train_arguments, refusal):
    """Release 1.0.0 recorded 0.01 for a config that named none."""
    arguments = partial(train_arguments, optimizer="adam", epochs=1)
    train([*arguments(weight_decay=0.01), "--max-steps=2"])
    message = refusal(train, *arguments(), "--resume")
    assert "train_config.weight_decay was 0.01 and is now 0.0. Restore the earlier" in message
    train([*arguments(weight_decay=0.01), "--resume"])
    train(arguments("whole", weight_decay=0.01))
    assert_same_run("net", "whole")


def logged(*losses):
    return [{"episodes": 400 * (i + 1), "loss": loss} for i, loss in enumerate(losses)]


def test_what_counts_as_ending_far_above_the_lowest_loss():
    plain, rising = TrainConfig(curriculum_episodes=0), logged(1.2, 0.44, 0.6, 0.74)
    assert rise_of_loss(rising, plain) == (0.44, 0.74)
    assert rise_of_loss(rising, TrainConfig(curriculum_episodes=800)) is None
    assert rise_of_loss(rising, TrainConfig(curriculum_episodes=0, grpo={})) is None
    assert rise_of_loss(logged(1.2, 0.44, 0.5), plain) is None
    assert rise_of_loss(logged(1.2, 0.001, 0.01), plain) is None
    assert rise_of_loss(logged(*[0.5] * 99, 1.0), plain) is None


def test_no_shipped_run_ends_far_above_its_lowest_loss(root):
    paths = list(root.glob("out_models/*.log.jsonl"))
    assert paths
    for path in paths:
        records = list(map(json.loads, path.read_text().splitlines()))
        assert rise_of_loss(records, TrainConfig(curriculum_episodes=0)) is None


@pytest.mark.parametrize("factor", [1, 2])
def test_a_run_whose_loss_rose_says_so(train_arguments, monkeypatch, capsys, factor):
    factors, loss = iter([1, factor]), NextTokenLoss.loss
    monkeypatch.setattr(NextTokenLoss, "loss", lambda *given: loss(*given) * next(factors))
    monkeypatch.setattr("mlc_lab.training.loop._FEWEST_EPISODES_IN_A_PART", 4)
    train(train_arguments(epochs=2, episodes_per_epoch=4, curriculum_episodes=0))
    warning = f"The loss rose from its lowest, {log()[1]:.3f}, to {log()[2]:.3f} at the end"
    assert (warning in capsys.readouterr().err) == (factor == 2)


def with_colours(count):
    return Vocabulary(DEFAULT_VOCABULARY.words, tuple(f"C{i}" for i in range(count)))


def shipped_network(model, vocabulary):
    kind, file, _ = BUILT_IN[model]
    return kind(read_settings(kind.Config, file), vocabulary)


def inner_names(network):
    inner = set(map(id, inner_matrices(network)))
    return [name for name, weight in network.named_parameters() if id(weight) in inner]


@pytest.mark.parametrize("model", BUILT_IN)
def test_muons_matrices_do_not_depend_on_the_number_of_tokens(model):
    usual = shipped_network(model, DEFAULT_VOCABULARY)
    as_wide = shipped_network(model, with_colours(usual.config.width - 3))
    assert as_wide.target.size == as_wide.config.width
    assert inner_names(as_wide) == inner_names(usual)
    if model == "mlc_transformer":
        assert len(inner_names(as_wide)) == 48


class Bare(Architecture):
    make_batch = None


def test_muon_tells_the_readout_of_any_architecture():
    class Mine(Bare):
        def __init__(self, config, vocabulary):
            super().__init__(config, vocabulary)
            self.from_one_hot = torch.nn.Linear(self.source.size, 32)
            self.middle = torch.nn.Linear(32, 32)
            self.transposed = torch.nn.Parameter(torch.zeros(32, self.target.size))
            self.numbers = [int(colour[1:]) for colour in vocabulary.colours]

    assert inner_names(Mine(ModelConfig(), with_colours(29))) == ["middle.weight"]


def test_a_run_that_gave_muon_other_weights_goes_on_and_says_so(
    train_arguments, monkeypatch, caplog
):
    """Release 1.0.0 did, if the vocabulary made the readout as long as the width."""
    with monkeypatch.context() as patch:
        patch.setattr(optimisers, "inner_matrices", lambda network: inner_matrices(network)[1:])
        train([*train_arguments("broken", epochs=1), "--max-steps=2"])
    train([*train_arguments("broken", epochs=1), "--resume"])
    assert "its optimisers start anew" in caplog.text
    assert read_checkpoint(Path("runs/broken.pt")).training["finished"]


@pytest.mark.parametrize(
    ("model", "key", "limit"),
    [
        ("mlc_transformer", "encoder_layers", "5,000 tensors"),
        ("mlc_transformer", "width", "1,000,000,000 weights"),
        ("mlc_lstm", "layers", "5,000 tensors"),
        ("mlc_lstm", "width", "1,000,000,000 weights"),
        ("mlc_relational", "positions", "1,000,000,000 weights"),
    ],
)
def test_an_absurd_size_is_refused_before_the_data_are_read(
    train_arguments, refusal, model, key, limit
):
    size = 10**7 if "layers" in key else 10**12
    arguments = train_arguments(model=model, model_config={key: size}, data={"data_dir": "none"})
    assert re.search(f'limit of {limit}.*"{key}": {size}', refusal(train, *arguments))


def test_a_checkpoint_of_an_absurd_size_is_refused(root, refusal):
    real = read_checkpoint(root / "tests/formats/1.0.0/transformer.pt")
    absurd = replace(real, model_config=real.model_config | {"decoder_layers": 10**7})
    write_checkpoint(Path("net.pt"), absurd)
    assert "5,000 tensors" in refusal(score, "validation", "--models=net.pt", "--out-dir=out")


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda count: [torch.zeros(1) for _ in range(count)], contract.MAX_TENSORS),
        (lambda count: torch.empty((count, 1), device="meta"), contract.MAX_WEIGHTS),
        (lambda count: [torch.tensor(1).clone() for _ in range(count)], contract.MAX_TENSORS),
    ],
)
def test_any_architecture_is_built_up_to_the_limits_and_no_further(make, most):
    class Config(ModelConfig):
        count: int

    class Mine(Bare):
        def __init__(self, config, vocabulary):
            super().__init__(config, vocabulary)
            make(config.count)

    contract.build_within_limits(Mine, Config(count=most), DEFAULT_VOCABULARY)
    with pytest.raises(UserError, match=f"limit of {most:,}"):
        contract.check_size(Mine, Config(count=most + 1))


def test_every_shipped_recipe_is_complete(root):
    recipes = list((root / "configs").glob("train_config*.json"))
    assert len(recipes) >= 9
    for path in recipes:
        keys = read_settings(TrainConfig, path).model_fields_set
        optional = {
            "grpo",
            "objective",
            "objective_options",
            "free_steps",
            "lookups",
            "small_support_share",
            "rule_levels",
            "drill_unary",
            "length_groups",
            "compile",
            "rename",
        }
        assert keys | optional == set(TrainConfig.model_fields)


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
    both = (
        StackedMuon(ours, lr=0.1, weight_decay=0.5, dtype=torch.float32),
        torch.optim.Muon(theirs, lr=0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimiser in both:
            optimiser.step()
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).norm() < 0.03 * other.norm()


@pytest.mark.release
def test_a_compiled_run_resumes_exactly_and_trains_without_a_compiler_too(train_arguments):
    def weights(name, *stops, **environment):
        recipe = {"epochs": 1, "episodes_per_epoch": 2000, "compile": True, "use_dropout": False}
        line = [*train_arguments(name, "mlc_decoder", **recipe), "--resume"]
        for stop in stops:
            command = [sys.executable, "-m", "mlc_lab.scripts.train", *line, f"--max-steps={stop}"]
            done = subprocess.run(command, env=os.environ | environment, capture_output=True)
            assert done.returncode == 0, done.stderr
        assert (b"compile does not work" in done.stderr) == (
            "CXX" in environment or not shutil.which("g++")
        )
        return read_checkpoint(Path(f"runs/{name}.pt")).weights.values()

    assert all(map(torch.equal, weights("whole", 6), weights("stopped", 3, 6)))
    assert weights("plain", 1, CXX="nowhere", TORCHINDUCTOR_CACHE_DIR=str(Path("cache").resolve()))
