"""A network with its optimisers: one step of training, and the state that resuming needs."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.hardware import Cluster, can_compile, compute_dtype
from mlc_lab.training.objectives import Objective
from mlc_lab.training.optimisers import build_optimisers, fits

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
    """Compiled code has no second derivative, and GRPO spends its time in sampling."""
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
        """The losses and measures since the last call. Raises if a step diverged."""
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
        if not fits(self._optimisers, state["optimisers"]):
            # The run began under release 1.0.0, and goes on with the matrices that it gave Muon.
            self._optimisers = build_optimisers(
                self._network, self._config, self.dtype, by_size=True
            )
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)

    @torch.no_grad()
    def _update_average(self) -> None:
        span = min(self._config.average_steps, max(1, _EARLY_SHARE * self.steps_done))
        for mean, now in zip(self.averaged.parameters(), self._network.parameters(), strict=True):
            mean.lerp_(now, 1 / span)
        for kept, latest in zip(self.averaged.buffers(), self._network.buffers(), strict=True):
            kept.copy_(latest)
