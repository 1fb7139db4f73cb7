import json
from random import Random

import pytest
from test_mixtures import opened

from mlc_lab import UserError
from mlc_lab.evaluation.identity import mark
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.grammar.grammars import is_usual
from mlc_lab.tasks.colours.sampler import sample_grammar
from mlc_lab.tasks.colours.wide_prior import Shape, WidePrior
from mlc_lab.tasks.mixtures import distribution_of, read_mixture

HELD_OUT = [
    "keep_right",
    "prefix_repeat",
    "postfix_swap",
    "rotate_three",
    "append_colour",
    "prim_w3",
]


@pytest.fixture(scope="module")
def shipped(root):
    (item,) = json.loads((root / "configs/dataset_config_wide.json").read_text())["mixture"]
    return item


def shapes_drawn(prior, grammars):
    rng, vocabulary = Random(0), DEFAULT_VOCABULARY
    usual = sample_grammar(rng, Parameters(), vocabulary)
    drawn = (prior.widen(usual, vocabulary.colours, rng) for _ in range(grammars))
    return {Shape.of(rule) for grammar in drawn for rule in grammar.rules if not is_usual(rule)}


def test_a_held_out_shape_is_never_drawn_though_it_would_be(shipped):
    probes = read_mixture([{"weight": 1, "probe": name} for name in HELD_OUT[:5]])
    held_out = {Shape.of(item.design.planting.entries[0]) for item in probes}
    assert held_out <= shapes_drawn(WidePrior(rule_share=1), 3000)
    assert held_out.isdisjoint(shapes_drawn(WidePrior(**shipped["prior"], rule_share=1), 3000))


def test_a_narrower_prior_draws_some_of_a_broader_ones_shapes():
    none, few, more = (
        shapes_drawn(WidePrior(shapes=count, primitive_share=0), 1000) for count in (0, 3, 9)
    )
    assert (len(none), len(few), len(more)) == (0, 3, 9)
    assert few < more


def test_its_episodes_follow_their_grammars_within_eight_tokens(shipped):
    mixture = opened(shipped)
    episodes = [mixture.at(0, position)[1] for position in range(30)]
    assert all(e.grammar.gives(e.support + e.queries) for e in episodes)
    assert max(len(side) for e in episodes for pair in e.support + e.queries for side in pair) == 8
    assert sum(not all(map(is_usual, e.grammar.rules)) for e in episodes) > 20


@pytest.mark.parametrize(
    ("probe", "expected"),
    [
        *((name, "no") for name in HELD_OUT),
        *((name, "in_range") for name in ("identity", "keep_left", "prim_w2", "swap_span")),
    ],
)
def test_trained_on_tells_held_out_shapes_from_the_others(shipped, probe, expected):
    test = {"weight": 1, "probe": probe}
    (item,), episode = read_mixture([test]), opened(test).at(0, 0)[1]
    seen = distribution_of(read_mixture([shipped]))
    assert mark(seen, item.design.record(), [episode]) == expected


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"prior": {"hold_out": "x1 f1 -> [x1]"}}, "a list of entries"),
        ({"prior": {"hold_out": ["x1 f1 -> [x2]"]}}, "x2"),
        ({"prior": {"breadth": 3}}, "breadth"),
        ({"prior": {}, "probe": "identity"}, "one of"),
    ],
)
def test_a_bad_prior_is_refused(item, message):
    with pytest.raises(UserError, match=message):
        read_mixture([{"weight": 1, **item}])
