"""Ways in which a user who changed no setting could get a wrong number, or lose work."""

import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY_MODELS
from mlc_lab.scripts.eval.score import main as score

import mlc_lab
from mlc_lab import Episode, UserError, experiments
from mlc_lab.base.settings import read_settings
from mlc_lab.core.episodes import MAX_OUTPUT_TOKENS
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.training.config import TrainConfig

SUPPORT = {"dax": "RED", "lug": "BLUE", "dax fep": "RED RED RED"}
TINY = {
    **TINY_MODELS["mlc_decoder"],
    "dropout": 0,
    "held_out_episodes": 2,
    "batch_size": 4,
    "compile": False,
}


class Nearest:
    def answer(self, support, queries):
        return [support[0].output] * len(queries)


class TwoProbes:
    def __init__(self):
        self.probes = {"easy": {"answer": "A"}, "hard": {"answer": "B"}}

    def sample(self, rng, answer="A", shown="A"):
        return Episode.from_pairs({"a": shown}, {f"w{rng.random()}": answer})


def profile(*results):
    mlc_lab.report(results, "report", overwrite=True)
    path = Path("report/tables/profile.csv")
    if not path.exists():
        return {}
    table = pd.read_csv(path, keep_default_na=False).query("model == 'Nearest'")
    return {row.ability: row for row in table.itertuples()}


def trained(data, **options):
    options = {"settings": TINY, "max_steps": 1, **options}
    return mlc_lab.train("mlc_decoder", out_dir="net", data=data, **options)


@pytest.mark.slow
def test_only_the_tasks_own_test_episodes_are_its_benchmark(validation):
    trivial = [Episode.from_pairs({f"w{n}": "RED"}, {f"w{n} x": "RED"}) for n in range(40)]
    mine = mlc_lab.evaluate([Nearest()], trivial, out_dir="mine")
    real = mlc_lab.evaluate([Nearest()], limit=40, out_dir="real")
    for results in ((mine, real), (real, mine)):
        benchmark = profile(*results)["Benchmark"]
        assert (float(benchmark.accuracy) < 0.1, benchmark.verdict) == (True, "fails")
    listed = mlc_lab.evaluate([Nearest()], validation[:40], out_dir="listed")
    assert profile(listed)["Benchmark"].accuracy == benchmark.accuracy
    picked = mlc_lab.evaluate([Nearest()], validation[5:45], out_dir="picked")
    for other in (mine, picked):
        assert not getattr(profile(other).get("Benchmark"), "accuracy", "")


@pytest.mark.slow
def test_a_part_of_a_users_probes_is_marked_as_partial():
    def probes(folder, **options):
        result = experiments.battery([Nearest()], folder, task=TwoProbes(), episodes=40, **options)
        return profile(result).get("Probes")

    both, one = probes("both"), probes("one", probes=["easy"])
    assert (float(both.accuracy), both.conditions, both.of_conditions) == (0.5, 2, 2)
    assert (one.conditions, one.of_conditions) == (1, 2)
    assert "only 1 of its 2" in Path("report/index.html").read_text()
    eased = probes("eased", drawing=experiments.Drawing(overrides={"params": {"shown": "B"}}))
    assert not eased or eased.conditions < eased.of_conditions


def test_overlap_with_training_is_found_by_content():
    episodes = mlc_lab.sample(14)
    checkpoint = trained(episodes[:10])
    next(Path("net").glob("episodes_*.jsonl")).unlink()
    again = [replace(e, id=f"new{e.id}", support=e.support[::-1]) for e in episodes[5:]]
    (caveats,) = mlc_lab.evaluate([checkpoint], again).caveats().values()
    assert "5 of the 9 episodes are from its training split" in caveats


def test_a_users_episodes_are_renamed_only_on_request():
    episodes = [Episode.from_pairs({}, {w: c}) for w, c in [("dax", "RED"), ("lug", "BLUE")] * 8]
    settings = {"width": 16, "held_out_episodes": 2, "epochs": 1, "episodes_per_epoch": 640}
    settings |= {"warmup_episodes": 0, "learning_rate": 0.02}
    checkpoint = mlc_lab.train("mlc_lstm", out_dir="net", data=episodes, settings=settings)
    assert mlc_lab.load(checkpoint).ask({}, ["dax", "lug"]) == ["RED", "BLUE"]


def test_numbers_from_numpy_give_a_run_that_loads_and_resumes():
    options = {"seed": np.int64(1), "settings": TINY | {"learning_rate": np.float32(0.5)}}
    trained(mlc_lab.sample(np.int64(6)), **options | {"max_steps": np.int64(1)})
    path = trained(mlc_lab.sample(6), **options | {"max_steps": 2, "resume": True})
    assert [read_checkpoint(path).training[key] for key in ("seed", "step")] == [1, 2]


def test_a_config_extends_its_neighbour_before_a_shipped_one():
    Path("exp").mkdir()
    Path("exp/train_config.json").write_text('{"epochs": 77}')
    Path("exp/a.json").write_text('{"extends": "train_config"}')
    assert read_settings(TrainConfig, "exp/a.json").epochs == 77


@pytest.mark.parametrize("name", ["relational", "relational_edits"])
def test_no_shipped_network_reads_a_position_that_it_never_trained(name):
    task = "edits" if "edits" in name else None
    model = mlc_lab.load(name, task=task)
    network = model.spec.learner.network
    (episode,) = mlc_lab.sample(task=task)
    long = [tuple(word for pair in episode.support for word in pair.input)[:30]]
    before = model.answer(episode.support, long)
    with torch.no_grad():
        for table in network.embeddings[2:4]:
            table.weight[28:] = torch.nan
    assert model.answer(episode.support, long) == before


def test_relational_does_not_collapse_one_word_past_its_training():
    lengths = {"minlen_input": 9, "maxlen_input": 9}
    probe = {"name": "nine", "options": {"query": lengths}}
    assert (
        mlc_lab.evaluate(["relational"], mlc_lab.sample(15, probe=probe)).summary.accuracy[0] > 0.3
    )


@pytest.mark.parametrize("name", ["recursive", "relational", "transformer"])
def test_ask_reads_a_query_as_evaluate_does(name):
    model = mlc_lab.load(name)
    asked = Episode.from_pairs(SUPPORT, {"Lug fep": "BLUE BLUE BLUE"})
    (given,) = mlc_lab.evaluate([model], [asked]).predictions.prediction
    assert {model.ask(SUPPORT, query) for query in ("Lug fep", "lug fep", ("lug", "fep"))} == {
        given
    }


def test_ask_gives_an_answer_as_long_as_any_target():
    assert MAX_OUTPUT_TOKENS >= 243
    assert mlc_lab.load("recursive").ask(SUPPORT, "lug" + " fep" * 5) == " ".join(["BLUE"] * 243)


def test_the_recursive_network_takes_other_outputs_and_says_what_it_misfits(caplog):
    model = mlc_lab.load("recursive")
    assert model.ask({"a": "1", "b": "2", "a x": "1 1 1"}, "b x") == "2 2 2"
    assert not caplog.text
    model.ask(SUPPORT | {"lug fep": "RED BLUE GREEN PINK"}, "lug lug")
    assert "of the support's own 4 inputs" in caplog.text
    with pytest.raises(UserError, match="room for 6"):
        model.ask({word: word.upper() for word in "abcdefg"}, "a")


def test_words_are_not_permuted_without_a_support_to_explain_them(refusal):
    Path("test.txt").write_text("IN: jump OUT: JUMP\nIN: walk twice OUT: WALK WALK\n")
    flags = ["--validation=test.txt", "--models=nearest", "--out-dir=out"]
    assert "No change applies" in refusal(score, "consistency", *flags)


def test_a_result_with_packed_episodes_can_be_asked_again():
    first = mlc_lab.evaluate(["nearest"], limit=3, out_dir="first")
    path = Path("first/episodes.jsonl")
    Path("first/episodes.jsonl.xz").write_bytes(lzma.compress(path.read_bytes()))
    path.unlink()
    assert mlc_lab.evaluate(["nearest"], "first").summaries == first.summaries


def test_a_tag_with_a_carriage_return_is_no_edit():
    episode = Episode.from_pairs(SUPPORT, {"lug fep": "BLUE"}, tags=[{"note": "a\rb"}])
    assert [*mlc_lab.evaluate(["nearest"], [episode], out_dir="out").predictions.note] == ["a\nb"]
