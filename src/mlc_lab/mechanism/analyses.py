"""The five analyses: what each needs, what kind of evidence it gives, and running them in turn."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

from tqdm import tqdm

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import MAX_INSPECTED_TOKENS, Episode, check_source
from mlc_lab.evaluation.given_answers import GivenAnswers
from mlc_lab.evaluation.scoring import ModelSpec, as_seen_by, within_vocabulary
from mlc_lab.mechanism.ablate import ablate
from mlc_lab.mechanism.attention import attention
from mlc_lab.mechanism.attribute import attribute, pair_groups
from mlc_lab.mechanism.decode import decode
from mlc_lab.mechanism.findings import Address, Piece, Store, Tables
from mlc_lab.mechanism.passes import Batch, Subject, cases_of, first_run, sites_of, untrained_twin
from mlc_lab.mechanism.patch import patch
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.tasks.family import Family

_FEWEST_EPISODES = 4


class Analysis(NamedTuple):
    evidence: str
    lacking: str
    """What was missing, if it ends with no finding."""
    kind_of_site: str | None = None
    look_inside: Callable[[Subject], Tables] | None = None


ANALYSES = {
    "decode": Analysis("correlation", "no label varies at a named token", "states", decode),
    "attention": Analysis(
        "correlation", "no pattern leads to the query or the support", "pattern", attention
    ),
    "ablate": Analysis("cause", "too few answers are right for any to be lost", "heads", ablate),
    "patch": Analysis("cause", "no twin's change reaches a named token", "states", patch),
    "attribute": Analysis("input", "there is no ideal learner, or it needs no single pair"),
}


class Material:
    """The episodes of one condition."""

    def __init__(self, episodes: Sequence[Episode], cap: int, family: Family) -> None:
        self.episodes, self.cap, self.family = episodes, cap, family

    @cached_property
    def pair_groups(self) -> list[list[list[str]]]:
        return [pair_groups(episode, self.cap, self.family) for episode in self.episodes]


def obstacle(
    analysis: str, spec: ModelSpec, episodes: Sequence[Episode], family: Family
) -> str | None:
    """Say why the analysis does not apply, if it does not."""
    if isinstance(spec.learner, GivenAnswers):
        return "its answers are given, so it cannot be asked anything else"
    if (kind := ANALYSES[analysis].kind_of_site) is None:
        bare = [episode.where for episode in episodes if not episode.support]
        return f"it leaves out pairs of a support, and {bare[0]} has no support" if bare else None
    if not isinstance(spec.learner, NetworkLearner):
        return "it is no network with a checkpoint, so it has no activations to look at"
    cases = cases_of(episodes := within_vocabulary(spec, episodes), family)
    if not sites_of(network := spec.learner.network, kind, cases):
        return (
            f"{type(network).__name__}.sites names no activation of the kind {kind!r} "
            "(see docs/reference/own-architecture.md)"
        )
    if (units := len({case.episode_index for case in cases})) < _FEWEST_EPISODES:
        return (
            f"it chooses on some episodes and reports on others, which takes {_FEWEST_EPISODES} or "
            f"more. It has {units}, not counting a repeated support or template, or unknown tokens"
        )
    if analysis == "patch" and not family.twins:
        return "it needs twins, which a task gives through its ideal learner and its determined"
    has_trees = not family.record or any(family.tree(e, q) for e in episodes for q in e.queries)
    if analysis == "decode" and not has_trees:
        return "it needs trees: a grammar, a task's steps, or outputs with brackets"
    for episode in episodes:
        if episode.grammar is None and analysis in ("decode", "patch") and not family.record:
            return f"it needs a true parse, and episodes such as {episode.id} have no grammar"
        if network.takes_any_outputs and not episode.colours() <= {*network.vocabulary.colours}:
            return f"{episode.where} has output tokens that are none of the network's own"
        for pair in (*episode.support, *episode.queries):
            if episode.grammar and not episode.grammar.gives([pair]):
                return f"the grammar of {episode.where} does not give its pair '{pair}'"
    return None


def check_request(
    specs: Sequence[ModelSpec],
    groups: Sequence[Sequence[Episode]],
    named: Sequence[str] | None,
    family: Family,
) -> None:
    """An analysis that was asked for by name must apply in some condition. Otherwise, one must."""
    for spec in specs:
        found = {n: [obstacle(n, spec, own, family) for own in groups] for n in named or ANALYSES}
        for name, reasons in found.items():
            if all(reasons) and (named or all(map(all, found.values()))):
                raise UserError(
                    f"{name} does not apply to {spec.label!r}: {reasons[0]}. "
                    "Change --analyses, --models or the episodes."
                )
    for spec, episodes in product(specs, groups):
        if isinstance(spec.learner, NetworkLearner):
            for episode in episodes:
                check_source(episode, "mlc-inspect", MAX_INSPECTED_TOKENS)
        known = within_vocabulary(spec, episodes)[:2]
        if isinstance(learner := spec.learner, NetworkLearner) and known:
            # A wrong Site should fail now, and not after the other learners' work.
            cases = cases_of(as_seen_by(learner, known, spec.label), family)
            if all(
                case.episode.colours() <= {*learner.network.vocabulary.colours} for case in cases
            ):
                sites = sites_of(learner.network, cases=cases)
                Batch(learner.network, [cases[0], cases[-1]]).read(sites)


def run_analyses(
    specs: Sequence[ModelSpec],
    materials: Mapping[str, Material],
    names: Sequence[str],
    store: Store,
    seed: int,
) -> None:
    """Run each analysis of each model and condition that the store lacks."""
    jobs = list(product(specs, materials, names))
    for spec, condition, name in (bar := tqdm(jobs, leave=False, disable=None)):
        address = Address(spec.label, condition, name)
        bar.set_description(" ".join(address))
        if not store.has(address):
            store.add(address, _piece(name, spec, materials[condition], seed))


def _piece(name: str, spec: ModelSpec, material: Material, seed: int) -> Piece:
    analysis, episodes = ANALYSES[name], material.episodes
    if reason := obstacle(name, spec, episodes, material.family):
        return Piece([], [], [], [f"{name} does not apply: {reason}"])
    if analysis.look_inside and isinstance(learner := spec.learner, NetworkLearner):
        network = learner.network
        untrained = untrained_twin(network, spec.details.get("training", {}), seed)
        known = within_vocabulary(spec, episodes)
        cases = cases_of(as_seen_by(learner, known, spec.label), material.family)
        tables = analysis.look_inside(Subject(network, untrained, cases, seed, learner.batch_size))
        notes = list(_caveats(spec))
    else:
        tables, notes = attribute(spec, episodes, material.pair_groups, material.cap), []
    if not tables.findings:
        notes.append(f"{name} has no finding: {analysis.lacking}")
    findings = [{"evidence": analysis.evidence, **row} for row in tables.findings]
    return Piece(tables.estimates, findings, tables.answers, notes)


def _caveats(spec: ModelSpec) -> Iterator[str]:
    run = first_run(spec.details.get("training", {}))
    if "seed" not in run:
        yield "its initial weights are not on record, so the untrained network has fresh ones"
    if run.get("planted_heads"):
        yield (
            "it started from hand-initialised heads, which the untrained network has too; "
            "what is found in it says nothing certain of the published model"
        )
