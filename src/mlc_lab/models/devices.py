"""What `--device` means."""

import torch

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
