from itertools import permutations
from random import Random

import pytest

import mlc_lab
from mlc_lab.core.episodes import make_example
from mlc_lab.tasks.edits import FUNCTIONS, Edits, parse


def output(text, meanings):
    steps = parse(tuple(text.split()), meanings)
    return steps and " ".join(steps[0].output)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("copy A B C", "A B C"),
        ("reverse A B C D", "D C B A"),
        ("shift A B C", "B C A"),
        ("echo A B", "A B B"),
        ("swap_ends A B C D", "D B C A"),
        ("swap_ends A", "A"),
        ("repeat A B", "A B A B"),
        ("append A , B C", "A B C"),
        ("prepend A , B C", "B C A"),
        ("keep_first A , B C", "A"),
        ("keep_second A , B C", "B C"),
        ("append prepend A , B , echo C", "B A C C"),
        ("append A B", None),
        ("copy A , B", None),
        ("append A ,", None),
        ("copy", None),
    ],
)
def test_the_functions_are_those_of_pcfg_set(text, expected):
    assert output(text, {name: name for name in FUNCTIONS}) == expected


def test_determinacy_agrees_with_trying_every_meaning():
    seen = set()
    for seed in range(60):
        episode = Edits().sample(Random(seed), functions=2, length=4)
        names = [note.partition(":")[0] for note in episode.notes]
        every = [dict(zip(names, own, strict=True)) for own in permutations(FUNCTIONS, 2)]
        shown = [tuple(map(" ".join, pair)) for pair in episode.support]
        fits = [m for m in every if all(output(text, m) == out for text, out in shown)]
        for query in episode.queries:
            outputs = {output(" ".join(query.input), meanings) for meanings in fits}
            assert " ".join(query.output) in outputs
            assert Edits().determined(episode, query) == (len(outputs) == 1)
            seen.add(len(outputs) == 1)
    assert seen == {True, False}


@pytest.mark.parametrize(
    ("sweep", "column"), [("nesting", "nesting"), ("length", "longest_string")]
)
def test_a_sweep_varies_what_it_says_and_the_ideal_learner_is_exact(sweep, column):
    episodes = mlc_lab.sample(3, task="edits", sweep=sweep)
    table = mlc_lab.evaluate(["ideal"], episodes, task="edits").predictions
    assert [f"{sweep} {value}" for value in table[column]] == [*table.condition]
    assert table[table.determined].correct.all()
    assert len({episode.support for episode in episodes}) == 3


def test_a_new_pair_never_met_in_the_support():
    for episode in mlc_lab.sample(20, task="edits", probe="new_pair"):
        for query in episode.queries:
            names = set(filter(str.islower, query.input))
            assert len(names) == 2
            assert not any(names <= {*pair.input} for pair in episode.support)


def test_errors_are_named_by_the_change_that_gives_them():
    episode = mlc_lab.Episode.from_pairs([], [("dax A B C", "C B A")], notes=["dax: reverse"])
    kinds = [
        Edits().error_type(episode, make_example("dax A B C", "C B A"), tuple(answer))
        for answer in ("ABC", "BCA", "CCC")
    ]
    assert kinds == ["rule_ignored", "wrong_function", None]
