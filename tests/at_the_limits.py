"""Work of a given size for each row of docs/reference/limits.md. test_limits.py runs it.

Each function returns if the product took the work on, and raises a `UserError` if it refused.
"""

import gzip
import io
import json
import resource
import sys
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from random import Random

from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import read_json, validate
from mlc_lab.base.text import MAX_FILE_BYTES, MAX_JSON5_BYTES, MIB, read_text
from mlc_lab.core.episodes import (
    MAX_EPISODES,
    MAX_GENERATED_EPISODES,
    MAX_INPUT_TOKENS,
    MAX_INSPECTED_TOKENS,
    MAX_OUTPUT_TOKENS,
    MAX_PAIRS,
    MAX_QUERIES,
    MAX_RULES,
    MAX_SAMPLED_PAIRS,
    MAX_SAMPLED_RULES,
    MAX_SAMPLED_SLOTS,
    MAX_SOURCE_TOKENS,
    MAX_SUPPORT_PAIRS,
    MAX_TRAINING_BATCH,
    Episode,
    Example,
    Vocabulary,
    in_memory,
)
from mlc_lab.core.learner import Answer, NoAnswer
from mlc_lab.core.task import MAX_DECODER_CAP, Condition
from mlc_lab.core.trees import measure
from mlc_lab.evaluation.scoring import as_seen_by, score
from mlc_lab.learners.prompts import MAX_TEMPLATE_BYTES, read_template
from mlc_lab.tasks.colours.conditions import DesignOptions, resolve
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.drawing import Sampling, sample_conditions
from mlc_lab.tasks.colours.errors import error_type
from mlc_lab.tasks.colours.family import COLOURS, Ideal, determined
from mlc_lab.tasks.colours.grammar import hypotheses, induction
from mlc_lab.tasks.colours.grammar.grammars import MOST_ORDERS, Grammar, Rule
from mlc_lab.tasks.colours.sampler import sample_grammar
from mlc_lab.tasks.colours.variants import MAX_WORD_LIST_BYTES, Names
from mlc_lab.tasks.episode_files import (
    MAX_EPISODE_BYTES,
    format_episode,
    format_line,
    read_episode,
    read_lines,
)
from mlc_lab.tasks.pairs.pair_files import MAX_PAIR_FILE_BYTES
from mlc_lab.training.config import TrainConfig

MEMORY, CPU_SECONDS = 3 * 2**30, 120
DAX = Example(("dax",), ("RED",))


def grammar(*rules):
    return Grammar.from_rules(["dax -> RED", "lug -> BLUE", *rules, "u1 x1 -> [u1] [x1]"])


def saved(text, name="episode.txt"):
    Path(name).write_text(text)
    return Path(name)


def read_back(episode, form):
    if form == "txt":
        return read_episode(saved(format_episode(episode)))
    return read_lines(saved(format_line("", episode), "episodes.jsonl"))[0][1]


def episode_file(size):
    read_episode(saved(f"*QUERY*\n{DAX}\n".ljust(size, "#")))


def json_file(size):
    read_json(saved("[]\n".rjust(size), "probes.json"))


def word_list(size):
    words = [f"w{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    Names(saved("\n".join([*words, ""]).ljust(size, "#"), "words.txt"), seed=0)


def prompt(size):
    read_template(saved("{support} {query}".ljust(size), "prompt.txt"))


def packed_file_past_the_limit():
    Path("a.gz").write_bytes(gzip.compress(b" " * MIB) * (MAX_FILE_BYTES // MIB + 1))
    read_text(Path("a.gz"))


def input_in_a_file(size):
    read_back(Episode((), (Example(("dax",) * size, ("RED",)),)), "txt")


def output_in_a_file(size):
    read_back(Episode((), (Example(("dax",), ("RED",) * size),)), "txt")


def output_of_rules(size):
    eights, ones = divmod(size, 8**4)
    words = ("dax",) + ("fep",) * 4 + ("zup",) * ones
    rules = grammar("x1 zup -> [x1] BLUE", "x1 fep ->" + " [x1]" * 8)
    assert len(rules.interpret(words)) == eights * 8**4 + ones


def nesting(size):
    """With the analysis of a wrong answer, which walks the whole parse."""
    rules, words = grammar("x1 fep -> [x1] BLUE"), ("dax",) + ("fep",) * size
    tree, target = rules.parse(words), rules.interpret(words)
    assert measure(tree).nesting == size
    assert error_type(Answer(("PINK",)), target, words, rules, tree) == "other"


def left_side(size):
    Rule.parse("dax " * size + "-> RED")


def right_side(size):
    """With the analysis of a wrong answer, which tries changes to each slot."""
    slots = " ".join(f"[u{1 + n % 2}]" for n in range(size))
    rules, words = grammar(f"u1 fep u2 -> {slots}"), ("dax", "fep", "lug")
    error_type(Answer(("PINK",)), rules.interpret(words), words, rules, rules.parse(words))


def support_pairs(size, form):
    assert len(read_back(Episode((DAX,) * size, (DAX,)), form).support) == size


def queries(size):
    assert len(read_back(Episode((), (DAX,) * size), "txt").queries) == size


def rules(size, form):
    many = Grammar.from_rules(f"w{n} -> RED" for n in range(size))
    assert read_back(Episode((), (DAX,), many), form).grammar == many


def design(**params):
    return resolve([], [DesignOptions(params=params)])


def sampled_pairs(size, key):
    condition = Condition("sweep", "cell", design(**{key: size}, maxlen=16))
    (episode,) = sample_conditions([condition], 1, Sampling())[condition].episodes
    assert size in (len(episode.support), len(episode.queries))


def sampled_rules(size):
    vocabulary = Vocabulary(tuple(f"w{n}" for n in range(20)), DEFAULT_VOCABULARY.colours)
    drawn = sample_grammar(Random(0), design(nrules=size).support, vocabulary)
    assert len(drawn.operators) == size


def sampled_slots(size):
    parameters = design(minlen_rules=size, maxlen_rules=size).support
    drawn = sample_grammar(Random(0), parameters, DEFAULT_VOCABULARY)
    assert {len(rule.slots) for rule in drawn.operators} == {size}


def flag(size, command):
    module, *arguments = command.split()
    errors = io.StringIO()
    try:
        with redirect_stderr(errors):
            # The unknown flag ends the command once the size has been accepted.
            import_module(f"mlc_lab.scripts.{module}").main([*arguments, str(size), "--unknown"])
    except SystemExit:
        if "--unknown" not in (message := errors.getvalue().splitlines()[-1]):
            raise UserError(message) from None


class BegunError(Exception):
    pass


class StopsAtTheFirstGrammar:
    def __contains__(self, grammar):
        raise BegunError


def begin_sampling(episodes, *designs):
    conditions = [Condition("sweep", str(n), own) for n, own in enumerate(designs)]
    with suppress(BegunError):
        sample_conditions(conditions, episodes, Sampling(excluded=StopsAtTheFirstGrammar()))


def sampled_episodes(size):
    begin_sampling(size, design())


def pairs_over_conditions(size):
    begin_sampling(-(-size // 100), design(nsupport=40), design(nquery=36))


def stored_episodes(size):
    assert len(in_memory([Episode((), (DAX,))] * size)) == size


def stored_pairs(size):
    whole, rest = divmod(size, 1000)
    in_memory([Episode((), (DAX,) * 1000)] * whole + [Episode((), (DAX,) * rest)])


def training_key(size, key):
    validate(TrainConfig, {key: size}, "train.json")


def decoder_cap(size):
    assert Condition("", "", decoder_cap=size).cap_for([Episode((), (DAX,))]) == size


def ideal(support, query=("dax",)):
    (answer,) = Ideal().answer(support, [query])
    if answer == NoAnswer("unknown"):
        raise UserError("unknown")
    return answer


def searched_input(size):
    assert ideal([DAX], ("dax",) * size) == ("RED",) * size


def searched_words(size):
    support = [Example((f"w{n}",), ("RED",)) for n in range(size)]
    assert ideal(support) == NoAnswer("no_grammar_fits")


def searched_rules(size):
    rules = grammar(*(f"u1 f{n} -> [u1] [u1]" for n in range(size)))
    if determined(Episode((DAX,), (DAX,), rules)) != [True]:
        raise UserError("unknown")


def orders(size):
    """Eight rules of one shape have just the limit's orders, and two of another double them."""
    rules = [f"u1 f{n} -> RED" for n in range(8)]
    rules += ["x1 g -> RED", "x1 h -> RED"] * (size > 40_320)
    assert len(grammar(*rules).structure_key(ordered=False)) == len(rules)


def with_source(size):
    pairs, rest = divmod(size - 1, 4)
    query = Example(("dax",) * (1 + rest), ("RED",) * (1 + rest))
    return Episode((DAX,) * pairs, (query,), grammar(), id="long")


def spec(model):
    from mlc_lab.loading import load_specs

    return load_specs([model], device="cpu", batch_size=64)[0]


def network_source(size, model):
    learner = spec(model).learner
    assert len(score(learner, as_seen_by(learner, [with_source(size)], model), cap=2)) == 1


def training_source(size):
    from mlc_lab.training.config import DatasetConfig
    from mlc_lab.training.corpus import load_corpus

    lines = (format_line("", replace(with_source(size), id=name)) for name in "ab")
    load_corpus(DatasetConfig(data_dir=str(saved("".join(lines), "a.jsonl"))), TrainConfig())


def inspected_source(size):
    from mlc_lab.mechanism.analyses import check_request

    # Episodes with one support would count as one, which is too few.
    episode, episodes = with_source(size), []
    for word, colour in (("dax", "RED"), ("lug", "BLUE"), ("wif", "GREEN"), ("zup", "YELLOW")):
        episodes.append(replace(episode, grammar=None).rename({"dax": word}, {"RED": colour}))
    check_request([spec("transformer")], [episodes], ["attention"], COLOURS)


def eightfold_nested_twelve_deep():
    grammar("x1 fep ->" + " [x1]" * 8).parse(("dax",) + ("fep",) * 12)


def ideal_with_the_largest_support():
    colours = dict(zip(DEFAULT_VOCABULARY.words[:4], DEFAULT_VOCABULARY.colours, strict=False))
    rng, support = Random(0), set()
    while len(support) < MAX_SUPPORT_PAIRS:
        words = tuple(rng.choices(list(colours), k=rng.randint(1, 7)))
        support.add(Example(words, tuple(map(colours.get, words))))
    assert ideal(support, ("lug", "dax")) == ("YELLOW", "RED")


def search_under_a_rule_of_many_arguments():
    rules = grammar(" ".join(f"u{n}" for n in range(1, 41)) + " fep -> [u1]")
    pair = Example(("dax",) * 40 + ("fep",), ("RED",))
    assert determined(Episode((DAX, pair), (pair,), rules)) == [None]


def structure_of_many_like_rules():
    rules = grammar(*(f"u1 f{n} -> [u1] [u1]" for n in range(100)))
    assert rules.structure_key(ordered=False) == rules.structure_key()


def constraints_with_too_many_ways():
    lengths = {"minlen_input": 200, "maxlen_input": 256, "maxlen_output": 4096}
    begin_sampling(1, design(**lengths, nrules=5, concat_count=0, max_nesting=1))


def experiment(name, **options):
    getattr(import_module("mlc_lab.experiments"), name)(["oracle"], "out", **options)


def training_of_a_trillion_steps():
    from types import SimpleNamespace

    from mlc_lab.training.loop import _Pools

    stream = SimpleNamespace(steps_per_pool=10, first_step=0)
    assert len(_Pools(stream, None, range(10**12))) == 10**11


FORMS, NETWORKS = ("txt", "jsonl"), ("lstm", "transformer", "relational")
_SCORED = "--models oracle --out-dir out"
_EPISODE_FLAGS = [
    *(f"eval.score {name} {_SCORED} --episodes" for name in ("validation", "consistency", "human")),
    *(f"eval.{name} {_SCORED} --episodes" for name in ("battery", "sweep", "inspect", "report")),
]

# For each row of the page: its constant, and the work that is quick and slow at that size.
# The largest files take too long to read whole, and no work takes an exact number of steps.
ROWS = {
    "An episode file": (MAX_EPISODE_BYTES, [episode_file], []),
    "A JSON file": (MAX_JSON5_BYTES, [], [json_file]),
    "A word list": (MAX_WORD_LIST_BYTES, [word_list], []),
    "A prompt": (MAX_TEMPLATE_BYTES, [prompt], []),
    "A file of pairs": (MAX_PAIR_FILE_BYTES, [], []),
    "Any other text file": (MAX_FILE_BYTES, [], []),
    "Tokens in an input": (MAX_INPUT_TOKENS, [input_in_a_file, left_side], []),
    "Tokens in an output": (MAX_OUTPUT_TOKENS, [output_in_a_file, output_of_rules, right_side], []),
    "Nesting": (MAX_INPUT_TOKENS - 1, [nesting], []),
    "Rules in a grammar": (MAX_RULES, [partial(rules, form=f) for f in FORMS], []),
    "Support pairs": (
        MAX_SUPPORT_PAIRS,
        [partial(support_pairs, form=f) for f in FORMS],
        [],
    ),
    "Queries": (MAX_QUERIES, [queries], []),
    "Sampled pairs": (
        MAX_SAMPLED_PAIRS,
        [partial(sampled_pairs, key=key) for key in ("nsupport", "nquery")],
        [],
    ),
    "Sampled operator rules": (MAX_SAMPLED_RULES, [sampled_rules], []),
    "Slots of a sampled rule": (MAX_SAMPLED_SLOTS, [sampled_slots], []),
    "Episodes in a generated split": (
        MAX_GENERATED_EPISODES,
        [partial(flag, command=f"generate --data_dir d --nsamp_{s}") for s in ("train", "val")],
        [],
    ),
    "Episodes in an experiment": (
        MAX_EPISODES,
        [
            *(sampled_episodes, stored_episodes, partial(training_key, key="held_out_episodes")),
            *(partial(flag, command=command) for command in _EPISODE_FLAGS),
        ],
        [],
    ),
    "Pairs in an experiment": (MAX_PAIRS, [pairs_over_conditions, stored_pairs], []),
    "Decoder cap": (MAX_DECODER_CAP, [decoder_cap], []),
    "A network's source": (
        MAX_SOURCE_TOKENS,
        [training_source],
        [partial(network_source, model=model) for model in NETWORKS],
    ),
    "A source in `mlc-inspect`": (MAX_INSPECTED_TOKENS, [], [inspected_source]),
    "Episodes in a training batch": (
        MAX_TRAINING_BATCH,
        [partial(training_key, key="batch_size")],
        [],
    ),
    "Orders of a grammar's rules": (MOST_ORDERS, [], [orders]),
    "Tokens in a searched input": (induction.LONGEST_INPUT, [searched_input], []),
    "Different words in a searched support": (induction.MOST_WORDS, [searched_words], []),
    "Operator rules of a searched grammar": (hypotheses.MOST_RULES, [searched_rules], []),
    "Steps for a support": (induction.SUPPORT_BUDGET, [], []),
    "Steps for a query": (induction.QUERY_BUDGET, [], []),
}

# Work that would fill the memory or run for hours if done plainly, and words of its refusal.
HUGE = {
    "quick": [
        (eightfold_nested_twelve_deep, "limit of 4096 tokens"),
        (structure_of_many_like_rules, None),
        (partial(sampled_episodes, 10**10), "limit of 200,000 episodes"),
        (Parameters(func_count=[1, 10**30]).describe_pairs, None),
    ],
    "slow": [
        (packed_file_past_the_limit, "larger than 1024 MiB"),
        (ideal_with_the_largest_support, None),
        (search_under_a_rule_of_many_arguments, None),
        (constraints_with_too_many_ways, "too many ways"),
        (training_of_a_trillion_steps, None),
        (partial(experiment, "human", namings=10**10), "from 1 to 200,000"),
        (partial(experiment, "consistency", variants=10**5), "limit of 200,000 episodes"),
    ],
}


def work_at_limits(pace):
    return [
        (row, limit, work)
        for row, (limit, quick, slow) in ROWS.items()
        for work in (quick if pace == "quick" else slow)
    ]


def refusal(work, *arguments):
    try:
        work(*arguments)
    except UserError as error:
        return str(error)
    return None


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    pace = sys.argv[1]
    edges = [[refusal(work, n + more) for more in (0, 1)] for _, n, work in work_at_limits(pace)]
    print(json.dumps({"edges": edges, "huge": [refusal(work) for work, _ in HUGE[pace]]}))
