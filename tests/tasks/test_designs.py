"""The episodes of each built-in probe and cell are what their names say."""

from itertools import combinations, pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from mlc_lab.scripts.eval.battery import PROBES
from mlc_lab.scripts.eval.sweep import SWEEPS

from mlc_lab import UserError
from mlc_lab.core.trees import measure
from mlc_lab.experiments import Drawing, sample_probe, sample_sweep
from mlc_lab.tasks.colours.conditions import DesignOptions, resolve
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.grammar.grammars import Grammar, NoParseError, Rule, shape

FREE = Drawing(exclude="none")
OPERATOR_PROBES = {
    "swap_span": "x1 f1 x2 -> [x2] [x1]",
    "swap_token": "u1 f1 u2 -> [u2] [u1]",
    "repeat_span": "x1 f1 -> [x1] [x1]",
    "sandwich_span": "x1 f1 x2 -> [x1] [x2] [x1]",
    "swap_span_nested": "x1 f1 x2 -> [x2] [x1]",
    "identity": "x1 f1 -> [x1]",
    "keep_left": "x1 f1 x2 -> [x1]",
    "keep_right": "x1 f1 x2 -> [x2]",
    "prefix_repeat": "f1 x1 -> [x1] [x1]",
    "postfix_swap": "u1 u2 f1 -> [u2] [u1]",
    "rotate_three": "u1 f1 u2 u3 -> [u3] [u1] [u2]",
    "append_colour": "x1 f1 -> [x1] c1",
}


def check_basics(episode, nsupport=14):
    inputs = [pair.input for pair in episode.support + episode.queries]
    assert len(set(inputs)) == len(inputs)
    assert len(episode.support) == nsupport
    assert all(episode.grammar.interpret(i) == o for i, o in episode.support + episode.queries)


def misread(grammar, rule):
    """Written from the definition, apart from the product's code."""
    text, others = str(rule), [r for r in grammar.rules if r != rule]
    left, right = text.split("->")
    changed = [
        f"{left}->{right.replace(a, '#').replace(b, a).replace('#', b)}"
        for a, b in combinations(rule.variables, 2)
    ]
    changed += [text.replace(v, "u9") for v in rule.variables if v[0] == "x"]
    for line in changed:
        yield Grammar(tuple(Rule.parse(line) if r == rule else r for r in grammar.rules))
    for colour in DEFAULT_VOCABULARY.colours:
        yield Grammar((Rule.parse(f"{rule.words[0]} -> {colour}"), *others))


def is_telling(grammar, rule, pair):
    def output(other):
        try:
            return other.interpret(pair.input)
        except NoParseError:
            return None

    uses = any(node.rule == rule for node in grammar.parse(pair.input).walk())
    return uses and all(output(other) != pair.output for other in misread(grammar, rule))


def depth_of(node, rule):
    below = (depth_of(child, rule) for child in node.children)
    return 0 if node.rule == rule else 1 + min(below, default=99)


def test_the_built_in_names():
    primitives = ["synonyms", "prim_w2", "prim_w3", *(f"holdout_prim_w{n}" for n in (1, 2, 3))]
    assert [probe["name"] for probe in PROBES] == [
        *OPERATOR_PROBES,
        "two_words",
        "reverse_four",
        *primitives,
    ]
    assert len(SWEEPS) == 17


@pytest.mark.parametrize(("name", "entry"), OPERATOR_PROBES.items())
def test_an_operator_probe_shows_and_asks_its_rule_in_telling_pairs(name, entry):
    depth = int(name == "swap_span_nested")
    for episode in sample_probe(name, 12, drawing=FREE):
        grammar = episode.grammar
        check_basics(episode)
        assert len(grammar.operators) == 3
        assert len(episode.queries) == 10 or name in ("swap_token", "postfix_swap")
        assert all(max(map(len, pair)) <= 8 for pair in episode.support + episode.queries)
        (rule, *_) = [
            rule
            for rule in grammar.operators
            if shape(rule) == entry
            and all(depth_of(grammar.parse(q.input), rule) == depth for q in episode.queries)
            and all(is_telling(grammar, rule, query) for query in episode.queries)
        ]
        assert sum(is_telling(grammar, rule, pair) for pair in episode.support) >= 2
        assert not {*rule.colours} & {c for p in grammar.primitives for c in p.template}
        if depth:
            roots = {
                grammar.parse(p.input).rule
                for p in episode.support
                if depth_of(grammar.parse(p.input), rule) == 1
            }
            assert {grammar.parse(query.input).rule for query in episode.queries} <= roots


@pytest.mark.parametrize("width", [2, 3])
def test_a_wide_primitive_is_shown_only_alone_and_asked_within_longer_inputs(width):
    for episode in sample_probe(f"prim_w{width}", 12, drawing=FREE):
        check_basics(episode)
        (rule,) = [r for r in episode.grammar.primitives if len(set(r.template)) == width]
        colours = [c for primitive in episode.grammar.primitives for c in primitive.template]
        assert len(set(colours)) == len(colours) == 3 + width
        assert [p.input for p in episode.support if rule.words[0] in p.input] == [rule.pattern]
        assert all(rule.words[0] in q.input and len(q.input) > 1 for q in episode.queries)


@pytest.mark.parametrize("width", [1, 2, 3])
def test_held_out_primitive_never_stands_alone_in_support(width):
    for episode in sample_probe(f"holdout_prim_w{width}", 12, drawing=FREE):
        check_basics(episode, nsupport=13)
        (((word,), output),) = episode.queries
        assert len(set(output)) == len(output) == width
        assert sum(word in pair.input for pair in episode.support) >= 2


def test_synonyms_both_stand_alone_and_every_query_holds_one():
    for episode in sample_probe("synonyms", 12, drawing=FREE):
        check_basics(episode)
        ((a, b),) = [
            (a, b)
            for a, b in combinations(episode.grammar.primitives, 2)
            if a.template == b.template
        ]
        assert {a.pattern, b.pattern} <= {pair.input for pair in episode.support}
        assert all({*a.words, *b.words} & {*query.input} for query in episode.queries)


def value_of(sweep, episode, query):
    grammar, measures = episode.grammar, measure(episode.grammar.parse(query.input))
    return {
        "length_x": len(query.input),
        "length_x_free": len(query.input),
        "length_y": len(query.output),
        "nesting": measures.nesting,
        "nesting_deep": measures.nesting,
        "func_count": measures.func_count,
        "concat_count": measures.concat_count,
        "distinct_funcs": measures.distinct_func_count,
        "support_size": len(episode.support),
        "nprims": len(grammar.primitives),
        "nrules": len(grammar.operators),
        "repeat": len(query.output),
    }[sweep]


@pytest.mark.parametrize(
    ("sweep", "values", "longest"),
    [
        ("length_x", range(1, 16), (15, 8)),
        ("length_x_free", range(1, 13), (12, 32)),
        ("length_y", range(1, 13), (8, 12)),
        ("nesting", range(5), (8, 8)),
        ("nesting_deep", range(7), (16, 64)),
        ("func_count", range(6), (8, 8)),
        ("concat_count", range(8), (8, 8)),
        ("distinct_funcs", range(4), (8, 8)),
        ("support_size", range(2, 25), (8, 8)),
        ("nprims", range(2, 7), (8, 8)),
        ("nrules", range(6), (8, 8)),
        ("repeat", range(1, 11), (2, 10)),
    ],
)
def test_each_cell_of_a_sweep_has_its_value(sweep, values, longest):
    cells = sample_sweep(sweep, 4, max_len=15 if sweep == "length_x" else None, drawing=FREE)
    assert list(cells) == list(map(str, values))
    for value, episodes in zip(values, cells.values(), strict=True):
        for episode in episodes:
            check_basics(episode, value if sweep == "support_size" else 14)
            assert {value_of(sweep, episode, query) for query in episode.queries} == {value}
            assert all(len(i) <= longest[0] and len(o) <= longest[1] for i, o in episode.queries)
            too_long = [pair for pair in episode.support if max(map(len, pair)) > 8]
            assert len(too_long) == (2 if sweep == "repeat" and value > 8 else 0)


def test_repeat_shows_two_primitives_and_asks_the_other_two():
    for episodes in sample_sweep("repeat", 3, drawing=FREE).values():
        for episode in episodes:
            operator = episode.queries[0].input[1]
            shown = [pair.input for pair in episode.support if operator in pair.input]
            everyone = {(rule.words[0], operator) for rule in episode.grammar.primitives}
            assert len(shown) == 2
            assert {*shown, *episode.task.queries} == everyone


def test_support_size_keeps_its_queries_and_nests_its_supports():
    for sizes in zip(*sample_sweep("support_size", 3, drawing=FREE).values(), strict=True):
        for smaller, larger in pairwise(sizes):
            assert (smaller.queries, smaller.support) == (larger.queries, larger.support[:-1])


def test_a_sweep_over_queries_keeps_one_population_of_grammars():
    cells = sample_sweep("func_count", 5, drawing=FREE)
    assert len({tuple((e.grammar, e.support) for e in cells[v]) for v in "12345"}) == 1


def test_an_episode_depends_on_its_seed_condition_and_index_alone():
    few, many = (sample_probe("keep_left", n, drawing=FREE) for n in (3, 8))
    assert few == many[:3]
    assert not {e.grammar for e in many} & {
        e.grammar for e in sample_probe("keep_left", 8, seed=1, drawing=FREE)
    }
    short, longer = (sample_sweep("length_x", 3, max_len=n, drawing=FREE) for n in (4, 7))
    assert short["3"] == longer["3"]


def test_the_original_sampler_meets_easy_cells_and_suggests_fast_for_tight_ones():
    original = Drawing(sampler="original", exclude="none")
    for episode in sample_sweep("length_x", 3, max_len=4, drawing=original)["4"]:
        assert [len(query.input) for query in episode.queries] == [4] * 10
    tight = {"cells": [{"value": 11, "query": {"concat_count": 11, "maxlen": 12}}]}
    with pytest.raises(UserError, match="--sampler fast"):
        sample_sweep("tight", definition=tight, drawing=original)


@settings(max_examples=25)
@given(
    left=st.sampled_from(["x1 f1 x2", "u1 f1 x1", "f1 u1 x1", "x1 u1 f1", "u1 f1 x1 f2"]),
    right=st.lists(st.integers(0, 1), min_size=1, max_size=3),
    mode=st.sampled_from(["construct", "filter"]),
    shortest=st.integers(1, 9),
    nsupport=st.integers(4, 20),
)
def test_random_probes_meet_their_constraints_and_are_telling(
    left, right, mode, shortest, nsupport
):
    assume(len(set(right)) == 2)
    variables = [token for token in left.split() if token[0] != "f"]
    entry = f"{left} -> {' '.join(f'[{variables[i]}]' for i in right)}"
    query = {"mode": mode, "minlen_input": shortest, "maxlen": 11, "nquery": 3}
    probe = {
        "name": "p",
        "entries": [entry],
        "options": {"query": query, "support": {"nsupport": nsupport}},
    }
    (episode,) = sample_probe(probe, drawing=FREE)
    check_basics(episode, nsupport)
    assert len(episode.queries) == 3
    for pair in episode.queries:
        rule = episode.grammar.parse(pair.input).rule
        assert shape(rule) == entry
        assert shortest <= len(pair.input) <= 11
        assert is_telling(episode.grammar, rule, pair)


@pytest.mark.parametrize(
    ("entries", "options"),
    [
        ([["p1 f1", "c1 c1"]], {"query": {"min_nquery": 1, "templates": ["x1 p1 f1"]}}),
        ([["u1 f1 u2", "[u2] [u1]"], ["u1 f1", "[u1] [u1]"]], {"query": {"min_nquery": 1}}),
        ([["x1 f1", "[x1] [x1]"], ["p1", "c1 c2"]], {}),
        (
            [["u1 f1 u2", "[u2] [u1]"]],
            {"host_arity": 1, "params": {"n_binary_rules": 0, "nquery": 3}},
        ),
        ([["p1", "c1 c2"]], {"query": {"depth": 2}}),
        ([["u1 u2", "[u2] [u1]"]], {"query": {"nquery": 3}}),
    ],
)
def test_entries_of_any_shape_are_planted(entries, options):
    probe = {"name": "p", "entries": entries, "options": options}
    for episode in sample_probe(probe, 3, drawing=FREE):
        check_basics(episode)
        shapes = set(map(shape, episode.grammar.rules))
        assert {shape(Rule.parse(" -> ".join(entry))) for entry in entries} <= shapes


def test_later_layers_win_and_within_a_layer_the_one_sided_length():
    first = DesignOptions(
        params={"maxlen": 6, "maxlen_input": 4, "nprims": 3}, support={"minlen": 2}
    )
    design = resolve([], [first, DesignOptions(query={"maxlen": 12, "nprims": 5})])
    assert (design.support.input_lengths, design.support.output_lengths) == (
        range(2, 5),
        range(2, 7),
    )
    assert design.query.input_lengths == design.query.output_lengths == range(1, 13)
    assert design.support.nprims == design.query.nprims == 5
    assert (
        resolve([], [DesignOptions(params={"n_unary_rules": 1, "n_binary_rules": 1})]).query.nrules
        == 2
    )
