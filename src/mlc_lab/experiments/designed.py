"""Level 2: probes and sweeps, on episodes that are sampled for them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Unpack

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.settings import validate
from mlc_lab.data.datasets import BENCHMARK, check_exists
from mlc_lab.data.episodes import Episode
from mlc_lab.data.exclusion import Exclusion, Strictness
from mlc_lab.data.other_names import Names
from mlc_lab.data.training_grammars import TrainingGrammars
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.designs import layers
from mlc_lab.designs.built_in import built_in_probes, built_in_sweeps
from mlc_lab.designs.conditions import MAX_DECODER_CAP, Condition
from mlc_lab.designs.probes import probe_conditions, read_probes
from mlc_lab.designs.sampling import (
    ConditionSampler,
    Sample,
    Sampling,
    check_size,
    sample_conditions,
)
from mlc_lab.designs.sweeps import Sweep, read_sweep, sweep_conditions
from mlc_lab.evidence.defaults import EPISODES
from mlc_lab.evidence.evaluation import Experiment, Findings
from mlc_lab.evidence.tables import as_csv
from mlc_lab.experiments.result import Result
from mlc_lab.experiments.running import Options, Run, check_count
from mlc_lab.grammar.families import form_of
from mlc_lab.grammar.trees import Measures, measure
from mlc_lab.loading.entrants import Models

Definition = Mapping[str, Any]

_TRIED_FOR_A_CAP = 20


@dataclass(frozen=True)
class Drawing:
    """How the episodes of probes and sweeps are drawn: the flags of the same names."""

    sampler: Literal["fast", "original"] = "fast"
    exclude: Strictness = "exact"
    training_data: Sequence[str | Path] = (BENCHMARK,)
    overrides: Definition | None = None
    """The last layer of options, as in `{"query": {"nquery": 4}, "decoder_cap": 20}`."""

    def __post_init__(self) -> None:
        choices = {"sampler": ("fast", "original"), "exclude": ("exact", "structure", "none")}
        for key, known in choices.items():
            if (value := getattr(self, key)) not in known:
                raise UserError(f"{key} is {value!r}. {suggest(value, known)}")
        if isinstance(self.training_data, str | Path):
            object.__setattr__(self, "training_data", [self.training_data])
        if not self.training_data and self.exclude != "none":
            raise UserError("training_data is empty. Name a dataset, or set exclude to 'none'.")

    @property
    def layers(self) -> list[layers.Options]:
        return [validate(layers.Options, self.overrides or {}, "The overrides")]

    @cached_property
    def training(self) -> TrainingGrammars:
        return TrainingGrammars.of(self.training_data)

    def sample(
        self, conditions: Sequence[Condition], episodes: int, seed: int, vocabulary: Vocabulary
    ) -> dict[Condition, Sample]:
        check_count("episodes", episodes)
        excluded: Exclusion | tuple[()] = ()
        if self.exclude != "none":
            excluded = self.training.exclusion(self.exclude, vocabulary)
        return sample_conditions(
            conditions, episodes, Sampling(seed, self.sampler, vocabulary, excluded)
        )


def battery(
    models: Models,
    out_dir: str | Path,
    *,
    probes: Sequence[str | Definition] | None = None,
    episodes: int = EPISODES,
    drawing: Drawing | None = None,
    **options: Unpack[Options],
) -> Result:
    """`mlc-battery`. A probe is a built-in name or a definition; by default, all built in."""
    drawing = drawing or Drawing()
    conditions = battery_conditions(probes, drawing)
    return _evaluate(Run(models, out_dir, **options), conditions, episodes, drawing, {})


def sweep(
    models: Models,
    out_dir: str | Path,
    *,
    name: str,
    definition: Definition | None = None,
    max_len: int | None = None,
    episodes: int = EPISODES,
    drawing: Drawing | None = None,
    **options: Unpack[Options],
) -> Result:
    """`mlc-sweep`. Without a definition, the name is that of a built-in sweep."""
    drawing = drawing or Drawing()
    read = _read_sweep(name, definition)
    conditions = sweep_conditions(name, read, drawing.layers, max_len)
    design = {"sweep": read.model_dump(mode="json", include={"about", "training_range"})}
    return _evaluate(Run(models, out_dir, **options), conditions, episodes, drawing, design)


def sample_probe(
    probe: str | Definition,
    episodes: int = 1,
    *,
    vocabulary: str | Path | None = None,
    seed: int = 0,
    drawing: Drawing | None = None,
) -> list[Episode]:
    """The first episodes that `battery` would ask."""
    drawing = drawing or Drawing()
    conditions = battery_conditions([probe], drawing)
    (sampled,) = sample_by_label(conditions, episodes, vocabulary, seed, drawing).values()
    return sampled


def sample_sweep(
    name: str,
    episodes: int = 1,
    *,
    definition: Definition | None = None,
    max_len: int | None = None,
    vocabulary: str | Path | None = None,
    seed: int = 0,
    drawing: Drawing | None = None,
) -> dict[str, list[Episode]]:
    """The first episodes that `sweep` would ask, by cell."""
    drawing = drawing or Drawing()
    read = _read_sweep(name, definition)
    conditions = sweep_conditions(name, read, drawing.layers, max_len)
    return sample_by_label(conditions, episodes, vocabulary, seed, drawing)


def _read_sweep(name: str, definition: Definition | None) -> Sweep:
    return read_sweep(built_in_sweeps() if definition is None else {name: definition}, name)


def sample_by_label(
    conditions: Sequence[Condition],
    episodes: int,
    vocabulary: str | Path | None,
    seed: int,
    drawing: Drawing,
) -> dict[str, list[Episode]]:
    names = Names(vocabulary, seed)
    samples = drawing.sample(conditions, episodes, names.seed, names.for_sampling)
    return {c.label: names.given_to(sample.episodes) for c, sample in samples.items()}


def battery_conditions(
    probes: Sequence[str | Definition] | None, drawing: Drawing
) -> list[Condition]:
    built_in = read_probes(built_in_probes())
    chosen = list(built_in) if probes is None else [probes] if isinstance(probes, str) else probes
    if not chosen:
        raise UserError("The list of probes is empty. Give one or more.")
    own = read_probes([probe for probe in chosen if not isinstance(probe, str)])
    names = [probe if isinstance(probe, str) else probe["name"] for probe in chosen]
    for name, probe in own.items():
        if built_in.get(name, probe) != probe:
            raise UserError(f"2 probes are named {name!r}. Give each its own name.")
    return probe_conditions(built_in | own, names, drawing.layers)


def _evaluate(
    run: Run, conditions: Sequence[Condition], episodes: int, drawing: Drawing, design: Definition
) -> Result:
    _check_plan(run, conditions, episodes, drawing)
    names = run.names
    training = drawing.training
    samples = drawing.sample(conditions, episodes, run.seed, names.for_sampling)
    for condition, sample in samples.items():
        if drawing.training_data and condition.design and (planting := condition.design.planting):
            sample.record["rules_like_it_in_training"] = training.count_like(planting.entries)

    def analyse(findings: Findings) -> Findings:
        measures = [_what_came_out(condition.label, s) for condition, s in samples.items()]
        return findings.with_files({"measures.csv": as_csv(measures)})

    return run.evaluate(
        Experiment(
            {
                condition: run.names.given_to(sample.episodes)
                for condition, sample in samples.items()
            },
            design={
                **design,
                "sampler": drawing.sampler,
                "exclude": drawing.exclude,
                "training_data": list(map(paths.portable, drawing.training_data)),
                "training_grammars": len(training.grammars),
                "vocabulary": asdict(run.names.for_sampling),
            },
            records={condition: sample.record for condition, sample in samples.items()},
            analyse=analyse,
        )
    )


def _check_plan(run: Run, conditions: Sequence[Condition], episodes: int, drawing: Drawing) -> None:
    """The mistakes that show without torch and the training grammars, which take seconds each."""
    check_count("episodes", episodes)
    check_size(conditions, episodes)
    for dataset in drawing.training_data:
        check_exists(dataset)
    settings = {
        c.label: {"episodes": episodes, "cap": c.decoder_cap, "design": c.design.record()}
        for c in conditions
        if c.design
    }
    design = {"sampler": drawing.sampler, "exclude": drawing.exclude}
    run.check_can_join(
        {"experiment": conditions[0].experiment, "settings": settings, "design": design}
    )
    vocabulary = run.usual_names.for_sampling
    for condition in conditions:
        assert condition.design is not None
        cap, possible = condition.decoder_cap, condition.design.query.output_lengths[-1]
        if run.has_usual_names:
            ConditionSampler(condition, Sampling(vocabulary=vocabulary))
        if cap is not None and not possible <= cap <= MAX_DECODER_CAP:
            _check_cap(condition, episodes, Sampling(run.seed, drawing.sampler, vocabulary))


def _check_cap(condition: Condition, episodes: int, sampling: Sampling) -> None:
    """On the episodes as they are with nothing left out, which are nearly all the real ones."""
    drawn: list[Episode] = []
    # A checkpoint's own names may allow what these do not, and the real sampling then tells.
    with suppress(UserError):
        sampler = ConditionSampler(condition, sampling)
        drawn = [sampler.draw(index).episode for index in range(min(episodes, _TRIED_FOR_A_CAP))]
    if drawn:
        condition.cap_for(drawn)


def _what_came_out(label: str, sample: Sample) -> dict[str, object]:
    """Means over queries and over rules, so that a reader sees what else moved."""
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
