"""Episodes as a row for each query, for other tools to ask or to train on."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode, in_file_order
from mlc_lab.core.learner import Answer
from mlc_lab.evaluation.tables import Record
from mlc_lab.experiments.benchmark import by_condition, check_is_their_task
from mlc_lab.experiments.designed import probes_of, sample_by_label
from mlc_lab.experiments.running import Episodes, held_out, names_for
from mlc_lab.learners.prompts import (
    LOCAL_TOKENS,
    SupportOrder,
    asks_for_mark,
    in_mark,
    make_prompt,
    read_template,
)
from mlc_lab.tasks.colours.drawing import Drawing, Sampling
from mlc_lab.tasks.family import Definition, Family

ByCondition: TypeAlias = Mapping[str, Sequence[Episode]]

TRAIN = "train"

_LM_EVAL_TASK = """\
task: {name}
custom_dataset: !function utils.load
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: completion
generation_kwargs: {{until: [], do_sample: false, max_gen_toks: {tokens}}}
process_results: !function utils.score
metric_list: {metrics}
metadata: {{version: 1}}
"""
_LM_EVAL_CODE = """\
import json
from pathlib import Path

from datasets import Dataset

from mlc_lab.language import read_reply

OUTPUT_TOKENS = {tokens!r}
ASKS_FOR_MARK = {is_marked}


def load(**_):
    # Not `from_json`, which takes a text such as 2020-01-01 for a date.
    with Path(__file__).with_name("queries.jsonl").open(encoding="utf-8") as lines:
        return {{"test": Dataset.from_list([json.loads(line) for line in lines])}}


def score(row, replies):
    def is_right(**how):
        return float(read_reply(replies[0], row["support"], row["input"], **how) == row["target"])

    strict = {{"strict_accuracy": is_right(strict=True)}} if ASKS_FOR_MARK else {{}}
    return {{"accuracy": is_right(output_tokens=OUTPUT_TOKENS), **strict}}
"""


def of_validation(
    data: Episodes, limit: int | None, *, seed: int, vocabulary: str | None, task: Family
) -> ByCondition:
    """Give the episodes that `validation` asks."""
    names = names_for(task, vocabulary, seed)
    check_is_their_task(task, data)
    episodes = held_out(task, data, limit, seed, by_condition=True)
    return by_condition(names.given_to(episodes))


def of_probes(
    probes: Sequence[str | Definition] | None,
    episodes: int,
    drawing: Drawing,
    *,
    seed: int,
    vocabulary: str | None,
    task: Family,
) -> ByCondition:
    """Give the episodes that `battery` asks."""
    conditions = probes_of(task, probes, drawing)
    return sample_by_label(conditions, episodes, vocabulary, seed, drawing, task)


def for_training(
    count: int, drawing: Drawing, *, seed: int, vocabulary: str | None, task: Family
) -> ByCondition:
    """Draw episodes from streams that no test uses, whatever its seed."""
    names = names_for(task, vocabulary, seed)
    sampling = Sampling(seed, drawing.sampler, names.for_sampling)
    source = task.source("export", task.ordinary(drawing.layers), TRAIN, sampling)
    return {TRAIN: names.given_to(source.at(seed, place) for place in range(count))}


def query_rows(
    episodes: ByCondition,
    family: Family,
    template: str | Path | None = None,
    support_order: SupportOrder = "given",
) -> Iterator[Record]:
    text = read_template(template, family.has_supports)
    named = (replace(e, condition=label) for label, group in episodes.items() for e in group)
    for episode in in_file_order(named):
        found = family.analyse(episode, [Answer(query.output) for query in episode.queries])
        support = [[" ".join(side) for side in pair] for pair in episode.support]
        for (words, target), own, is_determined in zip(
            episode.queries, found, family.determined(episode), strict=True
        ):
            row: dict[str, object] = {
                "episode": episode.id,
                "condition": episode.condition,
                "input": " ".join(words),
                "target": " ".join(target),
                "prompt": make_prompt(text, episode.support, words, support_order),
                "completion": in_mark(target, text),
                "support": support,
                "input_length": len(words),
                "output_length": len(target),
                "determined": is_determined,
            }
            own = {k: v for k, v in own.items() if k not in ("error_type", "constituent_score")}
            for name in own.keys() & row.keys():
                raise UserError(f"The task's measure {name!r} names a column. Rename it.")
            yield row | own


def output_tokens_of(rows: Sequence[Record]) -> list[str]:
    outputs = (out for row in rows for _, out in (*row["support"], ("", row["target"])))
    return sorted({token for output in outputs for token in output.split()})


def as_lines(rows: Iterable[Record]) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def lm_eval_task(rows: Sequence[Record], folder: Path, name: str) -> dict[Path, bytes]:
    # A sub-word model spends at most a token on each character.
    room = max(LOCAL_TOKENS, *(len(row["completion"]) for row in rows))
    is_marked = asks_for_mark(rows[0]["prompt"])
    names = ["accuracy", "strict_accuracy"] if is_marked else ["accuracy"]
    metrics = [{"metric": own, "aggregation": "mean", "higher_is_better": True} for own in names]
    code = _LM_EVAL_CODE.format(tokens=output_tokens_of(rows), is_marked=is_marked)
    task = _LM_EVAL_TASK.format(name=name, tokens=room, metrics=json.dumps(metrics))
    return {
        folder / "queries.jsonl": as_lines(rows),
        folder / "utils.py": code.encode(),
        folder / "task.yaml": task.encode(),
    }
