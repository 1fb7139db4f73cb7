import csv
import json
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
import torch
from mlc_lab.scripts.eval.inspect import main as inspect
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.train import main as train
from test_networks import load, tiny

from mlc_lab import Example, Task
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import Answer
from mlc_lab.mechanism import Inspector
from mlc_lab.models import recursion
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.models.recursion import (
    NO_PROGRESS,
    Reading,
    Span,
    Step,
    best_readings,
    most_candidates,
)
from mlc_lab.models.recursive_layers import (
    INSIDE,
    OUTSIDE,
    OWN_COLOUR,
    hints_of,
    roles_of,
    split_of,
)
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Interpreter, Rule
from mlc_lab.training.objectives import OwnLosses, Turn

RULES = ["dax -> RED", "lug -> BLUE", "wif -> GREEN", "x1 kiki x2 -> [x2] [x1]"]
GRAMMAR = Grammar.from_rules([*RULES, "u1 fep -> [u1] [u1] [u1]", "u1 x1 -> [u1] [x1]"])
SHOWN = [
    *("dax", "lug", "wif", "dax lug", "dax fep", "lug fep", "wif dax fep", "dax kiki lug"),
    *("wif kiki dax", "dax lug kiki wif", "lug kiki dax fep", "wif fep kiki dax lug"),
    *("dax kiki lug kiki wif", "lug wif dax"),
]


def pair(text, grammar=GRAMMAR):
    return Example(tuple(text.split()), grammar.interpret(tuple(text.split())))


def asking(*queries):
    return Episode(tuple(map(pair, SHOWN)), tuple(map(pair, queries)), GRAMMAR)


def taught(episode, free_steps=0):
    return OwnLosses(tiny("mlc_recursive"), free_steps, 0)._as_taught(episode, Random(0))


@pytest.fixture(scope="module")
def shipped(root):
    return load(root / "out_models/recursive.pt")


def answer_by(step, words, cap=10):
    span = Span(0, words)
    steps = recursion.take_steps([span], lambda spans: [step(s.words) for s in spans])
    return recursion.answers_from(steps, cap)[span]


@pytest.mark.parametrize(
    "stuck", [Step((1, 1), (1,)), Step((1, 0), (2,)), Step((1, 0), ())], ids=str
)
def test_a_step_that_makes_no_progress_gives_a_status(stuck):
    def step(words):
        if len(words) == 3:
            return Step((1, 1, 0), (1, "RED"))
        return stuck if len(words) == 2 else Step((0,), ("RED",))

    assert answer_by(step, (0, 1, 2)) == Answer((), NO_PROGRESS)


def test_an_answer_that_grows_eightfold_at_each_of_2000_steps_is_capped():
    def step(words):
        return Step((*[1] * (len(words) - 1), 0), (1,) * 8 if words[1:] else ("RED",))

    assert answer_by(step, (0,) * 2000, cap=64) == Answer(("RED",) * 64, "capped")
    assert answer_by(step, (0,) * 3, cap=64) == Answer(("RED",) * 64)


def test_the_labels_follow_the_parse():
    example = pair("dax fep kiki lug")
    episode = taught(Episode((example,), (pair("dax"),), GRAMMAR))
    assert split_of(episode.parses[example.input]) == (3, (1, 1, 0, 2))
    # A mark, four words, and then BLUE RED RED RED.
    target = tiny("mlc_recursive").target
    colours, arguments = (labels[0].tolist() for labels in hints_of([episode], target, 9))
    assert [target.names[i] for i in colours[1:5]] == ["RED", "EOS", "EOS", "BLUE"]
    assert arguments[1:] == [1, 1, 0, 2, 2, 1, 1, 1]
    dax, fep, kiki, _ = roles_of([episode], 9)[0, 1:5, 5:].tolist()
    assert dax == [OUTSIDE, OWN_COLOUR, OUTSIDE, OUTSIDE]
    assert fep == [OUTSIDE, 1, 1, 1]
    assert kiki == [2, 1, INSIDE + 1, INSIDE + 1]


def test_free_steps_have_short_inputs_and_may_have_long_outputs(validation):
    added = []
    for episode in validation[:20]:
        own = {example.input for example in episode.support + episode.queries}
        assert taught(episode).parses.keys() == own
        free = taught(episode, free_steps=8).parses.keys() - own
        added += [(len(words), len(episode.grammar.interpret(words))) for words in free]
    assert max(words for words, _ in added) == 8
    assert max(colours for _, colours in added) > 16


def test_no_training_batch_holds_a_span_or_a_pair_of_more_than_eight_tokens(validation):
    batch = OwnLosses(tiny("mlc_recursive"), 8, 0).prepare(validation[:20], Turn())
    assert max(steps.words.shape[1] for steps in batch.steps) == 8
    assert batch.supports.tokens.from_end.max() == 8


def test_it_answers_far_past_its_training_with_no_interpreter(shipped, monkeypatch):
    episode = asking("dax lug fep kiki dax dax lug wif fep kiki lug wif lug dax wif dax")
    (query,) = episode.queries
    for owner, method in ((Interpreter, "parse"), (Interpreter, "interpret"), (Rule, "match")):
        monkeypatch.setattr(owner, method, None)
    assert NetworkLearner(shipped).answer(episode.support, [query.input]) == [query.output]
    assert len(query.output) == 16


def test_the_steps_behind_an_answer_can_be_printed(shipped):
    assert Inspector(shipped).steps(asking("wif fep kiki lug")).splitlines() == [
        "wif fep kiki lug -> [lug] [wif fep] = BLUE GREEN GREEN GREEN",
        "  lug -> BLUE",
        "  wif fep -> [wif] [wif] [wif] = GREEN GREEN GREEN",
        "    wif -> GREEN",
    ]


def test_the_printed_steps_end_in_the_answers_that_are_scored(capsys):
    flags = ["--models", "recursive", "--episodes", "3"]
    inspect([*flags, "--steps", "--queries", "10"])
    blocks = [block.splitlines() for block in capsys.readouterr().out.split("\n\n")]
    first_steps = [lines[1] for lines in blocks if lines and "for the target" in lines[0]]
    assert not [*Path().iterdir()]
    score(["validation", *flags, "--out-dir", "out"])
    rows = [*csv.DictReader(Path("out/predictions.csv").read_text().splitlines())]
    assert len(rows) == 30
    for step, row in zip(first_steps, rows, strict=True):
        assert step.startswith(f"{row['input']} -> ")
        assert step.endswith(row["prediction"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["lstm", "--steps"], "lstm takes no steps"),
        (["ideal", "--steps"], "ideal takes no steps"),
        (["recursive", "--steps", "--out-dir", "out"], "--steps only prints"),
        (["recursive"], "--out-dir"),
    ],
)
def test_steps_that_cannot_be_shown_are_refused(refusal, flags, message):
    assert message in refusal(inspect, "--episodes", "1", "--models", *flags)


def test_the_number_of_readings_is_part_of_a_models_identity(refusal):
    flags = ["validation", "--episodes", "1", "--out-dir", "out", "--models"]
    score([*flags, "recursive", "mine=recursive_one_reading"])
    models = json.loads(Path("out/run.json").read_text())["models"]
    assert [model["model_config"]["readings"] for model in models.values()] == [8, 1]
    assert ["8 readings" in " ".join(model["caveats"]) for model in models.values()] == [1, 0]
    assert "--overwrite" in refusal(score, *flags, "mine=recursive")
    assert "not two seeds" in refusal(score, *flags, "a@0=recursive", "a@1=recursive_one_reading")


def test_a_word_that_the_support_lacks_gives_a_status(shipped):
    tasks = [Task(asking("dax").support, (("zup",),)), Task((), (("dax",), ("dax", "fep")))]
    answers = NetworkLearner(shipped).answer_tasks(tasks, 10)
    assert answers == [[Answer((), NO_PROGRESS)], [Answer((), NO_PROGRESS)] * 2]


def test_further_readings_depend_on_neither_names_nor_order_nor_the_batch(validation):
    # Untrained, so that no first reading gives its support.
    network, episodes = tiny("mlc_recursive"), validation[:3]
    with torch.no_grad():
        network.concatenation.copy_(torch.eye(4)[[1, 2, 0]])
        network.reader.role.bias[OWN_COLOUR] += 1.5

    def answers(episodes, batch_size=64, network=network):
        return NetworkLearner(network, batch_size).answer_tasks([e.task for e in episodes], 30)

    usual = answers(episodes)
    renamed = [e.rename({word: word[::-1] for word in e.words()}, {}) for e in episodes]
    assert answers(renamed) == answers(episodes, batch_size=7) == usual
    assert answers([replace(e, support=e.support[::-1]) for e in episodes]) == usual
    assert answers(episodes, network=network.as_inspected()) != usual


def test_the_reading_that_gives_most_of_the_support_is_put_together_from_samples():
    samples = ["aaa", "Aba", "bAb", "AAb", "bbA", "ccc"]
    asked = []

    def sample(number):
        asked.append(number)
        return [Reading(0, tuple(zip(samples[number])), ()), Reading(1, (("A",),) * 3, ())]

    def count_wrong(readings):
        return [sum(template != ("A",) for template in r.templates) for r in readings]

    assert count_wrong(best_readings(sample, count_wrong, 1)) == [3, 0]
    assert count_wrong(best_readings(sample, count_wrong, 3)) == [1, 0]
    assert count_wrong(best_readings(sample, count_wrong, 6)) == [0, 0]
    assert 5 not in asked


def test_the_most_candidates_are_tried_when_every_reading_differs_and_none_is_right():
    tried = []

    def count_wrong(readings):
        tried.extend(readings)
        return [1] * len(readings)

    best_readings(lambda number: [Reading(0, ((str(number),),) * 7, ())], count_wrong, 8)
    assert len(tried) == most_candidates(8, 7) == 64


def test_replacing_the_first_steps_states_changes_the_answer(shipped):
    inspector, episode = Inspector(shipped), asking("dax lug kiki wif")
    read = inspector.read(episode, names="first_step.0.residual")["first_step.0.residual"]
    assert [token.text for token in read.tokens] == ["", "dax", "lug", "kiki", "wif"]
    target = episode.queries[0].output
    assert (
        inspector.answer(episode, replace={"first_step.0.residual": lambda a: a.values}) == target
    )
    reverse = {"first_step.0.residual": lambda activation: activation.values.flip(0)}
    assert inspector.answer(episode, replace=reverse) != target


@pytest.mark.usefixtures("two_threads")
def test_a_resumed_run_equals_an_unbroken_one_and_says_what_it_learned_from(train_arguments):
    recipe = {"model": "mlc_recursive", "free_steps": 2, "epochs": 1, "sort_by_length": False}
    train(train_arguments("whole", **recipe))
    train([*train_arguments("broken", **recipe), "--max-steps=2"])
    train([*train_arguments("broken", **recipe), "--resume"])
    whole, broken = (read_checkpoint(Path(f"runs/{name}.pt")) for name in ("whole", "broken"))
    assert all(torch.equal(whole.weights[key], broken.weights[key]) for key in whole.weights)
    said = " ".join(whole.caveats())
    assert all(fact in said for fact in ("from the parse", "free steps", "8 readings"))
    first = json.loads(Path("runs/whole.log.jsonl").read_text().splitlines()[0])
    parts = [first[f"{name}_loss"] for name in ("split", "template", "hint")]
    assert sum(parts) == pytest.approx(first["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "mlc_relational", "free_steps": 2}, "does not learn from the parse"),
        ({"objective": "grpo", "use_dropout": False}, "token by token"),
        ({"data": {"condition": "algebraic+biases"}}, "no grammar that gives its pairs"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(train_arguments, refusal, changes, message):
    assert message in refusal(train, *train_arguments(**{"model": "mlc_recursive"} | changes))
