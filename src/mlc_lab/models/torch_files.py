"""Torch files of tensors and plain values, written atomically and read without running code."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError


class Inert:
    """Takes the attributes of a class that published checkpoints name, and does nothing."""


_STAND_INS: list[Any] = [
    (Inert, name) for name in ("datasets.Lang", "train_lib.Lang", "argparse.Namespace")
]


def write(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    if unreadable := torch.serialization.get_unsafe_globals_in_checkpoint(
        io.BytesIO(buffer.getvalue())
    ):
        raise UserError(
            f"{path} could not be read again, as it would hold {', '.join(unreadable)}. Keep only "
            "tensors and plain values in configs and in a state_dict."
        )
    atomic.write_bytes(path, buffer.getvalue())


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name a checkpoint, such as out_models/lstm.pt.")
    try:
        with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings():
            # Any other pickle draws a warning about its protocol before it is refused.
            warnings.simplefilter("ignore", UserWarning)
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is refused: it is no checkpoint, or holds objects that could run code when "
            "loaded. Use a file that mlc-train or the published MLC code wrote."
        ) from None
    except Exception:  # Torch reports a damaged file in many ways.
        raise UserError(
            f"{path} is cut off or damaged, or is no checkpoint. Copy or train it again."
        ) from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is no checkpoint. Use a file that mlc-train wrote.")
    return content
