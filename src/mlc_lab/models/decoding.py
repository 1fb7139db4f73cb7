"""From a network's scores to answers: greedy decoding, sampling and log-likelihoods."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from math import exp
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import (
    MAX_OUTPUT_TOKENS,
    Episode,
    Example,
    Task,
    Words,
    case_matches,
    check_source,
)
from mlc_lab.core.learner import CAPPED, OK, Answer, NoAnswer
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.models.contract import checked_answers

# Greedy decoding, sampling and log-likelihoods, for any architecture.

NOTHING = -1
"""Stands after the last symbol of a sample. A network may well emit `PAD`."""
_SAMPLING_MARGIN = 2


class Decoded(NamedTuple):
    """One sample for each query."""

    answers: list[Answer]
    symbols: Int[Tensor, "query step"]
    log_probabilities: Float[Tensor, "query step"]


@torch.no_grad()
def greedy(network: Architecture, tasks: Sequence[Task], cap: int) -> list[Answer]:
    """An answer for each query of each task."""
    target, device = network.target, network.device
    batch = to_device(network.make_batch(tasks), device)
    count = sum(len(task.queries) for task in tasks)
    if network.defines("decode"):
        return decode_batch(network, batch, count, cap)
    encoded = network.encode(batch)
    emitted = torch.full((count, 1), target.start, device=device)
    going = torch.ones(count, 1, dtype=torch.bool, device=device)
    go_on, state = _stepper(network), None
    # One step more than the cap, to see whether an answer of just that length ends there.
    for _ in range(target.most_symbols(cap) + 1):
        logits, state = go_on(encoded, emitted.where(going, target.pad), state)
        choice = logits.argmax(-1, keepdim=True)
        emitted = torch.cat([emitted, choice], dim=1)
        going &= choice < target.start
        if not going.any():
            break
    return [_read(network, row, cap) for row in emitted[:, 1:].tolist()]


def _stepper(network: Architecture) -> Callable[[Any, Tensor, Any], tuple[Tensor, Any]]:
    """`continue_decoding`, unless it would pass by a hook or a subclass's own scores."""
    names = {"continue_decoding", "next_token_logits"}
    latest = next(vars(kind) for kind in type(network).__mro__ if names & vars(kind).keys())
    is_hooked = any(part._forward_hooks or part._forward_pre_hooks for part in network.modules())
    if "continue_decoding" in latest and not is_hooked:
        return network.continue_decoding
    return partial(Architecture.continue_decoding, network)


def decode_batch(network: Architecture, batch: Any, count: int, cap: int) -> list[Answer]:
    """Answer a batch by the network's own decoding."""
    return checked_answers(type(network).__name__, network.decode(batch, cap), count, cap)


@torch.no_grad()
def sample_groups(
    network: Architecture, batch: Any, episodes: Sequence[Episode], size: int
) -> list[Decoded]:
    """Several samples at temperature 1. `batch` is of these episodes, on the network's device."""
    lengths = [len(query.output) for episode in episodes for query in episode.queries]
    encoded = network.encode(batch)
    return [
        _sample(network, encoded, len(lengths), max(lengths) + _SAMPLING_MARGIN)
        for _ in range(size)
    ]


@torch.no_grad()
def sample(network: Architecture, batch: Any, count: int, cap: int) -> Decoded:
    """One sample at temperature 1 for each of the batch's `count` queries."""
    return _sample(network, network.encode(batch), count, cap)


def _sample(network: Architecture, encoded: Any, count: int, cap: int) -> Decoded:
    target = network.target
    emitted = torch.full((count, 1), target.start, device=network.device)
    going = torch.ones_like(emitted, dtype=torch.bool)
    go_on, state, chances = _stepper(network), None, []
    for _ in range(target.most_symbols(cap) + 1):
        logits, state = go_on(encoded, emitted.where(going, target.pad), state)
        scores = logits.float().where(going, 0).log_softmax(-1)
        choice = scores.exp().multinomial(1)
        chances.append(scores.gather(1, choice))
        emitted = torch.cat([emitted, choice.where(going, NOTHING)], dim=1)
        going &= choice < target.start
        if not going.any():
            break
    answers = [_read(network, row, cap) for row in emitted[:, 1:].tolist()]
    return Decoded(answers, emitted[:, 1:], torch.cat(chances, dim=1))


def symbol_scores(
    network: Architecture, encoded: Any, symbols: Int[Tensor, "query step"]
) -> Float[Tensor, "query step"]:
    """The log-probability of each sampled symbol, with its gradient."""
    before = torch.cat([torch.full_like(symbols[:, :1], network.target.start), symbols[:, :-1]], 1)
    logits = network.next_token_logits(
        encoded, before.where(symbols != NOTHING, network.target.pad)
    )
    return logits.float().log_softmax(-1).gather(-1, symbols.clamp(min=0)[..., None])[..., 0]


def _read(network: Architecture, symbols: list[int], cap: int) -> Answer:
    target = network.target
    length = next((i for i, symbol in enumerate(symbols) if symbol >= target.start), len(symbols))
    words = target.tokens(symbols[:length])
    if len(words) > cap or length == len(symbols):
        return Answer(words[:cap], CAPPED)
    return Answer(words, OK if symbols[length] == target.end else "special_token")


def symbol_log_likelihoods(
    network: Architecture, tasks: Sequence[Task], outputs: Sequence[Words]
) -> list[list[float]]:
    """Score each symbol of an output to each query of each task, with the end mark last."""
    chosen, _ = _teacher_forced(network, tasks, outputs)
    rows = zip(chosen.tolist(), map(network.target.ids, outputs), strict=True)
    return [row[: len(symbols) + 1] for row, symbols in rows]


def chances_of(
    network: Architecture, tasks: Sequence[Task], outputs: Sequence[Words]
) -> list[tuple[bool, float]]:
    """Whether greedy decoding gives each output, and the chance that a sample does.

    One pass tells both: greedy decoding gives an output if each of its symbols scores highest.
    A network's own decoding has no chances, so its answer counts as certain.
    """

    def decoded() -> list[bool]:
        answers = greedy(network, tasks, max(map(len, outputs)))
        return [*map(Answer.is_right, answers, outputs)]

    if network.defines("decode"):
        return [(is_right, float(is_right)) for is_right in decoded()]
    chosen, is_highest = _teacher_forced(network, tasks, outputs)
    right = is_highest.all(1).tolist() if network.target.has_one_spelling else decoded()
    return list(zip(right, chosen.cpu().double().sum(1).exp().tolist(), strict=True))


@torch.no_grad()
def _teacher_forced(
    network: Architecture, tasks: Sequence[Task], outputs: Sequence[Words]
) -> tuple[Tensor, Tensor]:
    inputs = (network.make_batch(tasks), *network.target.teacher_forcing(outputs))
    batch, prefixes, following = to_device(inputs, network.device)
    return judge_steps(network(batch, prefixes), following, network.target.pad)


def judge_steps(
    logits: Float[Tensor, "query step symbol"], following: Int[Tensor, "query step"], pad: int
) -> tuple[Float[Tensor, "query step"], Bool[Tensor, "query step"]]:
    """Each following symbol's log-probability, and whether it leads. At padding, 0 and True."""
    is_padding = following == pad
    chosen = logits.log_softmax(-1).gather(-1, following[..., None])[..., 0]
    return chosen.where(~is_padding, 0), (logits.argmax(-1) == following) | is_padding


# A network as a learner.

_USUAL_BATCH_SIZE = 128
# Bounds memory where supports or queries are far longer than usual.
_MOST_SOURCE_TOKENS = 16_384


class NetworkLearner:
    """Answers by greedy decoding, `batch_size` queries at a time."""

    def __init__(self, network: Architecture, batch_size: int | None = None) -> None:
        self.network = network.eval()
        self.batch_size = _USUAL_BATCH_SIZE if batch_size is None else batch_size
        self.has_probabilities = not network.defines("decode")

    def respell(self, episode: Episode, owner: str) -> Episode:
        check_source(episode, owner)
        network, vocabulary = self.network, self.network.vocabulary
        if network.writes_any_tokens:
            return episode
        if network.takes_any_words:
            # As for any other network, `Lug` in a query is the support's `lug`.
            shown = {word for pair in episode.support for word in pair.input}
            if spellings := case_matches(episode.words(), shown):
                episode = replace(episode, grammar=None).rename(spellings, {})
        if network.takes_any_outputs and self._stand_ins(episode.support):
            if len(episode.colours()) > len(vocabulary.colours):
                raise UserError(
                    f"{episode.where} has {len(episode.colours())} different output tokens, and "
                    f"{owner} has room for {len(vocabulary.colours)}. Use fewer."
                )
            return episode
        return vocabulary.respell(episode, owner, any_words=network.takes_any_words)

    def knows(self, pair: Example) -> bool:
        network = self.network
        asked = pair._replace(input=()) if network.takes_any_words else pair
        return network.writes_any_tokens or network.vocabulary.has(asked)

    def _stand_ins(self, support: Sequence[Example]) -> dict[str, str]:
        """Give a colour for each output token, if the support has any that is no colour."""
        colours = self.network.vocabulary.colours
        shown = dict.fromkeys(token for pair in support for token in pair.output)
        is_known = shown.keys() <= {*colours, *case_matches(shown, colours)}
        return {} if is_known else dict(zip(shown, colours, strict=False))

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        asked = Episode(tuple(support), tuple(Example(q, ()) for q in queries), source="The task")
        task = self.respell(asked, "this network").task
        (answers,) = self.answer_tasks([task], MAX_OUTPUT_TOKENS)
        return [a.words if a.status == OK else NoAnswer(a.status) for a in answers]

    def answer_tasks(self, tasks: Sequence[Task], cap: int) -> list[list[Answer]]:
        if not self.network.takes_any_outputs:
            return self._answer_in_own_tokens(tasks, cap)
        namings = [self._stand_ins(task.support) for task in tasks]
        renamed = [
            Task(tuple(pair.rename({}, naming) for pair in task.support), task.queries)
            for task, naming in zip(tasks, namings, strict=True)
        ]
        return [
            [_named_back(answer, naming) for answer in answers] if naming else answers
            for answers, naming in zip(
                self._answer_in_own_tokens(renamed, cap), namings, strict=True
            )
        ]

    def _answer_in_own_tokens(self, tasks: Sequence[Task], cap: int) -> list[list[Answer]]:
        parts = tasks
        if self.network.encodes_each_query_alone:
            parts = [Task(task.support, (query,)) for task in tasks for query in task.queries]
        # Those of like size share a batch, so that little of it is padding.
        sizes = [_support_size(part) + max(map(len, part.queries), default=0) for part in parts]
        order = sorted(range(len(parts)), key=sizes.__getitem__)
        batches = self._batches([parts[place] for place in order])
        answers = (a for batch in batches for a in greedy(self.network, batch, cap))
        by_place = {place: list(islice(answers, len(parts[place].queries))) for place in order}
        in_order = (answer for place in range(len(parts)) for answer in by_place[place])
        return [list(islice(in_order, len(task.queries))) for task in tasks]

    def symbol_probabilities(
        self, tasks: Sequence[Task], outputs: Sequence[Words]
    ) -> list[list[float]]:
        return [
            list(map(exp, row))
            for batch, own in self._batches_with(tasks, outputs)
            for row in symbol_log_likelihoods(self.network, batch, own)
        ]

    def count_right(self, episodes: Sequence[Episode]) -> list[int]:
        """Count each episode's right answers, in one pass and so sooner than by decoding."""
        targets = [query.output for episode in episodes for query in episode.queries]
        verdicts = (
            is_right
            for batch, own in self._batches_with([episode.task for episode in episodes], targets)
            for is_right, _ in chances_of(self.network, batch, own)
        )
        return [sum(islice(verdicts, len(episode.queries))) for episode in episodes]

    def _batches_with(
        self, tasks: Sequence[Task], outputs: Sequence[Words]
    ) -> Iterator[tuple[list[Task], list[Words]]]:
        waiting = iter(outputs)
        for batch in self._batches(tasks):
            yield batch, list(islice(waiting, sum(len(task.queries) for task in batch)))

    def _batches(self, tasks: Sequence[Task]) -> Iterator[list[Task]]:
        batch: list[Task] = []
        count = longest = 0
        for task in tasks:
            support_size = _support_size(task)
            for index, query in enumerate(task.queries):
                size = support_size + len(query)
                is_too_large = (count + 1) * max(longest, size) > _MOST_SOURCE_TOKENS
                if batch and (count == self.batch_size or is_too_large):
                    yield batch
                    batch, count, longest = [], 0, 0
                earlier = batch.pop().queries if batch and index else ()
                batch.append(Task(task.support, (*earlier, query)))
                count, longest = count + 1, max(longest, size)
        if batch:
            yield batch


def _named_back(answer: Answer, stand_ins: dict[str, str]) -> Answer:
    back = {colour: token for token, colour in stand_ins.items()}
    if not back.keys() >= {*answer.words}:
        return Answer((), "no_answer")
    return replace(answer, words=tuple(map(back.__getitem__, answer.words)))


def _support_size(task: Task) -> int:
    return sum(len(pair.input) + len(pair.output) + 2 for pair in task.support)
