"""What is built into the recursive network: its calls on arguments, and its choice of reading."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mlc_lab.core.episodes import Words
from mlc_lab.core.learner import CAPPED, OK, Answer

# The calling that is built into the recursive network: each argument gets a step of its own.

NO_PROGRESS = "no_progress"
"""A step handed its whole span on, asked for an argument with no words, or wrote nothing."""
Template: TypeAlias = tuple[int | str, ...]
"""Arguments by their numbers, and colours."""


class Span(NamedTuple):
    task: int
    words: tuple[int, ...]
    """By their numbers in the task."""


class Step(NamedTuple):
    tags: tuple[int, ...]
    """For each word, the argument that it belongs to, counted from 1, or else 0."""
    template: Template

    def argument(self, span: Span, number: int) -> Span:
        words = (word for word, tag in zip(span.words, self.tags, strict=True) if tag == number)
        return Span(span.task, tuple(words))

    def calls(self, span: Span) -> dict[int, Span] | None:
        """The arguments that the template asks for. None unless each is a proper part."""
        called = {n: self.argument(span, n) for n in self.template if isinstance(n, int)}
        are_parts = all(0 < len(part.words) < len(span.words) for part in called.values())
        return called if self.template and are_parts else None


Steps: TypeAlias = Mapping[Span, Step]


def take_steps(spans: Sequence[Span], step: Callable[[Sequence[Span]], list[Step]]) -> Steps:
    """The first call of `step` gets just these spans. It ends, since arguments are shorter."""
    steps: dict[Span, Step] = {}
    while spans:
        steps.update(zip(spans, step(spans), strict=True))
        called = (part for span in spans for part in (steps[span].calls(span) or {}).values())
        spans = [part for part in dict.fromkeys(called) if part not in steps]
    return steps


def answers_from(steps: Steps, cap: int) -> dict[Span, Answer]:
    """Each span's template, filled with the answers to its arguments."""
    answers: dict[Span, Answer] = {}
    for span in sorted(steps, key=lambda span: len(span.words)):
        called = steps[span].calls(span)
        if called is None or any(answers[p].status == NO_PROGRESS for p in called.values()):
            answers[span] = Answer((), NO_PROGRESS)
            continue
        words: Words = ()
        for slot in steps[span].template:
            words += answers[called[slot]].words if isinstance(slot, int) else (slot,)
        is_cut = len(words) > cap or any(answers[p].status == CAPPED for p in called.values())
        answers[span] = Answer(words[:cap], CAPPED if is_cut else OK)
    return answers


def describe(span: Span, steps: Steps, names: Sequence[str], cap: int) -> list[str]:
    """A line for each step behind a span's answer, with its arguments' steps indented below it."""
    answers = answers_from(steps, cap)

    def text(part: Span) -> str:
        return " ".join(names[word] for word in part.words)

    def lines(part: Span, depth: int) -> Iterator[str]:
        step, answer = steps[part], answers[part]
        slots = (
            f"[{text(step.argument(part, s))}]" if isinstance(s, int) else s for s in step.template
        )
        called = step.calls(part)
        result = " ".join(answer.words) if answer.status == OK else f"({answer.status})"
        yield " ".join(
            ["  " * depth + text(part), "->", *slots, *([] if called == {} else ["=", result])]
        )
        for argument in dict.fromkeys((called or {}).values()):
            yield from lines(argument, depth + 1)

    return list(lines(span, 0))


# Several readings of a support, of which the one that gives most of its outputs is kept.


class Reading(NamedTuple):
    """What the steps take from a support, besides its words' vectors."""

    task: int
    templates: tuple[Template, ...]
    """For each word."""
    head_bonus: tuple[float, ...]
    """Added to the scores for being a span's head: of concatenation, and then of each word."""


def best_readings(
    sample: Callable[[int], Sequence[Reading]],
    count_wrong: Callable[[Sequence[Reading]], Sequence[int]],
    most: int,
) -> list[Reading]:
    """`sample(0)` gives each task's likeliest reading, which stands unless another does better."""
    best = list(sample(0))
    wrong = list(count_wrong(best)) if most > 1 else []
    for number in range(1, most):
        if not any(wrong):
            break
        tried = [
            mixed
            for kept, fresh in zip(best, sample(number), strict=True)
            if wrong[kept.task]
            for mixed in _mixtures(kept, fresh)
        ]
        # Ties go by the templates, as the order of the words must not decide.
        for errors, _, reading in sorted(
            zip(count_wrong(tried), map(_tie_break, tried), tried, strict=True), key=lambda t: t[:2]
        ):
            if errors < wrong[reading.task]:
                best[reading.task], wrong[reading.task] = reading, errors
    return best


def most_candidates(readings: int, words: int) -> int:
    """Count what `best_readings` may try: the first reading, and each later one's mixtures."""
    return 1 + (readings - 1) * (2 + words)


def _mixtures(kept: Reading, fresh: Reading) -> Iterator[Reading]:
    """A sample seldom has every word right, so its parts are also tried one at a time."""
    yield fresh
    if kept.templates != fresh.templates:
        yield kept._replace(head_bonus=fresh.head_bonus)
    for word, template in enumerate(fresh.templates):
        if template != kept.templates[word]:
            before, after = kept.templates[:word], kept.templates[word + 1 :]
            yield kept._replace(templates=(*before, template, *after))


def _tie_break(reading: Reading) -> tuple[int, list[str]]:
    templates = [template for template in reading.templates if template]
    return sum(map(len, templates)), sorted(map(repr, templates))
