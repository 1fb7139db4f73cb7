import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from mlc_lab.scripts.eval import (
    battery,
    battery_accuracy,
    benchmark_analysis,
    inspect,
    report,
    score,
    sweep,
)
from mlc_lab.scripts.generate import main as generate

from mlc_lab import UserError, experiments
from mlc_lab.core.trees import measure
from mlc_lab.experiments import Drawing, Result, sample_probe
from mlc_lab.learners.prompts import LanguageSettings
from mlc_lab.tasks.colours.grammar.grammars import shape
from mlc_lab.tasks.colours.structure import parse_shapes
from mlc_lab.tasks.datasets import open_split
from mlc_lab.tasks.episode_files import format_episode

PRIMITIVE_SWAP = {
    "name": "primitive_swap",
    "entries": [["u1 f1 u2", "[u2] [u1]"]],
    "options": {
        "query": {"mode": "filter", "templates": ["u1 f1 u2"], "nquery": 10, "min_nquery": 1}
    },
}
QUERY_LENGTH = {
    "query": {"nquery": 4, "min_nquery": 4},
    "cells": [
        {"value": 2, "query": {"minlen_input": 2, "maxlen_input": 2}},
        {"value": 3, "query": {"minlen_input": 3, "maxlen_input": 3}},
    ],
}


@pytest.fixture
def flags(small_dataset):
    return ["--training-data", str(small_dataset), "--out-dir", "out", "--episodes", "3"]


@pytest.mark.slow
def test_the_example_probe_works_when_added_to_the_list(monkeypatch, flags, capsys):
    monkeypatch.setattr(battery, "PROBES", [*battery.PROBES, PRIMITIVE_SWAP])
    battery.main([*flags, "--probes", "primitive_swap", "keep_left", "--models", "lstm", "oracle"])
    battery_accuracy.main(["--dir", "out"])
    result = Result("out")
    for episode in result.episodes()["primitive_swap"]:
        for query in episode.queries:
            assert shape(episode.grammar.parse(query.input).rule) == "u1 f1 u2 -> [u2] [u1]"
    rows = result.table("accuracy.csv")
    assert [(row["probe"], row["oracle"]) for row in rows] == [
        ("primitive_swap", "1.0"),
        ("keep_left", "1.0"),
    ]
    assert float(rows[0]["lstm_ci_low"]) <= float(rows[0]["lstm"]) == result.summaries[0].accuracy
    assert "100.0% (29." in capsys.readouterr().out
    familiar = [bool(s["rules_like_it_in_training"]) for s in result.run["settings"].values()]
    assert familiar == [True, False]


def test_the_example_sweep_works_when_assigned_and_from_a_file_as_people_save_it(
    monkeypatch, flags
):
    text = "// pasted\r\n" + repr({"query_length": QUERY_LENGTH}).replace("}]", "},]")
    Path("My Sweeps.JSON").write_text(text, encoding="utf-8-sig")
    sweep.main([*flags, "--sweep-file", "My Sweeps.JSON", "--models=oracle", "--out-dir=file"])
    monkeypatch.setitem(sweep.SWEEPS, "query_length", QUERY_LENGTH)
    sweep.main([*flags, "--sweep", "query_length", "--models", "oracle"])
    result = Result("out")
    assert [s[:6] for s in result.summaries] == [
        ("query_length", "oracle", v, 3, 12, 1) for v in "23"
    ]
    assert [row["input_length"] for row in result.table("measures.csv")] == ["2.0", "3.0"]
    assert result.table() == Result("file").table()
    assert len(open_split(Path("out"), "val")) == 6


def test_more_episodes_and_probes_extend_a_folder_to_the_files_of_one_run(flags):
    battery.main([*flags, "--probes=identity", "--models=nearest", "--number_samples=2"])
    for folder in ("out", "whole"):
        battery.main(
            [
                *flags,
                "--probes",
                "identity",
                "prim_w2",
                "--models",
                "nearest",
                "ideal_open",
                "--out-dir",
                folder,
            ]
        )
    names = {path.name for path in Path("whole").iterdir()} - {"run.json"}
    assert all(Path("out", n).read_bytes() == Path("whole", n).read_bytes() for n in names)
    battery.main([*flags, "--probes=identity", "--models=nearest", "--overwrite"])
    assert not Path("out/comparisons.csv").exists()


@pytest.mark.slow
def test_previews_are_the_same_under_any_hash_seed():
    def preview(hash_seed):
        command = [
            sys.executable,
            "-m",
            "mlc_lab.scripts.eval.battery",
            "--preview",
            "--exclude=none",
        ]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, env=environment, capture_output=True, check=True).stdout

    first = preview("1")
    assert first.count(b"*GRAMMAR*") == 20
    assert first == preview("2")


@pytest.mark.parametrize("spell", [str, str.lower, lambda text: text.replace("1", "")])
def test_training_grammars_are_left_out_however_they_are_typed(spell):
    probe = {"name": "p", "options": {"params": {"nrules": 0}}}
    free = sample_probe(probe, 4, drawing=Drawing(exclude="none"))
    for name, episode in zip("ab", free[1:3], strict=True):
        Path(name, "train").mkdir(parents=True)
        Path(name, "train/1.txt").write_text(spell(format_episode(episode)))
    kept = sample_probe(probe, 4, drawing=Drawing(training_data=["a", "b"]))
    assert [a.grammar == b.grammar for a, b in zip(free, kept, strict=True)] == [
        True,
        False,
        False,
        True,
    ]


def test_the_benchmarks_grammars_are_indexed_once_for_all_experiments(small_dataset):
    assert Drawing().training is Drawing(sampler="original").training
    both = Drawing(training_data=["data_algebraic", small_dataset]).training
    assert (len(Drawing().training.grammars), len(both.grammars)) == (100_000, 100_060)


def test_no_experiment_draws_without_figures(small_dataset):
    experiments.structure(["nearest"], "a", dataset=small_dataset, with_figures=False)
    sizes = {"data": small_dataset, "episodes": 2, "queries": 1, "analyses": ["attribute"]}
    experiments.inspect(["nearest"], "b", **sizes, with_figures=False)
    assert {path.suffix for path in Path().glob("[ab]/[!.]*")} == {".csv", ".json", ".jsonl"}


def test_excluding_by_structure_leaves_out_renamed_grammars(small_dataset):
    generate(["--data_dir=d", "--nsamp_train=40", "--nsamp_val=0", "--nrules_grammar_train=1"])
    seen = {episode.grammar.structure_key() for episode in open_split(Path("d"), "train")}
    probe = {"name": "p", "options": {"params": {"nrules": 1}}}

    def overlap(exclude):
        episodes = sample_probe(probe, 20, drawing=Drawing(exclude=exclude, training_data="d"))
        return sum(episode.grammar.structure_key() in seen for episode in episodes)

    assert overlap("structure") == 0 < overlap("exact")


def entry(left="u1 f1 u2", right="[u2] [u1]", **options):
    return [{"name": "p", "entries": [[left, right]], "options": options}]


@pytest.mark.parametrize(
    ("probes", "parts"),
    [
        (entry(query={"maxlen_input": 2, "func_count": 3}), ["maxlen_input 2 and func_count 3"]),
        (entry(query={"nqeury": 3}), ["'p'", "Did you mean 'nquery'?"]),
        (entry(quary={}), ["Did you mean 'query'?"]),
        (entry(params={"depth": 1}), ["belongs under query"]),
        (entry(right="[u3] [u1]"), ["['u1 f1 u2', '[u3] [u1]']", "no variable 'u3'", "u1, u2"]),
        (entry(left="u1 fep u2"), ["['u1 fep u2'", "'fep'", "f1"]),
        (entry(right="u2 u1"), ["write [u2]"]),
        (entry(right="RED"), ["'RED'", "c1"]),
        ([{"name": "p", "entries": ["u1 f1", "[u1]"]}], ["'u1 f1' is malformed"]),
        (entry(query={"templates": ["u1 f2 u2"]}), ["'u1 f2 u2'", "'f2'"]),
        (entry(support={"nprims": 3}, query={"nprims": 5}), ["nprims is 3", "5 for the queries"]),
        (entry(params={"nprims": 6, "nrules": 4}), ["9 words"]),
        (entry("p1", "c1 c2 c3 c4"), ["need 7 colours"]),
        (entry(params={"n_binary_rules": 0}), ["1 binary"]),
        (entry(hold_out_bare=True), ["for a primitive"]),
        (entry(query={"nquery": 13}), ["too few queries", "min_nquery"]),
        (entry(query={"min_nquery": 1}, decoder_cap=1), ["decoder_cap is 1", "2 tokens"]),
        (entry(query={"func_count": [3, 1]}), ["func_count", "low to high"]),
        (entry() * 2, ["2 probes are named 'p'"]),
        ([{"name": "swap_span"}], ["2 probes are named 'swap_span'"]),
        ([{"entries": []}], ["'name' is missing"]),
        ("a text", ["list of probes"]),
    ],
)
def test_a_bad_probe_is_named_and_nothing_is_written(refusal, flags, probes, parts):
    Path("p.json").write_text(json.dumps(probes))
    message = refusal(battery.main, *flags, "--probe-file=p.json", "--models=oracle")
    assert all(part in message for part in parts), message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("command", "arguments", "part"),
    [
        (battery, "--probes swap_spam", "Did you mean 'swap_span'?"),
        (battery, "--training-data nowhere", "no dataset or folder nowhere"),
        (battery, "--training-data bare", "cannot be left out"),
        (battery, "--reference-model lstm", "not one of --models"),
        (sweep, "--sweep lenght_x", "Did you mean 'length_x'?"),
        (sweep, "--sweep length_x --max-len 16", "Give 1 to 15"),
        (sweep, "--sweep nesting --query maxlen=3", "cell 3: query: No pair can have"),
        (sweep, "--sweep length_x --params maxlen=8", "cells vary maxlen_input"),
        (sweep, "--sweep nprims --query nprims=4", "cells vary nprims"),
        (battery, "--training-data bare/val", "is a validation split"),
        (battery, "--probes holdout_prim_w1 --query minlen=5", "asks a lone primitive"),
        (sweep, "--sweep-file twice.json", "2 cells have the value 2"),
        (sweep, "--sweep-file taken.json", "2 sweeps are named 'nesting'"),
    ],
)
def test_bad_flags_are_named(refusal, flags, command, arguments, part):
    Path("bare/train").mkdir(parents=True)
    Path("bare/train/1.txt").write_text("*QUERY*\nIN: dax OUT: RED")
    Path("twice.json").write_text(json.dumps({"s": {"cells": [{"value": 2}, {"value": "2"}]}}))
    Path("taken.json").write_text(json.dumps({"nesting": QUERY_LENGTH}))
    assert part in refusal(command.main, *flags, "--models=oracle", *arguments.split())


def test_a_sweep_that_few_grammars_can_meet_whole_draws_cell_by_cell(flags, capsys):
    cells = [
        {"value": kind, "query": {f"distinct_{kind}_count": 2}} for kind in ("unary", "binary")
    ]
    Path("s.json").write_text(json.dumps({"kinds": {"cells": cells}}))
    sweep.main([*flags, "--sweep-file=s.json", "--models=oracle"])
    assert "each cell drew its own" in capsys.readouterr().out
    assert Result("out").run["settings"]["unary"]["population"] == "cell by cell"


@pytest.mark.slow
def test_the_analysis_counts_overlap_and_distances(small_dataset):
    generate(["--data_dir=d", "--nsamp_train=30", "--nsamp_val=4", "--nrules_grammar_train=2"])
    Path("d/val/copy.txt").write_text(Path("d/train/000001.txt").read_text())
    benchmark_analysis.main(
        ["structure", "--dataset=d", f"--against={small_dataset}", "--out-dir=out"]
    )
    result = Result("out")
    assert [(r["seen"], r["of"]) for r in result.table("overlap.csv")[:3]] == [("1", "5")] * 3
    assert 10 < int(result.table("overlap.csv")[3]["seen"]) < 50
    groups = {
        r["group"]: r["queries"]
        for r in result.table("accuracy_by_group.csv")
        if r["by"] == "structure"
    }
    assert groups == {"seen": "10", "unseen": "40"}
    ours = [
        r for r in result.table("distributions.csv") if (r["dataset"], r["split"]) == ("d", "train")
    ]
    totals = {
        f: sum(int(r["count"]) for r in ours if r["feature"] == f)
        for f in ("rule_shape", "nesting")
    }
    assert totals == {"rule_shape": 60, "nesting": 720}
    with pytest.raises(UserError, match="whose files this run would drop"):
        experiments.validation(["nearest"], "out", data="d")
    assert {r["between"] for r in result.table("distances.csv")} >= {"train against the other's"}


def test_shared_parses_give_what_plain_parsing_gives(validation):
    odd = [
        e
        for name in ("prim_w2", "keep_left")
        for e in sample_probe(name, 3, drawing=Drawing(exclude="none"))
    ]
    for episode in validation[:50] + odd:
        trees = list(map(episode.grammar.parse, episode.task.queries))
        expected = [
            (" | ".join(shape(n.rule) for n in tree.walk()), measure(tree)) for tree in trees
        ]
        assert list(parse_shapes(episode.grammar, episode.task.queries)) == expected


def test_the_shipped_analysis_has_the_published_overlap(root):
    overlap = Result(root / "results/benchmark_analysis").table("overlap.csv")
    assert [row["seen"] for row in overlap[:3]] == ["0", "147", "178"]


def actions_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from actions_of(command)
        elif action.help != argparse.SUPPRESS:
            yield action


@pytest.mark.parametrize(
    "command", [score, battery, sweep, report, inspect, battery_accuracy, benchmark_analysis]
)
def test_every_flag_that_takes_a_value_gives_its_default(command):
    files_of_ones_own = ("probe_file", "sweep_file", "architecture")
    for action in actions_of(command.build_parser()):
        assert action.help
        if action.nargs != 0 and action.dest not in files_of_ones_own:
            assert "(default: " in action.help or "(required" in action.help, action.dest


def test_defaults_that_only_a_help_text_holds_are_the_true_ones():
    helps = {action.dest: action.help for action in actions_of(sweep.build_parser())}
    local, served = (LanguageSettings(model=f"{kind}:m") for kind in ("hf", "openai"))
    expected = {
        **{key: getattr(local, key) for key in ("support_order", "temperature", "concurrency")},
        "max_tokens": f"{local.token_limit} for hf:, {served.token_limit} for openai:",
        "max_len": sweep.SWEEPS["length_x"]["max_len"],
        "training_data": Drawing().training_data[0],
    }
    for key, default in expected.items():
        assert f"(default: {default})" in helps[key]


@pytest.mark.slow
def test_a_preview_does_not_wait_for_matplotlib():
    code = (
        "import sys; from mlc_lab.scripts.eval.battery import main; "
        "main('--preview --probes identity --exclude none'.split()); "
        "assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
