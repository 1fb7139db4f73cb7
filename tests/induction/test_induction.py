import os
import pickle
import subprocess
import sys
from functools import cache
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_languages import ARITHMETIC, CLAUSES, COMMANDS, RELATIVES, accuracy, draw, words

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Example, examples_of, make_example
from mlc_lab.induction import held_out_fit, induce, learning
from mlc_lab.tasks.pairs import scan

LANGUAGES = {"commands": COMMANDS, "sums": ARITHMETIC, "clauses": CLAUSES, "relatives": RELATIVES}
SHORT, LONG = range(1, 11), range(11, 17)


@cache
def learned(name):
    return induce(draw(LANGUAGES[name], 300, SHORT))


def answer(grammar, text):
    output = grammar.answer(tuple(text.split()))
    return output and " ".join(output)


# What it learns


@pytest.mark.parametrize("name", LANGUAGES)
def test_short_pairs_teach_it_longer_ones(name):
    assert accuracy(learned(name), draw(LANGUAGES[name], 50, LONG)) >= 0.95
    assert not learned(name).out_of_budget


@st.composite
def operator_languages(draw_from):
    """Operators that bind ever more loosely, each of which copies and reorders at will."""
    language, below = {"L0": words("a", draw_from(st.integers(4, 8)))}, "L0"
    for level in range(1, draw_from(st.integers(2, 4)) + 1):
        name = f"L{level}"
        shapes = [f"{below} op", f"op {below}", f"{below} op {below}", f"{below} op {name}"]
        read = draw_from(st.sampled_from(shapes)).replace("op", f"op{level}")
        arguments = ["1", "2"][: len(read.split()) - 1]
        extra = draw_from(st.lists(st.sampled_from([*arguments, f"MARK{level}"]), max_size=2))
        written = " ".join(draw_from(st.permutations(arguments + extra)))
        language[name], below = [(below, "1"), (read, written)], name
    return language | {"S": [(below, "1"), (f"{below} and {below}", "1 2")]}


@settings(max_examples=12)
@given(operator_languages())
def test_it_recovers_a_drawn_language(language):
    pairs = draw(language, 300, range(1, 9))
    Random(0).shuffle(pairs)
    asked = [pair for pair in pairs[: len(pairs) // 5] if pair.input[1:]]
    assert accuracy(induce([pair for pair in pairs if pair not in asked]), asked) >= 0.95


def test_a_phrase_may_stand_where_training_never_had_it():
    assert answer(learned("clauses"), "n1 near the n2 i3") == "I3 < who = N1 < place = DEF N2 > >"


def test_a_gap_may_stand_where_training_never_had_it():
    assert answer(learned("relatives"), "n0 v0 n1 which n2 d1 n3 for") == (
        "V0 < who = N0 ; what = N1 < about = D1 < who = N2 ; what = N3 ; whom = N1 > > >"
    )
    assert "[1] >\n" in learned("relatives").text()


def test_a_word_seen_only_alone_is_used_like_the_others():
    grammar = induce([*draw(COMMANDS, 200, SHORT), make_example("dax", "DAX")])
    assert answer(grammar, "a0 after dax thrice") == "DAX DAX DAX A0"
    rng = Random(0)
    assert any("dax" in grammar.sample(rng).input[1:] for _ in range(50))


def test_a_word_seen_in_only_one_slot_may_fill_another():
    pairs = [p for p in draw(COMMANDS, 900, SHORT) if "a3" not in p.input]
    pairs += [
        make_example(f"a3 thrice then {' '.join(x)}", f"A3 A3 A3 {' '.join(y)}")
        for x, y in pairs[:30]
    ]
    assert answer(induce(pairs), "a0 mirror a3") == "A0 A3 A3 A0"


def test_a_support_of_fourteen_pairs_is_mostly_enough(validation):
    scores = [accuracy(induce(own.support), own.queries) for own in validation[:50]]
    assert sum(scores) / len(scores) >= 0.85


def test_a_word_may_write_several_tokens():
    pairs = {"dax": "R R", "lug": "B", "wif": "G", "lug fep": "B B B", "wif fep": "G G G"}
    assert answer(induce(examples_of(pairs)), "dax fep") == "R R R R R R"


def test_it_does_not_guess():
    grammar = learned("commands")
    for text in ("", "zzz", "a0 zzz", "then a0", "a0 a1"):
        assert answer(grammar, text) is None
        assert grammar.parse(tuple(text.split())) is None
    assert grammar.tree(make_example("a0 thrice", "A0 A0")) is None
    assert grammar.tree(make_example("a0", "ZZZ")) is None


# What it cannot depend on


@pytest.mark.parametrize("name", ["commands", "clauses"])
def test_renaming_every_word_and_token_changes_nothing(name):
    pairs, rng = draw(LANGUAGES[name], 300, SHORT), Random(0)
    names = []
    for side in zip(*pairs, strict=True):
        old = sorted({symbol for sequence in side for symbol in sequence})
        # Digits, and the same ones on both sides, to catch any confusion with arguments.
        names.append(dict(zip(old, map(str, rng.sample(range(99), len(old))), strict=True)))
    grammar, renamed = learned(name), induce([pair.rename(*names) for pair in pairs])
    assert (renamed.counts == grammar.counts).all()
    for pair in draw(LANGUAGES[name], 20, LONG):
        given_answer = Example(pair.input, grammar.answer(pair.input)).rename(*names)
        assert renamed.answer(given_answer.input) == given_answer.output


def test_another_process_with_other_hashes_learns_the_same_grammar():
    script = (
        "import pickle, sys; from mlc_lab.induction import induce; "
        "sys.stdout.buffer.write(pickle.dumps(induce(pickle.load(sys.stdin.buffer))))"
    )
    pairs, grammar = draw(CLAUSES, 300, SHORT), learned("clauses")
    run = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(pairs),
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        check=True,
    )
    other = pickle.loads(run.stdout)
    assert other.text() == grammar.text()
    assert other.sample(Random(0)) == grammar.sample(Random(0))


def test_repeating_pairs_changes_nothing():
    pairs = draw(COMMANDS, 300, SHORT)
    assert induce(pairs + pairs[:1] * 100).text() == learned("commands").text()


# Trees, text and samples


def test_a_tree_places_each_copy_of_each_node():
    tree = learned("commands").parse(("a1", "after", "a0", "thrice"))
    assert [(node.rule, node.input_span, node.output_spans) for node in tree.walk()] == [
        ("1 after 2 -> 2 1", (0, 4), ((0, 4),)),
        ("a1 -> A1", (0, 1), ((3, 4),)),
        ("1 thrice -> 1 1 1", (2, 4), ((0, 3),)),
        ("a0 -> A0", (2, 3), ((0, 1), (1, 2), (2, 3))),
    ]


@pytest.mark.parametrize("name", LANGUAGES)
def test_each_word_of_a_tree_stands_where_its_spans_say(name):
    for words_read, _ in draw(LANGUAGES[name], 20, LONG):
        pair = Example(words_read, learned(name).answer(words_read))
        for tree in learned(name).tree(pair), learned(name).parse(pair.input):
            assert tree.input_span == (0, len(pair.input))
            assert tree.output_spans == ((0, len(pair.output)),)
            for leaf in (node for node in tree.walk() if not node.children and node.rule != "gap"):
                read = " ".join(pair.input[slice(*leaf.input_span)])
                written = {" ".join(pair.output[start:end]) for start, end in leaf.output_spans}
                assert {f"{read} -> {own}" for own in written} == {leaf.rule}


def test_a_tree_derives_the_given_output_even_if_another_is_likelier():
    pair = make_example("a0 then a1 thrice", "A0 A1 A0 A1 A0 A1")
    assert learned("commands").answer(pair.input) != pair.output
    assert learned("commands").tree(pair).rule == "1 thrice -> 1 1 1"


def test_labels_tell_digits_from_arguments():
    grammar = induce(examples_of({"a": "1", "b": "->", "a 2": "1 1", "b 2": "-> ->"}))
    assert [node.rule for node in grammar.parse(("b", "2")).walk()] == ["1 '2' -> 1 1", "b -> '->'"]


def test_the_text_gives_each_rule_its_count_and_an_example():
    text = induce(examples_of({"a": "A", "b": "B", "a x": "A A", "b x x": "B B B B"})).text()
    assert "     3.0  1 x -> 1 1\n          IN: a x OUT: A A\n" in text


def test_samples_are_true_pairs_that_reach_beyond_training():
    train, _ = scan.length()
    grammar, rng = induce(Random(0).sample(train, 600)), Random(0)
    samples = {grammar.sample(rng) for _ in range(2000)}
    assert samples <= scan.pairs()
    assert max(len(pair.output) for pair in samples) == 48


# Pairs that no grammar fits


def shuffled_outputs(rng):
    inputs, outputs = zip(*draw(COMMANDS, 100, range(1, 7)), strict=True)
    return list(map(Example, inputs, rng.sample(outputs, len(outputs))))


def sorted_tokens(rng):
    lines = [tuple(rng.sample("abcdefghijklmnop", 7)) for _ in range(100)]
    return [Example(line, tuple(sorted(line))) for line in lines]


def long_lines(rng):
    def line(length):
        return tuple(map(str, rng.choices(range(50), k=length)))

    return [Example(line(256), line(1000)) for _ in range(8)]


@pytest.mark.parametrize("make", [shuffled_outputs, sorted_tokens, long_lines])
def test_without_a_grammar_it_stops_and_scores_low(make, monkeypatch):
    monkeypatch.setattr(learning, "STEPS", 50_000)
    pairs = make(Random(0))
    grammar = induce(pairs)
    assert grammar.out_of_budget
    assert "ran out of budget" in grammar.text()
    assert held_out_fit(pairs).accuracy <= 0.2


def test_held_out_pairs_are_unseen_and_spare_the_rare_words():
    rare = [make_example(f"r{n} thrice", f"R{n} R{n} R{n}") for n in range(50)]
    assert held_out_fit(draw(COMMANDS, 200, SHORT) + rare).accuracy == 1
    assert held_out_fit(examples_of({"a": "A", "b": "B"}) * 10).accuracy == 0


def test_too_few_pairs_are_refused():
    with pytest.raises(UserError, match="Give a pair or more"):
        induce([])
    with pytest.raises(UserError, match="two distinct inputs"):
        held_out_fit(examples_of({"a": "A"}))
    assert answer(induce(examples_of({"a b": "A"})), "a b") == "A"
