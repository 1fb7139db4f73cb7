"""`mlc-inspect` as a user runs it, and its folder in the report."""

import gzip
import json
import re
from dataclasses import replace
from pathlib import Path

import hand_built
import pytest
from mlc_lab.scripts.eval.inspect import main as inspect
from mlc_lab.scripts.eval.report import main as report
from mlc_lab.scripts.train import main as train

from mlc_lab import experiments
from mlc_lab.evaluation import runner
from mlc_lab.evaluation.tables import read_csv
from mlc_lab.mechanism import Inspector, analyses
from mlc_lab.models.checkpoints import Checkpoint, write_checkpoint
from mlc_lab.tasks.episode_files import format_line

pytestmark = pytest.mark.slow

ARCHITECTURE = f"{hand_built.__file__}:LookUp"
HOSTILE = "<script>window.ran</script>$x_"


def save_episodes(path, episodes):
    Path(path).write_text("".join(format_line("mine", episode) for episode in episodes))
    return f"--validation={path}"


def save_network(path):
    network = hand_built.wired()
    config, weights = network.config.model_dump(), network.state_dict()
    write_checkpoint(Path(path), Checkpoint(ARCHITECTURE, config, network.vocabulary, weights, {}))
    return f"--architecture={ARCHITECTURE}"


def files(folder):
    """Without the one that records the command."""
    return {p.name: p.read_bytes() for p in Path(folder).iterdir() if p.name != "run.json"}


def test_the_known_mechanism_reaches_the_report_with_cause_apart_from_correlation(capsys):
    flags = [save_episodes("e.jsonl", hand_built.episodes(40)), save_network("net.pt")]
    inspect(["--models", f"{HOSTILE}=net.pt", "nearest", *flags, "--out-dir=out"])
    printed = capsys.readouterr().out
    assert "nearest: decode does not apply: it is no network" in printed
    assert "its initial weights are not on record" in printed
    names = {f"{name}.{kind}" for name in analyses.ANALYSES for kind in ("csv", "png", "pdf")}
    assert names < files("out").keys()
    report(["out", "--out-dir=report"])
    rows = list(read_csv(Path("report/tables/mechanism.findings.csv")))
    shown = {(r["evidence"], r["where"]) for r in rows if r["verdict"] == "shown"}
    assert {("correlation", "glance.pattern 0"), ("cause", "meanings, word in query")} < shown
    assert not any("glance" in where for evidence, where in shown if evidence == "cause")
    assert ",-0." in Path("report/tables/mechanism.findings.csv").read_text()
    page = Path("report/index.html").read_text()
    correlation, cause = re.split('<h3 id="mechanism-', page)[1:3]
    assert "glance.pattern 0" in correlation
    assert "word in query" in cause
    assert "word in query" not in correlation
    assert "Not tested" not in page
    assert "<script>window" not in page


def test_a_folder_resumes_and_extends_to_the_files_of_one_run(monkeypatch, refusal):
    flags = [save_episodes("e.jsonl", hand_built.episodes(6)), save_network("net.pt")]
    flags += ["--analyses", "patch", "attribute"]
    inspect(["--models", "net.pt", "other=net.pt", *flags, "--out-dir=whole"])
    computed, compute = [], analyses._piece

    def stopping_once(name, spec, *rest):
        computed.append(f"{spec.label} {name}")
        if len(computed) == 2:
            raise KeyboardInterrupt
        return compute(name, spec, *rest)

    monkeypatch.setattr(analyses, "_piece", stopping_once)
    flags = ["--out-dir=out", *flags]
    with pytest.raises(SystemExit):
        inspect(["--models=net.pt", *flags])
    inspect(["--models=net.pt", "--resume", *flags])
    Path("out/patch.csv.gz").write_bytes(gzip.compress(Path("out/patch.csv").read_bytes()))
    Path("out/patch.csv").unlink()
    inspect(["--models=other=net.pt", *flags])
    assert computed == ["net patch", *["net attribute"] * 2, "other patch", "other attribute"]
    assert files("out") == files("whole")

    assert "would drop" in refusal(inspect, "--models=net.pt", *flags[:-1])
    assert "missing or different" in refusal(inspect, "--models=net.pt", *flags, "--queries=1")
    Path("out/findings.csv").write_text("mine")
    assert "findings.csv has been edited" in refusal(inspect, "--models=net.pt", *flags)
    inspect(["--models=net.pt", *flags[:-1], "--overwrite"])
    assert {row["analysis"] for row in read_csv(Path("out/findings.csv"))} == {"patch"}
    assert not Path("out/attribute.csv").exists()
    Path("out/analyses.json").write_text(json.dumps({"format_version": 2}))
    assert "Upgrade mlc-lab" in refusal(report, "out", "--out-dir=report")


@pytest.mark.parametrize("flag", [[], ["--overwrite"]])
def test_resuming_takes_the_analyses_of_the_last_start_and_none_from_before_it(monkeypatch, flag):
    flags = [save_episodes("e.jsonl", hand_built.episodes(6)), save_network("net.pt")]
    flags += ["--analyses", "patch", "attribute", "--models=net.pt", "--out-dir=out"]
    computed, compute = [], analyses._piece

    def stop(*_):
        raise KeyboardInterrupt

    def stopping_twice(name, *rest):
        computed.append(name)
        return stop() if len(computed) in (2, 4) else compute(name, *rest)

    monkeypatch.setattr(analyses, "_piece", stopping_twice)
    with pytest.raises(SystemExit):
        inspect(flags)
    # The user's code may have been edited here, and the next run stops before any analysis.
    with monkeypatch.context() as patch:
        patch.setattr(runner, "_finish", stop)
        with pytest.raises(SystemExit):
            inspect([*flags, *flag])
    with pytest.raises(SystemExit):
        inspect([*flags, "--resume"])
    inspect([*flags, "--resume"])
    assert computed == ["patch", "attribute", "patch", "attribute", "attribute"]


def test_tokens_and_labels_stay_text_when_a_folder_is_extended():
    episodes = [episode.rename({"dax": "=1+1"}, {}) for episode in hand_built.episodes(2)]
    flags = [save_episodes("e.jsonl", episodes), "--out-dir=out"]
    inspect(["--models=+$x_$=nearest", *flags])
    inspect(["--models=word_by_word", *flags])
    assert "\n'+$x_$,validation" in Path("out/attribute.csv").read_text()
    assert ",'=1+1" in Path("out/attribute_answers.csv").read_text()
    answers = list(read_csv(Path("out/attribute_answers.csv")))
    assert {row["model"] for row in answers} == {"+$x_$", "word_by_word"}
    assert {row["input"] for row in answers} == {
        " ".join(query.input) for episode in episodes for query in episode.queries
    }


def test_further_conditions_have_the_episodes_of_their_own_commands(drawing):
    few = {"episodes": 2, "drawing": drawing}
    result = experiments.inspect(
        ["word_by_word"], "out", probes=["swap_span"], cells=["nprims=3"], queries=2, **few
    )
    theirs = {
        "swap_span": experiments.sample_probe("swap_span", **few),
        "nprims=3": experiments.sample_sweep("nprims", **few)["3"],
    }
    ours = result.episodes()
    assert list(ours) == ["validation", *theirs]
    for label, group in theirs.items():
        assert [(e.support, e.queries) for e in ours[label]] == [
            (e.support, e.queries[:2]) for e in group
        ]


def test_the_manuals_architecture_is_inspected(root, train_arguments, validation, capsys):
    manual = (root / "docs/guides/compare-architectures.md").read_text()
    Path("my_net.py").write_text(re.search("```python\n(.*?)```", manual, re.S)[1])
    train(train_arguments(model="my_net.py:MyNet", epochs=1))
    flags = [
        "--models=runs/net.pt",
        "--architecture=my_net.py:MyNet",
        "--episodes=4",
        "--queries=2",
    ]
    inspect([*flags, "--out-dir=out"])
    assert "MyNet.sites names no activation of the kind 'heads'" in capsys.readouterr().out
    assert {row["site"] for row in read_csv(Path("out/decode.csv"))} == {"reader", "writer", ""}
    inspector = Inspector.load("runs/net.pt", architecture="my_net.py:MyNet")
    read = inspector.read(validation[0], 1)["reader"]
    assert tuple(token.text for token in read.tokens) == validation[0].queries[1].input


def test_the_manuals_python_runs(root, capsys):
    manual = (root / "docs/guides/look-inside.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", manual, re.S).groups()
    exec(code, {})
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        ("--models lstm --analyses pach", "Did you mean 'patch'"),
        ("--models ideal --analyses decode", "no network"),
        ("--models lstm --analyses patch --episodes 3", "takes 4 or more"),
        ("--models lstm --analyses patch --validation bare.jsonl", "have no grammar"),
        ("--models lstm --analyses decode --validation noisy.jsonl", "does not give its pair"),
        ("--models lstm --analyses attribute --validation empty.jsonl", "has no support"),
        ("--models lstm --cells length_x", "SWEEP=VALUE"),
        ("--models lstm --cells length_x=99", "no cell '99'"),
        ("--models lstm --probes swap", "no probe 'swap'"),
        ("--models lstm --shuffle-support", "true parse"),
    ],
)
def test_bad_input_is_refused_before_any_work(refusal, arguments, part):
    episodes = hand_built.episodes(4)
    save_episodes("bare.jsonl", [replace(e, grammar=None) for e in episodes])
    save_episodes("noisy.jsonl", [replace(e, grammar=episodes[0].grammar) for e in episodes])
    save_episodes("empty.jsonl", [replace(e, support=()) for e in episodes])
    assert part in refusal(inspect, *arguments.split(), "--out-dir=out")
    assert not Path("out").exists()


def test_an_empty_memory_is_left_out():
    save_episodes("empty.jsonl", [replace(e, support=()) for e in hand_built.episodes(4)])
    inspect(["--models=lstm", "--validation=empty.jsonl", "--out-dir=out"])
    decoded = Path("out/decode.csv").read_text()
    assert "encoder.states" in decoded
    assert "memory" not in decoded
    bare = replace(hand_built.episodes(1)[0], support=())
    assert "encoder.states" in Inspector.load("lstm").read(bare)


def test_a_file_of_answers_is_refused_since_it_cannot_be_asked(refusal):
    Path("answers.txt").write_text("RED\n")
    flags = ["--models", "answers:answers.txt", "--episodes=4", "--out-dir=out"]
    assert "cannot be asked anything else" in refusal(inspect, *flags)
