"""The colour grammar as a task, with its ideal learners."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache, partial
from itertools import repeat
from random import Random
from statistics import fmean
from types import MappingProxyType
from typing import Any

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core import task as core
from mlc_lab.core.episodes import Episode, Example, Vocabulary, Words
from mlc_lab.core.learner import CAPPED, OK, Answer, NoAnswer
from mlc_lab.core.task import (
    CONSISTENCY,
    HUMAN,
    MAX_DECODER_CAP,
    Condition,
    Longest,
    Sample,
    Source,
)
from mlc_lab.core.trees import Measures, Node, constituent_score, measure
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.colours.conditions import (
    Design,
    DesignOptions,
    built_in_probes,
    built_in_sweeps,
    design_of,
    probe_conditions,
    read_probes,
    read_sweep,
    resolve,
    sweep_conditions,
)
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.drawing import ConditionSampler, Drawing, Sampling, check_size
from mlc_lab.tasks.colours.errors import error_type
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Interpreter, NoParseError, TooLongError
from mlc_lab.tasks.colours.grammar.hypotheses import (
    GrammarFamily,
    OutOfBudgetError,
    form_of,
    is_searchable,
)
from mlc_lab.tasks.colours.grammar.induction import Fits, fitting_grammars
from mlc_lab.tasks.colours.variants import CHANGES, TWIN_CHANGES, twin_of
from mlc_lab.tasks.colours.wide_prior import WidePrior
from mlc_lab.tasks.family import Cells, Definition, Family

# Learners that infer the grammar from the support alone.


def training_family() -> GrammarFamily:
    p = Parameters()
    colours = len(DEFAULT_VOCABULARY.colours)
    return GrammarFamily(p.nprims, p.nrules, colours, p.minlen_rules, p.maxlen_rules)


class Ideal:
    """Answers with the most probable output under the prior that networks are trained on."""

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        for family in self._families(support):
            fits = fitting_grammars(frozenset(support), family)
            if fits.hypotheses or not fits.is_complete:
                break
        return [_answer(fits, query) for query in queries]

    def _families(self, support: Sequence[Example]) -> list[GrammarFamily]:
        """Give the families to search. Each has its turn only if none of those before it fits."""
        return [training_family()]


class IdealOpen(Ideal):
    """The ideal learner over wider families, which hold every built-in probe and sweep."""

    def _families(self, support: Sequence[Example]) -> list[GrammarFamily]:
        wide = training_family().widened()
        families = [wide, wide.with_distant_forms()]
        # Inputs that are all long have too many readings in those for the search's budget.
        is_long = sum(len(pair.input) for pair in support) >= Parameters().maxlen * len(support) > 0
        return [training_family(), *families] if is_long else families


def _answer(fits: Fits, query: Words) -> Words | NoAnswer:
    try:
        best = fits.most_probable(query)
    except OutOfBudgetError:
        return NoAnswer("unknown")
    return best or NoAnswer("not_inferable" if fits.hypotheses else "no_grammar_fits")


def determined(episode: Episode) -> list[bool | None]:
    """Tell whether the support settles each query, or None if no grammar or search can tell."""
    grammar = episode.grammar
    if grammar is None or not is_searchable(grammar) or not grammar.gives(episode.support):
        return [None] * len(episode.queries)
    family = training_family()
    if not family.holds(grammar):
        family = family.widened().extended_to(grammar)
    fits = fitting_grammars(frozenset(episode.support), family)
    return [fits.agree_on(query.input) for query in episode.queries]


class Oracle:
    """Interprets with the episode's own grammar. It is no `Learner`, as those never see that."""

    def answer_episode(self, episode: Episode, cap: int) -> list[Answer]:
        return [_interpret(episode.grammar, query.input, cap) for query in episode.queries]


def _interpret(grammar: Grammar | None, words: Words, cap: int) -> Answer:
    if grammar is None:
        return Answer((), "no_grammar")
    try:
        output = grammar.interpret(words)
    except NoParseError:
        return Answer((), "no_parse")
    except TooLongError:
        return Answer((), CAPPED)
    return Answer(output[:cap], CAPPED if len(output) > cap else OK)


# The colour grammar as a task: the way by which evaluation and training reach it.

_TRIED_FOR_A_CAP = 20


class Colours(Family):
    """The colour task. It also judges episodes from files, as far as they have a grammar."""

    name = cache_key = "colours"
    record = MappingProxyType({})
    controls = MappingProxyType({"oracle": Oracle, "ideal": Ideal, "ideal_open": IdealOpen})
    usual_controls = ("ideal_open", "word_by_word", "nearest")
    benchmark = BENCHMARK
    further_tests = (CONSISTENCY, HUMAN)
    changes = CHANGES
    twins = MappingProxyType({change: partial(twin_of, change) for change in TWIN_CHANGES})
    parameters = tuple(Parameters.model_fields)
    has_arbitrary_names = is_cheap_to_share = True

    def __reduce__(self) -> str:
        return "COLOURS"

    @property
    def probe_names(self) -> list[str]:
        return list(read_probes(built_in_probes()))

    @property
    def sweep_names(self) -> list[str]:
        return list(built_in_sweeps())

    def ordinary(self, overrides: Sequence[DesignOptions] = ()) -> Design:
        return resolve([], overrides)

    def probe_conditions(
        self, probes: Sequence[str | Definition], overrides: Sequence[DesignOptions] = ()
    ) -> list[Condition]:
        built_in = read_probes(built_in_probes())
        own = read_probes([probe for probe in probes if not isinstance(probe, str)])
        names = [probe if isinstance(probe, str) else probe["name"] for probe in probes]
        for name, probe in own.items():
            if built_in.get(name, probe) != probe:
                raise UserError(f"2 probes are named {name!r}. Give each its own name.")
        return probe_conditions(built_in | own, names, overrides)

    def sweep_cells(
        self,
        name: str,
        overrides: Sequence[DesignOptions] = (),
        definition: Definition | None = None,
        max_len: int | None = None,
    ) -> Cells:
        sweep = read_sweep(built_in_sweeps() if definition is None else {name: definition}, name)
        axis = sweep.model_dump(mode="json", include={"about", "training_range"})
        axis |= {"grid": [*sweep.grid]} if sweep.grid else {}
        return Cells(sweep_conditions(name, sweep, overrides, max_len), axis)

    def end_for(self, name: str, value: str, own: Definition | None) -> int | None:
        sweep = read_sweep(built_in_sweeps() if own is None else {name: own}, name)
        values = [cell.get("value") for cell in sweep.cells]
        if value in map(str, values):
            values = [own for own in values if str(own) == value]
        # For a value that it lacks, the error can then list them all.
        last: Any = max((own for own in values if isinstance(own, int | float)), default=0)
        return last if sweep.max_len and last > sweep.max_len else None

    def widened(self, prior: WidePrior, overrides: Sequence[DesignOptions]) -> Design:
        return replace(resolve([], overrides), prior=prior)

    def check_can_draw(
        self, conditions: Sequence[Condition], episodes: int, sampling: Sampling, knows_names: bool
    ) -> None:
        check_size(conditions, episodes)
        for condition in conditions:
            cap, possible = condition.decoder_cap, design_of(condition).longest_output
            if knows_names:
                ConditionSampler(condition, Sampling(vocabulary=sampling.vocabulary))
            if cap is not None and not possible <= cap <= MAX_DECODER_CAP:
                _check_cap(condition, episodes, sampling)

    def describe(
        self, samples: Mapping[Condition, Sample], drawing: Drawing, vocabulary: Vocabulary
    ) -> tuple[dict[str, Any], list[dict[str, object]]]:
        """Describe the drawing, and add to each probe's record how common its rules are in
        training.
        """
        for condition, sample in samples.items():
            if drawing.training_data and (planting := design_of(condition).planting):
                like_it = drawing.count_like(planting.entries)
                sample.record["rules_like_it_in_training"] = like_it
        design = {
            "sampler": drawing.sampler,
            "exclude": drawing.exclude,
            "training_data": list(map(paths.portable, drawing.training_data)),
            "training_grammars": drawing.remembered(
                "count", lambda: len(drawing.training.grammars)
            ),
            "vocabulary": asdict(vocabulary),
        }
        return design, [_what_came_out(c.label, sample) for c, sample in samples.items()]

    def ideal_for(self, episode: Episode) -> str:
        grammar = episode.grammar
        return "ideal" if grammar and training_family().holds(grammar) else "ideal_open"

    def draw(
        self,
        conditions: Sequence[Condition],
        episodes: int,
        seed: int,
        drawing: Drawing,
        vocabulary: Vocabulary,
    ) -> dict[Condition, Sample]:
        designs = [(c.experiment, c.label, c.design, design_of(c).record()) for c in conditions]
        samples = drawing.remembered(
            (designs, episodes, seed, vocabulary),
            lambda: [*drawing.sample(conditions, episodes, seed, vocabulary).values()],
        )
        return dict(zip(conditions, samples, strict=True))

    def source(
        self, name: str, design: core.SamplingDesign, split: str, sampling: Sampling
    ) -> Source:
        assert isinstance(design, Design)
        return Sampled(name, design, split, sampling)

    def vocabulary_for(self, designs: Iterable[core.SamplingDesign]) -> Vocabulary:
        return DEFAULT_VOCABULARY

    def determined(self, episode: Episode) -> list[bool | None]:
        return determined(episode)

    def analyse(self, episode: Episode, answers: Sequence[Answer]) -> list[dict[str, object]]:
        grammar, rows = episode.grammar, []
        parses = _parses(grammar, episode.queries)
        for query, answer, (tree, measures) in zip(episode.queries, answers, parses, strict=True):
            row: dict[str, object] = dict(measures)
            if tree:
                row["constituent_score"] = constituent_score(answer.as_compared, query.output, tree)
            if not answer.is_right(query.output):
                row["error_type"] = error_type(answer, query.output, query.input, grammar, tree)
            rows.append(row)
        return rows


COLOURS = Colours()


@lru_cache(maxsize=2**10)  # Each model of an evaluation brings the same episodes.
def _parses(
    grammar: Grammar | None, queries: tuple[Example, ...]
) -> list[tuple[Node | None, dict[str, int]]]:
    """Parse and measure the queries. A person's answer may have measures but no parse."""
    found: list[tuple[Node | None, dict[str, int]]] = [(None, {})] * len(queries)
    if grammar:
        interpreter = Interpreter(grammar)
        for place, (words, target) in enumerate(queries):
            with suppress(NoParseError, TooLongError):
                tree, is_true = interpreter.parse(words), interpreter.interpret(words) == target
                found[place] = tree if is_true else None, measure(tree)._asdict()
    return found


class Sampled:
    """New episodes of one design. No probe or sweep, whatever its seed, shares their streams."""

    def __init__(self, name: str, design: Design, split: str, sampling: Sampling) -> None:
        self._name, self._split = name, split
        self._sampler = ConditionSampler(
            Condition("mixture", name, design), sampling, f"The mixture's item {name!r}"
        )
        limits = design.query
        is_default = replace(design, prior=None) == resolve([], [])
        longest = Longest(limits.input_lengths[-1], limits.output_lengths[-1])
        self.longest = longest if is_default else None
        self.has_designed = not is_default
        # With a first episode's small budget, so that the impossible fails now, and soon.
        self._sampler.draw_from(repeat(stream(0, "trial")), is_first=True)

    def at(self, seed: int, position: int) -> Episode:
        episode = self.anywhere(stream(seed, "mixture", self._split, self._name, position))
        return replace(episode, id=f"{self._split}_{position + 1}")

    def anywhere(self, rng: Random) -> Episode:
        episode = self._sampler.draw_from(repeat(rng), is_first=False).episode
        return replace(episode, designed=self.has_designed)


def _check_cap(condition: Condition, episodes: int, sampling: Sampling) -> None:
    """Try the cap on episodes drawn with nothing left out, which are nearly all the real ones."""
    drawn: list[Episode] = []
    # A checkpoint's own names may allow what these do not, and the real sampling then tells.
    with suppress(UserError):
        sampler = ConditionSampler(condition, sampling)
        drawn = [sampler.draw(index).episode for index in range(min(episodes, _TRIED_FOR_A_CAP))]
    if drawn:
        condition.cap_for(drawn)


def _what_came_out(label: str, sample: Sample) -> dict[str, object]:
    """Average the measures of queries and rules, to show what else differs between conditions."""
    grammars = [(e, e.grammar) for e in sample.episodes if e.grammar]
    queries = [(q, measure(g.parse(q.input))) for e, g in grammars for q in e.queries]
    rules = [rule for _, grammar in grammars for rule in grammar.operators]
    kinds = Counter(letter for rule in rules for letter in form_of(rule))
    means = {
        "support_pairs": [len(episode.support) for episode in sample.episodes],
        "input_length": [len(query.input) for query, _ in queries],
        "output_length": [len(query.output) for query, _ in queries],
        **{name: [getattr(m, name) for _, m in queries] for name in Measures._fields},
        "share_unary_rules": [len(rule.variables) == 1 for rule in rules],
        "share_span_arguments": [True] * kinds["x"] + [False] * kinds["u"],
        "slots_per_rule": [len(rule.slots) for rule in rules],
    }
    return {
        "condition": label,
        "episodes": len(sample.episodes),
        "queries": len(queries),
        "share_redrawn": sample.record["share_redrawn"],
        **{name: round(fmean(values), 3) if values else None for name, values in means.items()},
    }
