"""What an item of `--models` means. Only a network makes this import torch."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.provenance import file_hash
from mlc_lab.base.settings import Settings, read_object, validate
from mlc_lab.evidence.evaluation import Entrant
from mlc_lab.evidence.oracle import Oracle

_REGISTRY = Path("configs", "models.json")
_CONTROLS = {"oracle": Oracle}


class Registered(Settings):
    checkpoint: str
    architecture: str | None = None


def registered_models() -> dict[str, Registered]:
    """The shipped names, and those of `configs/models.json` in the working directory."""
    models = {}
    for root in (paths.shipped_root(), Path()):
        path = root / _REGISTRY
        for name, values in read_object(path).items() if path.exists() else ():
            entry = validate(Registered, values, f"{paths.portable(path)}, entry {name!r}")
            # Each from its own root, so that a user's file never passes for a shipped one.
            checkpoint = str(root / Path(entry.checkpoint).expanduser())
            models[name] = entry.model_copy(update={"checkpoint": checkpoint})
    return models


def locate_checkpoint(item: str) -> tuple[Path, str | None]:
    """The file behind a name or a path, and where its entry says that its architecture is."""
    models = registered_models()
    entry = models.get(item, Registered(checkpoint=item))
    path = paths.find(entry.checkpoint)
    if path is None and item in models:
        raise UserError(
            f"The model {item!r} is registered as {entry.checkpoint}, which does not exist. "
            f"Mend its entry in {_REGISTRY}."
        )
    if path is None:
        raise UserError(
            f"There is no model or checkpoint {item!r}. {suggest(item, [*models, *_CONTROLS])} "
            "A checkpoint's path works too."
        )
    if not path.is_file():
        raise UserError(f"{path} is a folder. Name the checkpoint file in it.")
    return path, entry.architecture


def load_entrants(
    items: Sequence[str], *, device: str, batch_size: int, architecture: str | None = None
) -> list[Entrant]:
    if device not in ("auto", "cpu"):
        from mlc_lab.models.devices import choose_device

        choose_device(device)
    entrants: dict[str, Entrant] = {}
    for item in items:
        label, target = _label_and_target(item, items)
        if label in entrants:
            raise UserError(
                f"Two models are called {label!r}. Name them apart, as in mine={target}."
            )
        if target in _CONTROLS:
            entrants[label] = Entrant(label, _CONTROLS[target](), {"control": target})
        else:
            entrants[label] = _load_network(label, target, device, batch_size, architecture)
    return list(entrants.values())


def _label_and_target(item: str, items: Sequence[str]) -> tuple[str, str]:
    label, equals, target = item.partition("=")
    # Folders of hyperparameter sweeps have names like lr=0.01.
    if equals and not Path(item).exists():
        if not label or not target:
            raise UserError(f"{item!r} needs both a label and a model, as in mine=net.pt.")
        return label, target
    names = {*registered_models(), *_CONTROLS}
    if item in names:
        return item, item
    stem = Path(item).stem
    is_taken = stem in names or sum(Path(other).stem == stem for other in items) > 1
    return paths.portable(item) if is_taken else stem, item


def _load_network(
    label: str, item: str, device: str, batch_size: int, architecture: str | None
) -> Entrant:
    path, registered_architecture = locate_checkpoint(item)

    from mlc_lab.models import registry
    from mlc_lab.models.checkpoints import build_network, read_checkpoint
    from mlc_lab.models.devices import choose_device
    from mlc_lab.models.learner import NetworkLearner

    chosen_device = choose_device(device)
    checkpoint = read_checkpoint(path)
    network = build_network(checkpoint, path, registered_architecture or architecture)
    identity: dict[str, Any] = {"sha256": file_hash(path)}
    if checkpoint.architecture not in registry.BUILT_IN:
        identity["architecture_sha256"] = file_hash(Path(inspect.getfile(type(network))))
    details = {
        "checkpoint": paths.portable(path),
        "architecture": checkpoint.architecture,
        "model_config": dict(checkpoint.model_config),
        "training": dict(checkpoint.training),
        "caveats": checkpoint.caveats(),
        "device": chosen_device.type,
    }
    return Entrant(label, NetworkLearner(network.to(chosen_device), batch_size), identity, details)
