"""What is measured of a network that was trained on a fixed split."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch

from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode, Task
from mlc_lab.core.examples import Example, Words
from mlc_lab.models import decoding
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.studies.study import Measurement
from mlc_lab.tasks.pairs import cogs
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit
from mlc_lab.training.grpo import rewards_of, share_without_variance
from mlc_lab.training.rewards import Reward

FREQUENCIES = ("low", "middle", "high")

_PAIRS_AT_ONCE = 128
_TRIES = 8
_PHRASE_LENGTH = 3
_INPUTS_SAMPLED = 256


def accuracies(
    network: Architecture, split: FixedSplit, support: tuple[Example, ...]
) -> Iterator[Measurement]:
    tested = chances(network, [item.pair for item in split.test], support)
    yield from scores(split, "held_out", chances(network, split.held_out, support))
    if split.dev:
        yield from scores(split, "dev", chances(network, split.dev, support))
    yield from scores(split, "test", tested)
    for name, members in breakdown(split).items():
        where = f"{split.name}/test/{name}"
        yield Measurement(where, "accuracy", fmean(tested[index][0] for index in members))
        yield Measurement(where, "items", len(members))


def scores(split: FixedSplit, part: str, found: Sequence[tuple[bool, float]]) -> list[Measurement]:
    metrics: dict[str, Sequence[float]] = {
        "accuracy": [is_right for is_right, _ in found],
        "pass@1": [chance for _, chance in found],
        f"pass@{_TRIES}": [1 - (1 - chance) ** _TRIES for _, chance in found],
    }
    return [Measurement(f"{split.name}/{part}", name, fmean(v)) for name, v in metrics.items()]


def breakdown(split: FixedSplit) -> dict[str, list[int]]:
    """The test items of each depth, frequency and case."""
    counts = Counter(phrase for pair in split.train for phrase in set(_phrases(pair.input)))
    usage = [fmean(counts[phrase] for phrase in _phrases(item.pair.input)) for item in split.test]
    ranked = sorted(usage)
    ends_of_thirds = [ranked[(third * len(ranked) - 1) // 3] for third in (1, 2)]
    groups: dict[tuple[str, int | str], list[int]] = defaultdict(list)
    for index, ((pair, case), count) in enumerate(zip(split.test, usage, strict=True)):
        frequency = FREQUENCIES[bisect_left(ends_of_thirds, count)]
        kind = "structural" if case in cogs.STRUCTURAL_CASES else "lexical"
        labels = {
            "depth": split.depth(pair),
            "frequency": frequency,
            "kind": kind if case and split.name == "cogs" else None,
            "case": case or None,
        }
        for key, value in labels.items():
            if value is not None:
                groups[key, value].append(index)
    return {f"{key}={value}": groups[key, value] for key, value in sorted(groups)}


def groups_without_variance(
    network: Architecture, split: FixedSplit, size: int, seed: int
) -> Iterator[Measurement]:
    """On training inputs, as only those are ever rewarded."""
    pairs = stream(0, "groups").sample(split.train, min(_INPUTS_SAMPLED, len(split.train)))
    episodes = [Episode((), tuple(pairs))]
    torch.manual_seed(stream(seed, "groups").getrandbits(63))
    batch = to_device(network.make_batch([episodes[0].task]), network.device)
    answers = [sample.answers for sample in decoding.sample_groups(network, batch, episodes, size)]
    for reward in (Reward("binary"), Reward("composite", split.primitives)):
        share = share_without_variance(rewards_of(answers, episodes, reward))
        yield Measurement(f"{split.name}/train", f"no_variance_{reward.kind}", share)


def _phrases(words: Words) -> list[Words]:
    return [words[i : i + _PHRASE_LENGTH] for i in range(max(1, len(words) - _PHRASE_LENGTH + 1))]


def chances(
    network: Architecture, pairs: Sequence[Example], support: tuple[Example, ...]
) -> list[tuple[bool, float]]:
    """For each pair, whether the greedy answer is right, and the chance that a sample is."""
    distinct = sorted(dict.fromkeys(pairs), key=lambda pair: len(pair.output))
    found: dict[Example, tuple[bool, float]] = {}
    for start in range(0, len(distinct), _PAIRS_AT_ONCE):
        some = distinct[start : start + _PAIRS_AT_ONCE]
        inputs, outputs = zip(*some, strict=True)
        found |= zip(
            some, decoding.chances_of(network, [Task(support, inputs)], outputs), strict=True
        )
    return [found[pair] for pair in pairs]
