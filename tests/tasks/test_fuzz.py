"""Whatever the text, each of our parsers gives a result or a `UserError`.

For a longer search with new seeds: pytest tests/tasks/test_fuzz.py --hypothesis-profile long
"""

import json
import re
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlc_lab import UserError
from mlc_lab.base.settings import read_json
from mlc_lab.learners.prompts import OutputTokens, Reply, read_answer
from mlc_lab.tasks.colours.conditions import probe_conditions, read_probe_file, read_probes
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.drawing import read_grammar
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.planting import parse_entry
from mlc_lab.tasks.episode_files import (
    format_episode,
    format_line,
    parse_episode,
    read_episode,
    read_lines,
)
from mlc_lab.tasks.pairs import cogs
from mlc_lab.tasks.pairs.pair_files import items_by_line

RULES = "dax -> RED\nx1 fep -> [x1] [x1]\nu1 kiki x1 -> [x1] RED [u1]\nu1 x1 -> [u1] [x1]"
EPISODE = f"*SUPPORT*\nIN: dax OUT: RED\n*QUERY*\nIN: dax fep OUT: RED RED\n*GRAMMAR*\n{RULES}\n"
EPISODE_LINE = format_line("c", parse_episode(EPISODE, id="e", source=""))
FORM = "* cat ( x _ 1 ) ; run . agent ( x _ 2 , x _ 1 ) AND run . xcomp ( x _ 2 , x _ 3 )"
PROBE = {
    "name": "p",
    "entries": [["u1 f1 u2", "[u2] c1"], "p1 -> c2 c2"],
    "options": {"params": {"nprims": 3}, "query": {"templates": ["u1 f1 p1"], "nquery": 5}},
}
ODD = [
    *" \t\n\r\0\x1c\x85\u00a0\u200b\u2028\ufeff\u0301\u017f\u0130\u0663\U000f0000😀",
    *"\"'\\#*,;:.-[]{}()→",
    *("IN:", "OUT:", "->", "*QUERY*", "*GRAMMAR*", "x", "u1", "[x1]", "[u9]", "f2", "input"),
    *("-1", "0", "1e999", "NaN", "9" * 30, "9" * 5000, "0x" + "f" * 5000, "null", "True"),
    *("\\ud83d", "\\u0000", "//", "/*", "[" * 2000, '{"a":' * 500, "[" * 900 + "]" * 900),
    *("<think>", "</think>", "```", "Answer", "RED", "blue", "dax lug", " AND ", "LAMBDA a . "),
]


def saved(text, name="f.txt"):
    Path(name).write_bytes(text.encode())
    return Path(name)


@contextmanager
def reading_back():
    """A refusal is a fair answer to odd text, but not to what we wrote ourselves."""
    try:
        yield
    except UserError as error:
        raise AssertionError(f"What was written is refused: {error}") from error


@contextmanager
def stopping_a_hang(cpu_seconds=30):
    """By the processor's time, so that a busy machine fails nothing."""
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("It did not end."))
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def test_a_pattern_that_backtracks_is_stopped():
    with pytest.raises(pytest.fail.Exception), stopping_a_hang(0.05):
        re.fullmatch("(a+)+b", "a" * 100)


def check_grammar(text):
    grammar = Grammar.from_rules(text.split("\n"))
    with reading_back():
        assert Grammar.from_rules(str(grammar).split("\n")) == grammar
    for words in (("dax", "fep"), ("dax", "kiki", "dax", "dax", "fep")):
        assert grammar.parse(words).output_spans == ((0, len(grammar.interpret(words))),)


def check_episode(text):
    episode = read_episode(path := saved(text))
    with reading_back():
        assert read_grammar(path) == episode.grammar
        assert parse_episode(format_episode(episode), id="f", source="") == episode


def check_episode_lines(text):
    episodes = read_lines(saved(text))
    with reading_back():
        assert read_lines(saved("".join(format_line(*each) for each in episodes))) == episodes


def check_pairs(text):
    items = list(items_by_line(saved(text)).values())
    assert all(item.pair.input and item.pair.output for item in items)
    rows = [{**item.pair._asdict(), "case": item.case} for item in items]
    with reading_back():
        assert (
            list(items_by_line(saved("\n".join(map(json.dumps, rows)), "f.jsonl")).values())
            == items
        )


def check_json(text):
    value = read_json(saved(text))
    with suppress(ValueError):
        assert json.dumps(value) == json.dumps(json.loads(text))
    with reading_back():
        assert json.dumps(read_json(saved(json.dumps(value)))) == json.dumps(value)


def check_probe_file(text):
    probes = read_probes(read_probe_file(saved(text)))
    assert [condition.label for condition in probe_conditions(probes, [*probes])] == [*probes]


def check_entry(text):
    rule = parse_entry(text)
    with reading_back():
        assert parse_entry(str(rule).split("->")) == rule


def check_logical_form(text):
    if tree := cogs.dependency_tree(tuple(text.split())):
        assert cogs.depth_of(tree) <= text.count("(")


def check_reply(text):
    tokens = OutputTokens(DEFAULT_VOCABULARY.colours)
    for is_cut_off in (False, True):
        answer = read_answer(Reply(text, is_cut_off), (), ("dax", "lug"), tokens, cap=10)
        assert len(answer.words) <= 10
        assert answer.words or answer.status != "ok"
        assert tuple(" ".join(answer.words).split()) == answer.words


# What must hold for any text, and a valid text to start from.
PARSERS = {
    "grammar": (check_grammar, RULES),
    "episode": (check_episode, EPISODE),
    "episode_lines": (check_episode_lines, EPISODE_LINE * 2),
    "scan_lines": (check_pairs, "IN: jump OUT: I_JUMP\nIN: run twice OUT: I_RUN I_RUN\n"),
    "cogs_table": (check_pairs, f"The cat ran .\t{FORM}\tin_distribution\ncat\tcat\tprimitive\n"),
    "csv": (check_pairs, 'input,output,case\na b,"A , B",one\nb,B,two\n'),
    "pair_json_lines": (check_pairs, '{"input": "a b", "output": ["A", 1]}\n' * 2),
    "json": (check_json, '{"a": [1, -2.5, true, null],\n "b": {"c": "d # (None)"}}'),
    "probe_file": (check_probe_file, json.dumps(PROBE)),
    "entry": (check_entry, "u1 f1 x1 p1 -> [x1] c1 [u1]"),
    "logical_form": (check_logical_form, FORM),
    "reply": (check_reply, "<think>BLUE?</think>lug gives PINK.\n**Answer:** red,\nBLUE\n"),
}
every_parser = pytest.mark.parametrize(("check", "valid"), PARSERS.values(), ids=PARSERS)
oddities = st.sampled_from(ODD) | st.text(max_size=2)
places = st.integers(0, 200)
edits = st.tuples(
    st.sampled_from([r"[^\n]*\n|.+", r"\w+|\W", r"\w+|\W"]),
    st.sampled_from(["drop", "double", "swap", "insert", "replace"]),
    *(places, places, oddities),
)


def edited(text, edits):
    for unit, edit, here, there, oddity in edits:
        parts = re.findall(unit, text) or [""]
        here, there = here % len(parts), there % len(parts)
        part = parts[here]
        if edit == "swap":
            parts[here], parts[there] = parts[there], part
        else:
            new = {"drop": "", "double": part * 2, "insert": oddity + part, "replace": oddity}
            parts[here] = new[edit]
        text = "".join(parts)
    return text


@every_parser
def test_any_text_gives_a_result_that_reads_back_or_a_clear_error(check, valid):
    mutated = st.lists(edits, min_size=1, max_size=4).map(lambda some: edited(valid, some))

    @settings(max_examples=settings().max_examples // 4)
    @given(st.one_of(mutated, mutated.map(str.strip), st.lists(oddities).map("".join), st.text()))
    def search(text):
        with suppress(UserError):
            check(text)

    check(valid)
    search()


@pytest.mark.slow
@every_parser
def test_a_long_run_of_one_piece_ends(check, valid):
    """A pattern that backtracked over these would take minutes, and not a moment."""
    length = 2000 if check in (check_json, check_probe_file) else 50_000
    pieces = (" ", "[ ", '"', "' ", "\\", ", ", '",', "*", "-", "OUT:", "x9 ", "<|a", "RED\n", "#")
    for piece in pieces:
        for place in (0, len(valid) // 2, len(valid) - 2):
            with suppress(UserError), stopping_a_hang():
                check(valid[:place] + piece * (length // len(piece)) + valid[place:])
