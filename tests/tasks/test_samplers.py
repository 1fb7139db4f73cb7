import hashlib
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from mlc_lab.scripts.generate import main as generate
from scipy import stats

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.trees import measure
from mlc_lab.tasks import datasets
from mlc_lab.tasks.colours import benchmark
from mlc_lab.tasks.colours.benchmark import OriginalSampler, training_grammars, training_survey
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.grammar.grammars import Grammar, has_human_study_rules, shape
from mlc_lab.tasks.colours.sampler import (
    first_admissible,
    sample_episode,
)
from mlc_lab.tasks.datasets import DatasetPlan, open_split, original_episodes
from mlc_lab.training.corpus import survey


def digest(episodes):
    sha = hashlib.sha256()
    for episode in episodes:
        pairs = sorted(map(str, episode.support + episode.queries))
        sha.update("".join(f"{line}\n" for line in (*episode.grammar.rules, *pairs)).encode())
    return sha.hexdigest()[:16]


def regenerate(count):
    plan = DatasetPlan(sampler="original", training_episodes=count)
    episodes = [drawn.episode for _, _, drawn in original_episodes(plan)]
    return episodes[:200], episodes[200:]


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def regenerated():
    return regenerate(3000)


@pytest.fixture(scope="module")
def index():
    return list(training_grammars())


def test_original_sampler_regenerates_the_published_dataset(regenerated):
    val, train = regenerated
    assert digest(val) == "cebd2949c9fcd480"
    assert digest(train[:1000]) == "23f835984675275d"


def test_shipped_data_is_the_regenerated_data(regenerated, validation, index):
    val, train = regenerated
    assert datasets.content_hash(validation) == datasets.content_hash(val)
    assert index[:3000] == [episode.grammar for episode in train]


def test_published_files_read_as_the_same_pairs(shared):
    assert digest(open_split(shared / "algebraic", "val")) == "cebd2949c9fcd480"


@pytest.mark.slow
def test_facts_about_the_training_grammars(index, validation):
    assert len(index) == 100_000
    rules = Counter(rule for grammar in index for rule in grammar.operators)
    repeats = [
        sum(n for rule, n in rules.items() if shape(rule) == "u1 f1 ->" + " [u1]" * copies)
        for copies in (2, 3, 4)
    ]
    assert repeats == [45_318, 17_964, 7_200]
    exact = {grammar.exact_key() for grammar in index}
    assert sum(episode.grammar.exact_key() in exact for episode in validation) == 0
    structures = {grammar.structure_key(): grammar for grammar in index}
    unordered = {grammar.structure_key(ordered=False) for grammar in structures.values()}
    assert (len(structures), len(unordered)) == (38_834, 23_197)
    assert sum(e.grammar.structure_key() in structures for e in validation) == 147
    assert sum(e.grammar.structure_key(ordered=False) in unordered for e in validation) == 178


@pytest.mark.release
def test_all_training_episodes_are_the_published_ones(index):
    _, train = regenerate(100_000)
    assert digest(train) == "8c69f2d450f7eec9"
    assert [episode.grammar for episode in train] == index
    found, _ = survey(datasets.load_split("data_algebraic", "train"), "algebraic")
    assert found.sha256 == datasets.content_hash(train)
    assert found._replace(content_keys=[])._asdict() == training_survey()
    published = {
        "input": [15.04, 25.15, 29.78, 14.34, 7.98, 3.81, 2.49, 1.40],
        "output": [15.04, 27.72, 19.24, 15.37, 7.35, 7.61, 2.88, 4.79],
    }
    for side, percentages in published.items():
        counts = Counter(len(getattr(p, side)) for e in train for p in e.support + e.queries)
        assert [round(100 * counts[n] / 2_400_000, 2) for n in range(1, 9)] == percentages


def test_the_human_study_grammar_is_left_out_under_any_names_and_order(validation):
    rules = ["x1 a x2 -> [x2] [x1]", "u1 b -> [u1] [u1] [u1]", "u1 c u2 -> [u1] [u2] [u1]"]
    human = Grammar.from_rules([*rules, "u1 d -> [u1] [u1]"])
    assert not has_human_study_rules(Grammar.from_rules(rules[:2]))
    usual = validation[0]
    attempts = iter([replace(usual, grammar=human), usual])
    assert first_admissible(lambda effort: next(attempts), ()) == (usual, 0, 1)


@pytest.mark.parametrize("sampler", ["fast", "original"])
def test_training_leaves_out_the_validation_grammars(sampler):
    # Only 54 grammars have one primitive and no operator, so they would collide often.
    small = {"nprims": 1, "nrules": 0, "nsupport": 2, "nquery": 1}
    flags = [f"--{k}_grammar_{split}={v}" for k, v in small.items() for split in ("train", "val")]
    generate(["--data_dir=d", f"--sampler={sampler}", "--nsamp_train=80", "--nsamp_val=20", *flags])
    train, val = ({e.grammar for e in open_split(Path("d"), s)} for s in ("train", "val"))
    assert len(train) > 20
    assert train.isdisjoint(val)


def features(episode):
    """One value of each kind per episode, since a test needs independent observations."""
    pair, rule = episode.queries[0], episode.grammar.operators[1]
    pairs = episode.support + episode.queries
    return {
        "lengths": (len(pair.input), len(pair.output)),
        "measures": measure(episode.grammar.parse(pair.input)),
        "rule": shape(rule),
        "names": (rule.words, episode.grammar.rules[0].template),
        "first support input": len(episode.support[0].input),
        "lone words": sum(len(p.input) == 1 for p in pairs),
        "input tokens": sum(len(p.input) for p in pairs) // 3,
        "output tokens": sum(len(p.output) for p in pairs) // 3,
    }


def least_p_value(one, other):
    samples = [list(map(features, episodes)) for episodes in (one, other)]
    values = []
    for name in samples[0][0]:
        counts = [Counter(row[name] for row in sample) for sample in samples]
        common = [value for value, n in (counts[0] + counts[1]).items() if n >= 20]
        table = [
            [c[v] for v in common] + [c.total() - sum(c[v] for v in common) + 1] for c in counts
        ]
        values.append(stats.chi2_contingency(table).pvalue)
    return min(values)


@pytest.mark.slow
def test_fast_sampler_has_the_original_distribution(regenerated):
    _, original = regenerated

    def fast(**changes):
        return [
            sample_episode(stream(0, index), Parameters(**changes)).episode for index in range(3000)
        ]

    assert least_p_value(original, fast()) > 0.001
    # The test has the power to see a small change.
    assert least_p_value(original, fast(maxlen_input=7)) < 1e-6


@pytest.mark.parametrize("sampler", ["fast", "original"])
def test_episodes_meet_their_parameters(sampler):
    parameters = Parameters(
        nsupport=20, nquery=5, nprims=5, nrules=2, minlen_rules=3, maxlen_rules=4
    ).model_copy(update={"minlen_input": 2, "maxlen": 6, "maxlen_output": 12})
    original = OriginalSampler(1)
    episodes = [
        (
            sample_episode(Random(i), parameters)
            if sampler == "fast"
            else original.episode(parameters)
        ).episode
        for i in range(40)
    ]
    for episode in episodes:
        pairs, grammar = episode.support + episode.queries, episode.grammar
        assert (len(episode.support), len(episode.queries), len(set(pairs))) == (20, 5, 25)
        assert (len(grammar.primitives), len(grammar.operators)) == (5, 2)
        assert all(3 <= len(rule.template) <= 4 for rule in grammar.operators)
        assert all(grammar.interpret(pair.input) == pair.output for pair in pairs)
    pairs = [pair for episode in episodes for pair in episode.support]
    assert {len(pair.input) for pair in pairs} == {2, 3, 4, 5, 6}
    assert max(len(pair.output) for pair in pairs) == 12


@pytest.mark.slow
def test_same_bytes_for_any_worker_count_and_hash_seed():
    for workers in ("1", "2"):
        command = [sys.executable, "-m", "mlc_lab.scripts.generate", "--data-dir", workers]
        command += ["--nsamp-train", "1100", "--nsamp_val", "5", "--workers", workers]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": workers})
    assert len(files_in("1")) == 1106
    assert files_in("1") == files_in("2")


def test_fewer_episodes_are_a_prefix_and_another_seed_shares_none():
    for name, count, seed in (("few", 3, 0), ("many", 9, 0), ("other", 9, 1)):
        generate(
            [f"--data_dir={name}", f"--nsamp_train={count}", "--nsamp_val=2", f"--seed={seed}"]
        )
    assert files_in("few/train").items() < files_in("many/train").items()
    assert set(files_in("many").values()).isdisjoint(files_in("other").values())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--nprims_grammar_val 2 --maxlen_grammar_val 2", "need 24 distinct pairs"),
        ("--nrules_grammar_train 6", "9 words"),
        ("--nprims_grammar_train 7 --nrules_grammar_train 1", "6 colours"),
        ("--minlen_grammar_train 9", "minlen_input comes to 9"),
        ("--nquery_grammar_val 0", "'nquery' is 0"),
        ("--nsamp_val -1", "whole number"),
    ],
)
def test_impossible_parameters_are_refused_and_leave_nothing(refusal, flags, cause):
    assert cause in refusal(generate, "--data_dir", "d", "--nsamp_train", "5", *flags.split())
    assert not files_in(".")


def test_a_dataset_is_replaced_only_on_request_and_other_files_stay(refusal):
    generate(["--data_dir=d", "--nsamp_train=4", "--nsamp_val=2"])
    Path("d/notes.md").write_text("mine")
    assert "--overwrite" in refusal(generate, "--data_dir=d", "--nsamp_train=2")
    generate(["--data_dir=d", "--nsamp_train=2", "--nsamp_val=2", "--overwrite"])
    assert len(files_in("d/train")) == 2
    assert Path("d/notes.md").read_text() == "mine"


def test_the_training_split_is_drawn_in_any_order_without_a_file(regenerated, index):
    split, order = (
        datasets.load_split("data_algebraic", "train"),
        Random(0).sample(range(3000), 300),
    )
    assert len(split) == 100_000
    hashes = (datasets.content_hash(own[i] for i in order) for own in (split, regenerated[1]))
    assert len({*hashes}) == 1
    assert [episode.grammar for episode in split[-200:]] == index[-200:]
    assert not [*Path().iterdir()]


def test_edited_defaults_do_not_pass_for_the_benchmark(monkeypatch):
    monkeypatch.setattr(benchmark, "Parameters", lambda: Parameters(maxlen_input=9))
    with pytest.raises(UserError, match="no longer gives the episodes of data_algebraic"):
        datasets.load_split("data_algebraic", "train")


def test_a_log_without_a_terminal_shows_how_far_sampling_is(monkeypatch, capsys):
    monkeypatch.setattr(datasets, "_EPISODES_PER_LOG_LINE", 4)
    generate(["--data_dir=d", "--sampler=original", "--nsamp_train=4", "--nsamp_val=2", "--seed=1"])
    assert "Sampled 4 of 6 episodes." in capsys.readouterr().err


@pytest.mark.parametrize(
    "own",
    [
        "--nsamp_val=2",
        "--nsamp_val=0 --nquery_grammar_val=5",
        "--nsamp_val=2 --maxlen_input_grammar_val=8",
        "--nsamp_val=2 --nsupport_grammar_val=10 --nquery_grammar_val=14",
    ],
)
def test_the_benchmarks_test_episodes_are_never_written_for_training(refusal, own):
    flags = ["--data_dir=d", "--sampler=original", "--nsamp_train=4", *own.split()]
    assert "benchmark's test episodes" in refusal(generate, *flags)


def test_a_small_validation_split_that_draws_otherwise_is_allowed():
    DatasetPlan("original", validation_episodes=2, validation=Parameters(maxlen=10)).check()


def test_a_users_own_copy_of_the_benchmark_wins():
    generate(["--data_dir=datasets/data_algebraic", "--nsamp_train=4", "--nsamp_val=2"])
    assert [len(datasets.load_split("data_algebraic", s)) for s in ("train", "val")] == [4, 2]
