import csv
import json
import math
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from mlc_lab.scripts.study import main as study
from scipy import stats

from mlc_lab.evaluation.tables import read_csv
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.studies import running, transfer
from mlc_lab.studies import splits as measuring
from mlc_lab.studies import study as folder
from mlc_lab.studies.networks import Trained
from mlc_lab.studies.running import detectable_lead, summarise
from mlc_lab.studies.splits import cases_figure, splits_figure
from mlc_lab.studies.study import (
    Job,
    Measurement,
    Outcome,
    StudyConfig,
    StudyRequest,
    built_in,
    read_study,
)
from mlc_lab.training import loop
from mlc_lab.training import maml as neighbours
from mlc_lab.training.stream import EpisodeStream
from mlc_lab.training.trainer import Trainer

TRAIN = {"epochs": 2, "episodes_per_epoch": 4, "batch_size": 2, "sort_by_length": False}
TRAIN |= {"precision": "float32"}
CONFIG = {
    "kind": "splits",
    "splits": ["add_jump", "mcd1"],
    "seeds": [0],
    "recipe": {"models": {"mlc_lstm": {"width": 16, "memory": False}}, "train": TRAIN},
    "arms": {"plain": {}, "meta": {"method": "maml", "maml": {"inner_rate": 0.5}}},
    "baseline": "plain",
}
OWN = ["--train", "train.csv", "--test", "test.csv"]
DEV = {"dev_share": 0.5}
TUNED = {"grid": {"train.learning_rate": [1e-9, 0.03, 1e30]}}


@pytest.fixture(autouse=True)
def own_pairs(empty_working_directory):
    pairs = [f"{a} {b},{b.upper()} {a.upper()}\n" for a in "abcde" for b in "abcde"]
    Path("train.csv").write_text("".join(pairs[:20]))
    Path("test.csv").write_text("".join(pairs[19:]))


def arguments(out_dir="out", **changes):
    Path("study.json").write_text(json.dumps(CONFIG | changes))
    return ["study.json", "--out-dir", out_dir, "--device", "cpu"]


def request_for(**flags):
    return measuring.SplitsConfig(**CONFIG), StudyRequest(Path("out"), "cpu", **flags)


def values(out_dir, file="runs.csv"):
    rows = csv.DictReader(Path(out_dir, file).read_text().splitlines())
    return [{key: cell for key, cell in row.items() if "seconds" not in key} for row in rows]


def test_a_study_says_what_it_reuses_from_other_code(monkeypatch):
    def notes():
        arms = {"plain": {"parent": TRAIN, "grid": {"train.learning_rate": [0.01]}}}
        study([*arguments(arms=arms, **DEV), *OWN])
        said = json.loads(Path("out/study.json").read_text())["notes"]
        return [note.partition(",")[0] for note in said if "other code" in note]

    assert notes() == []
    monkeypatch.setattr("mlc_lab.studies.running.own_code_hash", lambda: "edited")
    assert notes() == ["1 of the 1 runs", "3 of the 3 parents and tuning runs"]


def test_a_killed_study_goes_on_and_ends_as_an_unbroken_one(monkeypatch, capsys, refusal):
    study([*arguments("whole"), *OWN])
    assert "also stand in training" in capsys.readouterr().out
    header = Path("whole/runs.csv").read_text().splitlines()[0]
    assert header == "arm,seed,split,metric,value,steps,seconds,cpu_seconds"
    steps, step = [], Trainer.step

    def dying_once(trainer, prepared):
        steps.append(trainer.steps_done)
        if len(steps) == 7:
            raise MemoryError
        return step(trainer, prepared)

    monkeypatch.setattr(Trainer, "step", dying_once)
    with pytest.raises(MemoryError):
        study([*arguments(), *OWN])
    study([*arguments(), *OWN])
    assert steps == [0, 1, 2, 3, 0, 1, 2, 2, 3]
    assert values("out") == values("whole")
    one, other = (
        Path(f, "runs/own/meta/seed_0/net.log.jsonl").read_text() for f in ("out", "whole")
    )
    assert json.loads(one.splitlines()[-2])["loss"] == json.loads(other.splitlines()[-2])["loss"]

    monkeypatch.setattr(loop, "train", None)
    assert "it has own/meta" in refusal(study, *arguments(), *OWN, "--arms", "plain")
    assert "it has seed 0" in refusal(study, *arguments(), *OWN, "--seeds", "1")
    changed = {**CONFIG["arms"], "meta": {"method": "maml"}}
    assert "inner_rate was 0.5" in refusal(study, *arguments(arms=changed), *OWN)
    Path("test.csv").write_text("a a,A A\n")
    assert "data_sha256" in refusal(study, *arguments(), *OWN)
    assert values("out") == values("whole")


def test_the_table_names_the_baselines_only_where_they_differ(capsys):
    def last_column(**changes):
        study([*arguments(arms={"plain": {}, "twin": {}}, **changes), *OWN])
        return [line.split()[-1] for line in capsys.readouterr().out.splitlines()[:3]]

    assert last_column()[0] == "s"
    assert last_column(baselines={"plain": "twin"}) == ["baseline", "twin", "plain"]


def test_a_grid_is_chosen_on_the_dev_set_by_other_seeds_and_only_once(monkeypatch, capsys):
    scored, chances = [], measuring.chances
    monkeypatch.setattr(measuring, "chances", lambda *x: scored.append({*x[1]}) or chances(*x))
    longer = {"train": {"optimizer": "adam", "warmup_episodes": 0, "episodes_per_epoch": 10}}
    flags = [*arguments(arms={"plain": TUNED | longer}, **DEV), *OWN]
    study(flags)
    assert "Before them, 3 more choose the settings." in capsys.readouterr().err
    tuning = values("out", "tuning.csv")
    assert [row["chosen"] for row in tuning] == ["0", "1", "0"]
    assert float(tuning[1]["dev_pass@1"]) > float(tuning[0]["dev_pass@1"])
    trained = read_checkpoint(Path("out/runs/own/plain/seed_0/net.pt")).training
    assert trained["train_config"]["learning_rate"] == 0.03
    assert {run.name for run in Path("out/runs/own/plain").glob("tuning_*/seed_*")} == {"seed_100"}
    *trials, test, _, dev = scored
    assert trials
    assert all(trial == dev for trial in trials)
    assert (len(dev), len(test), dev & test) == (3, 3, set())
    monkeypatch.setattr(loop, "train", None)
    study(flags)
    assert values("out", "tuning.csv") == tuning


def test_the_dev_set_is_scored_after_each_epoch_and_a_diverged_arm_stops_no_other(
    monkeypatch, capsys
):
    monkeypatch.setattr(
        neighbours.MetaLoss, "loss", lambda _, net, __: math.nan * net.readout.bias[0]
    )
    study([*arguments(**DEV), *OWN])
    assert "own/meta diverged with seed 0" in capsys.readouterr().out
    found = {row["split"]: row["value"] for row in values("out") if row["metric"] == "accuracy"}
    assert [split for split in found if "step" in split] == ["own/dev/step=2", "own/dev/step=4"]
    assert found["own/dev/step=4"] == found["own/dev"]
    assert Path("out/dev_accuracy.png").exists()


def test_a_splits_own_dev_set_is_never_called_held_out():
    Path("dev.csv").write_text(Path("test.csv").read_text().splitlines()[-1])
    (split,) = measuring.choose_splits(*request_for(task=".")).values()
    assert [pair.input for pair in split.dev] == [("e", "e")]
    assert {pair.input[0] for pair in split.held_out} <= {*"abcd"}
    assert "not the published files" in replace(split, is_altered=True).overlap()


def test_a_held_out_pair_that_an_augmentation_makes_is_not_scored_as_held_out(monkeypatch):
    (split,) = measuring.choose_splits(*request_for(task=".")).values()
    made = {split.held_out[0]}
    monkeypatch.setattr(measuring, "chances", lambda _, pairs, __: [(p in made, 0) for p in pairs])
    assert ("own/held_out", "accuracy", 0.5) in measuring.accuracies(None, split, (), set())
    found = {*measuring.accuracies(None, split, (), made)}
    assert {("own/held_out", "accuracy", 0), ("own/held_out", "items", 1)} < found


@pytest.mark.parametrize(
    "train", [{}, {"sort_by_length": True}, {"lookups": True}], ids=["plain", "sorted", "lookups"]
)
def test_the_pairs_counted_as_made_are_those_that_were_trained_on(monkeypatch, train):
    trained, batch = set(), EpisodeStream.batch

    def watched(stream, step):
        episodes = batch(stream, step)
        trained.update(pair for episode in episodes for pair in episode.queries)
        return episodes

    def stop_watching(run):
        monkeypatch.setattr(EpisodeStream, "batch", batch)
        return network(run)

    network, counted = Trained.network, []
    monkeypatch.setattr(EpisodeStream, "batch", watched)
    monkeypatch.setattr(Trained, "network", stop_watching)
    monkeypatch.setattr(measuring, "count_made", lambda *given: counted.append(given) or [])
    arm = {"method": "word_swaps", "swap_share": 1, "train": train | {"episodes_per_epoch": 8}}
    study([*arguments(arms={"plain": arm}), *OWN])
    ((split, _, made),) = counted
    assert made
    assert made == trained.difference(split.train)


def test_a_users_class_that_only_a_grid_names_is_never_reused_unasked(refusal):
    code = (
        "from mlc_lab.training.objectives import NextTokenLoss\n"
        "class Mine(NextTokenLoss):\n"
        "    def __init__(self, setup):\n"
        "        super().__init__(setup.encoder, share_support=True)\n"
    )
    Path("in_grid.py").write_text(code)
    arm = {"grid": {"train.objective": ["in_grid.py:Mine"]}}
    flags = [*arguments(arms={"plain": arm}, **DEV), *OWN]
    study(flags)
    assert "holds runs of your own code" in refusal(study, *flags)


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_study_stops_if_another_changes_an_arm_in_its_folder(monkeypatch, refusal, has_trained):
    """The other command comes before this one's first run, and finishes the arm or only begins."""

    def other_command(*_):
        monkeypatch.setattr(running, "run_elsewhere", lambda *_: None)
        with monkeypatch.context() as patch, suppress(MemoryError):
            if not has_trained:
                patch.setattr(Trainer, "step", Mock(side_effect=MemoryError))
            study([*arguments(arms={"plain": {"train": {"epochs": 1}}}), *OWN])

    monkeypatch.setattr(running, "run_elsewhere", other_command)
    assert "Another command" in refusal(study, *arguments(arms={"plain": {}}), *OWN)
    assert folder.read_record(Path("out"))["jobs"]["own/plain"]["train"]["epochs"] == 1
    assert Path("out/runs/own/plain/seed_0/outcome.json").exists() == has_trained


def test_publishing_keeps_the_arms_of_a_wider_study_and_no_figure_of_an_earlier_one():
    def record(*arms):
        jobs = {arm: {} for arm in arms}
        return {"config": {"seeds": [0]}, "versions": {"mlc-lab": "1.1.0"}, "jobs": jobs}

    out = Path("out")
    folder.claim(out, record("a"), overwrite=False, resume=True)
    folder.publish(out, record("a"), {"series.png": b"", "arms.png": b""})
    folder.claim(out, record("a", "b"), overwrite=False, resume=True)
    folder.publish(out, record("a"), {"arms.png": b""})
    assert [path.name for path in out.glob("*.png")] == ["arms.png"]
    assert folder.read_record(out)["jobs"].keys() == {"a", "b"}


def test_the_steps_of_dev_curves_ascend_whatever_each_arms_epoch():
    outcomes = {
        Job("own", arm, 0): Outcome([(f"own/dev/step={n}", "accuracy", 0) for n in steps], 1, 1, 1)
        for arm, steps in {"a": (50, 300), "b": (150, 300)}.items()
    }
    labels = measuring.dev_figure(outcomes).axes[0].get_xticklabels()
    assert [label.get_text() for label in labels] == ["50", "150", "300"]


def test_transfer_does_not_rename_a_users_own_episodes():
    Path("mine/train").mkdir(parents=True)
    for number, word in enumerate(["dax", "wif"]):
        text = f"*SUPPORT*\nIN: {word} OUT: RED\n\n*QUERY*\nIN: {word} OUT: RED\n"
        Path(f"mine/train/{number}.txt").write_text(text)
    config = transfer.TransferConfig(
        **{"kind": "transfer", "init_from": "lstm", "train": TRAIN, "training_data": []},
        arms={
            "mine": [{"weight": 1, "data_dir": "mine"}],
            "usual": [{"weight": 1, "default": True}],
        },
        tests=[{"default": True}],
        episodes=2,
    )
    own = transfer.TransferStudy(config, request_for()[1])
    renames = [own.identity(Job("", arm, 0))["train"]["rename"] for arm in config.arms]
    assert renames == [False, True]


def test_a_run_that_watched_training_pairs_gives_no_dev_curve(monkeypatch):
    flags = [*arguments(arms={"plain": {}}, **DEV), *OWN]
    with monkeypatch.context() as as_in_release_1_1:
        as_in_release_1_1.setattr("mlc_lab.studies.split_plans.DEV_ACCURACY", "held_out_accuracy")
        as_in_release_1_1.setattr("mlc_lab.studies.study.drop_resume_states", lambda run: None)
        study(flags)
    Path("out/runs/own/plain/seed_0/outcome.json").unlink()
    study(flags)
    assert [row for row in values("out") if "step=" in row["split"]] == []


def test_a_finished_run_keeps_no_state_and_its_weights_are_never_overwritten(refusal):
    flags, run = [*arguments(arms={"plain": {}}), *OWN], Path("out/runs/own/plain/seed_0")
    study(flags)
    weights = (run / "net.pt").read_bytes()
    assert not list(Path("out").rglob("*.state"))
    (run / "outcome.json").unlink()
    assert "net.pt exists" in refusal(study, *flags)
    assert (run / "net.pt").read_bytes() == weights


def test_only_runs_that_differ_are_removed_and_finished_ones_only_by_overwrite():
    def record(**jobs):
        return {
            "config": {"seeds": [0]},
            "versions": {"mlc-lab": "1.1.0"},
            "jobs": {arm: {"rate": rate} for arm, rate in jobs.items()},
        }

    folder.claim(Path("out"), record(kept=1, changed=1, failed=1), overwrite=False, resume=True)
    for arm in ("kept", "changed"):
        folder.write_outcome(Path("out/runs", arm, "seed_0"), Outcome([], 1, 1, 1))
    Path("out/runs/failed/seed_0").mkdir(parents=True)
    folder.claim(Path("out"), record(kept=1, changed=1), overwrite=False, resume=True)
    assert {run.parent.name for run in Path("out/runs").glob("*/seed_0")} == {"kept", "changed"}
    folder.claim(Path("out"), record(kept=1, changed=2), overwrite=True, resume=True)
    assert {run.parent.name for run in Path("out/runs").glob("*/seed_0")} == {"kept"}


@pytest.mark.parametrize(
    ("name", "is_own", "note", "is_shown"),
    [
        ("augmentation", False, "The published figures", True),
        ("maml", True, "The published figures", False),
        ("grpo", True, "our reconstruction", True),
    ],
)
def test_notes_on_published_figures_go_only_with_their_splits(name, is_own, note, is_shown):
    kind, config = read_study(name, changes={"most_pairs": 100})
    config = config.model_copy(update={"arms": {config.baseline: config.arms[config.baseline]}})
    files = {"train": Path("train.csv"), "test": Path("test.csv")} if is_own else {}
    notes = kind(config, StudyRequest(Path("out"), "cpu", **files)).notes()
    assert any(note in shown for shown in notes) == is_shown


def test_a_kernels_features_are_made_once_for_all_arms_and_seeds(monkeypatch):
    made, features = [], neighbours.subsequence_features
    monkeypatch.setattr(neighbours, "subsequence_features", lambda x: made.append(x) or features(x))
    arm = {"method": "maml", "maml": {"similarity": "string"}, "train": {"epochs": 1}}
    arguments(arms={"plain": arm, "other": arm})
    kind, config = read_study("study.json")
    running = kind(
        config, StudyRequest(Path("out"), "cpu", train=Path("train.csv"), test=Path("test.csv"))
    )
    for job in (Job("own", "plain", 0), Job("own", "other", 1)):
        assert running.run(job).steps == 2
    assert len(made) == 1


def test_every_arm_stands_in_the_legend():
    places = [("held_out", "accuracy"), ("test", "accuracy")]
    places += [("test/frequency=low", metric) for metric in ("accuracy", "items")]
    outcome = Outcome([Measurement(f"own/{split}", metric, 1) for split, metric in places], 1, 1, 1)
    outcomes = {Job("own", arm, 0): outcome for arm in ("plain", "_mine")}
    means = summarise(outcomes, StudyConfig(kind="any", arms={"plain": {}}))
    (legend,) = splits_figure(outcomes, means).subfigs[0].subfigs[1].legends
    assert [text.get_text() for text in legend.get_texts()] == ["plain", "_mine"]


def test_the_labels_of_many_depths_do_not_overlap():
    groups = [*(f"depth={depth}" for depth in range(1, 16)), "frequency=low", "frequency=high"]
    found = [Measurement(f"own/{part}", "accuracy", 1) for part in ("held_out", "test")]
    for group in groups:
        found += [Measurement(f"own/test/{group}", *m) for m in (("accuracy", 1), ("items", 9999))]
    outcomes = {Job("own", "plain", 0): Outcome(found, 1, 1, 1)}
    figure = splits_figure(outcomes, summarise(outcomes, StudyConfig(kind="", arms={"plain": {}})))
    figure.draw_without_rendering()
    panels = figure.subfigs[0].subfigs[1].axes
    boxes = [label.get_window_extent() for axes in panels for label in axes.get_xticklabels()]
    assert len(boxes) == len(groups)
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_cases_are_drawn_at_their_scores_with_the_structural_ones_last():
    scores = {"cp_recursion": 0.25, "passive_to_active": 0.75}
    found = [Measurement(f"cogs/test/case={case}", "accuracy", v) for case, v in scores.items()]
    outcomes = {Job("cogs", "plain", 0): Outcome(found, 1, 1, 1)}
    means = summarise(outcomes, StudyConfig(kind="any", arms={"plain": {}}))
    (axes,) = cases_figure(means, "cogs").axes
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels == ["passive_to_active", "cp_recursion (structural)"]
    assert axes.get_lines()[0].get_xydata().tolist() == [[0.25, 1], [0.75, 0]]
    assert cases_figure(means, "mcd1") is None


@pytest.mark.slow
def test_transfer_keeps_names_as_text_and_scores_its_references_once(monkeypatch):
    names = ["=1+1", "$x_$", "../up"]
    config = {
        **{"kind": "transfer", "init_from": "lstm", "seeds": [0], "baseline": "usual"},
        "train": TRAIN | {"epochs": 1, "held_out_episodes": 1, "learning_rate": 1e-9},
        "arms": {arm: [{"weight": 1, "default": True}] for arm in ("usual", "again")},
        "tests": [{"name": name, "default": True} for name in names],
        **{"episodes": 2, "training_data": []},
    }
    Path("study.json").write_text(json.dumps(config))
    study(["study.json", "--out-dir=out/in"])
    assert [path.name for path in Path("out").iterdir()] == ["in"]
    for table in ("runs.csv", "summary.csv", "transfer.csv"):
        assert ",'=1+1," in Path("out/in", table).read_text()
    cells = list(read_csv(Path("out/in/transfer.csv")))
    assert [cell["test"] for cell in cells] == names * 4
    assert {cell["change"] for cell in cells if cell["arm"] == "again"} == {"0.0"}
    monkeypatch.setattr(transfer, "score", None)
    monkeypatch.setattr(transfer, "NetworkLearner", None)
    study(["study.json", "--out-dir=out/in"])
    assert list(read_csv(Path("out/in/transfer.csv"))) == cells


def test_the_summary_pairs_arms_by_seed():
    scores = {"base": [0.1, 0.5, 0.9], "new": [0.2, 0.6, 1.0]}
    outcomes = {
        Job("", arm, seed): Outcome([Measurement("test", "accuracy", value)], 10, 1.0, 1.0)
        for arm, own in scores.items()
        for seed, value in enumerate(own)
    }
    base, new = summarise(outcomes, StudyConfig(kind="any", arms=scores, baseline="base"))
    assert (base.mean, base.sd, base.ci_high, base.lead) == (0.5, 0.4, 1.493655, None)
    assert (new.lead, new.lead_ci_low, new.lead_ci_high) == (0.1, 0.1, 0.1)
    config = StudyConfig(kind="any", arms=scores, baseline="base", baselines={"base": "new"})
    assert [(m.baseline, m.lead) for m in summarise(outcomes, config)] == [
        ("new", -0.1),
        ("base", 0.1),
    ]


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_a_detectable_lead_shows_in_four_of_five_studies(seeds):
    leads = np.arange(seeds) / 10
    drawn = np.random.default_rng(0).normal(
        detectable_lead(leads), leads.std(ddof=1), (20_000, seeds)
    )
    low = stats.ttest_1samp(drawn, 0, axis=1).confidence_interval().low
    assert (low > 0).mean() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"kind": "splts"}, [], "Did you mean 'splits'"),
        ({"baseline": "none"}, [], "no arm"),
        ({"arms": {"plain": {}, "../x": {}}}, [], "cannot name an arm"),
        ({"arms": {"plain": {}, "..": {}}}, [], "cannot name an arm"),
        ({"arms": {"plain": {}, "=1+1": {}}}, [], "cannot name an arm"),
        ({"arms": {"plain": {}, "$x_": {}}}, [], "cannot name an arm"),
        ({"splits": ["../x"]}, [], "no split '../x'"),
        ({"arms": {"plain": {"train": {"epoch": 1}}}}, OWN, "Did you mean 'epochs'"),
        ({"arms": {"plain": {"method": "grpo"}}}, OWN, "needs 'parent'"),
        ({"arms": {"plain": {"method": "meta_training"}}}, OWN, "needs SCAN"),
        (
            {"arms": {"plain": {"method": "maml", "maml": {"similarity": "tree"}}}},
            OWN,
            "tree kernel",
        ),
        ({"arms": {"plain": {"train": {"objective": "mmal"}}}}, OWN, "no objective 'mmal'"),
        ({"arms": {"plain": {"train": {"objective": "maml"}}}}, OWN, "its own neighbour"),
        *(
            (
                {"arms": {"plain": {"method": m, "parent": {}, "train": {"objective": "a.py:A"}}}},
                OWN,
                "has an objective of its own",
            )
            for m in ("maml", "grpo")
        ),
        ({"arms": {"plain": {"maml": {"inner_rate": 1}}}}, OWN, "does not use"),
        ({"arms": {"plain": {"models": {"mlc_transformer": {}}}}}, OWN, "not for its model_name"),
        ({"arms": {"plain": {"models": {"mlc_lsmt": {}}}}}, OWN, "Did you mean 'mlc_lstm'"),
        ({"arms": {"plain": {"models": {"mlc_lstm": {"dropout": 0.5}}}}}, OWN, "turns off"),
        ({}, ["--splits", ".", "./"], "one folder of your own"),
        ({"baselines": {"meta": "plan"}}, [], "Did you mean 'plain'"),
        ({"arms": {"plain": {"grid": {"train.epochs": [1]}}}}, OWN, "no dev set"),
        ({"arms": {"plain": {"grid": {"train.epochs": []}}}, **DEV}, OWN, "at least 1 item"),
        ({"arms": {"plain": {"grid": {"train.epoch": [1]}}}, **DEV}, OWN, "mean 'epochs'"),
        ({"arms": {"plain": {"grid": {"maml.inner_rate": [1]}}}, **DEV}, OWN, "does not use"),
        ({"arms": {"plain": TUNED}, "tuning_seeds": [0], **DEV}, OWN, "flatters"),
        ({}, ["--arms", "plan"], "Did you mean 'plain'"),
        ({}, ["--splits", "length", "--task", "mcd1"], "Give one of them"),
        ({}, ["--splits", "mdc1"], "Did you mean 'mcd1'"),
        ({}, ["--data", "nowhere"], "is no folder"),
        ({}, OWN[:2], "go together"),
        ({}, ["--init-from", "lstm"], "not for this study"),
        ({}, ["--quick"], "no 'quick' settings"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(refusal, changes, flags, message):
    assert message in refusal(study, *arguments(**changes), *flags)
    assert not Path("out").exists()


def test_meta_training_is_refused_for_a_network_that_sees_no_support(refusal):
    Path("train.csv").write_text("jump,I_JUMP\nwalk,I_WALK\nwalk twice,I_WALK I_WALK\n")
    Path("test.csv").write_text("jump twice,I_JUMP I_JUMP\n")
    flags = arguments(arms={"plain": {"method": "meta_training"}})
    assert "sees the support" in refusal(study, *flags, *OWN)
    assert not Path("out").exists()


def test_the_built_in_studies_are_listed_and_valid(capsys):
    study(["--list"])
    listed = capsys.readouterr().out
    for name in ("maml", "grpo", "augmentation", "transfer"):
        assert f"\n{name} " in listed
    assert all(len(read_study(name)[1].seeds) >= 3 for name in built_in())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["maml", "maml_small", "grpo", "augmentation", "transfer"])
def test_a_quick_run_measures_every_arm(name):
    generated = ["--task", "length"] if name in ("maml", "maml_small", "grpo") else []
    study([name, "--quick", *generated, "--out-dir", "out"])
    assert {row["arm"] for row in values("out")} == read_study(name)[1].arms.keys()
    assert len([*Path("out").glob("*.png")]) == (2 if name == "maml" else 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "split"), [("augmentation_mcd", "mcd2"), ("cogs", "cogs")])
def test_a_quick_run_on_published_files_measures_every_arm(shared, name, split):
    study([name, "--quick", "--data", str(shared), "--splits", split, "--out-dir", "out"])
    scored = {row["arm"] for row in values("out") if row["split"] == f"{split}/test"}
    assert scored == read_study(name)[1].arms.keys()


@pytest.mark.release
def test_a_transformer_takes_a_meta_step_on_cogs(shared):
    flags = ["--data", str(shared), "--splits", "cogs", "--arms", "tree", "--out-dir", "out"]
    study(["maml", "--quick", *flags])
    assert {"cogs/test/kind=lexical", "cogs/held_out"} < {row["split"] for row in values("out")}


@pytest.mark.parametrize(
    ("name", "changes", "seeds"),
    [
        *((n, {}, "3") for n in ("maml", "grpo", "grpo_t5", "grpo_t5_geoquery")),
        *((n, {}, "3") for n in ("transfer", "breadth")),
        *((n, {}, "3") for n in ("augmentation", "augmentation_mcd", "grammar_samples")),
        ("cogs", {"seeds": [0, 1]}, "2"),
        *((n, {"seeds": [0]}, "1") for n in ("open_ended", "length")),
    ],
)
def test_shipped_studies_ran_their_present_configs(root, name, changes, seeds):
    shipped = root / "results/studies" / name
    _, config = read_study(name.removesuffix("_geoquery"), changes=changes)
    recorded = json.loads((shipped / "study.json").read_text())["config"]
    now, then = (own.model_dump(exclude={"quick"}) for own in (config, type(config)(**recorded)))
    assert then == now
    assert {row["seeds"] for row in values(shipped, "summary.csv")} == {seeds}
