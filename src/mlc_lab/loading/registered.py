"""The names in `configs/models.json`."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import Field

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.settings import Settings, read_object, validate
from mlc_lab.evaluation.model_spec import CONTROLS
from mlc_lab.learners.language.settings import LanguageSettings

_REGISTRY = Path("configs", "models.json")


class Registered(Settings):
    checkpoint: str
    architecture: str | None = None
    answer_with: dict[str, Any] = Field(default={})
    """Changes to the checkpoint's model config, under which its weights answer."""


Registry: TypeAlias = Mapping[str, Registered | LanguageSettings]


def registered_models() -> Registry:
    """The shipped names, and those of `configs/models.json` in the working directory."""
    models: dict[str, Registered | LanguageSettings] = {}
    for root in (paths.shipped_root(), Path()):
        path = paths.as_saved(root / _REGISTRY)
        for name, values in read_object(path).items() if path.exists() else ():
            source = f"{paths.portable(path)}, entry {name!r}"
            if isinstance(values, dict) and "model" in values:
                models[name] = validate(LanguageSettings, values, source)
                continue
            entry = validate(Registered, values, source)
            # Each from its own root, so that a user's file never passes for a shipped one.
            checkpoint = str(root / Path(entry.checkpoint).expanduser())
            models[name] = entry.model_copy(update={"checkpoint": checkpoint})
    return models


def locate_checkpoint(item: str, registry: Registry | None = None) -> tuple[Path, str | None]:
    """The file behind a name or a path, and where its entry says that its architecture is.

    With a `registry` the item is one of `--models`, and without one it must be a checkpoint.
    """
    models = registered_models() if registry is None else registry
    entry = models.get(item, Registered(checkpoint=item))
    if isinstance(entry, LanguageSettings):
        raise UserError(f"{item!r} is a language model, and no checkpoint. Name a network.")
    path = paths.find(entry.checkpoint)
    if path is None and item in models:
        raise UserError(
            f"The model {item!r} is registered as {entry.checkpoint}, which does not exist. "
            f"Mend its entry in {_REGISTRY}."
        )
    if path is None and registry is None:
        networks = (name for name, own in models.items() if isinstance(own, Registered))
        raise UserError(
            f"There is no checkpoint {item!r}, and only a checkpoint can be trained further. "
            f"{suggest(item, networks)} The path of a file that mlc-train wrote works too."
        )
    if path is None:
        raise UserError(
            f"There is no model or checkpoint {item!r}. {suggest(item, [*models, *CONTROLS])} "
            "A checkpoint's path works too, and so do file.py:Class, hf:MODEL and openai:MODEL."
        )
    if not path.is_file():
        raise UserError(f"{path} is a folder. Name the checkpoint file in it.")
    with path.open("rb") as file:
        # Torch writes a zip file, or in its older format a pickle. This much shows without torch.
        if file.read(1) != pickle.PROTO and not zipfile.is_zipfile(file):
            raise UserError(
                f"{path} is cut off or damaged, or is no checkpoint. Copy or train it again."
            )
    return path, entry.architecture
