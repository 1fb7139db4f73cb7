"""Episodes as JSON Lines: the `episodes.jsonl` of a result folder."""

import json
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from mlc_lab.base.errors import UserError
from mlc_lab.base.text import read_text
from mlc_lab.data.episode_text import make_example, with_grammar
from mlc_lab.data.episodes import Episode
from mlc_lab.grammar.examples import Example
from mlc_lab.grammar.grammars import Grammar


class _Pair(BaseModel):
    input: str
    output: str
    tags: dict[str, str] = {}


class _Record(BaseModel, coerce_numbers_to_str=True):
    id: str
    condition: str = ""
    support: list[_Pair]
    query: list[_Pair] = Field(min_length=1)
    grammar: list[str] | None = None
    notes: list[str] = []


def format_line(condition: str, episode: Episode) -> str:
    def pair(example: Example) -> dict[str, object]:
        return {"input": " ".join(example.input), "output": " ".join(example.output)}

    queries = list(map(pair, episode.queries))
    for query, tags in zip(queries, episode.tags, strict=False):
        query["tags"] = dict(tags)
    record = {
        "id": episode.id,
        "condition": condition,
        "support": list(map(pair, episode.support)),
        "query": queries,
        "grammar": list(map(str, episode.grammar.rules)) if episode.grammar else [],
        **({"notes": episode.notes} if episode.notes else {}),
    }
    return json.dumps(record, ensure_ascii=False) + "\n"


def read_lines(path: Path) -> list[tuple[str, Episode]]:
    """Each episode with the label of its condition."""
    episodes = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        source = f"{path}, line {number}"
        try:
            record = _Record.model_validate_json(line)
            episodes.append((record.condition, _episode(record, source)))
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"{source}: {'.'.join(map(str, problem['loc'])) or 'the line'}: {problem['msg']}. "
                "Each line must be a JSON object with id, support and query."
            ) from None
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
    return episodes


def _episode(record: _Record, source: str) -> Episode:
    tags = tuple(query.tags for query in record.query)
    episode = Episode(
        support=tuple(make_example(pair.input, pair.output) for pair in record.support),
        queries=tuple(make_example(pair.input, pair.output) for pair in record.query),
        id=record.id,
        tags=tags if any(tags) else (),
        notes=tuple(record.notes),
        designed=True,
        source=source,
    )
    return with_grammar(episode, Grammar.from_rules(record.grammar)) if record.grammar else episode
