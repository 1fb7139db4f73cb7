import json
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from mlc_lab import Example, UserError, audit
from mlc_lab.core.trees import Node
from mlc_lab.tasks.pairs import cogs, scan
from mlc_lab.tasks.pairs.fixed_splits import GENERATED, load_fixed_split, read_fixed_split
from mlc_lab.tasks.pairs.pair_files import items_by_line

ROWS = [("A cat ran .", "* cat ( x _ 1 ) ; run . agent ( x _ 2 , x _ 1 )"), ("Zoë", "Zoë")]
PAIRS = [Example(tuple(i.split()), tuple(o.split())) for i, o in ROWS]


def read_items(path):
    return list(items_by_line(path).values())


def saved(text, name="pairs.txt"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def laid_out(template):
    return "".join(template.format(i=i, o=o) for i, o in ROWS)


@pytest.mark.parametrize(
    ("name", "file"),
    [("add_jump", "addprim_jump"), ("length", "length"), ("around_right", "template_around_right")],
)
def test_generated_splits_equal_the_published_files(shared, name, file):
    for ours, part in zip(GENERATED[name](), ("train", "test"), strict=True):
        theirs = read_items(shared / "scan" / f"tasks_{part}_{file}.txt")
        assert Counter(ours) == Counter(item.pair for item in theirs)


def test_the_sizes_of_scan():
    assert len(scan.commands()) == 20_910
    sizes = {name: tuple(map(len, split())) for name, split in GENERATED.items()}
    assert sizes == {
        "add_jump": (14670, 7706),
        "length": (16990, 3920),
        "around_right": (15225, 4476),
    }
    depths = {"walk": 0, "turn left": 1, "walk around left twice": 3, "run and look left": 2}
    assert {text: scan.commands()[tuple(text.split())].depth for text in depths} == depths


def test_holding_out_spares_the_bare_jump():
    split = load_fixed_split("add_jump", None).holding_out(1400)
    assert Counter(split.train)[Example(("jump",), ("I_JUMP",))] == 1467
    assert len(split.held_out) == 1320
    assert set(split.held_out).isdisjoint(split.train)


@pytest.mark.slow
def test_cogs_is_tuned_on_its_dev_file_and_scored_without_it(shared):
    split = load_fixed_split("cogs", shared).apart_from_dev().holding_out(300)
    assert (len(split.train), len(split.dev), split.language) == (23_855, 2100, "cogs")
    assert 18_890 <= len(split.test) <= 18_900
    assert {item.pair for item in split.test}.isdisjoint(split.dev)
    cases = {item.case for item in split.test}
    assert len(cases) == 21
    assert cases > cogs.STRUCTURAL_CASES
    assert {"cat", "Emma"} < split.primitives
    assert split.primitives.isdisjoint({"agent", "AND", "3", "x"})


def test_a_logical_form_becomes_its_dependency_tree():
    form = "want . agent ( x _ 1 , Ava ) AND want . xcomp ( x _ 1 , x _ 3 )"
    form += " AND run . agent ( x _ 3 , Ava )"
    agent = Node("agent", (Node("Ava"),))
    tree = cogs.dependency_tree(tuple(form.split()))
    assert tree == Node("want", (agent, Node("xcomp", (Node("run", (agent,)),))))
    assert cogs.depth_of(tree) == 2
    assert cogs.depth_of(cogs.dependency_tree(tuple(f"* cat ( x _ 9 ) ; {form}".split()))) == 2
    assert cogs.depth_of(Node("AND", (Node("cat", (Node("*"),)), Node("dog")))) == 0
    for malformed in ("I_JUMP I_JUMP", "f . r ( a , b ) AND g . r ( b , b )"):
        assert cogs.dependency_tree(tuple(malformed.split())) is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", laid_out('{i}\t"{o}"\t\r\n\t\t\r\n')),
        ("a.csv", laid_out('{i},"{o}"\n')),
        ("a.txt", "source ||| target\n" + laid_out("{i} ||| {o}\n")),
        ("a.csv", laid_out('{i};"{o}"\r')),
        (
            "a.csv",
            "\ufeffsep=;\r\nMy pairs;;\r\n;;\r\nOutput ;id;INPUT\r\n"
            + laid_out('"{o}";7;{i}\r\n;;\r\n'),
        ),
        ("é b.CSV", ",sentence,logical_form\n" + laid_out('0,{i},"{o}"\n')),
        ("a.csv", "#,input,output,source\n" + laid_out('#1, {i}, "{o}",mine\n')),
        ("a.tsv", "# output\tinput\n" + laid_out("{o}\t{i}\n# output\tinput\n")),
        ("a.csv", "input,output,note\n" + laid_out('{i},"{o}","two\nlines, here"\n')),
        ("a.csv", laid_out('IN: {i},"OUT: {o}",,\n,,,\n')),
        ("a.csv", laid_out('"IN: {i} OUT: {o}"\n')),
        ("a.csv", laid_out("IN: {i} OUT: {o};;\n")),
        ("a.json", "\n".join(json.dumps({"Target": o.split(), "source": i}) for i, o in ROWS)),
    ],
)
def test_tables_as_spreadsheets_lay_them_out_give_the_same_pairs(name, text):
    assert [item.pair for item in read_items(saved(text, name))] == PAIRS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("IN: a OUT: A\n\nIN: b B\n", "line 3"),
        ("IN: a\nIN: b OUT: B\n", "line 1"),
        ("IN: a OUT: A\nIN: b OUT:\n", "line 2: The output is empty"),
        ("a\tA\nb\tB\nc\n", "line 3"),
        ("walk\tW\nin\tout\nrun\tR\n", "line 2 might be a header, or a row"),
        ("0\t1\n0 + 1\t1\n", "header that pandas makes up"),
        *(
            (f"in\tout\na\t{cell}\nb\t[]\n", "might be a list of tokens")
            for cell in ("[1, 2]", "[ 1 10]", "('A',)", "[np.str_('A')]", 'c("A", "B")')
        ),
        ("in\tout\n# a\tA\n", "line 2 might be a comment or a row"),
        ("a,A\nb,B\n", "line 1 has one cell.*Part them by a tab"),
        ("in,out\na,A\nc,C , D\n", "line 3"),
        ("input;output\na;A\n;B\n", "line 3: The input is empty"),
        ('{"input": "a", "output": "A"}\n{"input": "b"}\n', "line 2"),
        ('{"input": "a", "output": "A"}\n{"input": "b", "output": null}\n', "line 2"),
        ('in,out\nb,"B\nc,C\n', "line 2: Its quotation marks"),
        ("sentence,lf,source\na,A,mine\n", "line 1: 'sentence' and 'source'"),
        ("1\ta\tA\n2\tb\tB\n", "might number its rows"),
        ('[{"input": "a", "output": "A"},\n{"input": "b", "output": "B"}]', "JSON Lines"),
        ("IN: a OUT: A\tprim\nIN: b OUT: B B\tother\n", "line 1: what follows the tab"),
        ("\n# nothing\n", "no pairs"),
        ("a , b\tA\tcase\tnote\nc , d\tC\tcase\tnote\n", "line 1: Expected 3 cells"),
        ('{"input": "a", "output": ["A", null]}', "line 1: Expected a text"),
        ('{"input": "a", "output": {"A": 1}}', "line 1: Expected a text"),
        ('{"input": "a", "output": true}', "line 1: A truth value"),
        ("a\tA\n".encode("utf-16-le"), "line 1: .*save the file as UTF-8"),
    ],
)
def test_a_malformed_line_names_its_file_and_number(text, message):
    with pytest.raises(UserError, match=f"pairs.txt.*{message}"):
        read_items(saved(text))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"input": ["a", "a a"], "output": ["A", "A A"]}', "list of several texts"),
        ("a.jsonl", '{"question": "a b", "answers": ["A B", "B A"]}', "list of several texts"),
        ("a.txt", "IN: a OUT: A\tshort\t1\nIN: b OUT: B\tlong\t2\n", "further column"),
        ("a.txt", "IN: a OUT: A\nIN: a a OUT: A A\tlong\n", "line 2: .*further column"),
        ("a.csv", "IN: a OUT: A,short\nIN: a a OUT: A A,long\n", "further column"),
        ("a.csv", "IN: a;OUT: A;short\nIN: a a;OUT: A A;long\n", "further column"),
        ("a.csv", "0,IN: a OUT: A\n1,IN: a a OUT: A A\n", "whole pair in one cell"),
        ("a.tsv", "IN: a OUT: A\tx\nb\tB\nc\tC\n", "whole pair in one cell"),
        ("a.csv", "a f b,f ( a , b )\nb f a,f ( b , a )\n", "line 1: .*quotation marks"),
        ("a.csv", "input,output,case\na f b,f(a,b)\n", "line 2: .*quotation marks"),
    ],
)
def test_other_columns_and_other_pairs_never_run_into_a_pair(name, text, message):
    with pytest.raises(UserError, match=message):
        read_items(saved(text, name))


def test_commas_within_the_outputs_of_a_csv_file_of_lines_are_kept():
    items = read_items(saved('"IN: a OUT: f(a,b)"\n"IN: b OUT: f(b,a)"\n', "a.csv"))
    assert [item.pair.output for item in items] == [("f(a,b)",), ("f(b,a)",)]


def test_outputs_without_a_role_are_no_logical_forms_of_cogs():
    train = saved("red ball\tred ( ball )\nbig cube\tbig ( cube )\n", "train.tsv")
    test = saved("red cube\tred ( cube )\n", "test.tsv")
    assert read_fixed_split("own", train, test).language is None
    assert audit(train, test).set_index("measure").value["new_compounds"] == 1


def test_a_semicolon_that_ends_a_token_is_no_empty_cell():
    items = read_items(saved("IN: a OUT: c:#00f;\nIN: a a OUT: c:#00f; c:#00f;\n"))
    assert {colour for item in items for colour in item.pair.output} == {"c:#00f;"}


def test_numbers_in_json_lines_are_tokens_as_written():
    (item,) = read_items(saved('{"input": [1.50, "+", 1e3], "output": 1001.50}'))
    assert item.pair == Example(("1.50", "+", "1e3"), ("1001.50",))


def test_dev_items_leave_the_test_set():
    train, test = saved("a\tA\nb\tB\n", "train.tsv"), saved("a b\tA B\nb a\tB A\n", "test.tsv")
    split = read_fixed_split("own", train, test, saved("a b\tA B\n", "dev.tsv")).apart_from_dev()
    assert split.dev == [Example(("a", "b"), ("A", "B"))]
    assert [item.pair for item in split.test] == [Example(("b", "a"), ("B", "A"))]


@pytest.mark.parametrize(
    "rows",
    [
        [("#love it", "POS"), ("#1 fan", "#1"), ("it", "NONE")],
        [("US", "us"), ("us", "US"), ("NA", "null"), ("007", "1.50")],
        [("a", "A"), ("b", "B"), ("in: x", "out: y")],
        [("say hi", '"hi"'), ("go", "GO"), ("stop", "STOP")],
        [('" hi " he said', 'SAY " hi "'), ('"', '"')],
    ],
)
@pytest.mark.parametrize("suffix", ["tsv", "csv", "jsonl", "parquet"])
def test_a_users_tokens_are_never_changed(rows, suffix):
    table, path = pd.DataFrame(rows, columns=["input", "output"]), Path(f"a.{suffix}")
    write = {
        "tsv": lambda: saved("\n".join(map("\t".join, [table.columns, *rows])), path),
        "csv": lambda: table.to_csv(path, index=False),
        "jsonl": lambda: table.to_json(path, orient="records", lines=True),
        "parquet": lambda: table.to_parquet(path),
    }
    write[suffix]()
    assert [tuple(map(" ".join, item.pair)) for item in read_items(path)] == rows


def test_commas_and_semicolons_that_part_a_table_equally_well_are_refused():
    with pytest.raises(UserError, match="commas or by semicolons"):
        read_items(saved("a;b,A\n", "a.csv"))


def test_what_a_test_set_shares_with_training_and_what_it_lacks_is_counted():
    train = saved("a\tA\nb\tB\nb a\tB A\n", "train.tsv")
    test = saved("a\tA\nb\tA\nc a\tC A\nc\tC\na b\tA B\n", "test.tsv")
    overlap = read_fixed_split("own", train, test).overlap()
    assert "also stand in training: 1, and with another output there: 1" in overlap
    assert "never seen in training: 2 (c C), in 2 items" in overlap
