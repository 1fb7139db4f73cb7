"""Group relative policy optimisation: learning from the rewards of sampled answers."""

import copy
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mlc_lab.core.episodes import Episode, Example, Words
from mlc_lab.core.learner import UNFINISHED, Answer
from mlc_lab.core.trees import Node, constituent_score
from mlc_lab.models import decoding
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.training.config import GRPOConfig
from mlc_lab.training.objectives import NextTokenLoss, Objective, Turn

# What a sampled answer earns.

# No token holds a space.
_PLACEHOLDER = " "


@dataclass(frozen=True)
class Reward:
    """Binary is exact match. Composite adds half a score each for primitives and for structure.

    >>> reward = Reward("composite", primitives={"WALK", "RUN"})
    >>> reward(Answer(("LEFT", "RUN")), Example(("walk", "left"), ("LEFT", "WALK")))
    0.5
    """

    kind: Literal["binary", "composite"]
    primitives: Container[str] | None = None
    """None is every token."""

    def __call__(self, answer: Answer, query: Example, parse: Node | None = None) -> float:
        exact = float(answer.is_right(query.output))
        if self.kind == "binary":
            return exact
        given = answer.as_compared
        if parse:
            structure = constituent_score(given, query.output, parse)
        else:
            skeletons = map(self._skeleton, (given, query.output))
            structure = Levenshtein.normalized_similarity(*skeletons)
        return exact + (self._primitive_f1(answer.words, query.output) + structure) / 2

    def _is_primitive(self, token: str) -> bool:
        return token != UNFINISHED and (self.primitives is None or token in self.primitives)

    def _skeleton(self, tokens: Words) -> list[str]:
        return [_PLACEHOLDER if self._is_primitive(token) else token for token in tokens]

    def _primitive_f1(self, given: Words, target: Words) -> float:
        ours, theirs = (Counter(filter(self._is_primitive, side)) for side in (given, target))
        total = ours.total() + theirs.total()
        return 2 * (ours & theirs).total() / total if total else 1.0


# Group relative policy optimisation: learning from the rewards of sampled answers.

_SMALL = 1e-4


@dataclass(frozen=True)
class Prompts:
    batch: Any
    episodes: Sequence[Episode]
    step: int


def advantages(rewards: Float[Tensor, "member query"]) -> Float[Tensor, "member query"]:
    return (rewards - rewards.mean(0)) / (rewards.std(0, correction=0) + _SMALL)


def share_without_variance(rewards: Float[Tensor, "member query"]) -> float:
    """Such groups teach nothing: all their advantages are 0."""
    return float((rewards == rewards[0]).all(0).float().mean())


def sample_losses(
    now: Float[Tensor, "sample step"],
    old: Float[Tensor, "sample step"],
    reference: Float[Tensor, "sample step"],
    present: Bool[Tensor, "sample step"],
    advantage: Float[Tensor, " sample"],
    config: GRPOConfig,
) -> Float[Tensor, " sample"]:
    """Give each sample's mean loss, from its tokens' log-probabilities under three policies."""
    ratio = (now - old).where(present, 0).exp()
    clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
    gain = torch.minimum(ratio * advantage[:, None], clipped * advantage[:, None])
    drift = (reference - now).where(present, 0)
    per_token = config.kl_weight * (drift.exp() - drift - 1) - gain
    return (per_token * present).sum(1) / present.sum(1).clamp(min=1)


def rewards_of(
    groups: Sequence[Sequence[Answer]], episodes: Sequence[Episode], reward: Reward
) -> Float[Tensor, "member query"]:
    queries = [(query, e.parse_of(query)) for e in episodes for query in e.queries]
    columns = []
    for answers, query in zip(zip(*groups, strict=True), queries, strict=True):
        earned = {answer: reward(answer, *query) for answer in set(answers)}
        columns.append([earned[answer] for answer in answers])
    return torch.tensor(columns).T


class PolicyLoss(Objective):
    def __init__(
        self, start: Architecture, supervised: NextTokenLoss, config: GRPOConfig, reward: Reward
    ) -> None:
        self._supervised, self._config, self._reward = supervised, config, reward
        self._reference, self._old = (
            copy.deepcopy(start).eval().requires_grad_(False) for _ in range(2)
        )
        self._measures: dict[str, float] = {}

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Prompts:
        return Prompts(self._supervised.batch_of(episodes), episodes, turn.step)

    def loss(self, network: nn.Module, prepared: Prompts) -> Float[Tensor, ""]:
        assert isinstance(network, Architecture)
        config, device = self._config, network.device
        reference, old = self._reference.to(device), self._old.to(device)
        if prepared.step % config.steps_per_policy == 0:
            old.load_state_dict(network.state_dict())
        batch = to_device(prepared.batch, device)
        members = decoding.sample_groups(old, batch, prepared.episodes, config.group_size)
        rewards = rewards_of([m.answers for m in members], prepared.episodes, self._reward)
        self._measures = {
            "reward": float(rewards.mean()),
            "no_variance": share_without_variance(rewards),
        }
        encoded, by_reference = network.encode(batch), reference.encode(batch)
        total = torch.zeros((), device=device)
        for symbols, chances, advantage, copies in _distinct(members, advantages(rewards)):
            present = symbols != decoding.NOTHING
            now = decoding.symbol_scores(network, encoded, symbols)
            before = decoding.symbol_scores(reference, by_reference, symbols)
            losses = sample_losses(now, chances, before, present, advantage, config)
            total = total + (losses * copies).sum()
        return total / rewards.numel()

    def measures(self) -> dict[str, float]:
        return self._measures

    def state_dict(self) -> dict[str, Any]:
        return {"old": self._old.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._old.load_state_dict(state["old"])


def _distinct(
    members: Sequence[decoding.Decoded], advantage: Float[Tensor, "member query"]
) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Rounds that hold each query's different samples once, with their numbers of copies.

    Most samples of a group are alike, and so the loss needs only a few passes.
    """
    symbols, chances = (
        pad_sequence([getattr(m, key).T for m in members], True, fill).mT
        for key, fill in (("symbols", decoding.NOTHING), ("log_probabilities", 0))
    )
    are_alike = (symbols[:, None] == symbols[None]).all(-1)
    firsts = are_alike.int().argmax(1)
    is_first = firsts == torch.arange(len(members), device=firsts.device)[:, None]
    copies = are_alike.sum(1) * is_first
    order = copies.argsort(dim=0, descending=True, stable=True)
    query = torch.arange(order.shape[1], device=order.device)
    rounds = []
    for member in order[: int(is_first.sum(0).max())]:
        count = copies[member, query]
        own = symbols[member, query].where(count[:, None] > 0, decoding.NOTHING)
        steps = int((own != decoding.NOTHING).sum(1).max())
        gains = advantage.to(own.device)[member, query]
        rounds.append((own[:, :steps], chances[member, query, :steps], gains, count))
    return rounds
