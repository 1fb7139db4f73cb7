from random import Random

import pytest

from mlc_lab import Example
from mlc_lab.studies.split_plans import PermutedTraining, Swapped, study_examples
from mlc_lab.tasks.pairs import scan
from mlc_lab.tasks.pairs.augmentation import SpanSwaps, WordSwaps, align
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit, load_fixed_split
from mlc_lab.tasks.pairs.pair_files import Item

SCAN_WORDS = scan.ACTIONS | scan.TURNS


def pairs(*lines):
    return [Example(*(tuple(side.split()) for side in line.split("="))) for line in lines]


def some_commands(keep):
    return Random(0).sample(
        [pair for pair in sorted(scan.pairs()) if keep(" ".join(pair.input))], 1500
    )


def made_by(swap, train, draws=1500):
    rng = Random(0)
    return {swap(rng.choice(train), rng) for _ in range(draws)} - {*train}


def test_scans_alignment_is_learned_without_its_spelling():
    names = {action: f"T{number}" for number, action in enumerate(SCAN_WORDS.values())}
    train = [pair.rename({}, names) for pair in some_commands(bool)]
    assert align(train) == {word: names[action] for word, action in SCAN_WORDS.items()}


def test_a_word_that_only_stands_alone_is_swapped_into_true_commands():
    train = [*some_commands(lambda c: "jump" not in c), *pairs("jump = I_JUMP", "walk = I_WALK")]
    made = made_by(WordSwaps(train), train)
    assert made <= scan.pairs()
    assert sum("jump" in pair.input for pair in made) > 200


def test_a_word_that_decides_the_outputs_form_is_swapped_only_with_its_like():
    train = pairs(
        *("cat ate = eat agent CAT", "dog ran = run agent DOG", "cat broke = break theme CAT"),
        *("cup fell = fall theme CUP", "dog ate cup = eat agent DOG theme CUP"),
        *("cat broke dog = break agent CAT theme DOG", "dog fell = fall theme DOG"),
    )
    made = made_by(WordSwaps(train), train)
    roles = {(pair.input[1], pair.output[1]) for pair in made if len(pair.input) == 2}
    assert roles == {("ate", "agent"), ("ran", "agent"), ("broke", "theme"), ("fell", "theme")}
    assert pairs("cup ran cat = run agent CUP theme CAT")[0] in made


def test_spans_make_a_compound_that_training_lacks_and_words_do_not():
    def has_compound(command):
        return "around left twice" in command or "around right twice" in command

    train = some_commands(lambda command: not has_compound(command))
    by_words, by_spans = (made_by(kind(train), train) for kind in (WordSwaps, SpanSwaps))
    assert not any(has_compound(" ".join(pair.input)) for pair in by_words)
    commands = {pair for pair in by_spans if pair.input in scan.commands()}
    assert commands <= scan.pairs()
    assert sum(has_compound(" ".join(pair.input)) for pair in commands) > 20


def test_the_stated_share_of_pairs_is_swapped():
    old, new = pairs("a = A", "b = B")
    source = Swapped([old], lambda *_: new, share=0.3)
    swapped = sum(source.at(0, position).queries == (new,) for position in range(2000))
    assert swapped / 2000 == pytest.approx(0.3, abs=0.03)


def test_meta_training_permutes_training_pairs_and_nothing_else():
    train = {*load_fixed_split("add_jump", None).train}
    source, as_they_are = PermutedTraining([*train], SCAN_WORDS, span=10), 0
    shortest = [" ".join(pair.input) for pair in study_examples([*train], SCAN_WORDS)[:6]]
    assert shortest == [*scan.ACTIONS, "turn left", "turn right"]
    for position in range(10, 410):
        support, queries = (episode := source.at(0, position)).support, episode.queries
        assert (len(support), len({*support, *queries})) == (10, 30)
        shown = [*zip(support, SCAN_WORDS.items(), strict=False)]
        words = {pair.input[-1]: word for pair, (word, _) in shown}
        actions = {pair.output[0]: action for pair, (_, action) in shown}
        assert {pair.rename(words, actions) for pair in support + queries} <= train
        as_they_are += {*queries} <= train
    assert 8 < as_they_are < 35


def test_the_dev_set_takes_whole_inputs_out_of_the_test_set():
    test = [Item(pair) for pair in pairs(*(f"w{n // 2} = T{n}" for n in range(20)))]
    whole = FixedSplit("own", pairs("a = A"), test)
    split = whole.cutting_dev(0.2)
    assert (len(split.dev), len(split.test)) == (4, 16)
    assert {pair.input for pair in split.dev}.isdisjoint(item.pair.input for item in split.test)
    assert split.vocabulary == whole.vocabulary
    assert split.sha256 != whole.sha256
    assert "4 in the dev set and 16 test items" in split.overlap()


def test_cogs_has_its_own_dev_set_and_its_lexicon_is_learned(shared):
    split = load_fixed_split("cogs", shared).apart_from_dev().cutting_dev(0.2)
    assert (len(split.dev), len(split.held_out)) == (2100, 0)
    lexicon = align(split.train)
    assert [lexicon[word] for word in ("ate", "eaten", "hedgehog")] == ["eat", "eat", "hedgehog"]
    trained = {word for pair in split.train for word in pair.input}
    assert trained - lexicon.keys() == {"a", "A", "by", "to", "was"}
