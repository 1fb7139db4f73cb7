"""Which support pairs an answer rests on. It changes the input, and so works for any learner."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from mlc_lab.base.errors import IncompleteError
from mlc_lab.core.episodes import Episode, Example
from mlc_lab.core.learner import OK, UNASKED, Answer
from mlc_lab.evaluation.scoring import ModelSpec, as_seen_by, control, score_in_turn
from mlc_lab.mechanism.findings import ALL, EpisodeSums, Tables
from mlc_lab.tasks.family import Family

NEEDED, RELATED, UNRELATED, UNKNOWN = GROUPS = (
    "ideal needs it",
    "shares a word",
    "shares no word",
    "ideal cannot tell",
)
_QUESTION = "answer changes without the pair"


def with_each_pair_left_out(episode: Episode) -> list[Episode]:
    """The episode itself comes first."""
    support = episode.support
    shorter = [support[:index] + support[index + 1 :] for index in range(len(support))]
    return [episode, *(replace(episode, support=rest) for rest in shorter)]


def pair_groups(episode: Episode, cap: int, family: Family) -> list[list[str]]:
    """Give the group of each support pair, for each query."""
    if not (ideal := family.ideal_for(episode)):
        return [[UNKNOWN] * len(episode.support) for _ in episode.queries]
    by_query = _answers(control(ideal, family=family), episode, cap)
    return [
        [_group(query, *both, whole) for both in zip(episode.support, without, strict=True)]
        for query, (whole, without) in zip(episode.queries, by_query, strict=True)
    ]


def _group(query: Example, pair: Example, without: Answer, whole: Answer) -> str:
    if whole.status != OK or without.status == "unknown":
        return UNKNOWN
    if _differ(whole, without):
        return NEEDED
    return UNRELATED if set(pair.input).isdisjoint(query.input) else RELATED


def attribute(
    spec: ModelSpec,
    episodes: Sequence[Episode],
    groups: Sequence[Sequence[Sequence[str]]],
    cap: int,
) -> Tables:
    """`groups` holds `pair_groups` of each episode. Nothing is chosen, so all episodes count."""
    tables, by_group = Tables(), defaultdict[str, EpisodeSums](EpisodeSums)
    needed, related = EpisodeSums(), EpisodeSums()
    for index, episode in enumerate(as_seen_by(spec.learner, episodes, spec.label)):
        answers = _answers(spec, episode, cap)
        for query, own, (whole, without) in zip(
            episode.queries, groups[index], answers, strict=True
        ):
            changes = [_differ(whole, answer) for answer in without]
            found = {g: [c for c, of in zip(changes, own, strict=True) if of == g] for g in GROUPS}
            for group, changed in found.items():
                by_group[group].add(index, sum(changed), len(changed))
            # Within one query, so that hard queries weigh the same on both sides.
            if found[NEEDED] and found[RELATED]:
                needed.add(index, fmean(found[NEEDED]))
                related.add(index, fmean(found[RELATED]))
            tables.answers.append(
                {
                    **{"episode": episode.id, "input": " ".join(query.input)},
                    "correct": int(whole.is_right(query.output)),
                    "rests_on": _indices(changes),
                    "ideal_needs": _indices([group == NEEDED for group in own]),
                }
            )
    for group in GROUPS:
        tables.estimate(_QUESTION, "learner", by_group[group], ("", group), ALL)
    controls = {"other pairs that share a word": related}
    tables.finding(_QUESTION, "pairs that ideal needs", needed, controls, half=ALL)
    return tables


def _answers(spec: ModelSpec, episode: Episode, cap: int) -> Iterator[tuple[Answer, list[Answer]]]:
    """Yield each query's answer from the whole support, and its answers without each pair."""
    scored = score_in_turn(spec, with_each_pair_left_out(episode), cap)
    for predictions in zip(*scored, strict=True):
        whole, *without = (prediction.answer for prediction in predictions)
        if any(answer.status == UNASKED for answer in (whole, *without)):
            raise IncompleteError(f"{spec.label} lacks replies. Those that it gave are kept.")
        yield whole, without


def _differ(one: Answer, other: Answer) -> bool:
    return (one.words, one.status == OK) != (other.words, other.status == OK)


def _indices(flags: Sequence[bool]) -> str:
    return " ".join(str(index) for index, flag in enumerate(flags) if flag)
