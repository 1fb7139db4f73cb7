"""A fixed split as a task, in which each item is an episode of one query and no support."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random
from typing import Any

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import HELD_OUT_PAIRS, Episode, Example, Vocabulary
from mlc_lab.core.learner import OK, Answer, plain_error_type
from mlc_lab.core.task import (
    BATTERY,
    CASE,
    CLUSTER,
    CONSISTENCY,
    DEEPER,
    IN_DISTRIBUTION,
    LONGER,
    NEW_COMBINATION,
    NEW_ROLE,
    SEMANTIC_MATCH,
    Condition,
    Sample,
    SamplingDesign,
    Source,
    Stored,
)
from mlc_lab.core.trees import Node
from mlc_lab.induction import Induced
from mlc_lab.tasks.colours.conditions import DesignOptions, last_given
from mlc_lab.tasks.colours.drawing import Drawing, Sampling
from mlc_lab.tasks.family import (
    PART,
    STEPS,
    TEMPLATE,
    Cells,
    Change,
    Definition,
    Family,
    Original,
    Twin,
    TwinMaker,
    asking,
)
from mlc_lab.tasks.pairs import cogs, fixed_splits
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit, as_episodes, vocabulary_of
from mlc_lab.tasks.pairs.novelty import Novelty
from mlc_lab.tasks.pairs.pair_files import Item
from mlc_lab.tasks.shortcuts import NearestInTraining, Translator


@dataclass(frozen=True, eq=False)
class _PartOfSplit:
    """The design of a condition. The ordinary one is the test set, and in training the rest."""

    family: "SplitTask"
    is_in_distribution: bool = False
    longest_output = 0

    def record(self) -> dict[str, Any]:
        if not self.is_in_distribution:
            return {**self.family.record, "parameters": {}}
        part = "a file" if self.family.has_file_in_distribution else "held out"
        return {**self.family.record, "parameters": {IN_DISTRIBUTION: part}}


class SplitTask(Family):
    has_supports = False
    further_tests = (CONSISTENCY,)
    usual_controls = ("induced", "word_by_word", "nearest")
    held_out_name = "held-out training pairs"

    def __init__(self, split: FixedSplit) -> None:
        self.split, self.novelty = split, Novelty(split)
        self.name = f"{split.name} (other files)" if split.is_altered else split.name
        self.test_episodes = len(split.test)
        self.controls = {
            "induced": lambda: Induced(lambda: self.novelty.grammar),
            "word_by_word": lambda: Translator(self.novelty.words.lexicon),
            "nearest": lambda: NearestInTraining(split.train),
        }
        self._cases = dict(split.test)

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitTask, (self.split,)

    @cached_property
    def record(self) -> Mapping[str, Any]:  # type: ignore[override]
        hashes = {"train_sha256": self._training.train, "test_sha256": self.split.test}
        digests = {key: hashlib.sha256(repr([*own]).encode()) for key, own in hashes.items()}
        return {"task": {"name": self.name} | {k: d.hexdigest() for k, d in digests.items()}}

    @property
    def cache_key(self) -> str:  # type: ignore[override]
        return self.split.sha256

    # Its pairs

    @cached_property
    def _training(self) -> FixedSplit:
        """Give the split that networks train on. Untested dev pairs, if any, show the progress."""
        split, tested = self.split, {item.pair.input for item in self.split.test}
        given = fixed_splits.further_pairs(split.name, "watched") or split.dev
        known = vocabulary_of(split.train)
        watched = [pair for pair in given if pair.input not in tested and known.has(pair)]
        return replace(split, held_out=watched).holding_out(HELD_OUT_PAIRS)

    @property
    def has_file_in_distribution(self) -> bool:
        return IN_DISTRIBUTION in fixed_splits.FILES.get(self.split.name, ())

    @cached_property
    def _in_distribution(self) -> list[Item]:
        """Give pairs like those of training. A user's dev pairs may be harder, and never count."""
        pairs: Sequence[Example] = fixed_splits.further_pairs(self.split.name, IN_DISTRIBUTION)
        if not pairs and len(self._training.train) < len(self.split.train):
            pairs = self._training.held_out
        return [Item(pair) for pair in pairs]

    @property
    def primitives(self) -> frozenset[str] | None:  # type: ignore[override]
        return self.split.primitives

    def stored_episodes(self) -> list[Episode]:
        return as_episodes(dict.fromkeys(self._training.train))

    def whole_test(self) -> list[Episode]:
        return self._episodes(self.split.test, range(len(self.split.test)))

    def reply_tokens(self) -> int:
        """Give the longest target's characters, since a sub-word holds at least one."""
        return max(len(" ".join(item.pair.output)) for item in self.split.test)

    def _episodes(self, items: Sequence[Item], places: Iterable[int]) -> list[Episode]:
        return [
            Episode(
                (), (items[at].pair,), id=str(at + 1), designed=True, drawn_by=self, line=at + 1
            )
            for at in places
        ]

    def _by_case(self, design: SamplingDesign | None) -> tuple[Sequence[Item], list[list[int]]]:
        assert isinstance(design, _PartOfSplit)
        items = self._in_distribution if design.is_in_distribution else self.split.test
        places = defaultdict(list)
        for place, item in enumerate(items):
            places[item.case].append(place)
        return items, [*places.values()]

    @property
    def cases(self) -> int:
        return len({item.case for item in self.split.test})

    # Its conditions

    @property
    def probe_names(self) -> list[str]:
        return [IN_DISTRIBUTION] if self._in_distribution else []

    @property
    def sweep_names(self) -> list[str]:
        return []

    def ordinary(self, overrides: Sequence[DesignOptions] = ()) -> SamplingDesign:
        self.refuse_options(overrides)
        return _PartOfSplit(self)

    def probe_conditions(
        self, probes: Sequence[str | Definition], overrides: Sequence[DesignOptions] = ()
    ) -> list[Condition]:
        self.refuse_options(overrides)
        for probe in probes:
            if probe not in self.probe_names:
                remedy = suggest(str(probe), self.probe_names) if self.probe_names else ""
                raise UserError(f"The split {self.name} has no probe {probe!r:.80}. {remedy}")
        design, cap = _PartOfSplit(self, True), last_given(overrides, "decoder_cap")
        return [Condition(BATTERY, IN_DISTRIBUTION, design, cap)] if probes else []

    def sweep_cells(
        self,
        name: str,
        overrides: Sequence[DesignOptions] = (),
        definition: Definition | None = None,
        max_len: int | None = None,
    ) -> Cells:
        raise UserError(
            f"{self.name} is a fixed split, and has no sweeps. mlc-report groups its test items "
            "by what is new in them."
        )

    def count_drawn(self, condition: Condition, episodes: int) -> int:
        return sum(min(episodes, len(own)) for own in self._by_case(condition.design)[1])

    def draw(
        self,
        conditions: Sequence[Condition],
        episodes: int,
        seed: int,
        drawing: Drawing,
        vocabulary: Vocabulary,
    ) -> dict[Condition, Sample]:
        """Take so many items of each case, at random, since a file may be sorted."""
        self.refuse_drawing(drawing)
        samples = {}
        for condition in conditions:
            items, cases = self._by_case(condition.design)
            shuffled = (stream(seed, "items", own[0]).sample(own, len(own)) for own in cases)
            places = sorted(place for own in shuffled for place in own[:episodes])
            assert condition.design
            record = condition.design.record() | {"items": len(items)}
            samples[condition] = Sample(self._episodes(items, places), record)
        return samples

    def describe(
        self, samples: Mapping[Condition, Sample], drawing: Drawing, vocabulary: Vocabulary
    ) -> tuple[dict[str, Any], list[dict[str, object]]]:
        return {"trees": self.novelty.source}, []

    def source(self, name: str, design: SamplingDesign, split: str, sampling: Sampling) -> Source:
        if design.record()["parameters"]:
            raise UserError(f"{IN_DISTRIBUTION} is for testing. Drop it from the mixture.")
        if split == "val":
            raise UserError(f"{self.name} is a fixed split already. Give --task to each command.")
        pairs = self._training.train if split == "train" else self._training.held_out
        return Stored(as_episodes(pairs))

    def vocabulary_for(self, designs: Iterable[SamplingDesign]) -> Vocabulary:
        return vocabulary_of(self.split.train)

    # What it knows of an item

    def determined(self, episode: Episode) -> list[bool | None]:
        return [None] * len(episode.queries)

    def units(self, episodes: Sequence[Episode]) -> list[int]:
        numbers: dict[object, int] = {}
        templates = (self.novelty.facts(episode.queries[0])[CLUSTER] for episode in episodes)
        return [numbers.setdefault(template, len(numbers)) for template in templates]

    def tree(self, episode: Episode, pair: Example) -> Node[Any] | None:
        return self.novelty.tree(pair)

    def columns(self, episodes: Iterable[Episode]) -> dict[str, str]:
        counts = ["depth", LONGER, DEEPER, NEW_COMBINATION, NEW_ROLE, CLUSTER]
        counts += [SEMANTIC_MATCH] if self._same_meaning else []
        return {CASE: "str", **dict.fromkeys(counts, "Int64"), STEPS: "str"}

    def analyse(self, episode: Episode, answers: Sequence[Answer]) -> list[dict[str, object]]:
        rows = []
        for query, answer in zip(episode.queries, answers, strict=True):
            row: dict[str, object] = {
                CASE: self._case_of(episode, query),
                **self.novelty.facts(query),
            }
            is_right = answer.is_right(query.output)
            if same := self._same_meaning:
                is_same = is_right or (answer.status == OK and same(answer.words, query.output))
                row[SEMANTIC_MATCH] = int(is_same)
            if not is_right:
                row |= {"error_type": plain_error_type(answer, query.output)}
                row |= {STEPS: self._steps(query)} if self.novelty.has_parses else {}
            rows.append(row)
        return rows

    def _case_of(self, episode: Episode, query: Example) -> str:
        """Find an item's case by its line if possible, since a pair may have several cases."""
        line = episode.line or 0
        own = (item.case for item in self.split.test[line - 1 : line] if item.pair == query)
        return next(own, self._cases.get(query, ""))

    @cached_property
    def _same_meaning(self) -> Callable[[Any, Any], bool] | None:
        """Give the looser match by which the authors of ReCOGS and of SLOG score."""
        matches = {"recogs": cogs.are_the_same_graph, "cogs_varfree": cogs.differ_only_in_order}
        return matches.get(self.split.language or "")

    def _steps(self, pair: Example) -> str:
        if not (tree := self.novelty.tree(pair)):
            return ""
        steps = []
        for depth, node in tree.with_depths():
            output = pair.output[slice(*node.output_spans[0])] if node.output_spans else ()
            steps.append((depth, " ".join(pair.input[slice(*node.input_span)]), " ".join(output)))
        return json.dumps(steps, ensure_ascii=False)

    # Changes that must not change an answer, and twins for patching

    @property
    def changes(self) -> Mapping[str, Change]:  # type: ignore[override]
        parts = {"localism": self._localism} if self.novelty.has_parses else {}
        return {"substitute": self._substitute, **parts}

    @property
    def twins(self) -> Mapping[str, TwinMaker]:  # type: ignore[override]
        return {"word": self._twin}

    def _substitute(self, original: Original) -> Episode | None:
        episode = original.episode
        for swap in self.novelty.swaps(episode.queries[0], original.rng):
            return asking(episode, episode, [(0, episode.queries[0].rename(*swap))], swap.tokens)
        return None

    def _localism(self, original: Original) -> Episode | None:
        """Ask the parts of an item alone, if training shows such parts alone."""
        episode, (words, output) = original.episode, original.episode.queries[0]
        tree = self.novelty.tree(episode.queries[0])
        children = [child for child in tree.children if child.output_spans] if tree else []
        if not children or not all(map(self.novelty.stands_alone, children)):
            return None
        slots: list[str | int | None] = [*output]
        for place, child in enumerate(children):
            for start, end in child.output_spans:
                slots[start:end] = [place, *[None] * (end - start - 1)]
        parts = (
            (0, Example(words[slice(*child.input_span)], output[slice(*child.output_spans[0])]))
            for child in children
        )
        variant = asking(episode, episode, parts)
        assert variant
        template = json.dumps([slot for slot in slots if slot is not None])
        tags = ({**tag, PART: str(at), TEMPLATE: template} for at, tag in enumerate(variant.tags))
        return replace(variant, tags=tuple(tags))

    def _twin(self, episode: Episode, known: Vocabulary, rng: Random) -> Twin | None:
        query = episode.queries[0]
        for swap in self.novelty.swaps(query, rng):
            present = [word for word in swap.words if word in query.input]
            if len(present) == 1 and known.has(new := query.rename(*swap)):
                return Twin(replace(episode, queries=(new,)), present[0])
        return None
