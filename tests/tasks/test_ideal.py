from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from itertools import permutations, product
from math import prod
from random import Random

import pytest
from mlc_lab.scripts.eval.battery import PROBES

from mlc_lab import Example, NoAnswer, Vocabulary
from mlc_lab.experiments import Drawing, sample_probe, sample_sweep
from mlc_lab.tasks.colours import family as ideal
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.family import Ideal, IdealOpen, determined, training_family
from mlc_lab.tasks.colours.grammar.grammars import (
    ANY_INPUT,
    ANY_PRIMITIVE,
    NoParseError,
    assemble,
    input_expansions,
    lone_words,
    operator_rule,
)
from mlc_lab.tasks.colours.grammar.hypotheses import GrammarFamily, OutOfBudgetError
from mlc_lab.tasks.colours.grammar.induction import Fits
from mlc_lab.tasks.colours.sampler import PairDrawer, Wanted, sample_grammar
from mlc_lab.tasks.datasets import open_split
from mlc_lab.tasks.episode_files import parse_episode
from mlc_lab.tasks.shortcuts import Nearest, WordByWord

SMALL = Vocabulary(tuple("abfg"), tuple("ABC"))
FREE = Drawing(exclude="none")


def accuracy(learner, episodes):
    marks = [
        a == q.output
        for e in episodes
        for a, q in zip(learner.answer(*e.task), e.queries, strict=True)
    ]
    return sum(marks) / len(marks)


@cache
def small_rules(word):
    """Every rule of two or three slots with its chance, by following the prior's own draws."""
    chances = Counter()
    for variables in (["u1"], ["x1"], ["u1", "u2"], ["u1", "x1"], ["x1", "u1"], ["x1", "x2"]):
        two = variables * (3 - len(variables))
        grown = [(two, 0.6), *(([*two, v], 0.4 / len(variables)) for v in variables)]
        for slots, chance in grown:
            orders = list(permutations(slots))
            for order in orders:
                rule = operator_rule(word, variables, order)
                chances[rule] += 0.5 * 0.5 ** len(variables) * chance / len(orders)
    return list(chances.items())


def chance_of_input(grammar, words):
    expansions, primitives = input_expansions(grammar), lone_words(grammar)

    def derive(symbols, rest):
        if len(symbols) > len(rest) or not symbols:
            return float(not symbols and not rest)
        first, later = symbols[0], symbols[1:]
        if first is ANY_INPUT:
            return sum(derive(e + later, rest) for e in expansions) / len(expansions)
        if first is ANY_PRIMITIVE:
            return (rest[0] in primitives) * derive(later, rest[1:]) / len(primitives)
        return derive(later, rest[1:]) if first == rest[0] else 0.0

    return derive((ANY_INPUT,), words)


def output_of(grammar, words):
    try:
        return grammar.interpret(words)
    except NoParseError:
        return None


def brute_force(support):
    """Every grammar of two primitives and two rules that fits, with its weight."""
    for a, b, f, g in permutations(SMALL.words):
        if a > b or any(pair.input[0] in (f, g) for pair in support):
            continue
        for colours in permutations(SMALL.colours, 2):
            if any(
                {*pair.output}
                != {c for w, c in zip((a, b), colours, strict=True) if w in pair.input}
                for pair in support
            ):
                continue
            for (one, p), (other, q) in product(small_rules(f), small_rules(g)):
                grammar = assemble([a, b], colours, [one, other])
                if all(output_of(grammar, pair.input) == pair.output for pair in support):
                    yield grammar, p * q * prod(chance_of_input(grammar, s.input) for s in support)


def test_the_search_equals_brute_force_on_small_grammars():
    parameters, verdicts = Parameters(nprims=2, nrules=2, maxlen_rules=3, maxlen_input=5), Counter()
    for seed in range(24):
        rng = Random(seed)
        pairs = PairDrawer(rng, sample_grammar(rng, parameters, SMALL)).take(Wanted(parameters), 14)
        rng.shuffle(pairs)
        support, queries = pairs[: 2 + seed % 4], pairs[6:]
        grammars, fits = list(brute_force(support)), Fits(support, GrammarFamily(2, 2, 3, 2, 3))
        shown = {colour for pair in support for colour in pair.output}
        for query, _ in queries:
            weights = defaultdict(float)
            for grammar, weight in grammars:
                weights[output_of(grammar, query)] += weight
            weights.pop(None, None)
            total = sum(weights.values())
            expected = {output: w / total for output, w in weights.items() if shown >= {*output}}
            assert fits.chances(query) == pytest.approx(expected)
            assert fits.agree_on(query) == (len(weights) == 1)
            verdicts[len(weights) == 1] += 1
    assert min(verdicts[True], verdicts[False]) > 30


def test_on_the_published_validation_episodes(shared):
    episodes = list(open_split(shared / "algebraic", "val"))
    assert sum(sum(determined(episode)) for episode in episodes) == 1857  # 92.85%
    assert accuracy(Ideal(), episodes) >= 0.97


@pytest.mark.slow
def test_ideal_open_solves_every_probe_and_is_right_wherever_a_query_is_determined(validation):
    groups = [sample_probe(probe["name"], 8, seed=3, drawing=FREE) for probe in PROBES]
    groups += [
        cell
        for name in ("nprims", "repeat")
        for cell in sample_sweep(name, 2, drawing=FREE).values()
    ]
    assert accuracy(IdealOpen(), validation[:50]) >= 0.9
    for episodes in groups:
        assert accuracy(IdealOpen(), episodes) >= 0.8, episodes[0].id
        for episode in (e for e in episodes if not training_family().holds(e.grammar)):
            answers = zip(
                IdealOpen().answer(*episode.task), episode.queries, determined(episode), strict=True
            )
            assert all(
                answer == query.output for answer, query, is_settled in answers if is_settled
            )


def test_the_ideal_learner_is_indifferent_to_names_and_order_even_on_ties(validation):
    rng, ties = Random(0), 0
    for episode in validation[:60]:
        episode = replace(episode, support=episode.support[:6])
        words, colours = (
            dict(zip(t, rng.sample(t, len(t)), strict=True))
            for t in (DEFAULT_VOCABULARY.words, DEFAULT_VOCABULARY.colours)
        )
        renamed = episode.rename(words, colours)
        answers = Ideal().answer(*episode.task)
        mapped = [a if isinstance(a, NoAnswer) else tuple(map(colours.get, a)) for a in answers]
        assert Ideal().answer(renamed.support[::-1], renamed.task.queries) == mapped
        fits = Fits(episode.support, training_family())
        for query in episode.task.queries:
            best = sorted(fits.chances(query).values())[-2:]
            ties += len(best) == 2 and best[0] == pytest.approx(best[1])
    assert ties > 10


def episode_of(support, query, rules):
    text = (
        f"*SUPPORT*\nIN: dax OUT: RED\nIN: lug OUT: BLUE\n{support}\n*QUERY*\n{query}\n*GRAMMAR*\n"
    )
    return parse_episode(
        text + (rules and f"dax -> RED\nlug -> BLUE\n{rules}\nu x -> [u] [x]"), id="e", source=""
    )


@pytest.mark.parametrize(
    ("support", "rules", "verdict"),
    [
        ("IN: dax fep dax OUT: RED RED", "u1 fep u2 -> [u2] [u1]", False),
        (
            "IN: lug fep dax OUT: RED BLUE\nIN: lug fep lug OUT: BLUE BLUE\n"
            "IN: dax fep dax OUT: RED RED",
            "u1 fep u2 -> [u2] [u1]",
            True,
        ),
        ("IN: lug fep dax OUT: RED RED", "u1 fep u2 -> [u2] [u1]", None),
        ("IN: lug fep dax OUT: RED BLUE", "", None),
    ],
)
def test_what_a_support_determines(support, rules, verdict):
    assert determined(episode_of(support, "IN: dax fep lug OUT: BLUE RED", rules)) == [verdict]


def test_the_family_grows_to_hold_a_users_own_rule():
    probe = {"name": "p", "entries": [["f1 x1 f2 u1", "[u1] c1 c2 [x1]"]]}
    verdicts = [v for episode in sample_probe(probe, 4, drawing=FREE) for v in determined(episode)]
    assert verdicts.count(True) > 20


def test_a_search_out_of_budget_says_unknown(validation, monkeypatch):
    episode = validation[0]
    starved = Fits(episode.support, training_family(), budget=30)
    assert {starved.agree_on(query) for query in episode.task.queries} == {None}
    with pytest.raises(OutOfBudgetError):
        starved.most_probable(episode.queries[0].input)
    monkeypatch.setattr(ideal, "fitting_grammars", lambda *_: starved)
    assert set(Ideal().answer(*episode.task)) == {NoAnswer("unknown")}


def test_the_shortcuts():
    support = [
        Example(tuple(i), tuple(o))
        for i, o in [("af", "AA"), ("ab", "AB"), ("bfc", "CBB"), ("cd", "CD")]
    ]
    assert WordByWord().answer(support, [tuple("bfaz")]) == [tuple("BA")]
    assert Nearest().answer(support, [tuple("ad"), tuple("bfd")]) == [tuple("AA"), tuple("CBB")]
    assert Nearest().answer([], [("a",)]) == [NoAnswer("no_support")]
