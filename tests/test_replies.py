from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlc_lab import UserError
from mlc_lab.data.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.learners.language.prompts import make_prompt, read_template
from mlc_lab.learners.language.replies import Reply, read_answer

QUERY, TARGET = ("dax", "lug"), ("RED", "BLUE")


def read(text, is_cut_off=False):
    return read_answer(Reply(text, is_cut_off), QUERY, DEFAULT_VOCABULARY.colours, cap=10)


@pytest.mark.parametrize(
    "text",
    [
        "\n red blue.",
        "OUT: RED BLUE",
        "**Answer:** RED, BLUE",
        "```\nRED BLUE\n```",
        "```text\nRED BLUE\n```",
        "<think>maybe BLUE RED</think>RED BLUE",
        "so BLUE RED, or not\n</think>\n\nRED BLUE",
        "RED BLUE\nIN: lug OUT: GREEN",
        "RED BLUE IN: lug OUT: GREEN",
        "RED BLUE\r\n\r\nIN: lug\r\nOUT: GREEN",
        "IN: dax lug OUT: RED BLUE",
        "IN: dax OUT: RED\nIN: dax lug OUT: RED BLUE\nIN: lug OUT: BLUE",
        "Input: dax lug\nOutput: RED BLUE",
        "dax means RED.\nlug means BLUE.\nSo the answer is `RED BLUE`.",
        "First guess:\nBLUE RED\nBut order is kept.\n\n### Final answer:\n\nRED BLUE",
        "Words are joined in order, which gives\n\nRED BLUE",
        "RED BLUE\n\nExplanation:\ndax -> RED\nlug -> BLUE",
        "Answer: RED BLUE\nFor dax alone, the output is RED.",
        "dax -> RED\nlug -> BLUE\ndax lug -> RED BLUE",
        "$\\boxed{\\text{RED BLUE}}$",
        '["RED", "BLUE"]',
        "RED\nBLUE",
        'The output for the input "dax lug" is "RED BLUE".',
        'The output for "dax lug" is:\n\nRED BLUE\n\nThe output for "lug" is BLUE.',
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
        ("RED ORANGE BLUE", False, "ok"),
        ("red orange blue", False, "ok"),
        ("RED BLUE or BLUE RED", False, "ok"),
        ("<think>RED BLUE</think>BLUE RED", False, "ok"),
        ("BLUE\nIN: dax OUT: RED BLUE", False, "ok"),
        ("RED BLUE\nNo, wait. Final answer: BLUE RED", False, "ok"),
        ("RED BLUE " * 9, True, "capped"),
        ("RED BLUE", True, "cut_off"),
        ("<think>It must be\nRED BLUE\n", True, "cut_off"),
        ("Let me try.\nRED BLUE\nBut on the other", True, "cut_off"),
        ("", True, "cut_off"),
        ("", False, "empty_reply"),
        (" \n", False, "empty_reply"),
        ("<think>RED BLUE</think>", False, "empty_reply"),
        ("I cannot tell whether it is RED or not.", False, "no_answer_found"),
        ("IN: lug dax OUT: RED BLUE", False, "no_answer_found"),
    ],
)
def test_wrong_replies_and_their_status(text, is_cut_off, status):
    answer = read(text, is_cut_off)
    assert (answer.is_right(TARGET), answer.status) == (False, status)


def test_an_answer_that_was_finished_before_the_token_limit_counts():
    assert read("RED BLUE\nIN: lug OUT: GRE", is_cut_off=True).is_right(TARGET)


def test_tokens_with_punctuation_of_their_own_are_kept_whole():
    colours = ("color:#0000ff;", "1")
    assert read_answer(Reply("OUT: color:#0000ff; 1."), QUERY, colours, 10).words == colours


PIECES = [
    "RED",
    "blue",
    "IN:",
    "OUT:",
    "dax lug",
    "\n",
    " ",
    "<think>",
    "</think>",
    "```",
    "->",
    "Answer",
    ":",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join), st.booleans())
def test_any_reply_gives_an_answer_within_the_cap(text, is_cut_off):
    answer = read(text, is_cut_off)
    assert len(answer.words) <= 10
    assert answer.words or answer.status != "ok"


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
