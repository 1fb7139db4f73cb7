import json
from pathlib import Path

import pytest

from mlc_lab import Example, UserError
from mlc_lab.learners.prompts import (
    OutputTokens,
    Reply,
    make_prompt,
    read_answer,
    read_mark,
    read_template,
)

QUERY, TARGET = ("dax", "lug"), ("RED", "BLUE")
SUPPORT = [Example(("dax",), ("RED",)), Example(("wif", "lug"), ("GREEN", "BLUE"))]


def read(text, is_cut_off=False, query=QUERY, tokens=("RED", "GREEN", "BLUE")):
    return read_answer(Reply(text, is_cut_off), SUPPORT, query, OutputTokens(tokens), cap=10)


@pytest.mark.parametrize(
    "text",
    [
        "<answer>RED BLUE</answer>",
        "<answer>BLUE RED</answer> No: <answer>\nRED BLUE\n</answer>. GREEN plays no part.",
        "<answer>red, blue</answer>",
        "\n red blue.",
        "OUT: RED BLUE",
        "**Answer:** RED, BLUE",
        "答え\N{FULLWIDTH COLON}RED、BLUE。",
        "```text\nRED BLUE\n```",
        "$\\boxed{\\text{RED BLUE}}$",
        '["RED", "BLUE"]',
        '{"output": "RED BLUE"}',
        "RED BLUE<|im_end|>",
        "IN: dax lug OUT: RED BLUE",
        "Input: dax lug\nOutput: RED BLUE",
        "dax -> RED\nlug -> BLUE\ndax lug -> RED BLUE",
        "dax means RED, and lug means BLUE.\n\n### Final answer:\n\nRED BLUE\nHope this helps!",
        "RED BLUE\nOnce more: RED BLUE",
        "<think>maybe\nBLUE RED</think>RED BLUE",
        "so <answer>BLUE RED</answer>, or not\n</think>\n\nRED BLUE",
        "[THINK]Answer: BLUE RED? no[/THINK]RED BLUE",
        "<answer>RED BLUE</answer>\n<reasoning>or <answer>RED</answer></reasoning>",
        "<answer>RED</answer> Wait: <Answer>```text\nRED BLUE\n```</Answer>",
        '{"answer": ["red", "blue"]}',
        *("__RED BLUE__", "«RED BLUE»", "「RED BLUE」", "<b>RED BLUE</b>"),
        "\\boxed{\\text{RED}\\ \\text{BLUE}}",
    ],
)
def test_right_replies(text):
    answer = read(text)
    assert answer.is_right(TARGET), answer
    assert answer.reply == text


@pytest.mark.parametrize(
    ("text", "is_cut_off", "status"),
    [
        ("RED BLUE BLUE", False, "ok"),
        ("RED BLUE PINK", False, "ok"),
        ("<answer>RED <unk> BLUE</answer>", False, "ok"),
        ("<answer>* RED BLUE</answer>", False, "ok"),
        ("<|START_THINKING|>RED BLUE<|END_THINKING|>", False, "empty_reply"),
        ("<|begin_of_thought|>\nRED BLUE\n<|end_of_thought|>Hm", False, "no_answer_found"),
        ("<answer>RED BLUE</answer>, zwischen <answer> und </answer>", False, "ambiguous"),
        ("RED\nRED", False, "ambiguous"),
        ("<answer>RED ORANGE BLUE</answer>", False, "ok"),
        ("RED BLUE\n<answer>Cannot be determined</answer>", False, "ok"),
        ("<think>RED BLUE</think>BLUE RED", False, "ok"),
        ("RED BLUE " * 9, True, "capped"),
        ("RED BLUE", True, "cut_off"),
        ("<answer>RED BLUE", True, "cut_off"),
        ("<think>It must be\nRED BLUE\n", True, "cut_off"),
        ("", True, "cut_off"),
        (" \n", False, "empty_reply"),
        ("<think>RED BLUE</think>", False, "empty_reply"),
        ("<|channel|>analysis<|message|>Answer: RED BLUE", False, "empty_reply"),
        ("Option 1: BLUE RED\nOption 2: RED BLUE", False, "ambiguous"),
        ("BLUE RED\nWait.\nRED BLUE", False, "ambiguous"),
        ("I tried RED BLUE.\n<answer></answer>", False, "no_answer_found"),
        ("IN: lug dax OUT: RED BLUE", False, "no_answer_found"),
    ],
)
def test_other_replies_and_their_status(text, is_cut_off, status):
    answer = read(text, is_cut_off)
    assert (answer.is_right(TARGET), answer.status) == (False, status)


@pytest.mark.parametrize(
    "text",
    [
        "The answer is RED BLUE.",
        "The answer is not RED BLUE.",
        "Es ist nicht RED BLUE.",
        "不是RED BLUE",
        "BLUE RED or RED BLUE",
        "BLUE RED / RED BLUE",
        "RED BLUE?",
        "RED BLUE <unk>",
        "RED BLUE ...",
        "RED BLUE ❌",
        "~~RED BLUE~~",
        "<s>RED BLUE</s>",
        "RED BLUE (x3)",
        "Answer: 2 x RED BLUE",
        "Answer: ORANGE RED BLUE",
        "RED BLUE\nOn reflection, RED fits better.",
        "GREEN -> RED BLUE",
    ],
)
def test_a_line_with_anything_else_is_unread(text):
    assert (read(text).words, read(text).status) == ((), "no_answer_found")


CASES = json.loads((Path(__file__).parents[1] / "cases/replies.json").read_text("utf-8"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_reply_is_read_as_a_person_reads_it_or_not_at_all(case):
    query = tuple(case.get("query", "lug fep kiki dax").split())
    answer = read(case["text"], "finish" in case, query)
    kind, _, wanted = case.get("want", "RED BLUE BLUE BLUE").rpartition(":")
    if kind == "status":
        assert answer.status == wanted
    else:
        assert " ".join(answer.words) in (("",) if kind == "not" else ("", wanted)), answer


@pytest.mark.parametrize(
    ("tokens", "text", "wanted"),
    [
        ("1 2", "<answer>17 -3.5</answer>", "17 -3.5"),
        ("the cat is no", "Answer: the cat is no cat.", "the cat is no cat"),
        ("color:#00f; 1", "color:#00f; 1", "color:#00f; 1"),
        ("* cat ( x ) ; , .", "* cat ( x , x ) ; .", "* cat ( x , x ) ; ."),
        ("US us", "<answer>us US Us</answer>", "us US Us"),
    ],
)
def test_outputs_may_be_any_tokens(tokens, text, wanted):
    assert read(text, tokens=tokens.split()).is_right(tuple(wanted.split()))


def test_where_outputs_are_numbers_any_number_is_an_answer():
    assert read("4\nCorrection: 5", tokens=["4"]).status == "ambiguous"


def test_a_mark_that_was_closed_before_the_token_limit_counts():
    assert read("<answer>RED BLUE</answer> since dax", is_cut_off=True).is_right(TARGET)


def test_a_prompt_holds_one_query_after_the_support_in_the_chosen_order(validation):
    episode = validation[0]

    def lines(order, query=QUERY):
        return make_prompt("{support}\n{query}", episode.support, query, order).split("\n")

    assert lines("given") == [*map(str, episode.support), "dax lug"]
    lengths = [len(line.partition("OUT:")[0].split()) for line in lines("sorted")[:-1]]
    assert lengths == sorted(lengths)
    assert lines("given") != lines("shuffled") == [*lines("shuffled", ("a",))[:-1], "dax lug"]
    assert sorted(lines("shuffled")) == sorted(lines("given"))


def test_templates_as_people_save_them_and_bad_ones():
    Path("p.txt").write_bytes(b'\xef\xbb\xbfReply as {"a": 1}\r\n{support}\r\n{query}\r\n')
    assert read_template("p.txt") == 'Reply as {"a": 1}\n{support}\n{query}'
    for text, message in (("{suport} {query}", "Did you mean 'support'"), ("{support}", "lacks")):
        Path("p.txt").write_text(text)
        with pytest.raises(UserError, match=message):
            read_template("p.txt")


def test_the_strict_reading_passes_over_our_request_and_not_over_an_open_mark():
    assert read_mark("Between `<answer>` and `</answer>`: <answer>RED</answer>").words == ("RED",)
    assert read_mark("<answer>RED</answer><answer>BLUE").status == "no_answer_found"


def test_a_result_folder_that_is_named_after_a_prompt_does_not_hide_it():
    Path("plain").mkdir()
    assert "<answer>" not in read_template("plain")
