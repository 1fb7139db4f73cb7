"""The profile tells learners apart by what they lack, and matched controls by what is hard."""

import hashlib
import json
from dataclasses import replace

import pytest

import mlc_lab
from mlc_lab import UserError, experiments
from mlc_lab.core.learner import CUT_OFF, Answer
from mlc_lab.core.trees import measure
from mlc_lab.evaluation import kinds
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.tables import read_csv
from mlc_lab.experiments import Drawing
from mlc_lab.reporting.chapters import _built_in
from mlc_lab.reporting.contents import answers_to_the_title, gather
from mlc_lab.reporting.profile import profile_figure
from mlc_lab.tasks.colours.family import Oracle
from mlc_lab.tasks.colours.grammar.grammars import is_usual
from mlc_lab.tasks.colours.wide_prior import WidePrior

NAMES = [ability.name for ability in kinds.ABILITIES]


class Lacking(Oracle):
    """Right wherever `can(grammar, query)` says so."""

    answer = print  # Never called: an oracle is given whole episodes.

    def __init__(self, can):
        self.can = can

    def answer_episode(self, episode, cap):
        return [
            Answer(query.output if self.can(episode.grammar, query) else ())
            for query in episode.queries
        ]


class TiedToNames(Lacking):
    """It recognises the supports that it has met, and takes their words to mean what they did."""

    def __init__(self, episodes):
        self.met = {self.pattern(episode): episode.support for episode in episodes}

    def pattern(self, episode):
        numbers = {}
        sides = (side for pair in episode.support for side in pair)
        return tuple(tuple(numbers.setdefault(t, len(numbers)) for t in side) for side in sides)

    def answer_episode(self, episode, cap):
        is_misled = self.met.get(self.pattern(episode), episode.support) != episode.support
        return [Answer(() if is_misled else query.output) for query in episode.queries]


class NeedsShortExamples(Lacking):
    def answer_episode(self, episode, cap):
        is_lost = any(len(pair.input) > 8 for pair in episode.support)
        return [Answer(() if is_lost else query.output) for query in episode.queries]


def short(grammar, query):
    return max(map(len, query)) <= 8


def shallow(grammar, query):
    return measure(grammar.parse(query.input)).nesting <= 4


def usual_shapes(grammar, query):
    return all(map(is_usual, grammar.operators))


def standings(results, model, queries="determined"):
    (profile,) = gather(results, 0.9, 0, queries=queries).profiles
    return {own.ability: own for own in profile.standings[model]}


def test_a_score_on_fewer_queries_is_marked_and_left_out_of_the_order():
    def run(model, count):
        few = {"name": "length_x", "episodes": count, "drawing": Drawing(exclude="none")}
        return [
            experiments.validation([model], f"{model}/v", limit=count, with_figures=False),
            experiments.sweep([model], f"{model}/s", **few, with_figures=False),
        ]

    results = [*run("lstm", 1), *run("decoder", 2)]
    fewer, more = (standings(results, model, "all") for model in ("lstm", "decoder"))
    assert [own["Benchmark"].note for own in (fewer, more)] == [
        "on 10 of 2,000 queries",
        "on 20 of 2,000 queries",
    ]
    assert fewer["Length"].note == f"on 10 of 20 queries; {more['Length'].note}"
    assert not gather(results, 0.9, 0).profiles[0].order


@pytest.mark.slow
def test_a_learner_that_lacks_one_ability_is_low_on_it_and_is_told_so(validation, drawing):
    learners = {
        "short": Lacking(short),
        "shallow": Lacking(shallow),
        "usual": Lacking(usual_shapes),
        "brief": NeedsShortExamples(None),
        "tied": TiedToNames(validation),
    }
    results = experiments.suite(learners, "quick", quick=True, drawing=drawing)
    assert sum((result.predictions["model"] == "short").sum() for result in results) <= 1000
    report = mlc_lab.report(results, "report")
    lacks = {
        "short": ["Length"],
        "shallow": ["Depth"],
        "usual": ["New rules", "Distant rules"],
        "brief": ["Long examples"],
        "tied": ["Consistency"],
    }
    table = report.profile.pivot(index="ability", columns="model", values="accuracy")
    # No pair of 8 tokens nests five deep, so only the control tells these two apart.
    depth = report.profile.query("ability == 'Depth'").set_index("model")
    assert depth.loc["short", ["accuracy", "control", "verdict"]].tolist() == [0, 0, "unclear"]
    assert depth.loc["shallow", ["accuracy", "control", "verdict"]].tolist() == [0, 1, "fails"]
    assert "Its shallow control" in (report.page.parent / "figures/profile.svg").read_text()
    assert table["ideal_open"].min() > 0.9
    table.loc["Depth", "short"] = 1
    for (model, low), sentence in zip(lacks.items(), report.sentences, strict=True):
        assert table[model][low].max() < 0.1
        assert table[model].drop(low).min() > 0.9
        failures = sentence.partition("; it ")[0]
        assert failures.startswith(f"{model} fails on {low[0].lower()} (")
        assert [name for name in NAMES if f"{name.lower()} (" in failures] == low
    uncontrolled = [own for own in results if own.run["experiment"] != "nesting_control"]
    (without,) = gather(uncontrolled, 0.9, 0).profiles
    assert "length alone may explain" in without.sentences["short"]
    assert "length alone" not in without.sentences["shallow"]
    assert without.lacks_a_control
    assert "vs: not tested" not in report.page.read_text()
    written = list(read_csv(report.page.parent / "tables/profile.csv"))
    assert [*written[0]][:5] == ["model", "ability", "accuracy", "ci_low", "ci_high"]
    assert [float(row["accuracy"]) for row in written] == report.profile["accuracy"].tolist()
    assert {(row["note"], row["quick"], row["version"]) for row in written} == {("", "1", "2")}


def test_the_control_for_depth_has_its_supports_and_lengths_but_not_its_nesting(drawing):
    deep, flat = (
        experiments.sample_sweep(name, 3, drawing=drawing)["5"]
        for name in ("nesting_deep", "nesting_control")
    )
    gaps = []
    for ours, theirs in zip(flat, deep, strict=True):
        assert (ours.grammar, ours.support) == (theirs.grammar, theirs.support)
        for twin in ours.queries:
            assert shallow(ours.grammar, twin)
            as_long = [q for q in theirs.queries if len(q.input) == len(twin.input)]
            gaps.append(min(abs(len(q.output) - len(twin.output)) for q in as_long))
    assert sum(gap <= 1 for gap in gaps) >= 0.8 * len(gaps)


@pytest.mark.parametrize("probe", kinds.DISTANT_RULES.conditions["battery"])
def test_distant_rules_are_determined_and_outside_the_wide_prior(probe, drawing):
    episodes = experiments.sample_probe(probe, 5, drawing=drawing)
    for episode in episodes:
        (odd,) = (rule for rule in episode.grammar.operators if not is_usual(rule))
        assert not WidePrior().adds(odd)
    rows = mlc_lab.evaluate(["ideal_open"], episodes).predictions
    assert rows["determined"].mean() > 0.7
    assert rows.loc[rows["determined"], "correct"].all()


def test_the_conditions_change_only_with_their_version():
    designs = {
        ability.name: [
            _built_in(experiment)[label]
            if experiment not in ("validation", "consistency")
            else label
            for experiment, labels in {**ability.conditions, **ability.control}.items()
            for label in labels
        ]
        for ability in kinds.ABILITIES
    }
    digest = hashlib.sha256(json.dumps(designs, sort_keys=True).encode()).hexdigest()
    assert (kinds.VERSION, kinds.PROFILE_VARIANTS, digest[:12]) == (2, 2, "77dfd04ac925")


def test_an_ability_is_the_mean_of_its_standard_conditions_and_the_rest_are_not_tested(drawing):
    learner = {"m": Lacking(lambda grammar, query: len(query.input) <= 4)}
    probes, few = ["swap_token", "swap_span"], {"episodes": 3, "drawing": drawing}
    usual = experiments.battery(learner, "usual", probes=probes, **few)
    few["drawing"] = experiments.Drawing(
        training_data=drawing.training_data, overrides={"query": {"maxlen_output": 4}}
    )
    easier = experiments.battery(learner, "easier", probes=["keep_left"], **few)
    found = standings([usual, easier], "m", "all")
    own = found.pop("Familiar rules")
    assert own.score.value == pytest.approx(usual.summary["accuracy"].mean())
    assert own.score.value != pytest.approx(usual.predictions["correct"].mean())
    assert (own.note, own.weakest.condition) == ("only 2 of its 5 conditions", "swap_span")
    assert {(other.score, other.verdict) for other in found.values()} == {(None, "not tested")}


def test_a_folder_of_the_first_release_has_the_abilities_that_it_lacks_as_not_tested(root):
    result = Result(root / "tests/formats/1.0.0/result")
    (profile,) = gather([result], 0.9, 0).profiles
    sentence = profile.sentences[profile.learners[0]]
    assert "not tested on" in sentence
    assert "length, depth" in sentence.partition("not tested on")[2]


@pytest.mark.slow
def test_the_edge_is_the_last_value_that_holds_and_the_grid_reads_each_axis_alone(drawing):
    learners = {
        "short": Lacking(lambda grammar, query: len(query.input) <= 8),
        "flat": Lacking(lambda grammar, query: measure(grammar.parse(query.input)).nesting <= 2),
    }
    cells = [{"value": n, "query": {"minlen_input": n, "maxlen_input": n}} for n in (9, 7, 8)]
    definition = {"cells": cells, "query": {"nquery": 1}}
    sweep = experiments.sweep(
        learners, "a", name="mine", definition=definition, episodes=36, drawing=drawing
    )
    grid = experiments.sweep(learners, "b", name="length_by_nesting", episodes=2, drawing=drawing)
    edges = mlc_lab.report([sweep, grid], "report", queries="all").edges.set_index("model")
    assert edges.loc["short", ["sweep", "edge", "fails_from"]].tolist() == ["mine", "8", "9"]
    for axes, is_right in zip(
        grid.plot().axes, (lambda n, d: n <= 8, lambda n, d: d <= 2), strict=True
    ):
        depths, lengths = (
            [int(t.get_text()) for t in a.get_ticklabels()] for a in (axes.xaxis, axes.yaxis)
        )
        assert len(axes.texts) == 12
        for text in axes.texts:
            x, y = text.get_position()
            assert text.get_text() == ("100%" if is_right(lengths[y], depths[x]) else "0%")


def test_a_grid_needs_pairs_of_numbers():
    with pytest.raises(UserError, match="two whole numbers"):
        experiments.sample_sweep("mine", definition={"grid": ["a", "b"], "cells": [{"value": 3}]})


@pytest.mark.slow
def test_a_matched_control_explains_what_size_does_and_nothing_else(drawing):
    learners = {
        "short": Lacking(lambda grammar, query: len(query.output) <= 2),
        "usual": Lacking(usual_shapes),
    }
    probes = ["repeat_span", "prefix_repeat"]
    results = [
        experiments.validation(learners, "validation", limit=100),
        experiments.battery(learners, "battery", probes=probes, episodes=10, drawing=drawing),
    ]
    validation, battery = gather(results, 0.9, 0).chapters
    by_size, by_shape = battery.matches["short", "repeat_span"], battery.matches["usual", probes[1]]
    assert by_size.share > 0.5
    assert by_size.ordinary.value == pytest.approx(by_size.probe.value)
    assert by_size.ordinary.value < validation.tests[0].outcomes["short"].score.value - 0.1
    assert (by_shape.probe.value, by_shape.ordinary.value) == (0, pytest.approx(1))


def test_the_headline_counts_a_failed_test_that_is_of_no_ability(root):
    folders = [Result(root / "results/suite" / name) for name in ("validation", "length_x_free")]
    (profile,) = gather(folders, 0.9, 0).profiles
    assert "transformer" in answers_to_the_title(profile)["Scores well, but fails other tests"]


def test_the_figure_marks_what_was_trained_on_and_any_unequal_help_is_said(root):
    folders = [Result(root / "results/suite" / name) for name in ("validation", "nesting_deep")]
    (profile,) = gather(folders, 0.9, 0).profiles
    (axes,) = profile_figure(profile)().axes
    assert [text.get_text() for text in axes.texts].count("*") == len(profile.learners)
    assert "*: trained on such items" in axes.get_xlabel()
    assert profile.lacks_a_control
    for pair, is_unequal in (("lstm decoder", True), ("lstm relational", False)):
        two = replace(profile, help={model: profile.help[model] for model in pair.split()})
        assert ("unequal help" in two.about_order) == is_unequal


def test_depth_does_not_fail_where_unread_replies_could_reach_its_control(drawing):
    class CutOffWhenDeep(Lacking):
        """It fails two episodes in five at any depth, and the rest of the deep ones are unread."""

        def answer_episode(self, episode, cap):
            if int(episode.id[-1]) % 5 < 2:
                return [Answer(("RED",))] * len(episode.queries)
            return [
                Answer(query.output) if shallow(episode.grammar, query) else Answer((), CUT_OFF)
                for query in episode.queries
            ]

    few = {"episodes": 20, "drawing": drawing, "with_figures": False}
    results = [
        experiments.sweep({"m": CutOffWhenDeep(None)}, name, name=name, **few)
        for name in ("nesting_deep", "nesting_control")
    ]
    depth = standings(results, "m", "all")["Depth"]
    assert depth.score.high < depth.control.low
    assert depth.verdict == "unclear"
    assert depth.note.startswith("unread replies could add")


def consistency(label, folder, changes, limit=1):
    return experiments.consistency(
        {label: Lacking(short)}, folder, limit=limit, changes=changes, with_figures=False
    )


def test_consistency_says_when_a_seed_ran_fewer_changes():
    results = [consistency("m@0", "a", ["rename", "reorder"]), consistency("m@1", "b", ["rename"])]
    assert "not every seed ran every change" in standings(results, "m")["Consistency"].note


def test_consistency_counts_the_changes_that_its_score_is_under():
    results = [consistency("m", "a", ["rename", "reorder"]), consistency("m", "b", ["reorder"], 2)]
    own = standings(results, "m")["Consistency"]
    assert (own.score.episodes, own.conditions) == (1, 2)
