"""One step of training: the hardware that it runs on, the optimisers and their state."""

import copy
import logging
import math
import os
import platform
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, distributed, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.base.workers import keep_freed_memory
from mlc_lab.core.episodes import Vocabulary
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.models.contract import blaming, build_within_limits
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.objectives import Objective

# Fitting a run to its machine, and to the other processes that `torchrun` started.

_WORKERS_FOR_A_GPU = 4

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    rank: int = 0
    processes: int = 1

    @property
    def is_leader(self) -> bool:
        """Whether this is the one process that validates, reports and writes."""
        return self.rank == 0

    def mean(self, *values: float | int) -> list[float]:
        """Average the values over all processes, each of which must call this at the same point.

        It is taken on the CPU, so that nothing waits for a GPU.
        """
        if self.processes == 1:
            return list(map(float, values))
        totals = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(totals)
        means: list[float] = (totals / self.processes).tolist()
        return means

    def describe(self) -> dict[str, object]:
        is_cuda = self.device.type == "cuda"
        cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return {
            "device": self.device.type,
            "name": torch.cuda.get_device_name(self.device) if is_cuda else cpu,
            "processes": self.processes,
            "threads": torch.get_num_threads(),
        }


@contextmanager
def join_cluster(device: torch.device) -> Iterator[Cluster]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Cluster(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield Cluster(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Choose the dtype. `auto` takes bfloat16 only where the hardware has it."""
    if precision != "auto":
        is_half = precision == "bfloat16"
    elif device.type == "cuda":
        is_half = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_half = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if is_half else torch.float32


@cache
def can_compile() -> bool:
    """Whether `torch.compile` works on this CPU, for which it needs a C++ compiler."""
    try:
        torch.compile(torch.sin)(torch.ones(1))
    except Exception as error:  # Each kind of missing tool has an error of its own.
        cause = str(error).strip().splitlines()[0]
        _log.warning("torch.compile does not work here, so training will be slower: %s", cause)
        return False
    return True


def usual_workers(device: torch.device) -> int:
    """Give the default number of workers: some to keep a GPU busy, where they start cheaply."""
    return _WORKERS_FOR_A_GPU if device.type == "cuda" and sys.platform == "linux" else 0


def tune_process() -> None:
    """Make process-wide settings for speed. Commands call this, and library functions do not."""
    torch.set_flush_denormal(True)
    keep_freed_memory()


# Muon for a network's inner matrices, and Adam for the rest.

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


def _vocabulary_sized_weights(network: Architecture) -> set[str]:
    """Name the weights whose shape changes with the vocabulary. A size may match by chance."""
    words, colours = network.vocabulary.words, network.vocabulary.colours
    # Other counts but no new token, which a network with a table of its tokens would not know.
    other = Vocabulary(words[:-1], (*colours, colours[-1]))
    with blaming(f"{type(network).__name__}(config, vocabulary), given other numbers of tokens,"):
        twin = build_within_limits(type(network), network.config, other)
    shapes = {name: weight.shape for name, weight in twin.named_parameters()}
    return {name for name, weight in network.named_parameters() if weight.shape != shapes.get(name)}


def inner_matrices(network: Architecture) -> list[nn.Parameter]:
    """Give Muon's matrices. Rows of the embeddings and the readout stand for tokens of unequal
    frequency, so those are left to Adam.
    """
    weights, outer = dict(network.named_parameters()), _vocabulary_sized_weights(network)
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


def _states_fit(optimisers: Sequence[Optimizer], states: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the saved states divide the weights as these optimisers do."""
    ours = [[len(group["params"]) for group in o.param_groups] for o in optimisers]
    return ours == [[len(group["params"]) for group in s["param_groups"]] for s in states]


def build_optimisers(
    network: Architecture, config: TrainConfig, dtype: torch.dtype
) -> list[Optimizer]:
    matrices = inner_matrices(network) if config.optimizer == "muon" else []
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


# The trainer

# Early on the average covers only the last tenth of the steps, or it would lag far behind.
_EARLY_SHARE = 0.1
_FEWEST_STEPS_TO_COMPILE = 500
# Not cuDNN's, which torch prefers on an H100: it plans anew for each shape, and batches have many.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class DivergedError(UserError):
    def __init__(self, step: int) -> None:
        self.step = step
        super().__init__(
            f"Training diverged at step {step}: the loss or the weights are not finite. Any "
            "checkpoint saved before is kept. Lower the learning rates in the training config "
            "and start a new run."
        )


def _check_can_train(network: Architecture, objective: Objective, cluster: Cluster) -> None:
    if objective.is_second_order and cluster.processes > 1:
        raise UserError("MAML runs in one process. Start it without torchrun.")
    if cluster.device.type != "mps":
        return
    lstms = [module for module in network.modules() if isinstance(module, nn.LSTM)]
    if lstms and objective.is_second_order:
        raise UserError(
            "MAML needs second derivatives, which an LSTM lacks on mps. Use --device cpu."
        )
    if torch.__version__ < "2.14" and any(m.num_layers > 1 and m.dropout for m in lstms):
        raise UserError(
            "On mps, torch before 2.14 gives wrong gradients for an LSTM with several layers and "
            "dropout. Upgrade torch, or use --device cpu."
        )


def _gains_from_compiling(config: TrainConfig, objective: Objective, cluster: Cluster) -> bool:
    """Tell whether to compile. Compiled code has no second derivative, and GRPO mostly samples."""
    is_long = config.total_steps >= _FEWEST_STEPS_TO_COMPILE
    is_plain = not (objective.is_second_order or config.grpo)
    return config.compile and is_long and is_plain and cluster.device.type == "cpu"


class Trainer:
    def __init__(
        self,
        network: Architecture,
        objective: Objective,
        config: TrainConfig,
        cluster: Cluster,
        seed: int,
    ) -> None:
        _check_can_train(network, objective, cluster)
        self.steps_done = 0
        self._unread: list[tuple[Tensor, Tensor, Mapping[str, float | Tensor]]] = []
        self.averaged = copy.deepcopy(network).to(cluster.device).eval()
        """The running average of the weights: what gets validated and saved."""
        self.rate_factor: Callable[[int], float] = config.rate_factor
        self.dtype = compute_dtype(config.precision, cluster.device)
        self._network = network.to(cluster.device).train()
        self._objective, self._config, self._cluster, self._seed = objective, config, cluster, seed
        self._optimisers = build_optimisers(network, config, self.dtype)
        if _gains_from_compiling(config, objective, cluster) and can_compile():
            # Dynamic from the start, so that a resumed run has the kernels of an unbroken one.
            network.compile(dynamic=True)
        self._replica: nn.Module = network
        if cluster.processes > 1:
            self._replica = DistributedDataParallel(network, find_unused_parameters=True)

    def step(self, prepared: Any) -> Tensor:
        """Learn from what the objective prepared for step `steps_done`, and give its own loss.

        It does not wait for a GPU to finish.
        """
        device, step = self._cluster.device, self.steps_done
        # Seeding dropout from the step leaves no random state to save.
        torch.manual_seed(stream(self._seed, "step", step, self._cluster.rank).getrandbits(63))
        is_mixed = self.dtype == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16, is_mixed), sdpa_kernel(_ATTENTION):
            loss = self._objective.loss(self._replica, to_device(prepared, device))
        if self._cluster.processes > 1:
            weight = self._objective.weight(prepared)
            loss = loss * (weight / self._cluster.mean(weight)[0])
        self._network.zero_grad()
        torch.autograd.backward(loss)
        limit = self._config.clip_norm or math.inf
        norm = nn.utils.clip_grad_norm_(self._network.parameters(), limit, foreach=None)
        self._unread.append((loss.detach(), norm, dict(self._objective.measures())))
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * self.rate_factor(step)
            optimiser.step()
        self.steps_done += 1
        self._update_average()
        return loss.detach()

    def read_steps(self) -> tuple[list[float], list[dict[str, float]]]:
        """Give the losses and measures since the last call. Raise if a step diverged."""
        unread, self._unread = self._unread, []
        losses, norms, measures = zip(*unread, strict=True)
        tensors = [value for step in measures for value in step.values() if torch.is_tensor(value)]
        numbers = torch.stack([t.reshape(()) for t in (*losses, *norms, *tensors)]).tolist()
        count = len(unread)
        means, measured = self._cluster.mean(*numbers[: 2 * count]), iter(numbers[2 * count :])
        for index in range(count):
            if not math.isfinite(means[index] + means[count + index]):
                raise DivergedError(self.steps_done - count + index + 1)
        return means[:count], [
            {name: next(measured) if torch.is_tensor(v) else v for name, v in step.items()}
            for step in measures
        ]

    def weights(self) -> dict[str, Tensor]:
        return {k: v.to("cpu", copy=True) for k, v in self.averaged.state_dict().items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "network": self._network.state_dict(),
            "averaged": self.averaged.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "objective": self._objective.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self._network.load_state_dict(state["network"])
        self.averaged.load_state_dict(state["averaged"])
        self._objective.load_state_dict(state.get("objective", {}))
        if not _states_fit(self._optimisers, state["optimisers"]):
            _log.warning("The run gave Muon other weights, so its optimisers start anew.")
            return
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)

    @torch.no_grad()
    def _update_average(self) -> None:
        span = min(self._config.average_steps, max(1, _EARLY_SHARE * self.steps_done))
        for mean, now in zip(self.averaged.parameters(), self._network.parameters(), strict=True):
            mean.lerp_(now, 1 / span)
        for kept, latest in zip(self.averaged.buffers(), self._network.buffers(), strict=True):
            kept.copy_(latest)
