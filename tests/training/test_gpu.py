"""The code for GPUs, run on a real one if there is one, and else on that of pretend_gpu.py."""

import copy
import csv
import json
import multiprocessing
import os
import re
import shlex
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pretend_gpu
import pytest
import torch
from conftest import ROOT, TINY_MODELS

from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import find_config, read_config
from mlc_lab.models import devices, lstm, transformer
from mlc_lab.models.checkpoints import BUILT_IN, read_checkpoint
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.training import loop, maml, plan, trainer
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.objectives import NextTokenLoss
from mlc_lab.training.trainer import Cluster

MODULES = {
    "mlc-train": "train",
    "mlc-study": "study",
    "mlc-score": "eval.score",
    "mlc-report": "eval.report",
    "mlc-inspect": "eval.inspect",
}
RECIPES = sorted(path.name for path in (ROOT / "configs").glob("train_config*.json"))
IS_REAL = torch.cuda.is_available()
# Compiled code cannot pass the checks of shapes that conftest.py adds.
FEW_EPISODES = {"batch_size": 2, "held_out_episodes": 1, "compile": False}


def call(*line):
    command, *arguments = map(str, line)
    with patch("mlc_lab.reporting.plots.save_training_curve"):
        import_module(f"mlc_lab.scripts.{MODULES[command]}").main(arguments)


def start_pretending():
    if not IS_REAL:
        pretend_gpu.install()


def pretend(folder, work, *arguments):
    os.chdir(folder)
    with pretend_gpu.watching_a_real_gpu() if IS_REAL else pretend_gpu.running() as usage:
        work(*arguments)
    assert usage.kernels, "Nothing ran on the GPU."
    return usage


@pytest.fixture(scope="module")
def gpu():
    """Runs a function of this file there, and gives its usage."""
    if not torch.version.cuda:
        pytest.skip("The pretend GPU needs a build of torch for CUDA.")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_pretending) as pool:
        yield lambda *work: pool.submit(pretend, Path.cwd(), *work).result()


@pytest.fixture(params=["cpu", "cuda"])
def run(request):
    """Runs a command on each device. On the GPU it needs no flag."""
    if request.param == "cuda":
        return partial(request.getfixturevalue("gpu"), call)
    return lambda *line: call(*line, "--device=cpu")


@pytest.fixture
def training(small_dataset):
    """The line for two steps of a shipped recipe, with the shipped sizes of the network."""

    def line(model, recipe, out="net.pt", **changes):
        values = read_config(find_config(recipe)) | FEW_EPISODES | changes
        Path("recipe.json").write_text(json.dumps(values))
        data = {"data_dir": str(small_dataset)}
        if values.get("rule_levels"):  # They are refused on a dataset of one's own.
            data = {"mixture": [{"weight": 1, "default": True}]}
        Path("data.json").write_text(json.dumps(data))
        return [
            *("mlc-train", "--model_name", model, "--dir_model=.", "--fn_out_model", out),
            *("--train_config_file=recipe.json", "--dataset_config_file=data.json"),
            *("--max-steps=2", "--workers=0"),
        ]

    return line


SCORE = ("mlc-score", "validation", "--episodes=1", "--out-dir=out", "--models")


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def assert_scored():
    (summary,) = table("out/summary.csv")
    assert summary["queries"] == "10"


def assert_trained_on_the_gpu(usage, steps=2):
    record = read_checkpoint(Path("net.pt")).training
    is_mixed = record["train_config"]["precision"] != "float32"
    assert (record["step"], record["hardware"]["device"]) == (steps, "cuda")
    assert (torch.bfloat16 in usage.dtypes) == is_mixed
    assert torch.float16 not in usage.dtypes
    assert usage.cudnn_attention == 0


def architecture_for(recipe):
    named = (name for name in BUILT_IN if name.removeprefix("mlc") in recipe)
    return next(named, "mlc_transformer")


@pytest.mark.release
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_on_the_pretend_gpu(gpu, training, recipe):
    is_tuning = TrainConfig(**read_config(find_config(recipe))).grpo
    parent = ["--init-from=transformer"] if is_tuning else []
    assert_trained_on_the_gpu(gpu(call, *training(architecture_for(recipe), recipe), *parent))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "objective"),
    [
        (model, objective)
        for model, entry in BUILT_IN.items()
        for objective in plan.BUILT_IN
        if objective != "grpo" or entry.architecture.defines("next_token_logits")
    ],
)
def test_every_architecture_trains_by_every_objective_on_the_pretend_gpu(
    gpu, training, model, objective
):
    """With mixed precision, even where the recipe has none."""
    recipe = BUILT_IN[model].train_config_file
    call(*training(model, recipe, "parent.pt"), "--device=cpu")
    smaller = {"grpo": {"group_size": 2}} if objective == "grpo" else {}
    line = training(model, recipe, objective=objective, precision="auto", **smaller)
    assert_trained_on_the_gpu(gpu(call, *line, "--init-from=parent.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("model", BUILT_IN)
def test_every_architecture_resumes_scores_and_is_inspected_on_the_pretend_gpu(
    gpu, training, model
):
    entry = BUILT_IN[model]
    line = training(model, entry.train_config_file)
    gpu(call, *line, "--max-steps=1")
    assert_trained_on_the_gpu(gpu(call, *line, "--resume"))
    gpu(call, *SCORE, "net.pt")
    assert_scored()
    if entry.architecture.defines("sites"):
        gpu(call, "mlc-inspect", "--models=net.pt", "--episodes=4", "--queries=1", "--out-dir=in")
        assert table("in/findings.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "recipe", "flags"),
    [
        ("mlc_transformer", "train_config_published.json", ""),
        (
            "mlc_lstm",
            "train_config_published_lstm.json",
            "--model_config_file MLC_LSTM_config_published.json --no-additional-context",
        ),
    ],
)
def test_the_published_architectures_train_to_a_score(run, training, model, recipe, flags):
    run(*training(model, recipe), *flags.split())
    run(*SCORE, "net.pt")
    assert_scored()


@pytest.mark.release  # The test of the wheel runs them on the CPU.
def test_the_readmes_commands_run_to_a_score(run, small_dataset):
    smaller = {
        "mlc-score": ["--episodes=2"],
        "mlc-report": ["--episodes=1", f"--training-data={small_dataset}"],
    }
    for line in re.findall(r"^uv run (mlc-.*)", (ROOT / "README.md").read_text(), re.MULTILINE):
        words = shlex.split(line)
        run(*words, *smaller[words[0]])
    assert all(float(row["accuracy"]) > 0.5 for row in table("results_new/validation/summary.csv"))
    assert "swap_span" in Path("results_new/report/index.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("is_edits", [False, True])
def test_the_pretend_gpu_gives_the_answers_of_the_cpu(gpu, is_edits):
    names = read_config(find_config("models.json"))
    given = [name for name in names if name.endswith("_edits") == is_edits]
    given += ["--task=edits"] * is_edits
    call(*SCORE, *given, "--device=cpu", "--out-dir=cpu")
    gpu(call, *SCORE, *given)
    assert table("out/predictions.csv") == table("cpu/predictions.csv")


@pytest.mark.slow
@pytest.mark.parametrize("model", BUILT_IN)
def test_a_step_does_not_wait_for_the_gpu(gpu, training, model):
    line = training(model, BUILT_IN[model].train_config_file)
    one = gpu(call_without_validating, *line, "--max-steps=1")
    three = gpu(call_without_validating, *line, "--max-steps=3", "--fn_out_model=three.pt")
    assert Counter(three.waits) == Counter(one.waits)


@pytest.mark.slow
def test_the_gpu_is_waited_for_once_for_each_logged_loss_which_is_the_cpus(gpu, train_arguments):
    def line(name):
        recipe = {"precision": "float32", "use_dropout": False, "episodes_per_epoch": 200}
        return ["mlc-train", *train_arguments(name, **recipe), "--max-steps=27", "--workers=0"]

    def losses(name):
        records = map(json.loads, Path(f"runs/{name}.log.jsonl").read_text().splitlines())
        return {record["step"]: record["loss"] for record in records}

    call_without_validating(*line("cpu"))
    usage = gpu(call_without_validating, *line("gpu"), "--device=cuda")
    assert usage.waits.count("trainer.py:read_steps") == len(losses("gpu")) == 2
    assert losses("gpu") == pytest.approx(losses("cpu"), rel=1e-4)


def call_without_validating(*line):
    with patch("mlc_lab.training.loop.Run.validate"):
        call(*line)


def call_with_a_third_loss_of_nan(*line):
    factors, loss = iter([1, 1, torch.nan, 1, 1]), NextTokenLoss.loss
    with (
        patch.object(NextTokenLoss, "loss", lambda *given: loss(*given) * next(factors)),
        patch.dict(os.environ, MLC_LAB_TRACEBACK="1"),
        pytest.raises(UserError, match="diverged at step 3"),
    ):
        call(*line)


@pytest.mark.slow
def test_divergence_that_is_noticed_late_names_its_step_and_saves_nothing(gpu, train_arguments):
    line = ["mlc-train", *train_arguments(), "--device=cuda", "--workers=0"]
    gpu(call_with_a_third_loss_of_nan, *line)
    assert not list(Path("runs").iterdir())


def call_expecting_workers(*line):
    with patch.object(loop, "DataLoader", wraps=loop.DataLoader) as loader:
        call(*line)
    assert {made.kwargs["num_workers"] for made in loader.call_args_list} == {4}


@pytest.mark.slow
def test_a_study_on_a_gpu_has_workers(gpu):
    line = "mlc-study maml --quick --splits around_right --arms levenshtein --out-dir out"
    gpu(call_expecting_workers, *line.split())
    assert {row["arm"] for row in table("out/runs.csv")} == {"levenshtein"}


@pytest.mark.release
@pytest.mark.parametrize("study", ["augmentation", "grpo", "ladder", "support"])
def test_a_quick_study_runs_on_the_gpu(gpu, study):
    gpu(call, "mlc-study", study, "--quick", "--out-dir=out")
    arms = read_config(ROOT / f"configs/studies/{study}.json")["arms"]
    assert {row["arm"] for row in table("out/runs.csv")} >= arms.keys()


@pytest.mark.slow
def test_the_manuals_own_architecture_trains_on_the_pretend_gpu(gpu, training):
    page = (ROOT / "docs/guides/compare-architectures.md").read_text()
    Path("my_net.py").write_text(re.search("```python\n(.*?)```", page, re.DOTALL)[1])
    assert_trained_on_the_gpu(gpu(call, *training("my_net.py:MyNet", "train_config.json")))


def keeps_float32_exact_on_the_named_gpu():
    with patch("torch.cuda.set_device") as set_device:
        torch.ones(1, device=devices.choose_device("cuda:0")).sum()
    set_device.assert_called_once_with(0)
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.slow
def test_a_named_gpu_is_made_current_and_never_rounds_to_tf32(gpu):
    gpu(keeps_float32_exact_on_the_named_gpu)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["supervised", "maml"])
def test_spawned_data_workers_get_a_users_architecture(monkeypatch, train_arguments, objective):
    Path("net.py").write_text("from mlc_lab.models.lstm import MemoryLSTM as M\nclass Net(M): pass")
    monkeypatch.setattr(loop, "_START_METHOD", "spawn")
    line = *train_arguments(model="mlc_lstm"), "--model_name=net.py:Net", "--objective", objective
    call("mlc-train", *line, "--workers=1", "--max-steps=2")
    assert read_checkpoint(Path("runs/net.pt")).training["step"] == 2


def differentiate_a_copy_of_a_packed_gru():
    original = torch.nn.GRU(2, 2)
    devices.keep_recurrent_layers_unmixed(original)
    layer = copy.deepcopy(original).cuda()
    halves = torch.ones(3, 2, dtype=torch.bfloat16, device="cuda")
    packed = torch.nn.utils.rnn.PackedSequence(halves, torch.tensor([2, 1]))
    with torch.autocast("cuda", torch.bfloat16):
        _, state = layer(packed, hx=halves[None, :2])
    state.sum().backward()
    assert state.dtype == layer.weight_hh_l0.grad.dtype == torch.float32


@pytest.mark.slow
def test_a_recurrent_layer_stays_in_float32_whatever_it_is_given(gpu):
    assert torch.float16 not in gpu(differentiate_a_copy_of_a_packed_gru).dtypes


PLANTED = {
    "a table left on the CPU": lambda: patch.object(transformer, "send", lambda table, _: table),
    "an LSTM under autocast": lambda: patch.object(devices, "_unmixed", torch.nn.LSTM.forward),
    "cuDNN under MAML": lambda: patch.object(
        maml, "_twice_differentiable", partial(maml.sdpa_kernel, maml.SDPBackend.MATH)
    ),
    "cuDNN's attention": lambda: patch.object(
        trainer, "_ATTENTION", [*trainer._ATTENTION, trainer.SDPBackend.CUDNN_ATTENTION]
    ),
    "a shape read from the GPU": lambda: patch.object(transformer, "on_cpu", torch.Tensor.cpu),
}


def call_with_a_fault(fault, *line):
    with PLANTED[fault]():
        call_without_validating(*line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "model", "objective", "error"),
    [
        ("a table left on the CPU", "mlc_transformer", "supervised", "two devices"),
        ("an LSTM under autocast", "mlc_lstm", "supervised", "autocast::prioritize"),
        ("cuDNN under MAML", "mlc_lstm", "maml", "no second derivative"),
    ],
)
def test_a_planted_fault_fails_on_the_pretend_gpu_alone(
    gpu, train_arguments, fault, model, objective, error
):
    line = ["mlc-train", *train_arguments(model=model, objective=objective), "--max-steps=1"]
    with pytest.raises(RuntimeError, match=error):
        gpu(call_with_a_fault, fault, *line, "--device=cuda", "--workers=0")
    if objective != "maml":
        call_with_a_fault(fault, *line)


@pytest.mark.slow
def test_planted_slowness_shows_in_the_usage(gpu, train_arguments):
    def usage(name, fault):
        line = [*train_arguments(name), "--device=cuda", "--workers=0", "--max-steps=2"]
        return gpu(call_with_a_fault, fault, "mlc-train", *line)

    assert usage("one", "cuDNN's attention").cudnn_attention == 2 * 4
    assert usage("two", "a shape read from the GPU").waits.count("transformer.py:encode") == 2


def tiny_trainer(cluster, inner_rate=0.0, **sizes):
    config = lstm.LSTMConfig(**TINY_MODELS["mlc_lstm"] | sizes)
    network = lstm.MemoryLSTM(config, DEFAULT_VOCABULARY)
    objective = maml.MetaLoss(NextTokenLoss(network, share_support=True), None, inner_rate)
    with patch.object(lstm.MemoryLSTM, "to", lambda self, _: self):
        return trainer.Trainer(network, objective, TrainConfig(), cluster, seed=0)


def test_what_mps_computes_wrongly_is_refused(monkeypatch):
    mps, version = Cluster(torch.device("mps")), type(torch.__version__)
    monkeypatch.setattr(torch, "__version__", version("2.14.0"))
    tiny_trainer(mps)
    with pytest.raises(UserError, match="second derivatives"):
        tiny_trainer(mps, inner_rate=0.1)
    monkeypatch.setattr(torch, "__version__", version("2.13.1"))
    tiny_trainer(mps, layers=1)
    tiny_trainer(mps, dropout=0)
    with pytest.raises(UserError, match="wrong gradients"):
        tiny_trainer(mps)


def test_maml_is_refused_in_several_processes():
    with pytest.raises(UserError, match="MAML runs in one process"):
        tiny_trainer(Cluster(torch.device("cpu"), processes=2), inner_rate=0.1)


FAILING_IN_A_WORKER = """
import sys
from mlc_lab.base.errors import UserError
from mlc_lab.scripts.train import main
from mlc_lab.training.stream import EpisodeStream

def fail(*_):
    raise {error}("No batch.")

EpisodeStream.batch = fail
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The fault reaches the workers by a fork.")
@pytest.mark.parametrize(("error", "status"), [("UserError", 2), ("KeyError", 1)])
def test_an_error_in_a_worker_ends_the_process(train_arguments, error, status):
    code = FAILING_IN_A_WORKER.format(error=error)
    line = [sys.executable, "-c", code, *train_arguments(), "--workers=2"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert done.returncode == status
    assert "No batch." in done.stderr
    assert ("Traceback" in done.stderr) == (error != "UserError")


STAND_IN_FOR_TORCHRUN = """#!/bin/bash
trap 'sleep 0.1; echo saved >> events; exit 143' TERM
echo started
for _ in $(seq $TICKS); do sleep 0.05; done
exit $STATUS
"""


@pytest.mark.parametrize(
    ("ending", "status", "events"),
    [("time limit", 0, "saved\nrequeue 7\n"), ("finished", 0, ""), ("refused", 2, "")],
)
def test_the_slurm_script_requeues_itself_only_at_the_time_limit(ending, status, events):
    script = re.search(
        r"#!/bin/bash\n#SBATCH[^`]*", (ROOT / "docs/reference/training.md").read_text()
    )[0]
    options = " ".join(re.findall(r"#SBATCH (.*)", script)).split()
    assert {"--nodes=1", "--requeue"} <= set(options)
    programs = Path(".venv/bin").resolve()
    programs.mkdir(parents=True)
    stand_ins = {"torchrun": STAND_IN_FOR_TORCHRUN, "scontrol": '#!/bin/sh\necho "$@" >> events'}
    for name, text in stand_ins.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    Path("events").touch()
    is_late = ending == "time limit"
    environment = {
        "PATH": f"{programs}:{os.environ['PATH']}",
        **{"SLURM_JOB_ID": "7", "TICKS": str(600 * is_late), "STATUS": str(status)},
    }
    with subprocess.Popen(["bash", "-c", script], env=environment, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"started\n"
        if is_late:
            job.send_signal(signal.Signals["SIG" + re.search(r"--signal=B:(\w+)@", script)[1]])
    assert (job.returncode, Path("events").read_text()) == (status, events)
