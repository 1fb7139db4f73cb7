"""Reading and replacing the activations of one query, in a network or its untrained start."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import lineage
from mlc_lab.core.episodes import Episode, Task
from mlc_lab.core.examples import Words
from mlc_lab.core.learner import CAPPED, OK, NoAnswer
from mlc_lab.core.task import Condition
from mlc_lab.loading.model_items import load_specs
from mlc_lab.mechanism.passes import Batch, Case, Edit, Token, sites_of
from mlc_lab.models.architecture import Architecture
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.plan import Plan

# The network that a checkpoint started from, as a control for what training added.


def first_run(training: Mapping[str, Any]) -> Mapping[str, Any]:
    """The record of the run that began with random weights, behind any `--init-from`."""
    return lineage(training)[-1]


def untrained_twin(network: Architecture, training: Mapping[str, Any], seed: int) -> Architecture:
    """With the first run's seed and planting. `seed` serves where no seed is on record."""
    run = first_run(training)
    recipe = TrainConfig(
        plant_heads=bool(run.get("planted_heads")),
        carry_tokens=bool(run.get("train_config", {}).get("carry_tokens")),
    )
    kind = type(network)
    plan = Plan(kind.__name__, kind, network.config, recipe, DatasetConfig(), run.get("seed", seed))
    with torch.random.fork_rng(devices=[]):
        twin, _ = plan.initial_network(network.vocabulary)
    return twin.to(network.device).eval()


# Reading and replacing the activations of one query, from Python.


class Activation(NamedTuple):
    values: Tensor
    """Without padding: (token, width), (head, token, width), or a pattern's (head, token, seen)."""
    tokens: list[Token]
    seen: list[Token]


Replacement: TypeAlias = Callable[[Activation], Tensor]


class Inspector:
    """A network, with its activations by name. No hook outlasts a call."""

    def __init__(self, network: Architecture, training: Mapping[str, Any] | None = None) -> None:
        self.network, self._training = network.eval(), training or {}
        self.names = list(sites_of(network))
        if not self.names:
            raise UserError(f"{type(network).__name__} names no activations. Give it `sites`.")

    @classmethod
    def load(
        cls, model: str | Path, *, architecture: str | None = None, device: str = "auto"
    ) -> "Inspector":
        """`model` is an item of `--models`."""
        (spec,) = load_specs([str(model)], device=device, batch_size=1, architecture=architecture)
        if not isinstance(spec.learner, NetworkLearner):
            raise UserError(f"{model} is no network, so it has no activations. Name a checkpoint.")
        return cls(spec.learner.network, spec.details["training"])

    def untrained(self) -> "Inspector":
        return Inspector(untrained_twin(self.network, self._training, seed=0), self._training)

    def read(
        self,
        episode: Episode,
        query: int = 0,
        names: Iterable[str] | None = None,
        *,
        answer: Words | None = None,
    ) -> dict[str, Activation]:
        """While the decoder reads `answer`, or else the query's target."""
        case = self._case(episode, query)
        for colour in set(answer or ()).difference(self.network.vocabulary.colours):
            raise UserError(f"The answer has the colour {colour!r}, which this network lacks.")
        batch = Batch(self.network, [case], None if answer is None else [tuple(answer)])
        names = self.names if names is None else [names] if isinstance(names, str) else names
        found, _ = batch.read(names)
        return {name: _aligned(batch, name, values) for name, values in found.items()}

    def answer(
        self, episode: Episode, query: int = 0, replace: Mapping[str, Replacement] | None = None
    ) -> Words | NoAnswer:
        """The greedy answer. Each replacement is called at every step, with the tokens so far."""
        case, target = self._case(episode, query), self.network.target
        answer: Words = ()
        cap = Condition("", "").cap_for([episode])
        for _ in range(cap + 1):
            batch = Batch(self.network, [case], [answer], cap)
            edits: dict[str, Edit] = {
                name: partial(_replaced, batch, name, change)
                for name, change in (replace or {}).items()
            }
            outcome = batch.run(edits)
            for own in outcome.decoded:
                return own.words if own.status == OK else NoAnswer(own.status)
            symbol = int(outcome.logits[0, len(answer)].argmax())
            if symbol >= target.start:
                return answer if symbol == target.end else NoAnswer("special_token")
            answer += (target.names[symbol],)
        return NoAnswer(CAPPED)

    def steps(self, episode: Episode, query: int = 0) -> str:
        """The steps behind the answer, from a network that can tell them."""
        case, network = self._case(episode, query), self.network
        if not network.defines("explain"):
            raise UserError(
                f"{type(network).__name__} takes no steps that it could show. "
                "Use a network such as recursive."
            )
        task = Task(case.episode.support, (case.query.input,))
        with torch.no_grad():
            (lines,) = network.explain(task, Condition("", "").cap_for([episode]))
        return lines

    def _case(self, episode: Episode, query: int) -> Case:
        if query not in range(len(episode.queries)):
            raise UserError(f"query is {query!r}. Give an index below {len(episode.queries)}.")
        spelt = NetworkLearner(self.network).respell(episode, "this network")
        return Case(self.network.vocabulary.respell(spelt, "this network", any_words=True), query)


def _aligned(batch: Batch, name: str, rows: Tensor) -> Activation:
    """Its values are a view of `rows`."""
    site = batch.sites[name]
    (tokens,), (seen,) = batch.tokens(site.layout), batch.tokens(site.seen)
    return Activation(rows[0, ..., : len(tokens), : len(seen) or None], tokens, seen)


def _replaced(batch: Batch, name: str, change: Replacement, rows: Tensor) -> Tensor:
    rows = rows.clone()
    activation = _aligned(batch, name, rows)
    new: object = change(activation)
    if not isinstance(new, Tensor) or new.shape != activation.values.shape:
        found = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
        raise UserError(
            f"The replacement for {name!r} must return a tensor of the shape "
            f"{tuple(activation.values.shape)}, but returned {found}."
        )
    activation.values.copy_(new.clone())
    return rows
