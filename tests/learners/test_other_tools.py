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
from mlc_lab.core.episodes import split_tokens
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
FAILURES = {
    "passed the model's context": lambda s: s["output"]["choices"][0].update(
        stop_reason="model_length"
    ),
    "met a content filter": lambda s: s["output"]["choices"][0].update(
        stop_reason="content_filter"
    ),
    "got an error": lambda s: s["output"].update(error="400"),
    "hit Inspect's token limit": lambda s: s.update(limit={"type": "token", "limit": 9}),
}
SUMS = """
from mlc_lab import Episode

class Sums:
    def sample(self, rng):
        pairs = [(f"{a} + {a + 9}", str(2 * a + 9)) for a in rng.sample(range(500), 4)]
        return Episode.from_pairs(pairs[:2], pairs[2:])
"""
# Both tools ask a model that gives each row's own completion. One process, as they load slowly.
PERFECT_MODEL = """
import asyncio, json, sys
from pathlib import Path

import inspect_ai, lm_eval
from inspect_ai.model import ModelOutput, get_model
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from mlc_lab import inspect_tasks

class Perfect(LM):
    loglikelihood = loglikelihood_rolling = None

    def generate_until(self, requests):
        return [request.doc["completion"] for request in requests]

for name, arguments in json.loads(sys.argv[1]).items():
    rows = map(json.loads, Path(name, "queries.jsonl").read_text().splitlines())
    right = {row["prompt"]: row["completion"] for row in rows}
    reply = lambda messages, *_: ModelOutput.from_content("perfect", right[messages[-1].text])
    model = get_model("mockllm/model", custom_outputs=reply, memoize=False)
    # Its own count would download a tokenizer.
    model.api.count_tokens = model.api.count_text_tokens = lambda *_, **__: asyncio.sleep(0, 1)
    task = inspect_tasks.validation(episodes=3, **arguments)
    (log,) = inspect_ai.eval(task, model, log_dir=name, display="none")
    scores = [score.metrics["accuracy"].value for score in log.results.scores]
    tasks, task = TaskManager(include_path=name, include_defaults=False), f"mlc_lab_{name}"
    done = lm_eval.simple_evaluate(Perfect(), tasks=[task], task_manager=tasks, log_samples=True)
    scores += [done["results"][task][f"{key},none"] for key in ("accuracy", "strict_accuracy")]
    Path(name, "samples.jsonl").write_text("\\n".join(map(json.dumps, done["samples"][task])))
    Path(name, "scores.json").write_text(json.dumps(scores))
"""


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
        whole = path.read_text()
        for cause, change in FAILURES.items():
            log = json.loads(whole)
            change(log["samples"][3])
            path.write_text(json.dumps(log, indent=2))
            with pytest.raises(
                UserError, match=rf"1 sample\(s\) \({log['samples'][3]['id']}\) {cause}"
            ):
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


def test_each_rows_own_completion_scores_100_by_every_route():
    Path("sums.py").write_text(SUMS)
    Path("pairs.tsv").write_text(
        'in\tout\nA cat ran .\t* cat ( x , 1 ) ;\nUS us\t"us" US\n1.50\t<b> 2020-01-01\n'
    )
    asked = {
        **{name: {"task": name} for name in ("colours", "edits")},
        **{"sums": {"task": "sums.py:Sums"}, "pairs": {"data": "pairs.tsv"}},
    }
    for name, own in asked.items():
        source = own.get("data", "data_algebraic"), "--task", own.get("task", "colours")
        export.main(["--validation", *source, "--episodes=3", "--format=lm-eval", "--out", name])
    run(Path.cwd(), "python", "-c", PERFECT_MODEL, json.dumps(asked))
    for name, own in asked.items():
        assert json.loads(Path(name, "scores.json").read_text()) == [1] * 4, name
        rows = Path(name, "queries.jsonl").read_text().replace('"completion":', '"reply":')
        Path(name, "own.jsonl").write_text(rows)
        files = [Path(name, "own.jsonl"), Path(name, "samples.jsonl"), *Path(name).glob("*.eval")]
        models = {f"route{n}": f"answers:{file}" for n, file in enumerate(files)}
        result = experiments.validation(models, f"{name}_back", limit=3, **own)
        assert [(s.accuracy, s.strict_accuracy) for s in result.summaries] == [(1, 1)] * 3, name
