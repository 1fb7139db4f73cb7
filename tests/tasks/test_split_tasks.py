"""A fixed split as a task: its files, its profile, and what every command makes of it."""

import csv
import gc
import hashlib
import http.server
import json
import os
import threading
import warnings
from itertools import product
from pathlib import Path
from random import Random

import pytest
from conftest import TINY_MODELS
from mlc_lab.scripts.ask import main as ask
from mlc_lab.scripts.audit import main as audit
from mlc_lab.scripts.eval.report import main as report
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.export import main as export

import mlc_lab
from mlc_lab import Example, Result, UserError, experiments, language
from mlc_lab.evaluation.intervals import Sums, accuracy_interval, estimates
from mlc_lab.experiments.export import lm_eval_task, query_rows
from mlc_lab.reporting.contents import gather
from mlc_lab.studies.split_plans import Planner, Recipe
from mlc_lab.tasks.choosing import load_task
from mlc_lab.tasks.pairs import cogs, fixed_splits, scan
from mlc_lab.tasks.pairs.novelty import bracket_tree

NOUNS = ["ant", "bee", "cat", "dog", "eel", "fox"]
RULES = ["big", "old", "red", "wet"]


def phrase(rules, noun, tail=0):
    """`big old cat` is `BIG ( OLD ( CAT ) )`. Each `um` only makes the input longer."""
    output = noun.upper()
    for rule in reversed(rules):
        output = f"{rule.upper()} ( {output} )"
    return " ".join([*rules, noun, *["um"] * tail]), output


def meaning(words):
    *rules, noun = (word for word in words if word != "um")
    return tuple(phrase(rules, noun)[1].split())


def has_new_pair(words):
    return "red wet" in " ".join(words)


def write(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join("\t".join(row) + "\n" for row in rows))


@pytest.fixture
def folder():
    """Training lacks four things, and each case of the test set has just one of them."""
    usual = [rules for n in (1, 2) for rules in product(RULES, repeat=n)]
    met = [rules for rules in usual if not has_new_pair(rules)]
    train = [phrase(r, noun, tail) for r in met for noun in NOUNS[:-1] for tail in range(3)]
    train += [phrase((), noun) for noun in NOUNS]
    train.append(("all", "ALL ( X , X , X , X , X )"))  # So a deeper item need not be longer.
    deep = [r for r in product(RULES, repeat=3) if not has_new_pair(r)]
    cases = {
        "long": [phrase(r, noun, 6) for r in met for noun in NOUNS[:2]],
        "deep": [phrase(r, "cat") for r in deep],
        "pair": [phrase(("red", "wet"), noun, tail) for noun in NOUNS[:-1] for tail in range(3)],
        "role": [phrase(r, "fox") for r in met],
    }
    write("mine/train.tsv", train)
    write("mine/test.tsv", [(*pair, case) for case, own in cases.items() for pair in own])
    return "mine"


class Lacking:
    def __init__(self, fails=lambda words: False):
        self.fails = fails

    def answer(self, support, queries):
        return [("ANT",) if self.fails(words) else meaning(words) for words in queries]


def profile(models, task, **options):
    results = experiments.suite(models, "suite", task=task, **options)
    (found,) = gather(results, 0.9, failures=0).profiles
    return {
        model: {own.ability: own.score and own.score.value for own in standings}
        for model, standings in found.standings.items()
    }


def test_a_learner_that_lacks_one_thing_is_low_on_that_ability_alone(folder):
    lacks = {
        "Length": lambda words: len(words) > 5,
        "Depth": lambda words: sum(word in RULES for word in words) > 2,
        "New combinations": has_new_pair,
        "Words in new roles": lambda words: "fox" in words,
    }
    models = {ability: Lacking(fails) for ability, fails in lacks.items()}
    found = profile(models | {"biased": Lacking(lambda words: "dog" in words)}, folder)
    for ability in lacks:
        assert {a: found[ability][a] for a in lacks} == {a: float(a != ability) for a in lacks}
        assert found[ability]["In distribution"] is None
    # Few items have the word, but a swap brings it into many.
    assert found["biased"]["Consistency"] < found["biased"]["Benchmark"] - 0.05
    assert found["nearest"]["Benchmark"] < 0.5


@pytest.mark.parametrize(
    ("name", "column"),
    [("add_jump", "new_role"), ("around_right", "new_combination"), ("length", "longer")],
)
def test_each_split_of_scan_tests_the_one_thing_that_it_was_made_for(name, column):
    task = load_task(name)
    for pair, _ in task.split.test[::40]:
        facts = task.novelty.facts(pair)
        tags = [key for key in ("longer", "deeper", "new_combination", "new_role") if facts[key]]
        assert tags == [column]


def test_swapped_words_and_parts_of_scan_are_true_and_untrained():
    task = load_task("around_right")
    trained, swapped = {*task.split.train}, 0
    for pair, _ in task.split.test[::60]:
        for swap in task.novelty.swaps(pair, Random(0)):
            swapped += 1
            assert scan.parse(pair.rename(*swap))
            assert pair.rename(*swap) not in trained
    assert swapped > 200


class ScanWithSlip:
    """Right, but for `walk twice` when that stands alone."""

    def answer(self, support, queries):
        return [
            ("I_RUN",) if q == ("walk", "twice") else scan.commands()[q].pair.output
            for q in queries
        ]


def test_a_whole_is_compared_with_the_learners_own_parts():
    result = experiments.consistency(
        {"slip": ScanWithSlip()}, "out", task="add_jump", limit=300, changes=["localism"]
    )
    rows = result.table("consistency.csv")
    for row in rows:
        clauses = row["input"].replace(" after ", " and ").split(" and ")
        assert row["same"] == row["always_right"] == str(int("walk twice" not in clauses))
    assert {row["same"] for row in rows} == {"0", "1"}


def perfect(sizes):
    return estimates([Sums((*sizes,), (*sizes,), of_templates=True)])[0][0]


def test_items_of_one_template_are_one_unit_and_a_perfect_score_can_hold(folder):
    result = mlc_lab.evaluate({"right": Lacking()}, task=folder)
    (row,), items = result.summaries, result.predictions
    sizes = items.groupby("template_cluster", sort=False).size().tolist()
    assert row.episodes == row.queries == len(items) > len(sizes)
    assert row.ci_low == round(perfect(sizes), 4)
    assert row.ci_low < accuracy_interval([1] * len(items), [1] * len(items))[0]
    # As on COGS, one template has a twentieth of the items.
    sizes = [1000] + [7] * 2800
    assert perfect(sizes) > 0.98


def test_many_units_get_the_interval_that_fewer_would():
    few, many = (accuracy_interval([1, 0, 1, 1] * n, [1] * 4 * n) for n in (250, 251))
    assert many == pytest.approx(few, abs=0.002)


def test_episodes_takes_so_many_of_each_case_and_a_whole_file_still_answers(folder, capsys):
    targets = [line.split("\t")[1] for line in Path("mine/test.tsv").read_text().splitlines()]
    Path("p.txt").write_text("\n".join(targets) + "\n")
    line = ["validation", "--task", folder, "--models", "answers:p.txt", "--out-dir", "out"]
    for count in (3, 3, 5):
        score([*line, "--episodes", str(count)])
        rows = Result("out").predictions
        assert rows.groupby("case").size().tolist() == [count] * 4
        assert rows["correct"].all()
    printed = capsys.readouterr().out
    assert "Accuracy by case" in printed
    assert f"Templates here: {rows['template_cluster'].nunique()}." in printed
    assert Path("out/cases.png").exists()


def test_a_file_of_predictions_gives_a_page_with_the_cases_and_the_source_of_trees(folder):
    rows = [line.split("\t") for line in Path("mine/test.tsv").read_text().splitlines()]
    Path("p.txt").write_text("".join(f"{'ANT' if c == 'deep' else t}\n" for _, t, c in rows))
    report(["--task", folder, "--models", "theirs=answers:p.txt", "--out-dir", "out"])
    with Path("out/tables/profile.csv").open() as file:
        found = {
            r["ability"]: r["accuracy"] for r in csv.DictReader(file) if r["model"] == "theirs"
        }
    assert [*found] == [
        *("In distribution", "Benchmark", "Length", "Depth"),
        *("New combinations", "Words in new roles", "Consistency"),
    ]
    assert [found[a] for a in ("In distribution", "Length", "Depth")] == ["", "1.0", "0.0"]
    assert "Trees come from the outputs&#39; brackets" in Path("out/index.html").read_text()
    assert Path("out/figures/mine_validation.cases.pdf").exists()


def test_predictions_that_are_short_or_in_another_order_are_refused(refusal):
    targets = [" ".join(item.pair.output) for item in load_task("length").split.test]
    line = ["validation", "--task", "length", "--models", "answers:p.txt", "--out-dir", "out"]
    Path("p.txt").write_text("\n".join(targets[1:]))
    assert "3919 answers for 3920 queries" in refusal(score, *line)
    Path("p.txt").write_text("\n".join(Random(0).sample(targets, len(targets))))
    assert "another order" in refusal(score, *line)
    assert not Path("out").exists()


def test_an_export_has_bare_prompts_and_comes_back_whole(folder):
    export(["--task", folder, "--validation", "--out", "q.jsonl"])
    rows = [json.loads(line) for line in Path("q.jsonl").read_text().splitlines()]
    assert all(row["prompt"] == row["input"] for row in rows)
    Path("a.jsonl").write_text("\n".join(json.dumps(r | {"reply": r["completion"]}) for r in rows))
    assert mlc_lab.evaluate(["answers:a.jsonl"], task=folder).summaries[0].accuracy == 1


@pytest.mark.parametrize("model", ["mlc_transformer", "mlc_lstm", "mlc_decoder"])
def test_a_network_trains_on_a_split_and_a_token_that_it_lacks_is_counted(folder, model, capsys):
    with Path("mine/test.tsv").open("a") as file:
        file.write("big yak\tBIG ( YAK )\tnew\n")
    path = mlc_lab.train(model, task=folder, out_dir="net", max_steps=2, settings={"width": 16})
    result = mlc_lab.evaluate([path], task=folder, limit=2)
    assert result.predictions.query("status == 'unknown_token'")["input"].tolist() == ["big yak"]
    assert result.summaries[0].trained_on == "no"
    assert "1 of its answers (11.1%) have the status 'unknown_token'" in result.caveats()["net"]
    assert "trained on renamed episodes" not in result.caveats()["net"]
    ask(["--models", str(path), "big cat", "dog"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["big", "dog"]


def test_only_a_network_that_held_them_out_is_scored_on_held_out_pairs(folder):
    ours = mlc_lab.train(task=folder, out_dir="a", max_steps=1, settings={"width": 16})
    Path("all").mkdir()
    Path("all/train.tsv").write_text(Path("mine/train.tsv").read_text())
    write("all/dev.tsv", [phrase(("big",), "fox", 1)])
    write("all/test.tsv", [phrase(("big",), "fox", 2)])
    other = mlc_lab.train(task="all", out_dir="b", max_steps=1, settings={"width": 16})
    found = profile({"ours": ours, "other": other}, folder, episodes=4)
    assert found["ours"]["In distribution"] is not None
    assert found["other"]["In distribution"] is None
    held_out = mlc_lab.sample(probe="in_distribution", task=folder, episodes=4)
    asked = mlc_lab.evaluate({"ours": ours, "other": other}, held_out)
    said = {label: " ".join(own) for label, own in asked.caveats().items()}
    assert "4 of the 4 episodes are from its training split" in said["other"]
    assert "training split" not in said["ours"]


def test_a_network_of_another_task_is_refused(refusal):
    line = ["validation", "--task", "length", "--models", "lstm", "--out-dir", "out"]
    assert "does not know the word" in refusal(score, *line)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlc_transformer", "mlc_lstm", "mlc_decoder", "mlc_relational"])
def test_each_analysis_runs_on_a_split_or_says_what_it_needs(name):
    few = {"max_steps": 2, "settings": TINY_MODELS[name]}
    path = mlc_lab.train(name, task="length", out_dir="net", **few)
    result = experiments.inspect([path], "out", task="length", episodes=24)
    assert {row["analysis"] for row in result.table("findings.csv")} >= {"decode", "patch"}
    patched = result.frame("findings.csv").query("analysis == 'patch'")
    assert not patched["where"].str.contains("embedding").any()
    notes = [
        note for p in json.loads(result.text("analyses.json"))["pieces"] for note in p["notes"]
    ]
    assert any("attribute does not apply" in note and "no support" in note for note in notes)


@pytest.mark.slow
def test_edits_are_decoded_from_their_steps_and_patched_from_the_ideal_learners_twins():
    result = experiments.inspect(
        ["relational_edits"], "out", task="edits", episodes=8, analyses=["decode", "patch"]
    )
    found = {row["question"]: float(row["value"]) for row in result.table("findings.csv")}
    assert found["depth of a query word"] > 0.5
    assert "word at the word: whole answer" in found


# Files


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.tsv": "a\tA\n"}, r"no file test\.\*"),
        ({"train.tsv": "", "test.tsv": "a\tA\n"}, "train.tsv holds no pairs"),
        ({"train.tsv": "a\tA\n", "test.tsv": "a\tA\n"}, "the same pairs"),
        ({"train.tsv": "a\tA\n", "train.csv": "a,A\n", "test.tsv": "b\tB\n"}, "might each be"),
        ({"train.tsv": "a\tA\nb\tB\n", "test.tsv": "A B\ta b\n"}, "other columns"),
    ],
)
def test_a_folder_that_is_no_split_is_refused(files, message):
    Path("mine").mkdir()
    for name, text in files.items():
        Path("mine", name).write_text(text)
    with pytest.raises(UserError, match=message):
        load_task("mine")


def test_swapped_files_of_a_published_split_are_refused():
    for part, pairs in zip(("test", "train"), scan.length(), strict=True):
        write(f"mine/{part}.tsv", [map(" ".join, pair) for pair in pairs])
    with pytest.raises(UserError, match="swapped"):
        load_task("mine")


def test_parallel_files_are_a_folder_and_a_folder_never_takes_a_published_name():
    for name, text in {"train.src": "a\nb", "train.tgt": "A\nB", "test.src": "a b"}.items():
        write(f"cogs/{name}", [[text]])
    write("cogs/test.tgt", [["A B"]])
    task = load_task("./cogs")
    assert (task.name, task.split.test[0].pair) == ("cogs (folder)", (("a", "b"), ("A", "B")))


@pytest.fixture
def server(monkeypatch):
    """Serves two small files as MCD1. `faults` says what goes wrong."""
    files = {"train": b"IN: walk OUT: I_WALK\n", "test": b"IN: run OUT: I_RUN\n"}
    faults, asked = set(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            content = files["train" if "train" in self.path else "test"]
            self.send_response(404 if "missing" in faults else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(
                content[:5] if "cut" in faults else content.swapcase() if faults else content
            )

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("MLC_DATA_HOST", f"http://127.0.0.1:{served.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MLC_DATA", "data")
        monkeypatch.setenv("MLC_CACHE", "cache")
        for part, content in files.items():
            sha256 = hashlib.sha256(content).hexdigest()
            monkeypatch.setitem(fixed_splits.SHA256, fixed_splits.FILES["mcd1"][part], sha256)
        yield faults, asked
        served.shutdown()
    # Pooch leaves the connection of a failed download to the garbage collector.
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        gc.collect()


def test_a_split_is_downloaded_once_and_the_data_folder_comes_first(server):
    _, asked = server
    for _ in range(2):
        assert load_task("mcd1").split.train == [Example(("walk",), ("I_WALK",))]
    commit = "/SegwangKim/SCAN/9da9c8af84509a66e10dfbdfefb3d1e83f3d0bea/mcd_split"
    assert asked == [f"{commit}/tasks_train_mcd1.txt", f"{commit}/tasks_test_mcd1.txt"]
    write("data/scan/tasks_train_mcd1.txt", [["IN: look OUT: I_LOOK"]])
    task = load_task("mcd1")
    assert (task.name, task.split.train[0].input) == ("mcd1 (other files)", ("look",))


@pytest.mark.parametrize(
    ("fault", "message"), [("other", "wrong SHA-256"), ("cut", "failed"), ("missing", "404")]
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_bad_download_names_its_cause_and_leaves_nothing(server, refusal, fault, message):
    server[0].add(fault)
    said = refusal(audit, "--task", "mcd1")
    assert message in said
    assert "http://127.0.0.1" in said
    assert str(Path("data/scan/tasks_train_mcd1.txt")) in said
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_the_hashes_are_those_of_the_published_files(shared):
    for file, sha256 in fixed_splits.SHA256.items():
        assert hashlib.sha256((shared / file).read_bytes()).hexdigest() == sha256


# Logical forms


def tokens(text):
    return tuple(text.split())


@pytest.mark.slow
def test_forms_without_variables_are_slogs_and_the_tags_are_cogss_own_cases(shared):
    task, slog = load_task("cogs_varfree"), dict(load_task("slog").split.train)
    both = [pair for pair in task.split.train if pair.input in slog]
    assert len(both) == 23_000
    # SLOG spells this one word otherwise.
    assert all(slog[pair.input] == pair.rename({}, {"tv": "TV"}).output for pair in both)
    assert len(task.split.test) == 21_000
    for pair, case in task.split.test[::10]:
        facts = task.novelty.facts(pair)
        assert not facts["deeper"] or case.endswith("_recursion")
        assert not facts["new_combination"] or case == "obj_pp_to_subj_pp"
        assert facts["new_role"] or case in cogs.STRUCTURAL_CASES


def test_the_semantic_match_ignores_order_and_numbers_and_nothing_else():
    form = tokens("see ( agent = * dog , theme = Emma )")
    assert cogs.differ_only_in_order(tokens("see ( theme = Emma , agent = * dog )"), form)
    assert not cogs.differ_only_in_order(tokens("see ( theme = * dog , agent = Emma )"), form)
    form = tokens("cat ( 1 ) ; dog ( 4 ) ; see ( 2 ) AND agent ( 2 , 1 ) AND theme ( 2 , 4 )")
    same = "dog ( 1 ) ; cat ( 9 ) ; theme ( 7 , 1 ) AND see ( 7 ) AND agent ( 7 , 9 )"
    assert cogs.are_the_same_graph(tokens(same), form)
    for wrong in (("7 , 9", "7 , 1"), ("7 , 9", "9 , 7"), ("9", "1"), ("cat", "* cat")):
        assert not cogs.are_the_same_graph(tokens(same.replace(*wrong)), form)


def test_recogs_gets_both_scores():
    form = "{} ( 1 ) ; run ( 2 ) AND agent ( 2 , 1 )".format
    write("re/train.tsv", [(f"a {noun} ran", form(noun)) for noun in NOUNS[1:]])
    write("re/test.tsv", [("a ant ran", form("ant"))])
    Path("p.txt").write_text(form("ant").replace("1", "8"))
    cases = mlc_lab.evaluate(["answers:p.txt"], task="re").table("cases.csv")
    assert {row["match"]: row["accuracy"] for row in cases} == {"exact": "0.0", "semantic": "1.0"}


@pytest.mark.parametrize("text", ["f ( a", "f ) a (", "f ( a ]"])
def test_brackets_that_do_not_match_give_no_tree(text):
    assert bracket_tree(tokens(text)) is None


# Induced grammars


def repeats(folder, shuffled=False):
    """A language without brackets, whose test items nest more deeply than training's."""

    def pairs(depth):
        for noun, words in product(NOUNS, product(("twice", "loudly", "after"), repeat=depth)):
            output = [noun.upper()]
            for word in words:
                output = {
                    "twice": output * 2,
                    "loudly": [*output, "!"],
                    "after": ["THEN", *output],
                }[word]
            yield " ".join([noun, *words]), " ".join(output)

    inputs, outputs = zip(*(pair for depth in range(4) for pair in pairs(depth)), strict=True)
    outputs = Random(0).sample(outputs, len(outputs)) if shuffled else outputs
    write(f"{folder}/train.tsv", zip(inputs, outputs, strict=True))
    write(f"{folder}/test.tsv", [*pairs(4)][::7])
    return folder


def test_a_grammar_that_fits_is_printed_answers_and_gives_the_trees(capsys):
    audit(["--task", repeats("mine"), "--out-dir", "audit"])
    assert "1 twice -> 1 1" in capsys.readouterr().out
    assert "100.0% of held-out training pairs. It fits." in Path("audit/grammar.txt").read_text()
    found = profile(["induced"], "mine")["induced"]
    assert found["Benchmark"] == found["Depth"] == found["Consistency"] == 1
    nearest = Result("suite/validation").predictions.query("model == 'nearest'").iloc[0]
    assert json.loads(nearest["steps"])[-1] == [4, "ant", "ANT"]


def test_an_audit_leaves_no_grammar_of_an_earlier_split():
    mlc_lab.audit(task=repeats("mine"), out_dir="audit")
    for side, name in (("train", "Emma"), ("test", "Liam")):
        write(f"forms/{side}.tsv", [(f"{name} ran .", f"run ( agent = {name} )")])
    mlc_lab.audit(task="forms", out_dir="audit")
    assert Path("audit/grammar.txt").read_text() == "This audit induced no grammar.\n"


def test_no_tree_is_taken_from_a_grammar_that_does_not_fit():
    measures = mlc_lab.audit(task=repeats("mine", shuffled=True), out_dir="audit")
    assert measures.set_index("measure")["value"].isna()["deeper"]
    assert "It does not fit" in Path("audit/grammar.txt").read_text()
    assert load_task("mine").novelty.source is None


def test_induced_learns_from_a_support_and_does_not_guess():
    support = {"dax": "RED", "lug": "BLUE", "dax fep": "RED RED"}
    right, none = mlc_lab.load("induced").ask(support, ["lug fep", "wif fep"])
    assert (right, none.reason) == ("BLUE BLUE", "no_parse")


def test_half_of_a_batch_is_sampled_and_test_inputs_can_be_thrown_away():
    split = load_task(repeats("mine")).split
    planner, tested = Planner(split, Path(), None), {item.pair for item in split.test}
    for drops in (False, True):
        recipe = Recipe(method="grammar_samples", train={}, drops_test_inputs=drops)
        mixture = planner.plan(recipe, 0).corpus.mixture
        drawn = [mixture.at(0, place)[1].queries[0] for place in range(2000)]
        assert tested.isdisjoint(drawn) == drops
        assert 0 < sum(pair not in split.train for pair in drawn) < 1100


# The machine's cache


def test_the_cache_gives_the_same_files_and_never_those_of_other_settings(monkeypatch):
    def battery(out_dir, **options):
        drawing = experiments.Drawing(exclude="none", training_data=[])
        options |= {"probes": ["swap_span"], "episodes": 2, "drawing": drawing}
        result = experiments.battery(["ideal_open"], out_dir, **options)
        return result.text("predictions.csv"), result.text("episodes.jsonl"), result.run["settings"]

    first, other = battery("first"), battery("other", seed=1)
    assert first != other
    with monkeypatch.context() as patch:
        for name in ("IdealOpen.answer", "Drawing.sample", "determined"):
            patch.setattr(f"mlc_lab.tasks.colours.family.{name}", None)
        assert battery("again") == first
    for file in Path(os.environ["MLC_CACHE"]).glob("computed/*"):
        file.write_bytes(file.read_bytes()[:20])
    assert battery("after damage") == first


def test_an_edited_folder_gets_controls_of_its_own(folder):
    before = mlc_lab.evaluate(["nearest"], task=folder).summaries[0].accuracy
    with Path("mine/train.tsv").open("a") as file:
        file.write("big fox\tBIG ( FOX )\n")
    assert mlc_lab.evaluate(["nearest"], task=folder).summaries[0].accuracy > before


def postfix(rng, depth):
    """An expression, its prefix form and its nesting. `neg` stands where a numeral may."""
    operator = rng.choice(["", "neg", "plus", "over"]) if depth else ""
    if not operator:
        return (word := rng.choice(NOUNS)), word.upper(), 0
    parts = [postfix(rng, depth - 1) for _ in range(1 if operator == "neg" else 2)]
    words, outputs, depths = zip(*parts, strict=True)
    outputs = outputs[::-1] if operator == "over" else outputs
    return " ".join([*words, operator]), " ".join([operator.upper(), *outputs]), 1 + max(depths)


@pytest.mark.slow
def test_induced_trees_give_the_true_depth_and_only_well_formed_swaps(capsys):
    rng = Random(0)
    train = dict.fromkeys(postfix(rng, 2) for _ in range(1200))
    test = [
        item for item in dict.fromkeys(postfix(rng, 3) for _ in range(120)) if item not in train
    ]
    write("postfix/train.tsv", [item[:2] for item in train])
    write("postfix/test.tsv", [item[:2] for item in test])
    rows = mlc_lab.evaluate(["induced"], task="postfix").predictions
    assert rows["depth"].tolist() == [depth for *_, depth in test]
    changed = experiments.consistency(["induced"], "changed", task="postfix").predictions
    assert (changed["condition"] == "substitute").sum() > len(test)
    assert changed["correct"].all()
    ask(["--task", "postfix", "--models", "induced", "ant", "ant neg"])
    assert capsys.readouterr().out.split()[3:] == [
        "ant",
        "induced",
        "ANT",
        "ant",
        "neg",
        "induced",
        "NEG",
        "ANT",
    ]


TESTED = [phrase(["big", "old"], noun) for noun in NOUNS]


def small_split(test=TESTED):
    Path("small").mkdir()
    train = [phrase([rule], noun) for rule, noun in product(RULES, NOUNS)]
    for part, rows in {"train": train, "test": test}.items():
        Path(f"small/{part}.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    return "small"


def test_plain_lines_for_a_part_of_the_test_set_are_not_laid_against_a_random_sample():
    Path("first.txt").write_text("".join(f"{output}\n" for _, output in TESTED[:3]))
    with pytest.raises(UserError, match="for which of the test items"):
        mlc_lab.evaluate(["answers:first.txt"], task=small_split(), limit=3)


def test_no_learner_is_asked_held_out_pairs_that_it_learned_from():
    with pytest.raises(UserError, match="'nearest' may have learned from them"):
        experiments.battery(["nearest"], "out", task=small_split())


def test_replies_of_two_lines_in_a_middle_column_and_a_declared_lack_of_answer_are_read():
    task = small_split()
    rows = [f'{words}\t"So.\n<answer>{output}</answer>"\t0\n' for words, output in TESTED]
    Path("a.tsv").write_text("".join(["input\treply\tcut_off\n", *rows]))
    declined = ({"input": words, "prediction": None, "status": "no_answer"} for words, _ in TESTED)
    Path("b.jsonl").write_text("\n".join(map(json.dumps, declined)))
    result = mlc_lab.evaluate(["answers:a.tsv", "answers:b.jsonl"], task=task)
    assert [summary.accuracy for summary in result.summaries] == [1, 0]


def test_a_pair_under_two_cases_counts_once_in_each():
    task = small_split([(*TESTED[0], "one"), (*TESTED[1], "one"), (*TESTED[0], "two")])
    assert [*mlc_lab.evaluate(["nearest"], task=task).predictions["case"]] == ["one", "one", "two"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"nl": "a b\nb a\n", "lf": "A B\nB A\n"}, "might hold the inputs"),
        ({"csv": "question,answer,source\na,A,web\n"}, "might each be the input"),
    ],
)
def test_a_folder_whose_inputs_could_be_either_of_two_is_refused(files, message):
    Path("either").mkdir()
    for part, (ending, text) in product(("train", "test"), files.items()):
        Path(f"either/{part}.{ending}").write_text(text)
    with pytest.raises(UserError, match=message):
        load_task("either")


def test_other_tools_ask_for_no_mark_on_a_split():
    family = load_task(small_split())
    rows = [*query_rows({"validation": family.whole_test()}, family)]
    assert b"strict" not in lm_eval_task(rows, Path(), "mine")[Path("task.yaml")]
    given = {key: [row[key] for row in rows] for key in ("completion", "target", "prompt")}
    rewards = language.binary_reward(given["completion"], given["target"], prompts=given["prompt"])
    assert rewards == [1] * len(TESTED)
