"""Each kind of file, saved in each of the ways that people, Windows and spreadsheets do."""

import gzip
import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import pytest

from mlc_lab import Example, UserError
from mlc_lab.base.settings import find_config, read_json, read_object, read_settings
from mlc_lab.base.text import MIB, read_text
from mlc_lab.loading import registered_models
from mlc_lab.models.transformer import TransformerConfig
from mlc_lab.studies.study import read_study
from mlc_lab.tasks.colours.conditions import (
    probe_conditions,
    read_probe_file,
    read_probes,
    read_sweep,
    sweep_conditions,
)
from mlc_lab.tasks.colours.variants import Names
from mlc_lab.tasks.datasets import open_split
from mlc_lab.tasks.episode_files import format_line, parse_episode
from mlc_lab.tasks.mixtures import read_mixture_file
from mlc_lab.tasks.pairs.pair_files import items_by_line
from mlc_lab.training.config import DatasetConfig, TrainConfig

EPISODE = """\
*SUPPORT*
IN: zoë OUT: RED

*QUERY*
IN: zoë fep OUT: RED RED

*GRAMMAR*
zoë -> RED
x1 fep -> [x1] [x1]
"""
FORM = "* cat ( x _ 1 ) ; see . agent ( x _ 2 , Zoë )"
ROWS = [("Zoë saw the cat .", FORM), ("cat", "cat")]
PAIRS = [Example(tuple(i.split()), tuple(o.split())) for i, o in ROWS]
PROBE = {"name": "my swap", "entries": ["u1 f1 -> [u1] c1"], "options": {"hold_out_bare": False}}
SWEEP = {"cells": [{"value": n, "params": {"nsupport": n}} for n in (5, 6)]}
STUDY = {"kind": "splits", "about": "Mine", "splits": ["length"], "arms": {"plain": {}}}


class Kind(NamedTuple):
    family: str
    name: str
    clean: str
    read: Callable[[Path], object]
    is_right: Callable[[object], bool]


def episodes(name, clean):
    def is_right(found):
        return found == [parse_episode(EPISODE, id="e", source="")]

    family = "episode" if name.endswith(".txt") else "json_lines"
    return Kind(family, name, clean, lambda path: list(open_split(path.parent, "val")), is_right)


def pairs(family, name, row, header=""):
    def read(path):
        return [item.pair for item in items_by_line(path).values()]

    clean = header + "".join(row.format(i=i, o=o) + "\n" for i, o in ROWS)
    return Kind(family, name, clean, read, lambda found: found == PAIRS)


def config(value, read, is_right, name="mine.json"):
    return Kind(
        "json", name, json.dumps(value, indent=1, ensure_ascii=False) + "\n", read, is_right
    )


def settings(kind, **values):
    return config(values, lambda path: read_settings(kind, path), lambda s: s == kind(**values))


def registry(path):
    with chdir(path.parents[1]):
        return registered_models()["mine"]


KINDS = {
    "episode": episodes("e.txt", EPISODE),
    "episode_lines": episodes(
        "episodes.jsonl", format_line("c", parse_episode(EPISODE, id="e", source=""))
    ),
    "pair_lines": pairs("lines", "p.txt", "IN: {i} OUT: {o}"),
    "pair_json_lines": pairs("json_lines", "p.jsonl", '{{"input": "{i}", "output": "{o}"}}'),
    "csv": pairs("csv", "p.csv", '{i},"{o}"', header="input,output\n"),
    "tsv": pairs("tsv", "p.tsv", '{i}\t"{o}"', header="input\toutput\n"),
    "tsv_without_header": pairs("bare_tsv", "p.tsv", "{i}\t{o}"),
    "train_config": settings(TrainConfig, epochs=3, rename=False),
    "model_config": settings(TransformerConfig, width=16, heads=2),
    "dataset_config": settings(DatasetConfig, data_dir="mine"),
    "mixture": config(
        [{"weight": 3, "default": True}, {"weight": 1, "probe": PROBE}],
        read_mixture_file,
        lambda items: [(i.name, i.share) for i in items] == [("default", 0.75), ("my swap", 0.25)],
    ),
    "study": config(STUDY, read_study, lambda found: list(found[1].arms) == ["plain"]),
    "models": config(
        {"mine": {"checkpoint": "a.pt"}}, registry, lambda m: m.checkpoint == "a.pt", "models.json"
    ),
    "probes": config(
        [PROBE],
        lambda path: probe_conditions(read_probes(read_probe_file(path)), ["my swap"]),
        lambda found: str(found[0].design.planting.entries[0]) == "u1 f1 -> [u1] c1",
    ),
    "sweeps": config(
        {"mine": SWEEP},
        lambda path: sweep_conditions("mine", read_sweep(read_object(path), "mine")),
        lambda cells: [cell.design.support.nsupport for cell in cells] == [5, 6],
    ),
    "word_list": Kind(
        "words",
        "words.txt",
        "zoë dax\nlug\n",
        lambda path: Names(path, 0).vocabulary.words,
        lambda words: words == ("zoë", "dax", "lug"),
    ),
}
ALL = {kind.family for kind in KINDS.values()}
JSON, TABLES = {"json", "json_lines"}, {"csv", "tsv", "bare_tsv"}


def replacing(old, new):
    return lambda text: text.replace(old, new)


def substituting(pattern, new):
    return lambda text: re.sub(pattern, new, text)


def spacing(space):
    """Everywhere but within a probe's name, where it would give another name."""
    return substituting(" (?!swap)", space)


# Each change, and the families of file for which it must make no difference.
CHANGES = {
    "byte_order_mark": (lambda text: "\ufeff" + text, ALL),
    "windows_line_ends": (replacing("\n", "\r\n"), ALL),
    "old_mac_line_ends": (replacing("\n", "\r"), ALL),
    "no_last_line_end": (str.rstrip, ALL),
    "blank_lines": (lambda text: "\n" + text.replace("\n", "\n\n \n"), ALL),
    "spaces_at_line_ends": (replacing("\n", " \n "), ALL),
    "tabs": (spacing("\t"), ALL - {"tsv", "bare_tsv"}),
    "doubled_spaces": (spacing("  "), ALL),
    "non_breaking_spaces": (spacing("\u00a0"), ALL),
    "missing_spaces": (substituting(r"(?<=[:\]>]) | (?=->)", ""), ALL),
    "spaces_around_cells": (substituting(r'([,\t])(?=["o])', "\u00a0\\1\u00a0"), TABLES),
    "separate_accents": (lambda text: unicodedata.normalize("NFD", text), ALL),
    "comment": (lambda text: "# Bob's, from Monday\n" + text, ALL - {"json"}),
    "comments_within": (replacing("\n", "\n# a hard one\n"), ALL - {"json"}),
    "title": (lambda text: "Bob's pilot, 2nd try\n\n" + text, ALL - {"bare_tsv", "words"} - JSON),
    "lower_case_headings": (substituting(r"\*[A-Z]+\*|IN:|OUT:", lambda m: m[0].lower()), ALL),
    "upper_case_header": (substituting("input|output", lambda m: m[0].upper()), TABLES),
    "hypothesis_heading": (replacing("*GRAMMAR*", "*Hypothesis*"), ALL),
    "tokens_in_another_case": (replacing("zoë fep", "ZOË Fep"), ALL),
    "arrow_sign": (replacing("->", "→"), ALL),
    "long_arrow": (replacing("->", "-->"), ALL),
    "semicolons": (substituting(r",(?=\S)", ";"), {"csv"}),
    "empty_rows": (replacing("\n", "\n,,\n"), {"csv", "lines"}),
    "empty_rows_of_tabs": (replacing("\n", "\t\n\t\t\n"), TABLES),
    "trailing_commas": (substituting(r"(?=\s?\})(?<![{\s])", ","), JSON),
    "slash_comments": (replacing("\n", " // it's (mine)\n"), JSON),
    "single_quotes": (replacing('"', "'"), JSON),
    "escaped_accents": (replacing("ë", "\\u00eb"), JSON),
}
CASES = [
    pytest.param(kind, change, id=f"{kind_name}-{change_name}")
    for kind_name, kind in KINDS.items()
    for change_name, (change, families) in CHANGES.items()
    if kind.family in families and change(kind.clean) != kind.clean
]
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def saved(name, content, folder="mine"):
    path = Path(folder, "configs", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_every_change_changes_some_file():
    assert {case.values[1] for case in CASES} == {change for change, _ in CHANGES.values()}


@pytest.mark.parametrize(("kind", "change"), CASES)
def test_a_file_as_people_save_it_reads_as_the_clean_one(kind, change):
    assert kind.is_right(kind.read(saved(kind.name, change(kind.clean))))


@every_kind
def test_accents_and_spaces_in_the_path_and_an_upper_case_extension(kind):
    name = Path(kind.name)
    assert kind.is_right(kind.read(saved(name.with_suffix(name.suffix.upper()), kind.clean, "é 2")))


@every_kind
def test_another_encoding_is_named_as_the_cause(kind):
    for encoding in ("utf-16", "latin-1"):
        with pytest.raises(UserError, match=f"{kind.name}.*Save it as UTF-8"):
            kind.read(saved(kind.name, f"# café\n{kind.clean}".encode(encoding)))


@every_kind
def test_an_oversized_file_is_refused_unread(kind):
    path = saved(kind.name, b"\xff")
    with path.open("r+b") as file:
        file.truncate(1025 * MIB)
    with pytest.raises(UserError, match=rf"{kind.name} is larger than \d+ MiB"):
        kind.read(path)
    path.unlink()


def test_a_packed_file_is_limited_by_what_it_holds():
    assert len(read_text(saved("a.GZ", gzip.compress(b"a" * MIB)), MIB)) == MIB
    with pytest.raises(UserError, match="larger than 1 MiB"):
        read_text(saved("a.gz", gzip.compress(b"a" * (MIB + 1))), MIB)
    with pytest.raises(UserError, match="cut off"):
        read_text(saved("a.gz", gzip.compress(b"a" * MIB)[:-20]))


def test_what_strings_hold_is_left_alone():
    value = {"a": "True (None) # // it's /* \\", "😀": 'say "False" #'}
    assert read_json(saved("c.json", json.dumps(value))) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('// mine\n{\n"epochs": 3 4}', "line 3"),
        ('{"epochs": 3,\n"epochs": 4}', "'epochs' twice"),
        ('{"a": "\\ud83d"}', "surrogates"),
        ("[" * 500_000, "recursion"),
        ("", "[Ee]mpty"),
        ("My config\n{}", "line 1"),
        ("{\n'rename': False}", "line 2"),
    ],
    ids=["syntax", "repeated_key", "half_character", "nesting", "empty", "title", "python"],
)
def test_malformed_json_names_the_file_and_the_cause(text, message):
    with pytest.raises(UserError, match=rf"c\.json.*{message}"):
        read_json(saved("c.json", text))


def test_a_folder_that_is_named_after_a_config_does_not_hide_it():
    Path("long_queries").mkdir()
    assert find_config("long_queries").name == "long_queries.json"
