import json
from dataclasses import replace
from pathlib import Path

import pytest

from mlc_lab import Episode, Example, UserError
from mlc_lab.core.learner import ask
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.drawing import TrainingGrammars
from mlc_lab.tasks.datasets import open_split
from mlc_lab.tasks.episode_files import (
    format_episode,
    format_line,
    parse_episode,
    read_episode,
)

CLEAN = """\
*SUPPORT*
IN: dax OUT: RED

*QUERY*
IN: dax fep OUT: RED RED

*GRAMMAR*
dax -> RED
x1 fep -> [x1] [x1]
u1 x1 -> [u1] [x1]
"""


def parse(text):
    return parse_episode(text, id="e", source="e.txt")


def test_writing_gives_back_the_published_format():
    episode = parse(CLEAN)
    assert episode.queries == (Example(("dax", "fep"), ("RED", "RED")),)
    assert format_episode(episode) == CLEAN


def test_odd_but_ordinary_content():
    episode = parse(
        "*SUPPORT*\n*QUERY*\nIN: 1 OUT: 1 color:#0000ff;\nIN: 1 OUT: #ff0000\n"
        "*GRAMMAR*\nallowed outputs:\nc1 c2"
    )
    assert (episode.support, episode.grammar) == ((), None)
    assert [query.output for query in episode.queries] == [("1", "color:#0000ff;"), ("#ff0000",)]
    assert parse(format_episode(episode)).notes == ("allowed outputs:", "c1 c2")


def test_every_human_file_is_read_whole(shared):
    paths = sorted((shared / "human").rglob("*.txt"))
    assert len(paths) == 52
    for path in paths:
        episode = read_episode(path)
        assert len(episode.support + episode.queries) == path.read_text().count("IN:")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no queries"),
        (CLEAN.replace("IN: dax fep OUT: RED RED", ""), "no queries"),
        (CLEAN.replace("*SUPPORT*\n", ""), "line 1: a pair stands above"),
        (CLEAN.replace("dax fep OUT:", "dax fep"), "line 5: Expected one pair"),
        (CLEAN.replace("RED RED", "RED IN: dax OUT: RED"), "line 5: Expected one pair"),
        (CLEAN.replace("RED RED", ""), "line 5: The output is empty"),
        (CLEAN.replace("RED RED", "RED RED # twice"), "line 5: This '#'"),
        (CLEAN.replace("*QUERY*", "*QUERIES*"), "line 4: Expected one pair"),
        (CLEAN.replace("dax -> RED", "dax RED"), "line 8: The rule"),
        (CLEAN + "IN: dax OUT: RED", "line 11: A pair stands among the rules"),
        (CLEAN.replace("dax fep OUT:", "dax IN: dax fep OUT:"), "line 5: Expected one pair"),
        (CLEAN.replace("dax -> RED", "dax -> RED # a primitive"), "line 8: This '#'"),
        (CLEAN.replace("->", "=>"), "line 8: The rule .* needs one arrow"),
        (CLEAN.replace("->", "="), "line 8: The rule .* needs one arrow"),
        ("*GRAMMER*\ndax -> RED\n*QUERY*\nIN: dax OUT: RED", "line 2: this might be a rule"),
        ("1. IN: lug OUT: BLUE\n" + CLEAN, "line 1: a pair stands above"),
        (CLEAN.replace("dax fep", "dax\u200b fep"), "line 5: .*U.200B"),
        (CLEAN + CLEAN, "line 11: a second"),
        (CLEAN.replace("dax fep OUT", "dax " * 300 + "OUT"), "line 5: .*limit"),
    ],
)
def test_a_malformed_episode_names_the_file_and_the_line(text, message):
    with pytest.raises(UserError, match=rf"^e\.txt.*{message}"):
        parse(text)


def test_clutter_is_passed_over_and_anything_else_is_mentioned(caplog):
    Path("d/val/__MACOSX").mkdir(parents=True)
    for name in ("e.txt", "._e.txt", ".DS_Store", "README.txt", "f.txt.bak"):
        Path("d/val", name).write_text(CLEAN if name == "e.txt" else "?")
    assert [episode.id for episode in open_split(Path("d"), "val")] == ["e"]
    assert caplog.messages[0].endswith("Passing over f.txt.bak.")


def test_json_lines_keep_everything(validation):
    tagged = replace(parse(CLEAN), tags=({"case": "short"},), grammar=None, notes=("a note",))
    episodes = [*validation[:3], tagged]
    Path("episodes.jsonl").write_text("".join(format_line("c", e) for e in episodes))
    assert list(open_split(Path(), "val")) == episodes


def test_bad_json_lines_name_the_line():
    line = format_line("c", parse(CLEAN))
    for text, message in (
        (line + line[:30], "line 2"),
        (line * 2, "2 episodes named 'e'"),
        ("\n" + line.replace('"support"', '"query"'), "line 2.*'query' twice"),
    ):
        Path("e.jsonl").write_text(text)
        with pytest.raises(UserError, match=message):
            open_split(Path("e.jsonl"), "val")


def test_a_misspelt_key_in_json_lines_is_mentioned(caplog):
    Path("e.jsonl").write_text(format_line("c", parse(CLEAN)).replace('"grammar"', '"rules"'))
    assert open_split(Path("e.jsonl"), "val")[0].grammar is None
    assert "passing over the keys rules" in caplog.text


def test_validation_is_refused_as_training_data_by_whatever_name():
    for folder in ("d/val", "VAL", "runs/val/train"):
        Path(folder).mkdir(parents=True)
        Path(folder, "e.txt").write_text(CLEAN)
    Path("link").symlink_to("d/val")
    for name in ("d/val/", "d/val/e.txt", "link", "VAL"):
        with pytest.raises(UserError, match="a validation split"):
            TrainingGrammars.of([name])
    assert TrainingGrammars.of(["runs/val"]).grammars == [parse(CLEAN).grammar]


def test_a_dataset_from_a_later_release_asks_for_an_upgrade():
    Path("d/val").mkdir(parents=True)
    Path("d/dataset.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        open_split(Path("d"), "val")


def test_letter_case_is_matched_to_a_vocabulary_unless_the_grammar_tells_it_apart():
    lower = parse(CLEAN.replace("RED", "red").replace("dax", "DAX"))
    assert DEFAULT_VOCABULARY.respell(lower, "the model") == parse(CLEAN)
    two_words = parse(CLEAN.replace("IN: dax OUT: RED", "IN: DAX OUT: BLUE") + "DAX -> BLUE")
    with pytest.raises(UserError, match="differ only in letter case"):
        DEFAULT_VOCABULARY.respell(two_words, "the model")


def test_neither_results_beside_them_nor_a_name_like_readme_hides_episodes(validation):
    Path("episodes.jsonl").write_text(format_line("c", validation[0]))
    Path("readme_task.txt").write_text(CLEAN)
    assert [episode.id for episode in open_split(Path(), "val")] == ["readme_task"]


def test_json_lines_with_bare_keys_are_episodes():
    pair = "{input: 'a', output: 'A'}"
    Path("mine.jsonl").write_text(f"{{id: 1, support: [{pair}], query: [{pair}]}}\n")
    assert open_split(Path("mine.jsonl"), "val")[0].support == (Example(("a",), ("A",)),)


def test_a_learners_answer_is_right_however_its_accent_is_stored():
    class Decomposing:
        def answer(self, support, queries):
            return ["zoe\N{COMBINING DIAERESIS}"]

    episode = Episode.from_pairs([], [("a", "zoe\N{COMBINING DIAERESIS}")])
    ((answer,),) = ask(Decomposing(), [episode.task], cap=3)
    assert answer.is_right(episode.queries[0].output)


@pytest.mark.parametrize(("support", "tags"), [(None, ()), ([], {"kind": "long"}), ([], ["long"])])
def test_a_support_or_tags_of_the_wrong_kind_are_refused(support, tags):
    with pytest.raises(UserError, match="list"):
        Episode.from_pairs(support, {"a": "A"}, tags=tags)
