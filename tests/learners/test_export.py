"""mlc-export, mlc_lab.language and the strict score."""

import json
from pathlib import Path

import pytest
from mlc_lab.scripts import export
from mlc_lab.scripts.eval import battery, score, sweep

import mlc_lab
from mlc_lab import NoAnswer, UserError, language

SUPPORT = {"dax": "RED", "lug": "BLUE", "dax fep": "RED RED"}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(flags, out="rows.jsonl"):
    export.main([*flags.split(), "--out", out])
    return [json.loads(line) for line in Path(out).read_text().splitlines()]


def save(rows, path="answers.jsonl"):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (battery, "--probes swap_span prim_w2 --episodes 2 --seed 4 --query nquery=3"),
        (battery, "--probes swap_token --episodes 2 --vocabulary fresh --exclude structure"),
        (battery, "--probes new_pair --task edits --episodes 2"),
        (sweep, "--sweep length_x --max-len 3 --episodes 2"),
        (score, "--validation data_algebraic --episodes 3 --vocabulary fresh --seed 1"),
        (score, "--validation data_algebraic --task edits --episodes 3"),
    ],
)
def test_the_rows_are_what_the_scoring_command_asks(command, flags):
    rows = exported(flags)
    save(row | {"reply": row["completion"]} for row in rows)
    own = "--models", "answers:answers.jsonl", "--out-dir", "out"
    command.main([*["validation"] * (command is score), *flags.split(), *own])
    result = mlc_lab.Result("out")
    assert {(s.accuracy, s.strict_accuracy) for s in result.summaries} == {(1, 1)}
    for column in ("episode", "condition", "input", "target", "nesting", "determined"):
        assert [row[column] for row in rows] == result.predictions[column].tolist()
    assert all(row["prompt"] == language.prompt(row["support"], row["input"]) for row in rows)


@pytest.mark.parametrize("task", ["colours", "edits"])
def test_training_rows_are_new_and_depend_on_the_seed_and_their_place_alone(task):
    def supports(flags):
        rows = exported(f"{flags} --task {task} --overwrite")
        return list(dict.fromkeys(str(row["support"]) for row in rows))

    first = supports("--train 4")
    assert len(first) == 4
    assert supports("--train 2") == first[:2]
    assert {*first}.isdisjoint(
        supports("--train 4 --seed 1") + supports("--validation --episodes 4")
    )


def test_a_prompt_without_a_mark_is_completed_without_one():
    row, *_ = exported("--validation --episodes 1 --prompt plain")
    assert row["completion"] == row["target"]
    assert row["prompt"].endswith("Reply with that output alone.")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "one of the arguments"),
        ("--train 1 --sweep nrules", "not allowed with"),
        ("--train 1 --episodes 2", "--episodes goes only with"),
        ("--validation --query nquery=2", "--query goes only with"),
        ("--probes swap_spam", "swap_span"),
        ("--sweep length_z", "length_x"),
        ("--validation nowhere", "nowhere"),
        ("--train 1 --prompt nowhere.txt", "no prompt file"),
        ("--train 1 --task edits --vocabulary fresh", "Drop --vocabulary"),
        ("--train 1", "holds something else"),
        ("--train 1 --format lm-eval", "writes a folder"),
    ],
)
def test_a_mistake_is_named_and_no_file_is_lost(flags, said, capsys):
    Path("rows.jsonl").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        exported(flags)
    assert said in capsys.readouterr().err
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("reply", "strict", "lenient"),
    [
        ("<answer>BLUE BLUE</answer>", "BLUE BLUE", "BLUE BLUE"),
        ("lug is BLUE, and fep doubles.\n<answer>\nBLUE BLUE\n</answer>", "BLUE BLUE", "BLUE BLUE"),
        ("<answer>blue, blue</answer>", "blue, blue", "BLUE BLUE"),
        ("BLUE BLUE", None, "BLUE BLUE"),
        ("<answer>BLUE BLUE", None, "BLUE BLUE"),
        ("<think><answer>RED</answer></think><answer>BLUE</answer>", "BLUE", "BLUE"),
        ("<think>So <answer>BLUE BLUE</answer>", None, None),
        ("<answer>RED</answer> or <answer>BLUE</answer>", "BLUE", "BLUE"),
        ('{"answer": ["BLUE", "BLUE"]}', None, "BLUE BLUE"),
        ('{\n  "answer": [\n    "RED",\n    "BLUE",\n    "BLUE"\n  ]\n}', None, "RED BLUE BLUE"),
    ],
)
def test_both_readings(reply, strict, lenient):
    found = (language.read_reply(reply, SUPPORT, "lug fep", strict=s) for s in (True, False))
    assert [None if isinstance(a, NoAnswer) else a for a in found] == [strict, lenient]


def test_the_strict_score_stands_beside_the_lenient_one_in_the_summary_and_the_report():
    rows = exported("--validation --episodes 2")
    for name, marked in {"a": 5, "b": 15, "plain": 0}.items():
        replies = [row["completion" if n < marked else "target"] for n, row in enumerate(rows)]
        save((row | {"reply": reply} for row, reply in zip(rows, replies, strict=True)), name)
    result = mlc_lab.evaluate(["m@0=answers:a", "m@1=answers:b", "answers:plain", "ideal"], limit=2)
    strict = {s.model: s.strict_accuracy for s in result.summaries}
    assert strict == {"m@0": 0.25, "m@1": 0.75, "m": 0.5, "plain": None, "ideal": None}
    assert {s.accuracy for s in result.summaries if s.model != "ideal"} == {1}
    mlc_lab.report([result], "report", queries="all")
    (table,) = Path("report/tables").glob("*strict.csv")
    assert "validation,m,2,20,0.5," in table.read_text()


def test_a_reply_that_is_said_to_be_cut_off_is_read_so():
    rows = exported("--validation --episodes 1")
    save(row | {"reply": row["target"], "cut_off": n < 4} for n, row in enumerate(rows))
    statuses = mlc_lab.evaluate(["answers:answers.jsonl"], limit=1).predictions["status"]
    assert statuses.tolist() == ["cut_off"] * 4 + ["ok"] * 6


def test_samples_of_lm_eval_with_repeats_are_refused():
    save({"doc": row, "resps": [["RED", "BLUE"]]} for row in exported("--validation --episodes 1"))
    with pytest.raises(UserError, match=r"row 1.*one reply"):
        mlc_lab.evaluate(["answers:answers.jsonl"], limit=1)


def test_rewards_take_texts_and_chats_and_pay_nothing_outside_the_mark():
    texts = ["<answer>RED BLUE</answer>", "<answer>RED</answer>", "RED BLUE", "<answer></answer>"]
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    for completions in (texts, chats):
        given = {"completions": completions, "target": ["RED BLUE"] * 4}
        given["prompts"] = ["Write it between <answer> and </answer>."] * 4
        assert language.binary_reward(**given) == [1, 0, 0, 0]
        assert language.composite_reward(**given) == pytest.approx([2, 1 / 3 + 1 / 4, 0, 0])


def test_a_prompt_that_asks_for_no_mark_is_rewarded_with_or_without_one():
    texts = ["<answer>RED</answer>", "RED", "RED or so"]
    assert language.binary_reward(texts, target=["RED"] * 3, prompts=["dax"] * 3) == [1, 1, 0]


def test_rewards_read_the_model_s_last_message_in_any_shape():
    right = "<answer>RED</answer>"
    parts = [{"role": "assistant", "content": [{"type": "text", "text": right}]}]
    tool = [{"role": "assistant", "content": None}, {"role": "tool", "content": right}]
    assert language.binary_reward([parts, tool, []], target=["RED"] * 3) == [1, 0, 0]


@pytest.mark.parametrize(
    ("given", "said"),
    [({"reply": None}, "failed request"), ({"prediction": "<answer>RED</answer>"}, "column reply")],
)
def test_what_is_no_answer_is_not_scored_as_a_wrong_one(given, said):
    save(row | given for row in exported("--validation --episodes 1"))
    with pytest.raises(UserError, match=said):
        mlc_lab.evaluate(["answers:answers.jsonl"], limit=1)
