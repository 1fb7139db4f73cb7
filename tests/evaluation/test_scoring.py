import csv
import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from mlc_lab.scripts.eval.score import main

from mlc_lab import Example, NoAnswer, UserError
from mlc_lab.base import atomic
from mlc_lab.base.store import file_hash
from mlc_lab.core.episodes import Episode
from mlc_lab.core.task import Condition
from mlc_lab.evaluation import scoring
from mlc_lab.evaluation.results import FILES
from mlc_lab.evaluation.runner import Experiment, evaluate
from mlc_lab.evaluation.scoring import ModelSpec
from mlc_lab.tasks.colours.family import Oracle

VALIDATION = Condition("validation", "validation")
RED_BLUE = Episode((), (Example(("dax", "lug"), ("RED", "BLUE")),), id="e")


class Says:
    def __init__(self, replies):
        self.replies = replies

    def answer(self, support, queries):
        return self.replies


class Copier:
    """Gives the first support output; counts its episodes, and can be killed at one."""

    def __init__(self, dies_at=None):
        self.asked, self.dies_at = 0, dies_at

    def answer(self, support, queries):
        if self.asked == self.dies_at:
            raise KeyboardInterrupt
        self.asked += 1
        return [support[0].output] * len(queries)


def run(learner, episodes, folder="out", label="copier", version="1", **options):
    specs = [ModelSpec(label, learner, {"sha256": version})]
    return evaluate(specs, Experiment({VALIDATION: episodes}), Path(folder), **options).summaries


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in FILES}


def score(*arguments):
    main(["validation", *map(str, arguments)])


@pytest.mark.parametrize(
    ("reply", "correct", "status"),
    [
        (("RED", "BLUE"), True, "ok"),
        (["RED", "BLUE"], True, "ok"),
        ("RED BLUE", True, "ok"),
        (("RED", "BLUE", "BLUE"), False, "ok"),
        (("RED", "RED", "BLUE"), False, "ok"),
        (("RED",), False, "ok"),
        ((), False, "ok"),
        (("RED", "BLUE") * 3, False, "capped"),
        (NoAnswer("unsure"), False, "unsure"),
        (NoAnswer("ok"), False, "no_answer"),
    ],
)
def test_only_an_exact_match_is_right(reply, correct, status):
    ((prediction,),) = scoring.score(Says([reply]), [RED_BLUE], cap=4)
    assert (prediction.correct, prediction.answer.status) == (correct, status)


@pytest.mark.parametrize("replies", [None, [], "R", [None], [(1, 2)], [{"RED"}], [(), ()]])
def test_a_learner_that_breaks_the_protocol_is_told(replies):
    with pytest.raises(UserError, match=r"Says\.answer"):
        scoring.score(Says(replies), [RED_BLUE], cap=4)


def test_oracle_confirms_the_shipped_targets_and_the_folder_has_its_format(capsys):
    score("--models", "oracle", "--out_dir", "out")
    assert "100.00%" in capsys.readouterr().out
    assert sorted(path.name for path in Path("out").iterdir()) == sorted(
        [*FILES, "accuracy.csv", "accuracy.pdf", "accuracy.png", "errors.csv"]
    )
    header, summary = Path("out/summary.csv").read_text().splitlines()
    assert header.startswith("experiment,model,condition,episodes,queries,accuracy,ci_low,ci_high,")
    assert summary.startswith("validation,oracle,validation,200,2000,1.0,")
    ends = list(map(float, summary.split(",")[6:8]))
    assert ends == pytest.approx([0.025 ** (1 / 200), 1], abs=2e-4)
    predictions = table("out/predictions.csv")
    row = next(r for r in predictions if r["input"] == "fep fep gazzer")
    assert list(row.items())[:12] == [
        *{"experiment": "validation", "model": "oracle", "condition": "validation"}.items(),
        *{"episode": "000001", "input": "fep fep gazzer", "target": "RED " * 5 + "RED"}.items(),
        *{"prediction": row["target"], "correct": "1", "status": "ok"}.items(),
        *{"input_length": "3", "output_length": "6", "func_count": "1"}.items(),
    ]
    episode = json.loads(Path("out/episodes.jsonl").read_text().splitlines()[0])
    assert list(episode) == ["id", "condition", "support", "query", "grammar"]
    first = predictions[0]
    assert episode["query"][0] == {"input": first["input"], "output": first["target"]}
    record = json.loads(Path("out/run.json").read_text())
    assert (record["format_version"], record["settings"]["validation"]["decoder_cap"]) == (1, 10)


def test_oracle_exposes_a_wrong_target_and_says_when_it_cannot_answer():
    Path("val").mkdir()
    queries = "*QUERY*\nIN: dax OUT: RED\nIN: dax OUT: BLUE\nIN: zup OUT: RED\n"
    Path("val/a.txt").write_text(queries + "*GRAMMAR*\ndax -> RED")
    Path("val/b.txt").write_text("*QUERY*\nIN: dax OUT: RED")
    score("--validation", "val", "--models", "oracle", "--out-dir", "out")
    marks = [(r["correct"], r["status"], r["nesting"]) for r in table("out/predictions.csv")]
    assert marks == [
        ("1", "ok", "0"),
        ("0", "ok", "0"),
        ("0", "no_parse", ""),
        ("0", "no_grammar", ""),
    ]
    assert table("out/summary.csv")[0]["accuracy"] == "0.25"


def test_an_evaluation_killed_at_four_fifths_computes_only_the_rest(validation):
    run(Copier(), validation, "whole")
    with pytest.raises(KeyboardInterrupt):
        run(Copier(dies_at=165), validation)
    assert not any(Path("out", name).exists() for name in FILES)
    with pytest.raises(UserError, match="unfinished run whose episode 000001"):
        run(Copier(), validation[1:])
    shutil.copytree("out", "changed")
    changed = Copier()
    run(changed, validation, "changed", version="2")
    assert changed.asked == 200
    again = Copier()
    run(again, validation)
    assert again.asked == 35
    assert contents("out") == contents("whole")


def test_more_episodes_and_more_models_extend_a_folder(validation):
    run(Copier(), validation[:30])
    more = Copier()
    run(more, validation[:50])
    assert more.asked == 20
    run(Copier(), validation[:50], "whole")
    assert contents("out") == contents("whole")
    summaries = run(Oracle(), validation[:50], label="oracle")
    assert [(s.model, s.queries) for s in summaries] == [("copier", 500), ("oracle", 500)]
    with pytest.raises(UserError, match="also holds the model 'copier'"):
        run(Oracle(), validation[:60], label="oracle")


def test_an_edited_table_is_neither_trusted_nor_lost(validation):
    run(Copier(), validation[:5])
    path = Path("out/predictions.csv")
    text = path.read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode())
    run(Copier(dies_at=0), validation[:5])
    edited = text.replace(",0,ok", ",1,ok", 1)
    path.write_text(edited)
    with pytest.raises(UserError, match="has been edited"):
        run(Copier(), validation[:5])
    assert path.read_text() == edited


def test_answers_from_another_release_are_computed_again(validation):
    run(Copier(), validation[:5])
    record = json.loads(Path("out/run.json").read_text())
    record["versions"]["mlc-lab"] = "0.0.1"
    Path("out/run.json").write_text(json.dumps(record))
    again = Copier()
    run(again, validation[:5])
    assert again.asked == 5


def test_a_users_checkpoint_is_never_labelled_as_a_shipped_one(root, small_dataset):
    paths = ["a/lstm.pt", "a/net.pt", "lr=0.1/net.pt", "a/mine.pt"]
    for path in map(Path, paths):
        path.parent.mkdir(exist_ok=True)
        shutil.copy(root / "out_models/lstm.pt", path)
    score("--validation", small_dataset, "--out-dir=out", "--models", "lstm", *paths)
    assert [row["model"] for row in table("out/summary.csv")] == ["lstm", *paths[:3], "mine"]


def test_a_full_disk_leaves_the_previous_result_whole(validation, monkeypatch):
    run(Copier(), validation[:5])
    before, write = contents("out"), atomic.write_bytes

    def full_at_the_summary(path, content):
        if path.name == "summary.csv":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(atomic, "write_bytes", full_at_the_summary)
    with pytest.raises(OSError, match="No space"):
        run(Copier(), validation[5:9], overwrite=True)
    assert contents("out") == before


def test_a_kill_between_two_renames_is_mended_by_the_next_run(validation, monkeypatch):
    run(Copier(), validation[:9], "whole")
    run(Copier(), validation[:5])
    replace = Path.replace

    def killed(path, target):
        if target == Path("out/summary.csv"):
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        with pytest.raises(KeyboardInterrupt):
            run(Copier(), validation[:9])
    run(Copier(dies_at=0), validation[:9])
    assert contents("out") == contents("whole")


def test_new_weights_at_the_same_path_are_never_scored_stale(root, small_dataset, refusal):
    arguments = ["--validation", small_dataset, "--models", "net.pt", "--out-dir", "out"]
    shutil.copy(root / "out_models/lstm.pt", "net.pt")
    score(*arguments)
    before = contents("out")
    score(*arguments)
    shutil.copy(root / "out_models/relational.pt", "net.pt")
    assert "other weights, code or settings under the name 'net'" in refusal(
        main, "validation", *arguments
    )
    assert contents("out") == before
    score(*arguments, "--overwrite")
    assert file_hash(Path("net.pt")) in Path("out/run.json").read_text()
    assert contents("out")["predictions.csv"] != before["predictions.csv"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed=1"], "seed 0, not 1"),
        (["--decoder-cap=20"], "decoder_cap 10, not 20"),
        (["--validation=data_algebraic"], "episode 000001 is now missing or different"),
    ],
)
def test_another_run_into_a_used_folder_is_refused(small_dataset, refusal, flags, message):
    arguments = [f"--validation={small_dataset}", "--models=oracle", "--out-dir=out"]
    score(*arguments)
    assert message in refusal(main, "validation", *arguments, *flags)


def test_a_folder_with_someone_elses_summary_is_refused(refusal):
    Path("summary.csv").write_text("mine")
    assert "--overwrite" in refusal(main, "validation", "--models=oracle", "--out-dir=.")
    assert Path("summary.csv").read_text() == "mine"


def test_other_spellings_of_the_same_episodes_give_the_same_predictions(small_dataset):
    for path in shutil.copytree(small_dataset / "val", Path("lower")).iterdir():
        path.write_text(path.read_text().lower())
    sources = {"a": small_dataset, "b": "lower", "c": "a/episodes.jsonl", "d": "b"}
    for folder, source in sources.items():
        score("--validation", source, "--models", "mine=lstm", "--out-dir", folder)
    assert len({contents(folder)["predictions.csv"] for folder in sources}) == 1


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("--models lsmt", ["'lsmt'", "Did you mean 'lstm'?"]),
        ("--models lstm lstm", ["Two models"]),
        ("--models e.txt", ["e.txt", "no checkpoint"]),
        ("--models oracle --validation nowhere/val", ["nowhere/val", "mlc-generate"]),
        ("--models oracle --validation empty", ["holds no episodes"]),
        ("--models oracle lstm --validation e.txt", ["e.txt", "'lstm'", "word 'wug'"]),
        ("--models relational --validation e.txt", ["e.txt", "'relational'", "colour 'ORANGE'"]),
        ("--models oracle --validation e.txt --decoder-cap 8", ["decoder_cap is 8", "12 tokens"]),
        ("--models lstm --device cuda", ["needs a GPU", "--device cpu"]),
        ("--models oracle --device cuda", ["needs a GPU"]),
        ("--models oracle --out-dir e.txt", ["is a file"]),
        ("--models oracle --out-dir e.txt/below", ["e.txt"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(refusal, monkeypatch, flags, parts):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("empty").mkdir()
    Path("e.txt").write_text("*QUERY*\nIN: wug OUT:" + " ORANGE" * 12)
    message = refusal(main, "validation", "--out-dir=out", *flags.split())
    assert all(part in message for part in parts), message
    assert not Path("out").exists()


def test_a_file_in_the_working_directory_never_passes_for_a_shipped_model(root, small_dataset):
    Path("out_models").mkdir()
    shutil.copy(root / "out_models/relational.pt", "out_models/lstm.pt")
    score("--validation", small_dataset, "--models=lstm", "--out-dir=out")
    assert file_hash(root / "out_models/lstm.pt") in Path("out/run.json").read_text()


def test_caveats_are_printed_for_every_model_in_the_table(capsys):
    Path("e.txt").write_text("*QUERY*\nIN: dax OUT: RED\n")
    for model in ("lstm", "oracle"):
        capsys.readouterr()
        score("--validation=e.txt", "--models", model, "--out-dir=out")
    printed = capsys.readouterr().out
    assert "renamed episodes" not in printed
    assert "oracle: 1 of its answers (100.0%) have the status 'no_grammar'" in printed
