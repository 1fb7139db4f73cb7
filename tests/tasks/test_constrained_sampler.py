import json
from collections import Counter
from itertools import product
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlc_lab.scripts.generate import main as generate
from scipy import stats

from mlc_lab import UserError
from mlc_lab.core.trees import measure
from mlc_lab.tasks.colours import sampler as pairs
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.grammar.grammars import Grammar, NoParseError, as_frame
from mlc_lab.tasks.colours.inputs import input_sampler
from mlc_lab.tasks.colours.sampler import PairDrawer, Wanted, check_constraints, sample_grammar
from mlc_lab.tasks.datasets import open_split

AMBIGUOUS = Grammar.from_rules(
    [
        *("a -> A", "b -> B", "x1 f x2 -> [x2] [x1]", "x1 g -> [x1] [x1]"),
        *("u1 h u2 -> [u1] [u2] [u1]", "u1 x1 -> [u1] [x1]"),
    ]
)


@pytest.fixture
def aims_at_once(monkeypatch):
    monkeypatch.setattr(pairs, "_PLAIN_DRAWS_BEFORE_AIMING", 0)


def meets(grammar, words, parameters):
    try:
        measures, output = measure(grammar.parse(words)), grammar.interpret(words)
    except NoParseError:
        return False
    return (
        len(words) in parameters.input_lengths
        and len(output) in parameters.output_lengths
        and all(getattr(measures, k) in values for k, values in parameters.measure_ranges.items())
    )


def p_value(one, other):
    counts = Counter(one), Counter(other)
    common = [value for value, n in (counts[0] + counts[1]).items() if n >= 20]
    table = [[c[v] for v in common] + [c.total() - sum(c[v] for v in common) + 1] for c in counts]
    return stats.chi2_contingency(table).pvalue


@pytest.mark.parametrize(
    ("limits", "frame"),
    [
        ({"minlen_input": 5, "maxlen_input": 6}, None),
        ({"min_nesting": 2, "max_nesting": 2, "concat_count": [0, 1]}, None),
        ({"minlen_output": 6, "maxlen_input": 5, "distinct_func_count": [1, 2]}, None),
        ({"minlen_input": 5, "maxlen_input": 7}, ("x1", "f", "x2")),
    ],
)
@pytest.mark.slow
def test_aiming_has_the_distribution_of_plain_rejection(aims_at_once, limits, frame):
    parameters, rng = Parameters(**limits), Random(0)
    wanted = Wanted(parameters, [as_frame(frame or ("x1",))])
    draw = input_sampler(rng, AMBIGUOUS, parameters.input_lengths[-1], wanted.frames)
    known = {}

    def by_rejection():
        found = []
        while len(found) < 3:
            words = draw()
            if words not in known:
                known[words] = meets(AMBIGUOUS, words, parameters)
            found += [words] * (known[words] and words not in found)
        return found

    def form(words):
        return " ".join(words).replace("b", "a")

    drawer = PairDrawer(rng, AMBIGUOUS)
    plain = [by_rejection() for _ in range(1500)]
    aimed = [[pair.input for pair in drawer.take(wanted, 3)] for _ in range(1500)]
    for place in (0, 2):
        assert p_value(*([form(w[place]) for w in sample] for sample in (plain, aimed))) > 0.001
    assert p_value(*([w[0][0] for w in sample] for sample in (plain, aimed))) > 0.001
    # The test has the power to see a sampler that makes all inputs equally likely.
    uniform = rng.choices([words for words, fits in known.items() if fits], k=1500)
    assert p_value([form(w[0]) for w in plain], map(form, uniform)) < 1e-6


def counts(most):
    return st.none() | st.tuples(st.integers(0, most), st.integers(0, 2)).map(
        lambda c: [c[0], sum(c)]
    )


LIMITS = st.fixed_dictionaries(
    {
        "minlen_input": st.integers(1, 5),
        "minlen_output": st.integers(1, 6),
        "maxlen_output": st.integers(6, 14),
    },
    optional={
        "func_count": counts(3),
        "concat_count": counts(3),
        "distinct_func_count": counts(2),
        "distinct_unary_count": counts(2),
        "distinct_binary_count": counts(2),
        "min_nesting": st.integers(0, 3),
        "max_nesting": st.integers(3, 4),
    },
)
ODD_RULES = ["f x1 -> [x1] [x1]", "x1 f x2 -> [x1]", "u1 f u2 x1 -> [x1] C [u1]", "x1 f -> [x1]"]


@settings(max_examples=120)
@given(limits=LIMITS, seed=st.integers(0, 10**6), odd=st.sampled_from([None, None, *ODD_RULES]))
def test_the_sampler_finds_exactly_the_inputs_that_meet_random_constraints(limits, seed, odd):
    parameters = Parameters(nprims=1, nrules=2, maxlen_input=6, **limits)
    grammar = sample_grammar(Random(seed), parameters, DEFAULT_VOCABULARY)
    if odd:
        rules = list(map(str, grammar.rules))
        grammar = Grammar.from_rules([*rules[: 1 + seed % 2], odd, *rules[2 + seed % 2 :]])
    words = [rule.words[0] for rule in grammar.rules if rule.words]
    inputs = (w for length in range(1, 7) for w in product(words, repeat=length))
    expected = {w for w in inputs if meets(grammar, w, parameters)}
    found = PairDrawer(Random(seed), grammar).take(Wanted(parameters), 10**6)
    assert sorted(pair.input for pair in found) == sorted(expected)
    if expected:
        check_constraints(parameters, any_rule_shapes=bool(odd))


@pytest.mark.slow
def test_the_shares_of_grammars_that_can_reach_long_queries():
    rng = Random(0)
    grammars = [sample_grammar(rng, Parameters(), DEFAULT_VOCABULARY) for _ in range(300)]

    def share(**limits):
        return sum(PairDrawer(rng, g).has(Parameters(**limits), 1) for g in grammars) / 300

    assert share(minlen_input=12, maxlen_input=12) == pytest.approx(0.53, abs=0.08)
    assert share(minlen_output=12, maxlen_output=12) == pytest.approx(0.73, abs=0.07)
    assert share(minlen_output=11, maxlen_output=11) == pytest.approx(0.53, abs=0.08)
    assert share(func_count=5) == pytest.approx(0.11, abs=0.05)


@pytest.mark.parametrize(
    ("limits", "conflict"),
    [
        ({"maxlen_input": 2, "func_count": 3}, "maxlen_input 2 and func_count 3"),
        ({"minlen_input": 16, "maxlen_input": 16}, "maxlen_output 8 and minlen_input 16"),
        ({"distinct_func_count": 4}, "nrules 3 and distinct_func_count 4"),
        ({"func_count": 1, "min_nesting": 2}, "func_count 1 and min_nesting 2"),
        ({"n_binary_rules": 0, "distinct_binary_count": 1}, "n_binary_rules 0 and distinct_bin"),
        ({"concat_count": 8}, "maxlen_input 8 and concat_count 8"),
    ],
)
def test_a_conflict_names_just_its_constraints(limits, conflict):
    with pytest.raises(UserError, match=f"No pair can have {conflict}"):
        check_constraints(Parameters(**limits))


@pytest.mark.parametrize("sampler", ["fast", "original"])
def test_generate_takes_counts_and_ranges_and_records_what_it_redrew(sampler):
    flags = {"func_count": "3-4", "n_unary_rules": "1", "min_nesting": "3"}
    arguments = [f"--{name}_grammar_train={value}" for name, value in flags.items()]
    arguments += ["--nsamp_train=50", "--nsamp_val=1", "--seed=1"]
    generate(["--data_dir=d", f"--sampler={sampler}", *arguments])
    for episode in open_split(Path("d"), "train"):
        assert sum(len(rule.variables) == 1 for rule in episode.grammar.operators) == 1
        for pair in episode.support + episode.queries:
            measures = measure(episode.grammar.parse(pair.input))
            assert measures.func_count in (3, 4)
            assert measures.nesting >= 3
    description = json.loads(Path("d/dataset.json").read_text())
    assert description["train"]["share_redrawn"] > 0.05 > description["val"]["share_redrawn"]
