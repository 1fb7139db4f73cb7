"""Muon for a network's inner matrices, and Adam for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.optim import Optimizer

from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.models.architecture import Architecture
from mlc_lab.models.contract import blaming
from mlc_lab.models.sizes import build_within_limits
from mlc_lab.training.config import TrainConfig

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_NARROWEST_MATRIX = 16


class StackedMuon(Optimizer):
    """The update of `torch.optim.Muon` with `match_rms_adamw`, for all matrices of a shape at once.

    Torch's always works in bfloat16, which many CPUs do slowly, and one matrix at a time.
    """

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": same} for same in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"]
            gradients = torch.stack([m.grad if m.grad is not None else 0 * m for m in matrices])
            state = self.state[matrices[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - _MOMENTUM)
            updates = _orthogonalise(gradients.lerp_(momentum, _MOMENTUM).to(self._dtype))
            # This gives the update about the size of Adam's, so that one range of rates suits both.
            scale = 0.2 * max(matrices[0].shape) ** 0.5
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - rate * group["weight_decay"]).sub_(update, alpha=rate * scale)


def _orthogonalise(stack: Float[Tensor, "matrix out in"]) -> Float[Tensor, "matrix out in"]:
    is_tall = stack.shape[1] > stack.shape[2]
    x = stack.mT.contiguous() if is_tall else stack
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def _over_tokens(network: Architecture) -> set[str]:
    """The weights whose shape changes with the vocabulary. A size alone may match by chance."""
    words, colours = network.vocabulary.words, network.vocabulary.colours
    # Other counts but no new token, which a network with a table of its tokens would not know.
    other = Vocabulary(words[:-1], (*colours, colours[-1]))
    with blaming(f"{type(network).__name__}(config, vocabulary), given other numbers of tokens,"):
        twin = build_within_limits(type(network), network.config, other)
    shapes = {name: weight.shape for name, weight in twin.named_parameters()}
    return {name for name, weight in network.named_parameters() if weight.shape != shapes.get(name)}


def inner_matrices(network: Architecture, *, by_size: bool = False) -> list[nn.Parameter]:
    """Not the embeddings nor the readout, whose rows stand for tokens of unequal frequency.

    `by_size` takes any matrix with a row for each output token for the readout.
    """
    weights = dict(network.named_parameters())
    if by_size:
        outer = {name for name, w in weights.items() if w.shape[:1] == (network.target.size,)}
    else:
        outer = _over_tokens(network)
    embeddings = {id(m.weight) for m in network.modules() if isinstance(m, nn.Embedding)}
    return [
        weight
        for name, weight in weights.items()
        if weight.requires_grad
        and weight.ndim == 2
        and id(weight) not in embeddings
        and min(weight.shape) >= _NARROWEST_MATRIX
        and name not in outer
    ]


def fits(optimisers: Sequence[Optimizer], states: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the saved states divide the weights as these optimisers do."""
    ours = [[len(group["params"]) for group in o.param_groups] for o in optimisers]
    return ours == [[len(group["params"]) for group in s["param_groups"]] for s in states]


def build_optimisers(
    network: Architecture, config: TrainConfig, dtype: torch.dtype, *, by_size: bool = False
) -> list[Optimizer]:
    matrices = inner_matrices(network, by_size=by_size) if config.optimizer == "muon" else []
    taken = set(map(id, matrices))
    optimisers: list[Optimizer] = []
    if rest := [weight for weight in network.parameters() if id(weight) not in taken]:
        adam = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
        decay = 0.0 if matrices else config.weight_decay
        optimisers.append(
            adam(rest, config.learning_rate, config.betas, weight_decay=decay, fused=True)
        )
    if matrices:
        rate = config.muon_learning_rate
        optimisers.append(StackedMuon(matrices, rate, config.weight_decay, dtype))
    return optimisers
