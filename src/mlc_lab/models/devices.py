"""What `--device` means, and moving tensors without waiting for a GPU."""

import torch
from torch import Tensor

from mlc_lab.base.errors import UserError


def choose_device(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name not in ("cpu", "cuda", "mps") and not (kind == "cuda" and index.isdecimal()):
        raise UserError(f"There is no device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    if kind == "cuda" and not torch.cuda.is_available():
        raise UserError(f"--device {name} needs a GPU, and PyTorch finds none. Use --device cpu.")
    if colon and int(index) >= torch.cuda.device_count():
        last = torch.cuda.device_count() - 1
        raise UserError(f"There is no GPU {name}. Use cuda:0 to cuda:{last}.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError("--device mps needs an Apple GPU, and there is none. Use --device cpu.")
    return torch.device(name)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. It keeps its original for `on_cpu`, so change neither in place."""
    sent = tensor.to(device, non_blocking=device.type == "cuda")
    if tensor.is_cpu and not sent.is_cpu:
        vars(sent)["original"] = tensor
    return sent


def on_cpu(tensor: Tensor) -> Tensor:
    """For working out shapes. Reading from a GPU waits for all its work; an original does not."""
    original: Tensor = vars(tensor).get("original", tensor)
    return original.cpu()
