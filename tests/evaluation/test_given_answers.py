"""A failed request is never a wrong answer, and a misread file never gives a bare 0%."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from mlc_lab.scripts import export
from mlc_lab.scripts.eval.score import main as score

import mlc_lab
from mlc_lab import Episode, UserError

CASES = Path(__file__).parents[1] / "cases"
EPISODES = [
    Episode.from_pairs({"a b": f"b a {n}"}, [(words, words[::-1])], f"length {n}", id=f"{i:03}")
    for n in (2, 4)
    for i in range(2)
    for words in [[f"w{i}", *"abc"][:n]]
]
ANSWERS = [
    {"condition": "length 2", "episode": "000", "input": "w0 a", "prediction": "a w0"},
    {"condition": "length 2", "episode": "001", "input": "w1 a", "prediction": ""},
    {"condition": "length 4", "episode": "000", "input": "w0 a b c", "prediction": "c b a w0"},
    {"condition": "length 4", "episode": "001", "input": "w1 a b c", "prediction": "c b a w1"},
]
PAIRS = CASES / "replies_to_pairs/test.tsv"
INPUTS = ["pour twice", "stir then pour twice", "stir then pour"]
OUTPUTS = ["POUR POUR", "STIR POUR POUR", "STIR POUR"]


def lines(rows, name="given.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def scored(answers, episodes=PAIRS, **options):
    return mlc_lab.evaluate([f"m=answers:{answers}"], episodes, **options)


def with_first(**cells):
    """Right predictions for `PAIRS`, but that the first row has these cells."""
    rows = [{"input": i, "prediction": o} for i, o in zip(INPUTS, OUTPUTS, strict=True)]
    return lines([{"input": INPUTS[0], **cells}, *rows[1:]])


def under(above):
    return lambda table: Path("given").write_text(above + table.to_csv(index=False, sep=";"))


@pytest.mark.parametrize(
    "save",
    [
        lambda table: table.to_csv("given", index=False),
        lambda table: table.to_csv("given", sep="\t", lineterminator="\r\n"),
        lambda table: table.astype({"episode": int})[::-1].to_csv(
            "given", sep=";", encoding="utf-8-sig"
        ),
        lambda table: table.rename(columns=str.title).to_json(
            "given", orient="records", lines=True
        ),
        lambda table: table[["input", "prediction"]][::-1].to_csv("given", index=False),
        lambda table: Path("given").write_text("\n".join(table.prediction) + "\n"),
        lambda table: table[["prediction"]].to_csv("given.csv", index=False),
        lambda table: table.assign(notes="Let me see.\n### Prediction\nDone.").to_csv("given"),
        lambda table: ("### Answer:\n" + table.prediction + "\n\nDone").to_csv(
            "given", header=["reply"], index=False
        ),
        lambda table: table.to_parquet("given.parquet"),
        lambda table: (
            table.set_index("input").prediction[::-1].to_csv("given", index_label="prompt")
        ),
        *map(under, ["# my run\n", "My run, of Monday\n\n", "sep=;\n", '# a 5" disk\n']),
    ],
)
def test_answers_from_a_file_are_scored_however_it_was_saved(save):
    save(pd.DataFrame(ANSWERS))
    result = scored(*Path().glob("given*"), EPISODES)
    assert [*result.predictions.correct] == [True, False, True, True]
    assert [*result.summary.unread.fillna(0)] == [0.5, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ANSWERS[:3], "lacks answers to 1 of the 4 queries, such as 'w1 a b c' in the episode 001"),
        ([*ANSWERS, ANSWERS[0] | {"prediction": "a"}], "rows 2 and 6 both answer 'w0 a'"),
        ([{"id": n, "prediction": "a"} for n in (1, 0, 2, 3)], "not in the order of its ids"),
        ([{"reply": "Message(content='a', reasoning='b')"}] * 4, "a chat message, saved as text"),
        ([{"prediction": "a"}] * 3, "3 answers for 4 queries"),
        ([{"input": "a", "guess": "a"}], "under a header with prediction or reply"),
    ],
)
def test_missing_and_repeated_answers_are_named(rows, message):
    pd.DataFrame(rows).to_csv("given.csv", index=False)
    with pytest.raises(UserError, match=re.escape(message)):
        scored("given.csv", EPISODES, out_dir="out")
    assert not Path("out").exists()


def test_rows_that_fit_two_episodes_are_refused():
    twins = [Episode.from_pairs({"a": o}, {"a a": f"{o} {o}"}, id=o) for o in "XY"]
    with pytest.raises(UserError, match="Add the columns episode and condition"):
        scored(lines([{"input": "a a", "prediction": "X X"}]), twins)


def test_a_changed_file_is_never_scored_stale():
    assert (
        scored(with_first(reply="**Answer:** pour, pour"), out_dir="out").summary.accuracy[0] == 1
    )
    with pytest.raises(UserError, match="other weights, code or settings"):
        scored(with_first(prediction=OUTPUTS[0], status="capped"), out_dir="out")
    assert [*scored("given.jsonl").predictions.correct] == [False, True, True]


@pytest.mark.parametrize(
    ("folder", "test", "answers", "right"),
    [
        ("replies_to_pairs", "test.tsv", "replies.jsonl", [True] * 3),
        ("reply_is_a_message_object", "e1.txt", "replies.jsonl", [True] * 4),
        ("lm_eval_log_with_filters", "e1.txt", "samples.jsonl", [True] * 4),
        ("predictions_without_episode_ids", "run.tsv", "run.tsv", [False, True, True]),
    ],
)
def test_files_from_other_tools_get_their_right_score(folder, test, answers, right):
    result = scored(CASES / folder / answers, CASES / folder / test)
    assert [*result.predictions.correct] == right


@pytest.mark.parametrize(
    ("folder", "test", "answers", "message"),
    [
        ("failed_rows_in_replies", "e1.txt", "replies.csv", "row 3: .*'error'.*no wrong answer"),
        ("predictions_with_decoder_marks", "test.tsv", "answers.tsv", "<pad> POUR POUR</s>"),
    ],
)
def test_files_from_other_tools_that_would_be_misread_are_refused(folder, test, answers, message):
    with pytest.raises(UserError, match=message):
        scored(CASES / folder / answers, CASES / folder / test)


@pytest.mark.parametrize(
    "cells",
    [
        {"prediction": None},
        {"prediction": float("nan")},
        {"prediction": "nan"},
        {"reply": None},
        {"reply": {"content": None}},
        {"prediction": "#N/A"},
        {"reply": "", "status": "error"},
        {"reply": "", "error": "429"},
    ],
    ids=str,
)
def test_a_failed_request_is_refused(cells):
    with pytest.raises(UserError, match=r"row 1: .*failed request"):
        scored(with_first(**cells))


@pytest.mark.parametrize(
    "cells",
    [
        {"prediction": None, "reply": "<answer>POUR POUR</answer>"},
        {"prediction": "POUR POUR", "status": "OK"},
        {"prediction": ["POUR", "POUR"]},
        {"prediction": "POUR POUR", "status": 200.0, "error": "NA"},
        {"reply": {"content": [{"type": "reasoning", "text": "STIR"}, {"text": "POUR POUR"}]}},
        {"reply": {"content": "POUR POUR", "reasoning_content": "<answer>STIR</answer>"}},
    ],
    ids=str,
)
def test_a_request_that_succeeded_is_read(cells):
    assert scored(with_first(**cells)).predictions.correct.all()


@pytest.mark.parametrize(
    "change",
    [
        str.lower,
        lambda text: str(text.split()),
        lambda text: text.replace(" ", ""),
        "{} <EOS>".format,
    ],
)
def test_predictions_in_another_form_get_a_message_that_shows_it(change):
    pd.DataFrame({"input": INPUTS, "prediction": map(change, OUTPUTS)}).to_csv("given.csv")
    with pytest.raises(UserError, match=r"row 2 has .* for 'POUR POUR'.*differ .* only in"):
        scored("given.csv")


def test_rows_of_another_seed_are_refused(refusal):
    export.main(["--validation", "--episodes=2", "--task=edits", "--seed=1", "--out=rows.jsonl"])
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    flags = ["validation", "--episodes=2", "--task=edits", "--models=answers:given.jsonl"]
    lines(row | {"reply": row["completion"]} for row in rows)
    assert "--seed" in refusal(score, *flags, "--out-dir=out")
    (own, *_) = mlc_lab.sample()
    row = {"input": own.queries[0].input, "prediction": "RED"}
    for held in ({"target": "RED " * 9}, {"support": [["dax", "RED"]]}):
        with pytest.raises(UserError, match="target or support is not that of"):
            scored(lines([row | held]), [Episode(own.support, own.queries[:1])])


@pytest.mark.parametrize(("reply", "verdict"), [("", "unclear"), ("<answer>B</answer>", "fails")])
def test_unread_replies_are_counted_and_never_make_a_failure(reply, verdict, capsys):
    Path("test.tsv").write_text("".join(f"w{n} x\tA\n" for n in range(50)))
    rows = [{"doc": {"input": f"w{n} x"}, "resps": [[reply if n % 2 else "A"]]} for n in range(50)]
    score(
        ["validation", "--validation=test.tsv", f"--models=m=answers:{lines(rows)}", "--out-dir=r"]
    )
    (summary,) = mlc_lab.Result("r").summaries
    assert (summary.accuracy, summary.unread) == (0.5, 0 if reply else 0.5)
    assert "unread" in capsys.readouterr().out
    page = mlc_lab.report(["r"], "report").page.read_text()
    assert [*pd.read_csv("report/tables/verdicts.csv").query("model == 'm'").verdict] == [verdict]
    assert ("unread replies could add 50 points" in page) == (not reply)


TWINS = [Episode.from_pairs({"a": o}, {"a a": f"{o} {o}"}, c, id="1") for c, o in ("0X", "1Y")]


def test_rows_go_by_their_conditions_though_their_inputs_are_in_order():
    rows = [
        {"condition": int(c), "input": "a a", "prediction": f"{o} {o}"} for c, o in ("1Y", "0X")
    ]
    pd.DataFrame(rows).to_parquet("given.parquet")
    for name in (lines(rows), "given.parquet"):
        assert scored(name, TWINS).predictions.correct.all()


@pytest.mark.parametrize(
    "rows",
    [
        [{"condition": "1", "prediction": "Y Y"}, {"condition": "0", "prediction": "X X"}],
        [{"input": "b b", "prediction": "Y Y"}, {"prediction": "X X"}],
    ],
)
def test_a_row_that_goes_by_its_place_must_not_name_another_query(rows):
    with pytest.raises(UserError, match="row 1 stands in the place of 'a a'"):
        scored(lines(rows), TWINS)


@pytest.mark.parametrize(
    ("reply", "status"), [(OUTPUTS[0], "cut_off"), (OUTPUTS[0], "capped"), ("", "no_answer")]
)
def test_a_status_holds_for_a_reply_as_for_a_prediction(reply, status):
    first = scored(with_first(reply=reply, status=status)).predictions.iloc[0]
    assert (first.correct, first.status) == (False, status)


def test_two_columns_of_predictions_are_refused():
    with pytest.raises(UserError, match="row 1: It has two columns for prediction"):
        scored(with_first(prediction=OUTPUTS[0], Predictions="STIR"))


def test_a_compressed_table_needs_a_header_too():
    pd.DataFrame([INPUTS, OUTPUTS]).T.to_csv("given.csv.gz", header=False, index=False)
    with pytest.raises(UserError, match="under a header with prediction or reply"):
        scored("given.csv.gz")


def test_a_seed_that_never_writes_the_mark_counts_in_the_strict_score():
    forms = ["<answer>{}</answer>", "<answer>{}</answer>", "{}"]
    models = {
        f"m@{seed}": "answers:"
        + lines(({"reply": form.format(o)} for o in OUTPUTS), f"{seed}.jsonl")
        for seed, form in enumerate(forms)
    }
    summary = mlc_lab.evaluate(models, PAIRS).summary
    assert [*summary.strict_accuracy] == pytest.approx([1, 1, 0, 2 / 3])


def test_a_path_may_hold_an_equals_sign():
    Path("lr=0.1").mkdir()
    answers = lines(({"prediction": output} for output in OUTPUTS), "lr=0.1/given.jsonl")
    Path("lr=0.1/mine.py").write_text("class Mine:\n def answer(self, _, queries): return queries")
    models = [f"answers:{answers}", "lr=0.1/mine.py:Mine", "m=nearest"]
    assert [*mlc_lab.evaluate(models, PAIRS).summary.model] == ["given", "Mine", "m"]
