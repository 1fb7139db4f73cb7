"""Real Inspect, lm-evaluation-harness and TRL, on a tiny model and with no network."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from mlc_lab.scripts import export

import mlc_lab
from mlc_lab import UserError, experiments
from mlc_lab.core.examples import split_tokens
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(find_spec, ("inspect_ai", "lm_eval", "trl"))),
        reason="needs the extras inspect, lm-eval and trl",
    ),
]

PROBE = ("--probes", "swap_token", "--episodes", "3")
CHAT = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def run(folder, *command):
    offline = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
    homes = ("HF_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME")
    environment = dict.fromkeys(offline, "1") | dict.fromkeys(homes, str(folder / "home"))
    done = subprocess.run(
        [Path(sys.executable).with_name(command[0]), *command[1:]],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def save_tiny_model(path):
    import torch
    import transformers
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    tokens = ["<end>", "<unknown>", "user", "assistant", "IN:", "OUT:", "<answer>", "</answer>"]
    tokens += [*DEFAULT_VOCABULARY.words, *DEFAULT_VOCABULARY.colours]
    words = Tokenizer(models.WordLevel({t: i for i, t in enumerate(tokens)}, unk_token="<unknown>"))
    marks = pre_tokenizers.Split(Regex('</?answer>|"'), "isolated")
    words.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>", chat_template=CHAT
    ).save_pretrained(path)
    config = transformers.LlamaConfig(
        vocab_size=len(tokens),
        **dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), 0),
        **dict.fromkeys(("hidden_size", "intermediate_size"), 128),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 2),
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, root):
    """With a model that the manual's script has taught half of the test's rows by heart."""
    folder = tmp_path_factory.mktemp("tools")
    save_tiny_model(folder / "tiny")
    export.main([*PROBE, "--out", str(folder / "all.jsonl")])
    lines = (folder / "all.jsonl").read_text().splitlines(keepends=True)
    (folder / "half.jsonl").write_text("".join(lines[::2]))
    (script,) = re.findall(
        r"```python\n(.*?)```", (root / "docs/reference/other-tools.md").read_text(), re.S
    )
    (folder / "tune.py").write_text(script)
    run(folder, "python", "tune.py", "tiny", "half.jsonl", "tuned", "150", "6")
    return folder


def scored(model, out):
    return experiments.battery([f"m={model}"], out, probes=["swap_token"], episodes=3)


@pytest.fixture(scope="module")
def ours(folder):
    return scored(f"hf:{folder}/tuned/grpo", folder / "ours")


def assert_same_answers(ours, theirs):
    for column in ("prediction", "status", "correct"):
        assert theirs.predictions[column].tolist() == ours.predictions[column].tolist()
    assert theirs.summaries == ours.summaries


def test_trl_teaches_a_model_and_grpo_moves_it(folder, ours):
    from safetensors.torch import load_file

    (untrained,) = scored(f"hf:{folder}/tiny", folder / "untrained").summaries
    (tuned,) = ours.summaries
    assert untrained.strict_accuracy == 0 < tuned.strict_accuracy <= tuned.accuracy < 0.9
    first, second = (
        load_file(folder / f"tuned/{s}/model.safetensors") for s in ("supervised", "grpo")
    )
    assert any(not first[name].equal(second[name]) for name in first)


@pytest.mark.parametrize("kind", ["eval", "json"])
def test_inspect_gets_our_accuracy_and_its_log_comes_back(folder, ours, kind):
    task = "mlc_lab/battery", "-T", "probes=swap_token", "-T", "episodes=3"
    model = "--model", "hf/local", "-M", "model_path=tuned/grpo", "-M", "do_sample=false"
    logging = "--log-dir", kind, "--log-format", kind, "--display", "none"
    run(folder, "inspect", "eval", *task, *model, "--max-tokens", "64", *logging)
    (path,) = (folder / kind).glob(f"*battery*.{kind}")
    log = json.loads(run(folder, "inspect", "log", "dump", "--header-only", path))
    scores = {s["name"]: s["metrics"]["accuracy"]["value"] for s in log["results"]["scores"]}
    (summary,) = ours.summaries
    assert scores == pytest.approx({"lenient": summary.accuracy, "strict": summary.strict_accuracy})
    assert_same_answers(ours, scored(f"answers:{path}", folder / f"from_{kind}"))
    if kind == "json":
        whole = json.loads(path.read_text())
        whole["samples"][3]["error"] = dict.fromkeys(("message", "traceback", "traceback_ansi"), "")
        path.write_text(json.dumps(whole, indent=2))
        with pytest.raises(UserError, match="failed or was filtered"):
            scored(f"answers:{path}", folder / "failed")
    else:
        path.write_bytes(path.read_bytes()[:500])
        with pytest.raises(UserError, match="Inspect cannot read"):
            scored(f"answers:{path}", folder / "cut")


def test_lm_eval_gets_our_accuracy_and_its_samples_come_back(folder, ours):
    export.main([*PROBE, "--format", "lm-eval", "--out", str(folder / "swap")])
    model = "--model", "hf", "--model_args", "pretrained=tuned/grpo", "--device", "cpu"
    task = "--include_path", "swap", "--tasks", "mlc_lab_swap", "--apply_chat_template"
    run(folder, "lm-eval", "run", *model, *task, "--log_samples", "--output_path", "harness")
    (results,) = folder.glob("harness/*/results_*.json")
    scores, (summary,) = json.loads(results.read_text())["results"]["mlc_lab_swap"], ours.summaries
    assert scores["accuracy,none"] == pytest.approx(summary.accuracy)
    assert scores["strict_accuracy,none"] == pytest.approx(summary.strict_accuracy)
    (samples,) = folder.glob("harness/*/samples_*.jsonl")
    assert_same_answers(ours, scored(f"answers:{samples}", folder / "from_harness"))


def test_the_other_inspect_tasks_hold_the_episodes_of_their_commands(folder):
    code = (
        "import json; from mlc_lab import inspect_tasks as t;"
        "tasks = t.validation(episodes=2, task='edits'), t.sweep('nrules', episodes=1, seed=3);"
        "print(json.dumps([[s.metadata['input'] for s in own.dataset] for own in tasks]))"
    )
    edits, nrules = json.loads(run(folder, "python", "-c", code))
    assert edits == mlc_lab.evaluate(["ideal"], task="edits", limit=2).predictions["input"].tolist()
    asked = [q.input for e in mlc_lab.sample(1, sweep="nrules", seed=3) for q in e.queries]
    assert list(map(split_tokens, nrules)) == asked


def test_the_script_behind_the_tuned_results_trains_and_resumes(folder, root):
    script = root / "results/language_models/tune_on_cpu.py"
    for steps in ("2", "3"):
        run(folder, "python", script, "tiny", "all.jsonl", "on_cpu", steps)
    state = json.loads((folder / "on_cpu/checkpoint-3/trainer_state.json").read_text())
    assert state["global_step"] == 3
    before, after = (folder / name / "model.safetensors" for name in ("tiny", "on_cpu"))
    assert before.read_bytes() != after.read_bytes()
