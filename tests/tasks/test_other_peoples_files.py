"""The layouts of the published MLC code, ReCOGS, SLOG and PCFG SET, on small made-up files."""

import csv
import gzip
import hashlib
import json
import re
import shutil
import sys
from collections import namedtuple
from pathlib import Path
from types import ModuleType

import pytest
import torch
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.study import main as study

from mlc_lab import Example, UserError
from mlc_lab.models import checkpoints
from mlc_lab.models.checkpoints import build_network, read_checkpoint
from mlc_lab.models.decoding import NetworkLearner, symbol_log_likelihoods
from mlc_lab.studies.splits import breakdown
from mlc_lab.tasks.colours.people import People
from mlc_lab.tasks.datasets import open_split
from mlc_lab.tasks.pairs import cogs, scan
from mlc_lab.tasks.pairs.fixed_splits import load_fixed_split, read_fixed_split
from mlc_lab.tasks.pairs.pair_files import items_by_line
from mlc_lab.training.maml import similarity

CASES = Path(__file__).parents[1] / "cases"


def read_items(path):
    return list(items_by_line(path).values())


def saved(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def pair(words, output):
    return Example(tuple(words.split()), tuple(output.split()))


def split_of(folder, extension="tsv"):
    return read_fixed_split("own", folder / f"train.{extension}", folder / f"test.{extension}")


def spelt(tree):
    return tree.rule + f"({' '.join(map(spelt, tree.children))})" * bool(tree.children)


def tree_of(form):
    return cogs.dependency_tree(tuple(form.split()))


@pytest.fixture
def data_human(shared):
    folder = Path(
        shutil.copytree(shared / "human", "MLC/data_human", copy_function=shutil.copyfile)
    )
    for inner in (folder, *filter(Path.is_dir, folder.rglob("*"))):
        inner.chmod(0o755)
    (folder / "open_ended_all/train").mkdir(parents=True)
    (folder / "open_ended").rename(folder / "open_ended_all/val")
    return folder


def test_people_score_the_same_in_the_published_layout(shared, data_human, capsys):
    assert People.read(data_human) == People.read(Path("MLC")) == People.read(shared / "human")
    score(["human", f"--data={data_human}", "--models=oracle", "--namings=2", "--out-dir=out"])
    assert "80.739%" in capsys.readouterr().out


def test_peoples_answers_that_are_missing_or_of_another_task_are_named(data_human, caplog):
    (data_human / "data_behavior_probes/val/concat_32.txt").unlink()
    shutil.copytree(data_human / "open_ended_all/val", data_human / "open_ended")
    assert len(People.read(data_human).biases["open_ended", "one_to_one"]) == 29
    assert "bias tasks concat_32" in caplog.text
    assert re.search("passing over .*open_ended_all", caplog.text)
    shutil.copy(data_human / "few_shot/val_behavior/03.txt", data_human / "open_ended")
    with pytest.raises(UserError, match=r"03\.txt.* seven open-ended inputs"):
        People.read(data_human)


def published_variant(shared, monkeypatch, *, nested=False, module="datasets", pad="named"):
    content = checkpoints.read(shared / "original_checkpoint/net-small.pt")
    monkeypatch.setitem(sys.modules, module, home := ModuleType(module))
    home.Lang = type("Lang", (), {"__module__": module})
    for side, old in content["langs"].items():
        content["langs"][side] = lang = home.Lang()
        lang.symbol2index = {s: i for s, i in old.symbol2index.items() if s != "PAD"}
        if pad == "named":
            lang.symbol2index = old.symbol2index
    weights = content["nets_state_dict"]
    if pad == "without_a_row":
        for name in ("input_embedding.weight", "output_embedding.weight", "out.weight", "out.bias"):
            weights[name] = weights[name][:-1].clone()
    content |= {"nets_state_dict": {"net": weights} if nested else weights, "args": None}
    torch.save(content, path := Path("net.pt"))
    monkeypatch.delitem(sys.modules, module)
    return build_network(read_checkpoint(path), path, None).eval()


@pytest.mark.parametrize(
    "variant",
    [
        {"nested": True},
        {"module": "train_lib"},
        {"pad": "unnamed"},
        {"pad": "without_a_row"},
        {"nested": True, "module": "train_lib", "pad": "without_a_row"},
    ],
    ids=str,
)
def test_each_variant_of_a_published_checkpoint_gives_its_answers(
    shared, monkeypatch, caplog, variant
):
    network = published_variant(shared, monkeypatch, **variant)
    assert ("no PAD" in caplog.text) == ("pad" in variant)
    episodes = list(open_split(shared / "algebraic", "val")[:2])
    lines = (shared / "original_checkpoint/expected.jsonl").read_text().splitlines()
    expected, tasks = list(map(json.loads, lines[:20])), [episode.task for episode in episodes]
    answers = NetworkLearner(network).answer_tasks(tasks, cap=10)
    assert [" ".join(a.words) for each in answers for a in each] == [
        row["prediction"] for row in expected
    ]
    outputs = [query.output for episode in episodes for query in episode.queries]
    assert list(map(sum, symbol_log_likelihoods(network, tasks, outputs))) == pytest.approx(
        [row["target_log_likelihood"] for row in expected], abs=5e-3
    )


def test_recogs_trees_keep_their_verbs():
    split = split_of(CASES / "recogs_tree_loses_verbs")
    hugged, poked = split.train[:2]
    assert spelt(split.tree(hugged)) == "hug(agent(Ada) theme(Bo))"
    assert spelt(split.tree(poked)) == "poke(agent(Ada) theme(Bo))"
    assert (split.language, split.depth(hugged)) == ("recogs", 1)
    assert split.primitives == {"Ada", "Bo", "Cy", "Di", "hug", "poke", "wave"}
    assert similarity("tree", split)(slice(0, 1))[0, 1] < 0.9
    assert "semantic exact match" in split.overlap()


def test_a_relative_clause_has_a_depth_and_a_tree():
    split = split_of(CASES / "slog_relative_clause")
    assert spelt(split.tree(split.test[2].pair)) == (
        "hug(agent(Ada) theme(goat(nmod(poke(agent(Bo) theme(goat))))))"
    )
    groups = breakdown(split)
    assert (groups["depth=1"], groups["depth=3"]) == ([0, 1], [2])
    assert "exact match" not in split.overlap()


@pytest.mark.parametrize(
    ("form", "tree"),
    [
        (
            "* cat ( 41 ) ; mat ( 7 ) ; nmod . on ( 41 , 7 ) AND run ( 3 ) AND agent ( 3 , 41 )",
            "run(agent(cat(* nmod.on(mat))))",
        ),
        ("* cat ( 1 ) ; run . agent ( 2 , 1 )", "run(agent(cat(*)))"),
        ("LAMBDA a . LAMBDA e . run ( e ) AND agent ( e , a )", "run(agent(a))"),
        ("agent ( x _ 1 ) AND agent . nmod . in ( x _ 1 , Bo )", "agent(nmod.in(Bo))"),
        ("hug . agent ( x _ 1 , ? ) AND hug . theme ( x _ 1 , Bo )", "hug(agent(?) theme(Bo))"),
        ("? ( 0 ) ; run ( 1 ) AND agent ( 1 , 0 )", "run(agent(?))"),
        (
            "dog ( 4 ) ; * cat ( 1 ) ; nmod ( 4 , 6 ) AND run ( 6 ) AND agent ( 6 , 4 ) AND "
            "nmod ( 1 , 7 ) AND see ( 7 ) AND agent ( 7 , 4 ) AND theme ( 7 , 1 )",
            "cat(* nmod(see(agent(dog(nmod(run(agent(dog))))) theme(cat))))",
        ),
    ],
)
def test_the_trees_of_recogs_and_slog(form, tree):
    assert spelt(tree_of(form)) == tree


@pytest.mark.parametrize(
    "form",
    [
        "cat ( x _ 1 ) AND black ( x _ 1 )",
        "Ada ( 0 ) ; Bo ( 2 ) ; hug ( 0 , 2 )",
        "Ada ( 0 ) ; agent ( 1 , 0 )",
        "cat . big ( x _ 1 )",
        "cat ( c ) AND f . r ( a , b ) AND g . r ( b , a )",
        "hug ( agent = Ada , theme = Bo",
        " AND ".join(f"say . ccomp ( {n} , {n + 1} )" for n in range(300)),
    ],
    ids=lambda form: form[:40],
)
def test_a_form_has_no_tree_rather_than_one_that_loses_a_word(form):
    assert tree_of(form) is None


@pytest.mark.slow
def test_cogs_keeps_the_trees_and_depths_of_release_1_0_0_also_in_recogs_notation(shared):
    split = load_fixed_split("cogs", shared).apart_from_dev()
    Tree = namedtuple("Tree", ["label", "children"])  # As that release printed them.

    def as_then(node):
        return Tree(node.rule, tuple(map(as_then, node.children)))

    found = repr([(as_then(split.tree(each)), split.depth(each)) for each in split.pairs])
    assert hashlib.sha256(found.encode()).hexdigest().startswith("07f7560a3c9d5c5b")
    for each in split.pairs[::20]:
        form = " ".join(each.output).replace("x _ ", "")
        term = r"(\w\w+) \. ([a-z]+(?: \. \w+)?) \( (\w+) ,"
        form = re.sub(term, r"\1 ( \3 ) AND \2 ( \3 ,", form)
        assert tree_of(form) == split.tree(each)


@pytest.mark.parametrize("language", ["cogs", "scan"])
def test_the_line_that_turns_off_a_splits_trees_is_named(caplog, language):
    pairs = [command.pair for command in list(scan.commands().values())[:9]]
    if language == "cogs":
        pairs = split_of(CASES / "slog_relative_clause").train
    saved("train.txt", "\n".join(map(str, pairs)))
    saved("test.txt", f"{pairs[1]}\n\nIN: {pairs[0].input[0]} OUT: run ( Ada\n")
    assert split_of(Path(), "txt").holding_out(1).language is None
    assert re.search(rf"test\.txt, line 3 has no .*{language.upper()}.*\(1 such", caplog.text)


def test_brackets_in_other_data_draw_no_warning(caplog):
    saved("train.tsv", "a\tA\na a\tB\na b\t( A + B )\n")
    saved("test.tsv", "b a\tB\n")
    assert split_of(Path()).language is None
    assert not caplog.text


@pytest.mark.parametrize("side", ["src", "tgt"])
def test_either_of_two_parallel_files_gives_their_pairs(side):
    split = split_of(CASES / "parallel_src_tgt", side)
    assert (len(split.train), len(split.test)) == (20, 4)
    assert split.train[:2] == [pair("flip P1 P2", "P2 P1"), pair("join P1 , P2", "P1 P2")]


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("a.SRC", "a.TRG"),
        ("a.source", "a.target"),
        ("src-train.txt", "tgt-train.txt"),
        ("train_source.txt", "train_target.txt"),
        ("target_domain.src", "target_domain.tgt"),
        ("a.src.gz", "a.tgt.gz"),
        ("train_encode.txt", "train_decode.txt"),
    ],
)
def test_parallel_files_under_their_usual_names(inputs, outputs):
    texts = {inputs: "\ufeffsrc\r\na , b\r\n\r\n# , c", outputs: "tgt\nA B\n\nC\n\n"}
    for name, text in texts.items():
        Path(name).write_bytes(gzip.compress(text.encode()) if "gz" in name else text.encode())
    for name in texts:
        assert [i.pair for i in read_items(Path(name))] == [
            pair("a , b", "A B"),
            pair("# , c", "C"),
        ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.src": "a , b\nc , d\n"}, "a.src seems to hold one side"),
        ({"a.src": "a\nb\n", "a.tgt": "A\n"}, "a.src and a.tgt have 2 and 1 lines"),
        ({"a.src": "a\nb\n\nc\n", "a.tgt": "A\n\nB\nC\n"}, "a.tgt, line 2 is blank"),
        ({"a.src": "# mine\na", "a.tgt": "#\nA"}, "line 1 might be a comment or a pair"),
        ({"a.src": "", "a.tgt": "A"}, "have 0 and 1 lines"),
        ({"a.src": "input\na", "a.tgt": "meaning\nA"}, "line 1 might be a header"),
        ({"a.src": "a", "a.tgt": "A", "a.trg": "B"}, "a.tgt and a.trg might each"),
        ({"a.src": "a\nb", "a.tgt": "A\n\u200bB"}, "a.src and a.tgt, line 2: .*invisible"),
    ],
)
def test_parallel_files_that_may_be_out_of_step_are_refused(files, message):
    for name, text in files.items():
        saved(name, text)
    with pytest.raises(UserError, match=message):
        read_items(Path("a.src"))


def test_the_two_sides_of_training_are_no_split():
    folder = CASES / "parallel_src_tgt"
    with pytest.raises(UserError, match="two sides of the same pairs"):
        read_fixed_split("own", folder / "train.src", folder / "train.tgt")


@pytest.mark.parametrize(("extension", "mark"), [("txt", "\t"), ("csv", ",")])
def test_tables_called_source_and_target_stay_tables(extension, mark):
    source = saved(f"source.{extension}", f"a{mark}A\n")
    split = read_fixed_split("own", source, saved(f"target.{extension}", f"a a{mark}A A\n"))
    assert split.pairs == [pair("a", "A"), pair("a a", "A A")]


def under(header, part):
    rows = (CASES / f"header_src_trg/{part}.tsv").read_text().partition("\n")[2]
    return saved(f"{part}.tsv", header.replace("/", "\t") + "\n" + rows)


@pytest.mark.parametrize(
    "header",
    [
        *("src/trg", "question/query", "input_text/target_text", "query/answer", "inputs/targets"),
        *("SourceSentence/TargetSentence", "src-tokens/tgt-tokens", "input/output/question"),
    ],
)
def test_a_header_is_no_pair(header):
    split = read_fixed_split("own", under(header, "train"), under(header, "test"))
    assert (len(split.train), len(split.test)) == (20, 4)
    assert split.test[0].pair == pair("flip R1 R2", "R2 R1")


@pytest.mark.parametrize("header", ["english/french", "x/y", "input/meaning", "phrase/output"])
def test_a_header_of_unknown_names_is_refused(header):
    with pytest.raises(UserError, match=r"\.tsv, line 1 might be a header"):
        read_fixed_split("own", under(header, "train"), under(header, "test"))


def test_a_label_in_the_first_column_needs_a_header():
    folder = shutil.copytree(CASES / "label_column_first", Path("data"))
    with pytest.raises(UserError, match=r"test\.tsv might hold labels.*Add a header"):
        split_of(folder)
    saved(folder / "test.tsv", "case\tinput\toutput\n" + (folder / "test.tsv").read_text())
    assert split_of(folder).test[0] == (pair("flip R1 R2", "R2 R1"), "step")


@pytest.mark.parametrize(
    "text",
    [
        "ex1\tflip P1 P2\tP2 P1\nex2\tflip P2 P1\tP1 P2\n",
        "flip P1 P2\tstep\tP2 P1\nflip P2 P1\tstep\tP1 P2\n",
        "step\tflip P1 P2\tP2 P1\n",
        "step\tflip P1 P2\nstep\tflip P2 P1\n",
    ],
)
def test_other_misplaced_columns_need_a_header(text):
    with pytest.raises(UserError, match=r"test\.tsv.*Add a header"):
        read_fixed_split("own", CASES / "label_column_first/train.tsv", saved("test.tsv", text))


@pytest.mark.slow
def test_a_study_on_parallel_files_scores_every_test_item(root):
    folder = CASES / "parallel_src_tgt"
    files = [f"--{part}={folder / part}.src" for part in ("train", "test")]
    study([str(root / "tests/formats/1.0.0/tiny_study.json"), *files, "--out-dir=out"])
    rows = csv.DictReader(Path("out/runs.csv").read_text().splitlines())
    counts = (row for row in rows if row["metric"] == "items" and "frequency=" in row["split"])
    assert sum(float(row["value"]) for row in counts) == 4
    assert "18 training pairs, 2 held out" in Path("out/study.json").read_text()
