"""Learners with one known flaw are each caught by the test and the error type meant for it."""

import gzip
import lzma
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from mlc_lab.scripts.eval.score import main as score

from mlc_lab import UserError, experiments
from mlc_lab.core.learner import Answer
from mlc_lab.core.trees import constituent_score
from mlc_lab.evaluation.intervals import difference_test
from mlc_lab.evaluation.scoring import parse_predictions
from mlc_lab.evaluation.summaries import Marks, compare, difference, leads_of, summarise
from mlc_lab.evaluation.tables import format_csv
from mlc_lab.experiments import DryRun, LanguageOptions
from mlc_lab.tasks.colours.errors import error_type
from mlc_lab.tasks.colours.family import Ideal
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.people import People, few_shot_episode
from mlc_lab.tasks.datasets import open_split


class Flawed(Ideal):
    def answer(self, support, queries):
        answers = zip(queries, super().answer(support, queries), strict=True)
        return [self.spoil(support, q, a) if isinstance(a, tuple) else a for q, a in answers]


class TiedToAColour(Flawed):
    def spoil(self, support, query, answer):
        return tuple("PINK" if colour == "PURPLE" else colour for colour in answer)


class TiedToOrder(Ideal):
    def answer(self, support, queries):
        return super().answer(support[:5], queries)


class TiedToShortInputs(Flawed):
    def spoil(self, support, query, answer):
        return answer[: len(answer) // 2] if len(query) > 4 else answer


class SwapsArguments(Flawed):
    def spoil(self, support, query, answer):
        lone = {word for pair in support for word in pair.input[:1]}
        is_binary = len(query) == 3 and query[1] not in lone and query[2] in lone
        return Ideal().answer(support, [query[::-1]])[0] if is_binary else answer


def commonest_error(result, model):
    kinds = Counter(
        r["error_type"] for r in result.table() if r["model"] == model and r["determined"] == "1"
    )
    del kinds[""], kinds["no_answer"]
    ((kind, count),) = kinds.most_common(1)
    return kind, count / kinds.total()


@pytest.mark.slow
def test_consistency_catches_a_tie_to_a_colour_and_a_tie_to_order():
    models = {
        "ideal": "ideal_open",
        "colour": TiedToAColour(),
        "order": TiedToOrder(),
        "short": TiedToShortInputs(),
    }
    result = experiments.consistency(models, "out", limit=15, variants=2)
    same = {(s.model, s.condition): s.consistency for s in result.summaries}
    for change in ("rename", "reorder", "substitute", "remove", "resample"):
        assert same["ideal", change] == 1
    assert min(same["ideal", "localism"], same["ideal", "synonym"]) > 0.95
    assert max(same["colour", "rename"], same["colour", "substitute"]) < 0.85
    assert same["colour", "reorder"] == same["order", "rename"] == same["short", "rename"] == 1
    assert max(same["order", "reorder"], same["order", "resample"]) < 0.85
    assert same["short", "localism"] < 0.9
    assert commonest_error(result, "colour") == ("wrong_primitive", 1)
    assert {s.episodes for s in result.summaries if s.condition in ("original", "rename")} == {15}
    by_name = {(s.model, s.condition): s for s in result.summaries}
    assert by_name["colour", "rename"].always_right < by_name["colour", "original"].accuracy - 0.1
    for change, episodes in result.episodes().items():
        assert all(e.grammar.interpret(i) == o for e in episodes for i, o in e.support + e.queries)
        sizes = {"remove": 13, "synonym": 15}
        assert {len(episode.support) for episode in episodes} == {sizes.get(change, 14)}


def test_the_length_sweep_catches_a_tie_to_short_inputs(drawing):
    result = experiments.sweep(
        [TiedToShortInputs()], "out", name="length_x", max_len=6, episodes=6, drawing=drawing
    )
    assert [s.determined_accuracy for s in result.summaries] == [1, 1, 1, 1, 0, 0]
    kind, share = commonest_error(result, "TiedToShortInputs")
    assert (kind, share > 0.7) == ("stopped_early", True)


def test_the_battery_catches_swapped_arguments(drawing):
    result = experiments.battery(
        [SwapsArguments()],
        "out",
        probes=["swap_token", "holdout_prim_w1"],
        episodes=8,
        drawing=drawing,
    )
    assert result.summaries[0].accuracy < 0.1
    assert result.summaries[1].accuracy == 1
    assert commonest_error(result, "SwapsArguments") == ("swapped_arguments", 1)


GRAMMAR = Grammar.from_rules(
    [
        "a -> A",
        "b -> B",
        "c -> C",
        "x1 k x2 -> [x2] [x1]",
        "u1 t -> [u1] [u1] [u1]",
        "u1 x1 -> [u1] [x1]",
    ]
)


@pytest.mark.parametrize(
    ("words", "answer", "kind"),
    [
        ("abkc", "ABC", "swapped_arguments"),
        ("akbkc", "ABC", "swapped_arguments"),
        ("atkb", "BCCC", "wrong_primitive"),
        ("atka", "CCCC", "wrong_primitive"),
        ("atkb", "BA", "rule_ignored"),
        ("atkb", "BAAAAA", "wrong_repeat_count"),
        ("atkbt", "BBAA", "wrong_repeat_count"),
        ("abkc", "ACB", "wrong_scope"),
        ("abt", "ABABAB", "wrong_scope"),
        ("abkc", "CA", "stopped_early"),
        ("abkc", "", "stopped_early"),
        ("abkc", "CABCC", "ran_on"),
        ("abkc", "BBBB", "other"),
    ],
)
def test_error_types(words, answer, kind):
    words = tuple(words)
    tree, target = GRAMMAR.parse(words), GRAMMAR.interpret(words)
    assert error_type(Answer(tuple(answer)), target, words, GRAMMAR, tree) == kind


def test_constituents_count_where_they_stand_in_the_right_place():
    tree = GRAMMAR.parse(tuple("atkb"))
    scores = [
        constituent_score(tuple(a), tuple("BAAA"), tree) for a in ("BAAA", "BAAAA", "BAA", "AAAB")
    ]
    assert scores == [1, 0.75, 0.25, 0]


def test_episodes_without_a_grammar_get_every_score_that_needs_none():
    Path("val").mkdir()
    for name in "ab":
        Path(f"val/{name}.txt").write_text(
            "*SUPPORT*\nIN: p OUT: 1\nIN: q OUT: 2\n*QUERY*\nIN: p z OUT: 1 1"
        )
    (row, _) = experiments.validation(["word_by_word"], "out", data="val").table()
    assert (row["error_type"], row["edit_similarity"], row["words_seen"]) == (
        "stopped_early",
        "0.5",
        "0",
    )
    assert row["determined"] == row["constituent_score"] == ""
    result = experiments.consistency(["word_by_word"], "changed", data="val")
    # No renaming applies, since the support does not explain `z`.
    assert [(s.condition, s.consistency) for s in result.summaries[1:]] == [("reorder", 1)]


def test_a_shuffled_support_misleads_the_ideal_learner_and_is_never_mixed_with_the_true_one():
    result = experiments.validation(["ideal"], "out", limit=20, shuffle_support=True)
    assert result.summaries[0].accuracy < 0.05
    assert result.summaries[0].determined_queries > 170
    with pytest.raises(UserError, match="other weights, code or settings"):
        experiments.validation(["ideal"], "out", limit=20)


def test_no_variant_borrows_its_support_from_a_variant_of_the_same_episode():
    result = experiments.consistency(
        ["ideal"], "out", limit=4, changes=["reorder"], shuffle_support=True
    )
    assert [summary.accuracy < 0.1 for summary in result.summaries] == [True, True]


def rows_of(model, marks, condition="c"):
    return [
        {
            "experiment": "e",
            "model": model,
            "condition": condition,
            "episode": str(episode),
            "correct": str(int(mark)),
            "status": "ok",
        }
        for episode, own in enumerate(marks)
        for mark in own
    ]


def table(rows):
    return parse_predictions(format_csv(list(rows[0]), rows), {})


def test_comparisons_are_paired_by_episode_and_corrected_across_conditions():
    hard = np.random.default_rng(0).random((30, 10)) < np.linspace(0, 0.9, 30)[:, None]
    hard[:, 0] = False
    better = hard | (np.arange(10) == 0) & (np.arange(30) < 6)[:, None]
    rows = (
        rows_of("a", better)
        + rows_of("a", hard, "d")
        + rows_of("b", hard)
        + rows_of("b", hard, "d")
    )
    lead, none = compare(table(rows))
    won = rows_of("a", np.ones((6, 10), bool)) + rows_of("b", np.zeros((6, 10), bool))
    sweep, _ = compare(table(won + rows_of("a", hard, "d") + rows_of("b", hard, "d")))
    assert (sweep.p_value, sweep.p_holm) == pytest.approx((2 / 2**6, 4 / 2**6), rel=0.1)
    assert lead.difference == pytest.approx(0.02)
    assert lead.ci_low < 0 < 0.05 < lead.p_value <= lead.p_holm
    assert (none.difference, none.p_holm) == (0, 1)
    assert none.ci_low == -none.ci_high < 0


def test_seeds_are_pooled_and_their_spread_widens_the_interval():
    rng = np.random.default_rng(0)
    rows = [
        r
        for seed, p in enumerate((0.5, 0.7, 0.9))
        for r in rows_of(f"m@{seed}", rng.random((100, 10)) < p)
    ]
    *seeds, pooled = summarise(table(rows))
    assert (pooled.model, pooled.seeds, pooled.episodes, pooled.queries) == ("m", 3, 100, 1000)
    assert pooled.accuracy == pytest.approx(np.mean([seed.accuracy for seed in seeds]))
    assert pooled.seed_sd == pytest.approx(0.2, abs=0.02)
    assert pooled.ci_low < 0.5
    (comparison,) = compare(table(rows + rows_of("other", rng.random((100, 10)) < 0.6)))
    assert (comparison.model_a, comparison.p_value > 0.05) == ("m", True)


def test_the_spread_of_seeds_alone_is_seldom_called_a_difference():
    rng, alarms = np.random.default_rng(0), Counter()
    for _ in range(200):
        right = rng.binomial(10, rng.normal(0.6, 0.08, (2, 3, 1)).clip(0, 1), (2, 3, 40))
        lead, seeds = right[0].mean(0) - right[1].mean(0), right.mean(2) / 10
        alarms["with seeds"] += difference_test(lead, [10] * 40, seeds)[2] < 0.05
        alarms["without"] += difference_test(lead, [10] * 40)[2] < 0.05
    assert alarms["with seeds"] <= 10
    assert alarms["without"] > 15


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "episodes"), [(1, 10), (1, 50), (2, 50), (3, 50), (5, 20)])
def test_a_difference_keeps_its_error_rate_and_never_disagrees_with_its_interval(seeds, episodes):
    rng, found = np.random.default_rng(0), Counter()

    def marks(hardness, lead):
        # An episode's queries are mostly all right or all wrong, and seeds differ.
        skill = lead + rng.normal(0, 0.5 * (seeds > 1), (seeds, 1))
        chance = 1 / (1 + np.exp(hardness - skill - rng.normal(0, 3, (seeds, episodes))))
        return Marks.pooled(rng.binomial(10, chance).tolist(), [10] * episodes)

    for lead in [0] * 400 + [2] * 100 + [8] * 100:
        hardness = rng.normal(0, 2, episodes)
        *_, low, high, p_value = difference(leads_of(marks(hardness, lead), marks(hardness, 0)))
        assert (p_value < 0.05) == (low > 0 or high < 0)
        found[lead] += p_value < 0.05
    assert found[0] <= 0.05 * 400
    assert found[8] > 25


LEARNER = """
import os
from helper import LAST
class Mine:
    def answer(self, support, queries):
        with open("asked", "a") as log:
            log.write(".")
        if os.path.getsize("asked") == LAST:
            {flaw}
        return [support[0].output] * len(queries)
"""


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit", "SystemExit"),
        ("return []", "but returned 0"),
        ("return [1] * 10", "gave 1 as"),
    ],
)
def test_a_users_learner_that_fails_is_named_with_the_episode_and_work_is_kept(
    refusal, flaw, cause
):
    Path("helper.py").write_text("LAST = 4")
    Path("mine.py").write_text(LEARNER.format(flaw=flaw))
    arguments = ["validation", "--models", "mine.py:Mine", "--episodes=6", "--out-dir=out"]
    message = refusal(score, *arguments)
    assert all(part in message for part in ("'Mine'", "000004.txt", cause)), message
    score([*arguments, "--resume"])
    assert len(Path("asked").read_text()) == 4 + 3


def test_two_learners_each_get_their_own_neighbouring_module():
    for folder, colour in (("a", "RED"), ("b", "BLUE")):
        Path(folder).mkdir()
        Path(folder, "model.py").write_text(f"COLOUR = {colour!r}")
        Path(folder, "learner.py").write_text(
            "from model import COLOUR\n"
            "class Mine:\n  def answer(self, support, queries):\n"
            "    import model\n    return [(COLOUR, model.COLOUR)] * len(queries)"
        )
    result = experiments.validation({n: f"{n}/learner.py:Mine" for n in "ab"}, "out", limit=1)
    assert {(r["model"], r["prediction"]) for r in result.table()} == {
        ("a", "RED RED"),
        ("b", "BLUE BLUE"),
    }


def test_a_class_in_a_module_is_a_learner_and_other_classes_are_refused(refusal):
    arguments = ["validation", "--episodes=2", "--out-dir=out", "--models"]
    score([*arguments, "mlc_lab.tasks.shortcuts:Nearest", "nearest"])
    one, other = experiments.Result("out").summaries
    assert (one.model, one[2:]) == ("Nearest", other[2:])
    assert "no method answer" in refusal(score, *arguments, "pathlib:Path")


def test_mistakes_in_calls_are_named():
    for models, options, message in (
        (["nearest"], {"limit": -3}, "limit is -3"),
        ([TiedToOrder], {}, "is a class"),
        (["nearest"], {"sed": 1}, "Did you mean 'seed'"),
    ):
        with pytest.raises(UserError, match=message):
            experiments.validation(models, "out", **options)


@pytest.mark.parametrize(("suffix", "packer"), [(".gz", gzip), (".xz", lzma)])
def test_a_compressed_result_opens_and_leaves_no_outdated_copy(suffix, packer):
    flags = ["validation", "--episodes", "2", "--out-dir", "out", "--models", "nearest"]
    score(flags)
    before = experiments.Result(Path("out"))
    rows, episodes = list(before.table()), before.episodes()
    for file in (Path("out/predictions.csv"), Path("out/episodes.jsonl")):
        Path(f"{file}{suffix}").write_bytes(packer.compress(file.read_bytes()))
        file.unlink()
    after = experiments.Result(Path("out"))
    assert (list(after.table()), after.episodes()) == (rows, episodes)
    score([*flags, "oracle"])
    assert not list(Path("out").glob(f"*{suffix}"))


def test_an_object_is_asked_anew_each_time():
    learner = TiedToShortInputs()
    before = experiments.validation([learner], "out", limit=5).summaries[0].accuracy
    learner.spoil = lambda *_: ()
    assert experiments.validation([learner], "out", limit=5).summaries[0].accuracy == 0 < before


def test_the_published_checks_for_people_and_uniform_guessing(shared, capsys):
    (gold,) = open_split(shared / "human/few_shot/val_gold", "val")
    ours = few_shot_episode()
    assert (ours.support, ours.queries, ours.grammar) == (gold.support, gold.queries, gold.grammar)
    score(
        [
            "human",
            "--data",
            str(shared / "human"),
            "--models",
            "oracle",
            "lstm",
            "--namings=3",
            "--out-dir=out",
        ]
    )
    printed = capsys.readouterr().out
    assert all(figure in printed for figure in ("80.739%", "72.5%", "-1926.5"))
    result = experiments.Result("out")
    _, uniform, oracle, lstm = result.table("people.csv")
    assert (uniform["answers"], uniform["symbols"]) == ("217", "990")
    assert all(-1926.5 < float(row["log_likelihood"]) < 0 for row in (oracle, lstm))
    assert (oracle["correlation"], lstm["likelihood_from"]) == ("", "probabilities")
    free = [
        r["shown"]
        for r in result.table("biases.csv")
        if (r["model"], r["task"]) == ("people", "open_ended")
    ]
    assert free == ["18", "23", "27", "17"]


def test_a_model_joins_the_human_study_as_if_named_with_the_others(shared):
    def run(models, folder, data=shared / "human"):
        return experiments.human(models, folder, data=data, namings=2)

    run(["lstm"], "joined")
    joined, together = run(["nearest"], "joined"), run(["lstm", "nearest"], "together")
    for name in ("items.csv", "people.csv", "biases.csv"):
        assert joined.text(name) == together.text(name)
    run(["nearest"], "alone", data=None)
    with pytest.raises(UserError, match="'nearest', which was not compared"):
        run(["word_by_word"], "alone")


def test_a_learner_that_guesses_uniformly_has_the_uniform_likelihood(shared, refusal):
    people = People.read(shared / "human")
    chances = [[[1 / 7] * (len(pair.output) + 1) for pair in people.answers]]
    assert people.fit_lapse(chances)[1] == pytest.approx(-1926.5, abs=0.1)
    shutil.copytree(shared / "human/few_shot", "part/few_shot")
    assert "no folder data_behavior_probes" in refusal(
        score, "human", "--data=part", "--models=oracle", "--out-dir=o"
    )


class HasHumanBiases:
    def answer(self, support, queries):
        known = {w: c for i, o in support if len(i) == len(o) for w, c in zip(i, o, strict=True)}
        fresh = (
            c
            for c in ("RED", "YELLOW", "GREEN", "BLUE", "PURPLE", "PINK")
            if c not in known.values()
        )
        for word in (word for query in queries for word in query if word not in known):
            known[word] = next(fresh, "RED")
        return [tuple(map(known.get, query)) for query in queries]


def test_the_bias_tasks_tell_a_learner_with_the_biases_from_one_without():
    rows = experiments.human(
        {"biased": HasHumanBiases(), "copier": "nearest"}, "out", namings=4
    ).table("biases.csv")
    assert {r["task"] for r in rows if r["model"] == "biased" and r["shown"] != "4"} == {
        "concat_32"
    }
    assert {r["task"] for r in rows if r["model"] == "copier" and r["shown"] != "0"} == {
        "default_testp3"
    }


@pytest.mark.slow
def test_a_dry_run_counts_a_shared_request_once(monkeypatch):
    for variable in ("OPENAI_BASE_URL", "OPENAI_API_KEY"):
        monkeypatch.delenv(variable, raising=False)

    def dry_run(folder="out", replies=None, **settings):
        language = LanguageOptions(settings, dry_run=True, replies=replies)
        with pytest.raises(DryRun) as dry:
            experiments.validation(
                ["m@0=openai:m", "m@1=openai:m"], folder, limit=1, language=language
            )
        return dry.value

    def requests(*runs):
        return [cost.requests for cost in DryRun.of([d for r in runs for d in r.demands]).costs]

    assert [cost.requests for cost in dry_run().costs] == [10, 0]
    assert [cost.requests for cost in dry_run(temperature=1).costs] == [10, 10]
    assert requests(dry_run("a"), dry_run("b")) == [10, 0, 10, 0]
    assert requests(dry_run("a", "replies"), dry_run("b", "replies")) == [10, 0, 0, 0]
