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
_FILLS = ("symbols", decoding.NOTHING), ("log_probabilities", 0)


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
        # They keep `requires_grad`, without which autocast would convert their weights at each use.
        self._reference, self._old = (copy.deepcopy(start).eval() for _ in range(2))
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
        member, query, copies = _distinct(members)
        symbols, chances = (_stacked(members, key, fill)[member, query] for key, fill in _FILLS)
        batch = to_device(self._supervised.batch_of(_asking(prepared.episodes, query)), device)
        now = decoding.symbol_scores(network, network.encode(batch), symbols)
        with torch.no_grad():
            before = decoding.symbol_scores(reference, reference.encode(batch), symbols)
        advantage = advantages(rewards).to(device)[member, query]
        losses = sample_losses(now, chances, before, symbols != decoding.NOTHING, advantage, config)
        return (losses * copies).sum() / rewards.numel()

    def measures(self) -> dict[str, float]:
        return self._measures

    def state_dict(self) -> dict[str, Any]:
        return {"old": self._old.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._old.load_state_dict(state["old"])


def _stacked(members: Sequence[decoding.Decoded], key: str, fill: int) -> Tensor:
    return pad_sequence([getattr(member, key).T for member in members], True, fill).mT


def _distinct(members: Sequence[decoding.Decoded]) -> tuple[Tensor, Tensor, Tensor]:
    """Give the member, the query and the number of copies of each different sample, by query.

    Most samples of a group are alike, so the loss needs few rows.
    """
    symbols = _stacked(members, *_FILLS[0])
    are_alike = (symbols[:, None] == symbols[None]).all(-1)
    places = torch.arange(len(members), device=symbols.device)
    query, member = (places == are_alike.int().argmax(1).T).nonzero().T
    return member, query, are_alike.sum(1)[member, query]


def _asking(episodes: Sequence[Episode], queries: Tensor) -> list[Episode]:
    """Repeat each query as often as its number, counted through all episodes, is given."""
    counts = iter(queries.bincount().tolist())
    return [
        Episode(e.support, tuple(query for query in e.queries for _ in range(next(counts))))
        for e in episodes
    ]
