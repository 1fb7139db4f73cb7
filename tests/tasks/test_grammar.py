import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlc_lab import UserError
from mlc_lab.core.trees import Measures, measure
from mlc_lab.tasks.colours.grammar.grammars import Grammar, NoParseError, Rule, TooLongError

CONCATENATION = "u1 x1 -> [u1] [x1]"
DOUBLE, SWAP = "x1 fep -> [x1] [x1]", "u1 kiki x1 -> [x1] [u1]"


def grammar(*rules):
    return Grammar.from_rules(["dax -> RED", "lug -> BLUE", *rules, CONCATENATION])


def interpret(grammar, text):
    return " ".join(grammar.interpret(tuple(text.split())))


def test_agrees_with_the_published_interpreter(shared):
    records = map(json.loads, (shared / "interpreter_cases.jsonl").read_text().splitlines())
    cases = [(Grammar.from_rules(r["grammar"]), case) for r in records for case in r["cases"]]
    assert len(cases) == 1500
    assert [interpret(g, case["input"]) for g, case in cases] == [c["output"] for _, c in cases]


@pytest.mark.parametrize(
    ("rules", "words", "colours"),
    [
        ((DOUBLE, SWAP), "dax kiki lug fep", "BLUE RED BLUE RED"),
        ((SWAP, DOUBLE), "dax kiki lug fep", "BLUE BLUE RED"),
        (("x1 f x2 -> [x2] [x1] [x1]",), "dax f lug f dax", "RED BLUE RED RED BLUE RED RED"),
        (("x f u -> [u] [x]",), "dax dax f lug", "BLUE RED RED"),
        (("x1 f x2 -> [x2]",), "dax f lug", "BLUE"),
        (("f x1 -> [x1] PINK",), "f dax lug", "RED BLUE PINK"),
        (("u1 f u2 u3 -> [u3] [u1] [u2]",), "dax f dax lug", "BLUE RED RED"),
        ((), "dax lug " * 13, ("RED BLUE " * 13).strip()),
        ((DOUBLE,), "dax fep fep fep fep fep", " ".join(["RED"] * 32)),
    ],
)
def test_interpretation(rules, words, colours):
    assert interpret(grammar(*rules), words) == colours


def test_a_span_that_no_rule_matches_is_an_error_and_never_echoed():
    with pytest.raises(NoParseError, match="'fep'"):
        interpret(grammar("u1 fep -> [u1] [u1]"), "dax fep lug fep fep")


def test_a_dropped_argument_must_still_parse():
    with pytest.raises(NoParseError, match="'zup'"):
        interpret(grammar("x1 f x2 -> [x2]"), "zup f lug")


def test_an_exploding_output_is_refused():
    with pytest.raises(TooLongError, match="4096"):
        interpret(grammar("x1 fep ->" + " [x1]" * 8), "dax" + " fep" * 12)


def test_the_longest_input_parses_and_one_more_token_is_refused():
    assert measure(grammar().parse(("dax",) * 256)).concat_count == 255
    with pytest.raises(TooLongError, match="256"):
        grammar().parse(("dax",) * 257)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("dax RED", "one arrow"),
        ("dax -> RED -> BLUE", "one arrow"),
        ("dax ->", "both sides"),
        ("u1 f u1 -> [u1]", "repeats a variable"),
        ("x1 -> [x1] [x1]", "for ever"),
        ("u1 f -> [u2]", "no variable"),
        ("u1 f -> [u1", "no variable"),
        ("u1 f -> u1 u1", r"write \[u1\]"),
    ],
)
def test_a_malformed_rule_is_named(text, cause):
    with pytest.raises(UserError, match=cause):
        Rule.parse(text)


def test_rules_as_people_type_them():
    assert Rule.parse(" x1\tfep→[x1][ x1 ] ") == Rule.parse(DOUBLE)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("dax", Measures(0, 0, 0, 0, 0, 0)),
        ("dax lug dax", Measures(0, 2, 0, 0, 0, 0)),
        ("dax fep fep", Measures(2, 0, 1, 1, 0, 2)),
        ("dax kiki lug lug fep", Measures(2, 1, 2, 1, 1, 2)),
    ],
)
def test_measures_count_a_copied_argument_once(words, expected):
    assert measure(grammar(DOUBLE, SWAP).parse(tuple(words.split()))) == expected


def test_order_matters_to_structure_but_not_to_the_exact_key():
    one, other = grammar(DOUBLE, SWAP), grammar(SWAP, DOUBLE)
    assert one.exact_key() == other.exact_key()
    assert one.structure_key() != other.structure_key()
    assert one.structure_key(ordered=False) == other.structure_key(ordered=False)


def test_structure_keeps_track_of_a_word_that_rules_share():
    shared_word = grammar("u1 f -> [u1] [u1]", "u1 f u2 -> [u2]")
    assert shared_word.structure_key(ordered=False) != grammar(
        "u1 f -> [u1] [u1]", "u1 g u2 -> [u2]"
    ).structure_key(ordered=False)


@st.composite
def rules(draw):
    tokens = draw(st.lists(st.sampled_from("uxxfg"), min_size=2, max_size=5))
    pattern = [f"{token}{i}" if token in "ux" else token for i, token in enumerate(tokens)]
    slots = [f"[{token}]" for token in pattern if token[0] in "ux"]
    template = draw(st.lists(st.sampled_from([*slots, "Z"]), min_size=1, max_size=3))
    return Rule(tuple(pattern), tuple(template))


# `f` is a primitive as well as an operator, so that most random inputs parse.
LAST_RULES = Grammar.from_rules(["a -> A", "b -> B B", "f -> F", "g -> G", CONCATENATION]).rules
grammars = st.lists(rules(), max_size=4).map(lambda first: Grammar((*first, *LAST_RULES)))
inputs = st.text("abfg", min_size=1, max_size=7).map(tuple)


def by_regular_expression(grammar, text):
    """A second interpreter, in which a greedy regular expression does the matching."""
    for rule in grammar.rules:
        groups = {"u": "(?P<{}>.)", "x": "(?P<{}>.+)"}
        pattern = "".join(groups.get(token[0], "{}").format(token) for token in rule.pattern)
        if match := re.fullmatch(pattern, text):
            parts = {f"[{v}]": by_regular_expression(grammar, match[v]) for v in rule.variables}
            return "".join(parts.get(token, token) for token in rule.template)
    raise AssertionError("LAST_RULES parse everything")


@given(grammars, inputs)
def test_agrees_with_a_regular_expression_interpreter(grammar, words):
    assert "".join(grammar.interpret(words)) == by_regular_expression(grammar, "".join(words))


@given(rules(), st.text("afg", min_size=1, max_size=10))
def test_the_leftmost_x_takes_the_longest_span(rule, text):
    pattern = "".join({"u": "(.)", "x": "(.+)"}.get(t[0], t) for t in rule.pattern)
    match = re.fullmatch(pattern, text)
    assert rule.match(tuple(text)) == (match and list(match.regs[1:]))


@given(grammars, inputs)
def test_each_node_knows_where_its_input_and_output_stand(grammar, words):
    output, tree = grammar.interpret(words), grammar.parse(words)
    assert tree.output_spans == ((0, len(output)),)
    for node in tree.walk():
        own = grammar.interpret(words[slice(*node.input_span)])
        assert all(output[start:end] == own for start, end in node.output_spans)
        for index, child in enumerate(node.children):
            copies = node.rule.slots.count(index) * len(node.output_spans)
            assert len(set(child.output_spans)) == copies


@given(grammars, inputs, st.permutations("abfg"), st.permutations("ABFGZ"))
def test_renaming_commutes_with_interpreting(grammar, words, new_words, new_colours):
    word_map = dict(zip("abfg", new_words, strict=True))
    colour_map = dict(zip("ABFGZ", new_colours, strict=True))
    renamed = grammar.rename(word_map, colour_map)
    expected = tuple(colour_map[colour] for colour in grammar.interpret(words))
    assert renamed.interpret(tuple(word_map[word] for word in words)) == expected
    assert renamed.structure_key() == grammar.structure_key()
    backwards = Grammar(renamed.rules[::-1])
    assert backwards.structure_key(ordered=False) == grammar.structure_key(ordered=False)
