"""What `--device` means, and what a network must do differently on a GPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import device_name


def choose_device(device: str | torch.device) -> torch.device:
    """Check the name, and make a GPU the one that this process uses, in true float32."""
    if (name := device_name(device)) == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if kind == "cuda" and not torch.cuda.is_available():
        raise UserError(f"--device {name} needs a GPU, and PyTorch finds none. Use --device cpu.")
    if colon and int(index) >= torch.cuda.device_count():
        last = torch.cuda.device_count() - 1
        raise UserError(f"There is no GPU {name}. Use cuda:0 to cuda:{last}.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError("--device mps needs an Apple GPU, and there is none. Use --device cpu.")
    if kind == "cuda":
        # cuDNN's recurrent layers would round float32 to TF32.
        torch.backends.cudnn.allow_tf32 = False
    if colon:
        # Pinned memory and new streams would otherwise open GPU 0 too.
        torch.cuda.set_device(int(index))
    return torch.device(name)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. It keeps its original for `on_cpu`, so change neither in place."""
    sent = tensor.to(device, non_blocking=device.type == "cuda")
    if tensor.is_cpu and not sent.is_cpu:
        vars(sent)["original"] = tensor
    return sent


def on_cpu(tensor: Tensor) -> Tensor:
    """Give the tensor on the CPU, by its original if it has one, as reading a GPU waits for it."""
    original: Tensor = vars(tensor).get("original", tensor)
    return original.cpu()


def keep_recurrent_layers_unmixed(network: nn.Module) -> None:
    """Make its LSTMs, GRUs and RNNs keep their weights' precision on a GPU, also in its copies.

    Under any autocast cuDNN runs them in float16, which neither mixes with bfloat16 nor has the
    range for gradients that are not scaled.
    """
    for layer in network.modules():
        if isinstance(layer, nn.RNNBase):
            layer.forward = partial(_unmixed, layer)


def _unmixed(layer: nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
    weight, forward = next(layer.parameters()), type(layer).forward
    if weight.is_cpu:
        return forward(layer, *args, **kwargs)

    def cast(value: Any) -> Any:
        if isinstance(value, nn.utils.rnn.PackedSequence):
            return value.to(weight.dtype)
        if isinstance(value, tuple | list):
            return tuple(map(cast, value))
        is_float = torch.is_tensor(value) and value.is_floating_point()
        return value.to(weight.dtype) if is_float else value

    with torch.autocast(weight.device.type, enabled=False):
        return forward(layer, *cast(args), **{key: cast(value) for key, value in kwargs.items()})
