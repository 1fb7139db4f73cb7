import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from conftest import TINY_MODELS
from mlc_lab.scripts.eval.report import main as report
from mlc_lab.scripts.study import main as study

from mlc_lab import experiments
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.studies import episodes as costs
from mlc_lab.studies import running as launching
from mlc_lab.studies.episodes import arms_table
from mlc_lab.studies.networks import Tuning
from mlc_lab.studies.running import summarise
from mlc_lab.studies.study import Job, Measurement, Outcome, read_study
from mlc_lab.training.corpus import load_corpus
from mlc_lab.training.loop import watching_for_stop
from mlc_lab.training.plan import make_plan
from mlc_lab.training.trainer import DivergedError

ARMS = {
    "plain": {"model_name": "mlc_transformer", "model": TINY_MODELS["mlc_transformer"]},
    "memory": {"model_name": "mlc_lstm", "model": TINY_MODELS["mlc_lstm"]},
}
SMALL = {
    **{"kind": "episodes", "arms": ARMS, "seeds": [0], "training_data": [], "episodes": 2},
    "for_all": {"batch_size": 4, "held_out_episodes": 1, "plant_heads": False, "lookups": False},
    **{"match": {"episodes": 8}, "tests": [{"default": True}], "dev_episodes": 3},
}
LOOKUP = """
from mlc_lab.tasks.shortcuts import WordByWord

class Lookup:
    def answer(self, support, queries):
        return WordByWord().answer(support, queries)
"""


def written(**changes):
    config = {key: value for key, value in (SMALL | changes).items() if value is not None}
    Path("study.json").write_text(json.dumps(config))
    return "study.json"


def training(run):
    return read_checkpoint(Path(run, "net.pt")).training


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {"lerning_rate": [1]}}, "No config has the key 'lerning_rate'. Did you mean"),
        ({"grid": {"heads": [1, 2]}}, "The arm 'memory' with heads=1"),
        ({"grid": {"learning_rate": [0.1, -1]}}, "learning_rate=-1"),
        ({"grid": {"epochs": [1, 2]}}, "match sets the length"),
        ({"grid": {"width": [8, 16]}, "seeds": [100]}, "flatters"),
        ({"match": {"episodes": 8, "cpu_minutes": 1}}, "either episodes or cpu_minutes"),
        ({"arms": {"nearest": ARMS["plain"]}}, "names a control"),
        (
            {
                "arms": {"wide": ARMS["plain"] | {"mixture": [{"weight": 1, "prior": {}}]}},
                "for_all": SMALL["for_all"] | {"lookups": True, "rule_levels": True},
            },
            "may hold back",
        ),
        ({"tests": [{"params": {"nsupport": 1}}], "episodes": 1}, "No test has a determined query"),
        (
            {"arms": {"a": {"model_name": "mlc_transformer", "model": {"width": 2**22}}}},
            "passes the limit",
        ),
        (
            {
                "arms": {"a": ARMS["plain"] | {"grid": {"width": [8, 16]}, "point": ["line", "1"]}},
                "choose": False,
            },
            "the same point",
        ),
        ({"suite": "quick"}, "Drop either tests or suite"),
        ({"arms": {"a": ARMS["plain"], "A": ARMS["plain"]}}, "its own name"),
        (
            {
                "arms": {"a": ARMS["plain"] | {"grid": {"width": [8]}}, "a+width-8": ARMS["plain"]},
                "choose": False,
            },
            "Two arms would have the name",
        ),
    ],
)
def test_a_mistake_is_refused_before_any_training(refusal, changes, message):
    assert message in refusal(study, written(**changes), "--out-dir", "out")
    assert not Path("out").exists()


def test_an_arm_that_stands_twice_is_refused(refusal):
    Path("study.json").write_text(json.dumps(SMALL).replace('"memory"', '"plain"'))
    assert "'plain' twice" in refusal(study, "study.json", "--out-dir", "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--launcher-set", "mem_gb=1"], "needs --launcher"),
        (["--launcher", "local", "--launcher-set", "memory=1"], "memory"),
    ],
)
def test_a_wrong_launch_is_refused(refusal, flags, message):
    assert message in refusal(study, written(), "--out-dir", "out", *flags)
    assert not Path("out").exists()


def test_without_choosing_each_setting_is_an_arm():
    grid = {"width": [8, 16], "train.learning_rate": [0.1]}
    config = read_study(written(grid=grid, choose=False, arms={"plain": ARMS["plain"]}))[1]
    assert {arm: [*config.settings_of(arm).values()] for arm in config.arms} == {
        f"plain+width-{width}+train.learning_rate-0.1": [
            {"width": width, "train.learning_rate": 0.1}
        ]
        for width in (8, 16)
    }


def test_without_choosing_an_arm_is_compared_with_the_baseline_at_its_own_setting():
    def baselines(**changes):
        found = read_study(written(choose=False, baseline="plain", **changes))[1].baselines
        return {arm: other for arm, other in found.items() if arm != other}

    grid = {"grid": {"width": [8, 16]}}
    assert baselines(**grid) == {f"memory+width-{n}": f"plain+width-{n}" for n in (8, 16)}
    arms = ARMS | {"memory": ARMS["memory"] | grid}
    assert baselines(arms=arms) == {f"memory+width-{n}": "plain" for n in (8, 16)}


def test_a_setting_that_diverged_loses_even_to_a_score_of_nothing():
    def attempt(_, label):
        if label == "wild":
            raise DivergedError(2)
        return Outcome([Measurement("dev", "accuracy", 0)], 1, 0, 0)

    def tuning(*labels):
        return Tuning("", "a", {k: k for k in labels}, [100], lambda job: Path(str(job)), attempt)

    rows = tuning("wild", "calm").rows("accuracy")
    assert [[*row.values()][1:] for row in rows] == [["wild", None, 0, 1], ["calm", 0, 1, 0]]
    assert "Every setting of a diverged" in tuning("wild").note()


def test_a_run_shorter_than_its_timing_is_timed(small_dataset):
    changes = {**TINY_MODELS["mlc_transformer"], **SMALL["for_all"], "data_dir": str(small_dataset)}
    plan = make_plan(changes=changes | {"batch_size": 1, "use_dropout": True})
    corpus = load_corpus(plan.dataset, plan.train)
    assert costs.episodes_within(1e-6, plan, corpus, torch.device("cpu")) == 1


def test_a_shortened_recipe_keeps_its_shape():
    train = costs.of_length(make_plan(), 15_000).train
    assert train.total_steps * train.batch_size == pytest.approx(15_000, rel=0.01)
    assert (train.drill_episodes, train.curriculum_episodes) == ((800, 13_000), 5000)
    assert (train.warmup_episodes, train.epochs) == (800, 6)


@pytest.mark.slow
def test_arms_matched_in_time_are_timed_once(monkeypatch):
    timings = []

    def timed(plan, *_):
        timings.append(plan.model_name)
        return costs.EpisodeCost(1, 1.5 if plan.model_name == "mlc_lstm" else 3)

    monkeypatch.setattr(costs, "_cost_of_steps", timed)
    study([written(match={"cpu_minutes": 0.6}), "--out-dir", "out"])
    timings.clear()
    study(["study.json", "--out-dir", "out", "--seeds", "0", "1"])
    assert len(timings) == 2  # The forecast's alone.
    runs = pd.read_csv("out/runs.csv")
    assert "not well matched" in Path("out/study.json").read_text()
    assert runs.groupby("arm")["steps"].agg(list).to_dict() == {"memory": [6, 6], "plain": [3, 3]}


@pytest.mark.slow
def test_a_run_that_diverges_is_reported_and_stops_no_other(capsys):
    wild = ARMS["plain"] | {"train": {"learning_rate": 1e38, "warmup_episodes": 0}}
    grid = {"grid": {"learning_rate": [1e38, 0.01]}}
    arms = {"wild": wild, "tuned": ARMS["memory"] | grid}
    study([written(arms=arms, match={"episodes": 400}), "--out-dir", "out"])
    runs = pd.read_csv("out/runs.csv")
    assert runs[["arm", "metric"]].values.tolist() == [["wild", "diverged"], ["tuned", "accuracy"]]
    for name in ("arms.tex", "report/index.html"):
        assert "wild diverged with seed 0" in Path("out", name).read_text()
    printed = " ".join(capsys.readouterr().out.split())
    assert "wild diverged with seed 0" in printed
    assert "The dev set chose learning_rate=0.01 for tuned" in printed
    assert training("out/runs/tuned/seed_0")["train_config"]["learning_rate"] == 0.01


def without_times(folder):
    tables = (pd.read_csv(Path(folder, name)) for name in ("runs.csv", "summary.csv", "tuning.csv"))
    weights = {
        path.relative_to(folder): [w.sum().item() for w in read_checkpoint(path).weights.values()]
        for path in Path(folder).glob("runs/**/net.pt")
    }
    return weights, [
        t.drop(columns=["seconds", "cpu_seconds"], errors="ignore").to_csv() for t in tables
    ]


@pytest.mark.slow
def test_jobs_a_launcher_and_a_kill_end_with_the_same_files():
    config = written(grid={"learning_rate": [0.01, 0.001]}, seeds=[0, 1], match={"episodes": 40})
    environment = os.environ | {"OMP_NUM_THREADS": "1"}

    def start(folder, *flags):
        command = [sys.executable, "-m", "mlc_lab.scripts.study", config, "--out-dir", folder]
        return subprocess.Popen([*command, *flags], env=environment)

    with start("killed") as process:
        while process.poll() is None and not any(Path("killed").glob("runs/*/seed_0/net.pt")):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert start("killed").wait() == 0
    assert start("jobs", "--jobs", "2").wait() == 0
    assert start("launched", "--launcher", "local", "--jobs", "2").wait() == 0
    assert len([*Path("launched/launcher").glob("*_result.pkl")]) == 2
    expected = without_times("killed")
    assert len(expected[0]) == 8
    assert without_times("jobs") == without_times("launched") == expected
    names = json.loads(Path("killed/study.json").read_text())["files"]
    assert names == json.loads(Path("jobs/study.json").read_text())["files"]
    assert {"arms.png", "arms.tex", "report/index.html"} <= {*names}


def test_the_table_rounds_once():
    outcomes = {
        Job("", "plain", seed): Outcome([Measurement("test", "accuracy", score)], 1, 0, 0)
        for seed, score in enumerate((0.2, 0, 0))
    }
    means = summarise(outcomes, read_study(written())[1])
    assert arms_table(means).rows[0][1] == "6.7 (11.5)"


@pytest.mark.slow
def test_any_config_has_a_quick_run():
    study([written(match={"cpu_minutes": 600}, seeds=[0, 1]), "--quick", "--out-dir", "out"])
    runs = pd.read_csv("out/runs.csv")
    assert runs[["arm", "seed", "steps"]].values.tolist() == [["plain", 0, 1], ["memory", 0, 1]]


@pytest.mark.slow
def test_the_manual_s_study_gives_one_report_with_the_seeds_pooled(root, capsys, monkeypatch):
    def with_a_stand_in(models, *arguments, suite=experiments.suite, **options):
        """So short a run gets nothing right, and scores of 0 would agree whatever went wrong."""
        own = {k: "lookup.py:Lookup" if k.startswith("standard") else v for k, v in models.items()}
        return suite(own, *arguments, **options)

    Path("lookup.py").write_text(LOOKUP)
    monkeypatch.setattr(experiments, "suite", with_a_stand_in)

    def block(language):
        page = (root / "docs/guides/compare-architectures.md").read_text()
        return re.search(rf"```{language}\n(.*?)```", page, re.S)[1]

    Path("my_net.py").write_text(block("python"))
    text = block("json")
    assert len(text.splitlines()) < 25
    Path("mine.json").write_text(text)
    smaller = {"match": {"episodes": 4, "cpu_minutes": None}, "suite": "quick", "episodes": 1}
    smaller |= {"for_all": {"batch_size": 2, "held_out_episodes": 1}, "training_data": []}
    Path("small.json").write_text(
        json.dumps({"extends": "mine.json", "dev_episodes": 2, **smaller})
    )
    study(["small.json", "--out-dir", "out", "--seeds", "0", "1"])
    errors = capsys.readouterr().err
    assert errors.index("4 of 4 runs are to do. Before them, 4 more") < errors.index("Tuning")
    profile = pd.read_csv("out/report/tables/profile.csv").set_index(["model", "ability"])
    means = pd.read_csv("out/summary.csv")
    assert {*means["arm"]} == {"standard", "mine"}
    assert {"Benchmark", "Length", "Consistency"} <= {*means["split"]}
    assert means["mean"].nunique() > 2
    for row in means.itertuples():
        assert row.seeds == 2
        assert row.mean == pytest.approx(profile.loc[(row.arm, row.split), "accuracy"], abs=1e-4)
    caveats = Path("out/arms.tex").read_text()
    assert "These are scores on the quick suite." in caveats
    gaps = profile.loc["mine"].query("conditions < of_conditions")
    assert len(gaps) > 0
    assert [ability for ability in gaps.index if f"{ability}: " not in caveats] == []
    report(["out", "--out-dir", "again"])
    table = "tables/profile.csv"
    assert Path("again", table).read_text() == Path("out/report", table).read_text()


def test_an_arm_that_turns_dropout_off_has_none():
    plain = ARMS["plain"] | {"model": ARMS["plain"]["model"] | {"dropout": 0.5}}
    arms = {"with": plain, "without": plain | {"train": {"use_dropout": False}}}
    study([written(arms=arms), "--out-dir", "out"])
    on, off = (read_checkpoint(Path("out/runs", arm, "seed_0/net.pt")) for arm in arms)
    assert (on.model_config["dropout"], off.model_config["dropout"]) == (0.5, 0)
    assert not all(map(torch.equal, on.weights.values(), off.weights.values()))


def test_slurm_is_asked_for_cpus_and_its_refusal_is_a_message(refusal, monkeypatch):
    for name in ("sbatch", "srun"):
        Path(name).write_text('#!/bin/sh\ncp "$1" script\necho no such partition >&2\nexit 1')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    assert "no such partition" in refusal(study, written(), "--out-dir=out", "--launcher=slurm")
    assert "--cpus-per-task=5" in Path("script").read_text()


def test_a_launched_job_sees_its_gpus_and_saves_before_it_is_queued_again(monkeypatch):
    def finish(*_):
        events.append(os.environ["CUDA_VISIBLE_DEVICES"])
        with watching_for_stop(None) as stopper:
            signal.raise_signal(signal.SIGUSR2)
        events.append("saved" if stopper.signal_number else "ran on")
        raise KeyboardInterrupt

    events, job = [], launching._OnNode(visible_gpus="2,3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(launching, "_finish", finish)
    before = signal.signal(signal.SIGUSR2, lambda *_: events.append("queued"))
    try:
        job(Mock(), [])
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert events == ["2,3", "saved", "queued"]
    assert job.checkpoint("order", []).function is job
