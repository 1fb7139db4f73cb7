"""What the training loop minimises: the next token's loss, a network's own, or GRPO's."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from random import Random
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode, Example, Task, Words
from mlc_lab.core.learner import UNFINISHED, Answer
from mlc_lab.core.trees import Node, constituent_score
from mlc_lab.models import decoding
from mlc_lab.models.architecture import Architecture, TrainingEpisode, to_device
from mlc_lab.models.contract import blaming, check_losses
from mlc_lab.tasks.colours.inputs import parses_to_teach
from mlc_lab.training.config import GRPOConfig, TrainConfig

__all__ = ["Objective", "Setup"]


class Turn(NamedTuple):
    """Where a run stands when a batch is prepared."""

    step: int = 0


class Objective(ABC):
    is_second_order = False
    """Whether its loss holds a gradient, so that the network is differentiated twice."""

    @abstractmethod
    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Any:
        """Turn this process's share of a step into CPU tensors. This may run in a worker."""

    @abstractmethod
    def loss(self, network: Any, prepared: Any) -> Float[Tensor, ""]:
        """Give the loss, as a mean over the tokens or whatever else `weight` counts."""

    def weight(self, prepared: Any) -> float:
        """How much this process's loss counts beside the others', as shares differ in size."""
        return 1.0

    def measures(self) -> Mapping[str, float | Tensor]:
        """Give the latest step's numbers for the log. A tensor is read later, to spare a GPU a
        wait.
        """
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027 (most have no state)
        pass


class Setup(NamedTuple):
    """What an objective is made from: `mlc-train` calls `YourObjective(setup)`."""

    network: Architecture
    """The network to be trained, before its first step."""
    encoder: Architecture
    """A copy that stays on the CPU, for workers to make batches with."""
    supervised: Objective
    """The architecture's own losses if it has any, and else the next token's."""
    config: TrainConfig
    seed: int
    primitives: frozenset[str] | None = None


class Supervised(NamedTuple):
    batch: Any
    prefixes: Int[Tensor, "query step"]
    following: Int[Tensor, "query step"]
    tokens: int


class NextTokenLoss(Objective):
    """Cross-entropy, averaged over all target tokens of the step, end marks included."""

    def __init__(self, encoder: Architecture, *, share_support: bool) -> None:
        self._encoder = encoder
        self._share_support = share_support

    def batch_of(self, episodes: Sequence[Episode]) -> Any:
        if self._share_support:
            return self._encoder.make_shared_batch([episode.task for episode in episodes])
        alone = [Task(e.support, (query.input,)) for e in episodes for query in e.queries]
        return self._encoder.make_batch(alone)

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Supervised:
        ids = self._encoder.target.ids
        tokens = sum(
            len(ids(query.output)) + 1 for episode in episodes for query in episode.queries
        )
        outputs = [query.output for episode in episodes for query in episode.queries]
        prefixes, following = self._encoder.target.teacher_forcing(outputs)
        return Supervised(self.batch_of(episodes), prefixes, following, tokens)

    def loss(self, network: Callable[..., Tensor], prepared: Supervised) -> Float[Tensor, ""]:
        total = functional.cross_entropy(
            _at_least_float(network(prepared.batch, prepared.prefixes).flatten(0, 1)),
            prepared.following.flatten(),
            ignore_index=self._encoder.target.pad,
            reduction="sum",
        )
        return total / prepared.tokens

    def weight(self, prepared: Supervised) -> float:
        return prepared.tokens


def _at_least_float(logits: Tensor) -> Tensor:
    return logits.float() if logits.element_size() < 4 else logits


# Running a batch in groups of similar length: the same loss, with less padding.
#
# Sorting whole batches by length saves as much, but each step then sees one length alone, which
# changes what the network learns.


class InLengthGroups(Objective):
    def __init__(self, supervised: NextTokenLoss, groups: int) -> None:
        self._supervised, self._groups = supervised, groups

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> list[Supervised]:
        ordered = sorted(episodes, key=_decoding_steps)
        cuts = least_padding([*map(_decoding_steps, ordered)], self._groups)
        groups = [self._supervised.prepare(ordered[a:b], turn) for a, b in pairwise(cuts)]
        tokens = sum(group.tokens for group in groups)
        return [group._replace(tokens=tokens) for group in groups]

    def loss(self, network: Any, prepared: list[Supervised]) -> Float[Tensor, ""]:
        return torch.stack([self._supervised.loss(network, group) for group in prepared]).sum()


def least_padding(lengths: Sequence[int], groups: int) -> tuple[int, ...]:
    """Find where to cut ascending lengths into groups with the least padding.

    >>> least_padding([1, 2, 2, 9, 10], 2), least_padding([3, 3], 2)
    ((0, 3, 5), (0, 2))
    """
    rises = [at for at in range(1, len(lengths)) if lengths[at] > lengths[at - 1]]
    ways = ((0, *cuts, len(lengths)) for cuts in combinations(rises, min(groups - 1, len(rises))))
    return min(ways, key=lambda cuts: sum((b - a) * lengths[b - 1] for a, b in pairwise(cuts)))


def _decoding_steps(episode: Episode) -> int:
    return max(len(query.output) for query in episode.queries) + 1


# The objective of an architecture that brings its own losses, and may learn from the parse.


class OwnLosses(Objective):
    def __init__(self, encoder: Architecture, free_steps: int, seed: int) -> None:
        self._encoder, self._free_steps, self._seed = encoder, free_steps, seed
        self._name = type(encoder).__name__
        self._latest: dict[str, Tensor] = {}

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Any:
        rng = stream(self._seed, "free steps", turn.step, 0)
        taught = [self._as_taught(episode, rng) for episode in episodes]
        with blaming(f"{self._name}.make_training_batch"):
            return self._encoder.make_training_batch(taught)

    def loss(self, network: Callable[..., Any], prepared: Any) -> Float[Tensor, ""]:
        with blaming(f"{self._name}.losses"):
            losses: dict[str, Tensor] = network(prepared)
        check_losses(self._name, losses)
        self._latest = {name: loss.detach() for name, loss in losses.items()}
        return torch.stack(list(losses.values())).sum()

    def measures(self) -> dict[str, Tensor]:
        return self._latest

    def _as_taught(self, episode: Episode, rng: Random) -> TrainingEpisode:
        if not self._encoder.learns_from_parse:
            return TrainingEpisode(episode.support, episode.queries, {})
        pairs, grammar = episode.support + episode.queries, episode.grammar
        if grammar is None or not grammar.gives(pairs):
            raise UserError(
                f"{self._name} learns from the parse, and {episode.where} has "
                "no grammar that gives its pairs. Train on episodes with their grammars, under the "
                'condition "algebraic".'
            )
        parses = parses_to_teach(grammar, pairs, self._free_steps, rng)
        return TrainingEpisode(episode.support, episode.queries, parses)


# What a sampled answer earns under GRPO.

# It masks a primitive, and cannot be a token, as no token holds a space.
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
    """The output tokens that count as primitives. None means all."""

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

_ADDED_TO_SD = 1e-4


@dataclass(frozen=True)
class Prompts:
    batch: Any
    episodes: Sequence[Episode]
    step: int


def advantages(rewards: Float[Tensor, "member query"]) -> Float[Tensor, "member query"]:
    return (rewards - rewards.mean(0)) / (rewards.std(0, correction=0) + _ADDED_TO_SD)


def share_without_variance(rewards: Float[Tensor, "member query"]) -> float:
    """Give the share of groups whose rewards are all equal, and so teach nothing."""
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
        sampled = _stacked([m.symbols for m in members], decoding.NOTHING)
        member, query, copies = _distinct(sampled)
        symbols = sampled[member, query]
        chances = _stacked([m.log_probabilities for m in members], 0)[member, query]
        batch = to_device(
            self._supervised.batch_of(_with_queries_repeated(prepared.episodes, query)), device
        )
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


def _stacked(members: Sequence[Tensor], fill: int) -> Tensor:
    """Pad tensors of the shape (query, step) to the same steps, and stack them."""
    return pad_sequence([member.T for member in members], True, fill).mT


def _distinct(symbols: Int[Tensor, "member query step"]) -> tuple[Tensor, Tensor, Tensor]:
    """Give the member, the query and the number of copies of each different sample, by query.

    Most samples of a group are alike, so the loss needs few rows.
    """
    are_alike = (symbols[:, None] == symbols[None]).all(-1)
    places = torch.arange(len(symbols), device=symbols.device)
    query, member = (places == are_alike.int().argmax(1).T).nonzero().T
    return member, query, are_alike.sum(1)[member, query]


def _with_queries_repeated(episodes: Sequence[Episode], queries: Tensor) -> list[Episode]:
    """Repeat each query as often as its number, counted through all episodes, is given."""
    counts = iter(queries.bincount().tolist())
    return [
        Episode(e.support, tuple(query for query in e.queries for _ in range(next(counts))))
        for e in episodes
    ]
