"""A network as a learner."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import exp

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode, Task
from mlc_lab.core.examples import MAX_OUTPUT_TOKENS, Example, Words
from mlc_lab.core.learner import DEFAULT_BATCH_SIZE, OK, Answer, NoAnswer
from mlc_lab.core.limits import check_source
from mlc_lab.core.vocabulary import case_matches
from mlc_lab.models import decoding
from mlc_lab.models.architecture import Architecture

# Bounds memory where supports or queries are far longer than usual.
_MOST_SOURCE_TOKENS = 16_384


class NetworkLearner:
    """Answers by greedy decoding, `batch_size` queries at a time."""

    def __init__(self, network: Architecture, batch_size: int = DEFAULT_BATCH_SIZE) -> None:
        self.network = network.eval()
        self.batch_size = batch_size
        self.has_probabilities = not network.defines("decode")

    def respell(self, episode: Episode, owner: str) -> Episode:
        check_source(episode, owner)
        network, vocabulary = self.network, self.network.vocabulary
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
        # Supports of like size share a batch, so that little of it is padding.
        order = sorted(range(len(tasks)), key=lambda place: _support_size(tasks[place]))
        batches = self._batches([tasks[place] for place in order])
        answers = (a for batch in batches for a in decoding.greedy(self.network, batch, cap))
        by_place = {place: list(islice(answers, len(tasks[place].queries))) for place in order}
        return [by_place[place] for place in range(len(tasks))]

    def symbol_probabilities(
        self, tasks: Sequence[Task], outputs: Sequence[Words]
    ) -> list[list[float]]:
        return [
            list(map(exp, row))
            for batch, own in self._batches_with(tasks, outputs)
            for row in decoding.symbol_log_likelihoods(self.network, batch, own)
        ]

    def count_right(self, episodes: Sequence[Episode]) -> list[int]:
        """In each episode. Sooner than answering, since it takes one pass and no decoding."""
        targets = [query.output for episode in episodes for query in episode.queries]
        verdicts = (
            is_right
            for batch, own in self._batches_with([episode.task for episode in episodes], targets)
            for is_right, _ in decoding.chances_of(self.network, batch, own)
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
