import json
from pathlib import Path

import pytest

from mlc_lab import UserError
from mlc_lab.learners.language.prompts import make_prompt, read_template
from mlc_lab.learners.language.replies import Reply, read_answer, read_mark
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY

QUERY, TARGET = ("dax", "lug"), ("RED", "BLUE")


def read(text, is_cut_off=False):
    return read_answer(
        Reply(text, is_cut_off), QUERY, DEFAULT_VOCABULARY.words, DEFAULT_VOCABULARY.colours, cap=10
    )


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
        "BLUE RED\nWait, that is wrong. The correct output is RED BLUE.",
        "First try: Answer: BLUE RED\nNo.\nAnswer: RED BLUE because order is kept.",
        "Step 1: dax. Output: RED\nStep 2: lug adds BLUE.\n\nThe final output is:\n\nRED BLUE",
        "Let us figure it out:\ndax -> RED\nlug adds BLUE\n\nRED BLUE",
        "From the examples:\n- dax OUT: RED\n- wif OUT: GREEN\n\nSo the output is RED BLUE",
        "Based on the rules:\n\n**RED BLUE**\n\nwhere\n- dax → RED\n- wif → GREEN",
        'Answer: RED BLUE\n\nExplanation:\nInput "dax" has output: RED',
        ' RED BLUE\n\nWhat is the output for the input "wif"? Reply with that output alone.\n\n'
        "Answer: GREEN",
        "Let us break down the input:\n- dax is RED\n- lug adds\n\n**Final Output:** RED BLUE",
        'Let us parse the input:\n"dax lug"\n\nOutput: RED BLUE',
        'Given the input: "dax lug", the output is RED BLUE',
        "Input: dax lug → RED BLUE",
        "The final answer is $\\boxed{\\textbf{RED BLUE}}$. I hope it is correct.",
        "Answer: RED BLUE. Hope this helps!",
        "RED BLUE (dax is RED, lug adds BLUE)",
        "So dax lug = RED BLUE",
        "<answer>RED BLUE</answer>",
        "RED BLUE<|im_end|>",
        '{"output": "RED BLUE"}',
        "Therefore, RED BLUE",
        "Sure! RED BLUE ✅",
        "A: RED BLUE",
        "| Phrase | Output |\n|---|---|\n| lug | BLUE |\n| dax lug | RED BLUE |",
        "Since lug comes second, the output is RED BLUE.",
        '{"reasoning": "dax is RED, lug comes after it", "answer": "RED BLUE", "p": 0.9}',
        "Assuming that dax comes before lug, the output is RED BLUE.",
        "Probably RED BLUE, though I cannot be certain.",
        "**OUTPUT**\nRED BLUE",
        "## ANALYSIS\nNothing odd here\n\nRED BLUE",
        "OK.\nRED BLUE",
        "<thinking>\nAnswer: BLUE RED\nno\n</thinking>\nRED BLUE",
        "[THINK]Answer: BLUE RED? no[/THINK]RED BLUE",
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
        ("<think>RED BLUE</think>BLUE RED", False, "ok"),
        ("BLUE\nIN: dax OUT: RED BLUE", False, "ok"),
        ("RED BLUE\nNo, wait. Final answer: BLUE RED", False, "ok"),
        ("RED BLUE " * 9, True, "capped"),
        ("RED BLUE", True, "cut_off"),
        ("<think>It must be\nRED BLUE\n", True, "cut_off"),
        ("Let me try.\nRED BLUE\nBut on the other", True, "cut_off"),
        ("", True, "cut_off"),
        ("RED BLUE\n\nWait, that is wrong, let me", True, "cut_off"),
        ("RED\nBLUE\nGRE", True, "cut_off"),
        ("RED\nBLUE\nORANGE", False, "ok"),
        ("ORANGE, RED, BLUE", False, "ok"),
        ("red blue orange", False, "ok"),
        ("RED BLUE\nWait, that is wrong. The correct output is BLUE RED.", False, "ok"),
        ("dax -> RED\nI cannot tell what lug does.", False, "no_answer_found"),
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


@pytest.mark.parametrize(
    "text",
    [
        "RED BLUE or BLUE RED",
        "BLUE RED or RED BLUE",
        "The answer is RED BLUE, or possibly RED RED BLUE.",
        "Either RED or RED BLUE.",
        "BLUE RED / RED BLUE",
        "Answer: RED BLUE\n\nAlternatively, it could be BLUE RED.",
        "<answer>BLUE RED</answer> or <answer>RED BLUE</answer>",
        "RED BLUE\n\nSo the output is:\n\nRED",
        "Draft answer: RED BLUE\n\nRevised: BLUE RED",
        "Some would say the answer is RED BLUE, but I disagree. I get BLUE RED.",
        "dax lug -> RED BLUE, which collapses to RED.",
        "Option 1: BLUE RED\nOption 2: RED BLUE",
        "Output: RED BLUE\nOutput: BLUE RED",
        "Answer: RED BLUE\nNo, that cannot be.",
        "Answer: RED BLUE\nThat isn't right.",
        "I first wrote RED BLUE. That was a mistake.",
        "One might expect RED BLUE, but the order changes.",
        "RED BLUE (x3)",
        "Answer: 2 x RED BLUE",
        "The output is two copies of RED BLUE.",
    ],
)
def test_an_answer_among_others_or_taken_back_is_ambiguous(text):
    assert (read(text).words, read(text).status) == ((), "ambiguous")


@pytest.mark.parametrize(
    "text",
    [
        "The answer is not RED BLUE.",
        "It isn't RED BLUE.",
        "The output can never be RED BLUE",
        "The answer is BLUE RED, not RED BLUE.",
        "The answer is BLUE RED (not RED BLUE).",
        "BLUE RED rather than RED BLUE",
        "Wrong answer: RED BLUE",
        "The answer is not:\nRED BLUE",
        "Could the output be RED BLUE?",
        "If the order were kept, the output would be RED BLUE.",
        "RED BLUE is wrong.",
        "A common mistake is to answer RED BLUE.",
        "RED BLUE is not the answer.",
        "RED BLUE ❌",
        "~~RED BLUE~~ BLUE RED",
        "RED BLUE repeated twice",
        "Answer: ORANGE RED BLUE",
        "Answer: orange red blue",
        "Answer: BLUE RED\nThe inner part gives RED BLUE.",
        "<|channel|>analysis<|message|>Answer: RED BLUE",
        "<seed:think>Answer: RED BLUE",
    ],
)
def test_what_is_denied_or_only_thought_is_never_right(text):
    assert not read(text).is_right(TARGET)


CASES = json.loads((Path(__file__).parents[1] / "cases/replies.json").read_text("utf-8"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_varied_replies_are_read_as_a_person_reads_them(case):
    query = tuple(case.get("query", "lug fep kiki dax").split())
    reply = Reply(case["text"], is_cut_off="finish" in case)
    answer = read_answer(reply, query, DEFAULT_VOCABULARY.words, DEFAULT_VOCABULARY.colours, 10)
    kind, _, wanted = case.get("want", "RED BLUE BLUE BLUE").rpartition(":")
    if kind == "status":
        assert answer.status == wanted
    else:
        assert answer.is_right(tuple(wanted.split())) == (kind != "not"), answer


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Answer: dog ran", "dog ran"),
        ("The answer is the cat ran.", "the cat ran"),
        ("no cat or dog is wrong", "no cat or dog is wrong"),
    ],
)
def test_outputs_may_be_english_words(text, wanted):
    outputs = ("the", "cat", "ran", "no", "or", "is", "wrong")
    assert read_answer(Reply(text), QUERY, (), outputs, 10).is_right(tuple(wanted.split()))


def test_an_answer_that_was_finished_before_the_token_limit_counts():
    assert read("RED BLUE\nIN: lug OUT: GRE", is_cut_off=True).is_right(TARGET)


def test_tokens_with_punctuation_of_their_own_are_kept_whole():
    colours = ("color:#0000ff;", "1")
    assert read_answer(Reply("OUT: color:#0000ff; 1."), QUERY, (), colours, 10).words == colours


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


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (
            "It gives RED BLUE. Since fep doesn't swap we get:\n<answer>BLUE RED</answer>",
            "BLUE RED",
        ),
        ("Since fep does not add a colour, the output is RED BLUE", "RED BLUE"),
        ("One possibility is RED BLUE.\n<answer>Cannot be determined</answer>", ""),
        ("I tried RED BLUE.\n<answer></answer>", ""),
        ("<answer>RED BLUE</answer>\nEdit: should be RED.", ""),
        ("The naive answer is RED BLUE. I'll go with RED.", ""),
        ("First we get RED BLUE. Then we still need to apply fep to it.", ""),
        ("Swapping gives RED BLUE. Putting lug before dax gives BLUE RED.", ""),
        ("RED BLUE\n\nHere dax stands for the first colour.", "RED BLUE"),
    ],
)
def test_working_is_not_taken_for_the_answer(text, wanted):
    assert " ".join(read(text).words) == wanted


def test_the_strict_reading_passes_over_our_request_and_not_over_an_open_mark():
    assert read_mark("Between `<answer>` and `</answer>`: <answer>RED</answer>").words == ("RED",)
    assert read_mark("<answer>RED</answer><answer>BLUE").status == "ambiguous"
