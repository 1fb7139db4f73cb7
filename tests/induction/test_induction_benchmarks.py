"""Scores on dev items, so that a change to the learner is never tuned on a test set."""

from random import Random

import pytest
from made_up_languages import accuracy

from mlc_lab.core.episodes import make_example
from mlc_lab.induction import induce
from mlc_lab.tasks.pairs.fixed_splits import load_fixed_split

pytestmark = pytest.mark.slow


def read(path):
    return [make_example(*line.split("\t")[:2]) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", ["add_jump", "length", "around_right", "mcd1", "mcd2", "mcd3"])
def test_it_solves_scan(name, shared):
    split = load_fixed_split(name, shared).cutting_dev(0.2)
    assert accuracy(induce(split.train), split.dev) == 1


def test_scan_with_every_word_and_token_renamed_is_solved_too(shared):
    split, rng = load_fixed_split("around_right", shared).cutting_dev(0.2), Random(0)
    sides = split.vocabulary.words, split.vocabulary.colours
    names = [dict(zip(own, map(str, rng.sample(range(99), 99)), strict=False)) for own in sides]
    renamed = split.converted(lambda pair: pair.rename(*names))
    assert accuracy(induce(renamed.train), renamed.dev) == 1


def test_it_learns_the_clauses_of_slog_from_a_sample(shared):
    grammar = induce(Random(0).sample(read(shared / "slog" / "train.tsv"), 1500))
    asked = [pair for pair in read(shared / "slog" / "dev.tsv") if grammar.words.knows(pair.input)]
    assert accuracy(grammar, asked[:200]) >= 0.9


def test_on_natural_language_it_is_mostly_right_where_it_answers(shared):
    grammar = induce(read(shared / "geoquery" / "template_train.tsv")[:200])
    asked = read(shared / "geoquery" / "template_dev.tsv")
    answered = [pair for pair in asked if grammar.answer(pair.input)]
    assert accuracy(grammar, asked) >= 0.3
    assert accuracy(grammar, answered) >= 0.75
