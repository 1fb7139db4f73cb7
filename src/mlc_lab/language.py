"""The prompt, the reading of a reply and the rewards, for use in other tools."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.core.episodes import MAX_OUTPUT_TOKENS, Example, Pairs, examples_of, split_tokens
from mlc_lab.core.learner import OK, Answer, NoAnswer
from mlc_lab.learners import prompts
from mlc_lab.learners.prompts import SupportOrder
from mlc_lab.training.objectives import Reward

__all__ = ["binary_reward", "composite_reward", "prompt", "read_reply"]

_Completion: TypeAlias = str | Sequence[Mapping[str, Any]]
"""A text, or the messages of a chat."""


def prompt(
    support: Pairs,
    query: str,
    *,
    template: str | Path | None = None,
    support_order: SupportOrder = "given",
) -> str:
    """Give the prompt that `hf:` and `openai:` models get. `template` is `--prompt`."""
    if support_order not in prompts.ORDERS:
        known = suggest(support_order, prompts.ORDERS)
        raise UserError(f"There is no support_order {support_order!r}. {known}")
    text = prompts.read_template(template)
    return prompts.make_prompt(text, examples_of(support), split_tokens(query), support_order)


def read_reply(
    reply: str,
    support: Pairs,
    query: str,
    *,
    strict: bool = False,
    is_cut_off: bool = False,
    output_tokens: Iterable[str] = (),
) -> str | NoAnswer:
    """Give the answer in a reply. `strict` looks only between <answer> and </answer>.

    Without such a mark, an answer is told by the support's tokens and these `output_tokens`.

    >>> read_reply("Output: red, red.", {"dax": "RED"}, "dax dax")
    'RED RED'
    >>> read_reply("Output: red, red.", {"dax": "RED"}, "dax dax", strict=True)
    NoAnswer(reason='no_answer_found')
    """
    if strict:
        answer = prompts.read_mark(reply)
    else:
        given, shown = prompts.Reply(reply, is_cut_off), examples_of(support)
        tokens = prompts.OutputTokens([*output_tokens, *prompts.shown_colours(shown)])
        answer = prompts.read_answer(given, shown, split_tokens(query), tokens, MAX_OUTPUT_TOKENS)
    return " ".join(answer.words) if answer.status == OK else NoAnswer(answer.status)


def binary_reward(
    completions: Sequence[_Completion], target: Sequence[str], **columns: Any
) -> list[float]:
    """Reward an exact answer by the strict reading with 1. TRL's `GRPOTrainer` can call this.

    >>> binary_reward(["<answer>RED</answer>", "RED"], target=["RED", "RED"])
    [1.0, 0.0]
    >>> binary_reward(["I_JUMP", "I_JUMP or so"], target=["I_JUMP"] * 2, prompts=["jump"] * 2)
    [1.0, 0.0]
    """
    return [Reward("binary")(*pair) for pair in _with_targets(completions, target, columns)]


def composite_reward(
    completions: Sequence[_Completion], target: Sequence[str], **columns: Any
) -> list[float]:
    """Reward an exact match, plus up to ½ each for the right tokens and the right length.

    >>> composite_reward(["<answer>BLUE RED</answer>", "RED BLUE"], target=["RED BLUE"] * 2)
    [1.0, 0.0]
    """
    return [
        Reward("composite")(answer, query) if answer.status == OK else 0.0
        for answer, query in _with_targets(completions, target, columns)
    ]


def _with_targets(
    completions: Sequence[_Completion], targets: Sequence[str], columns: Mapping[str, Any]
) -> Iterator[tuple[Answer, Example]]:
    """Pair answers with targets. If no mark is asked for or given, a completion is read whole."""
    asked = columns.get("prompts") or [prompts.MARK] * len(targets)
    for completion, target, own in zip(completions, targets, asked, strict=True):
        text = prompts.text_of(completion) or ""
        is_marked = prompts.MARK in text or prompts.asks_for_mark(str(own))
        answer = prompts.read_mark(text) if is_marked else Answer(split_tokens(text))
        yield answer, Example((), split_tokens(target))
