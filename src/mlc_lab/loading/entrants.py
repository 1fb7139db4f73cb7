"""Items of `--models`, and learners in memory, as entrants."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.provenance import file_hash
from mlc_lab.base.user_code import import_class, names_a_class, source_hash
from mlc_lab.evidence.entrants import CONTROLS, Entrant, control
from mlc_lab.learners.language.settings import LOCAL, SERVED, LanguageOptions
from mlc_lab.learners.protocol import Learner
from mlc_lab.loading.language_models import language_settings, load_language_model
from mlc_lab.loading.registered import Registry, locate_checkpoint, registered_models

Models: TypeAlias = Sequence[str | Learner] | Mapping[str, str | Learner]
"""Items as `--models` takes them, or learners; a mapping gives them labels."""


def load_entrants(
    models: Models,
    *,
    device: str,
    batch_size: int,
    architecture: str | None = None,
    language: LanguageOptions | None = None,
    out_dir: Path = Path(),
    seed: int = 0,
) -> list[Entrant]:
    language = language or LanguageOptions()
    if device not in ("auto", "cpu"):
        from mlc_lab.models.devices import choose_device

        choose_device(device)
    entrants: dict[str, Entrant] = {}
    registry = registered_models()
    for label, target in labelled(models, registry).items():
        if isinstance(target, type):
            raise UserError(f"{target.__name__} is a class. Give a learner: {target.__name__}().")
        if not isinstance(target, str):
            identity = {"object": type(target).__name__}
            entrants[label] = Entrant(label, _checked(target), identity, can_change_unseen=True)
        elif target in CONTROLS:
            entrants[label] = control(target, label)
        elif settings := language_settings(target, language, registry):
            entrants[label] = load_language_model(
                label,
                settings,
                language,
                out_dir=out_dir,
                device=device,
                batch_size=batch_size,
                seed=seed,
            )
        elif names_a_class(target):
            entrants[label] = _load_class(label, target)
        else:
            path, registered = locate_checkpoint(target, registry)
            entrants[label] = _load_network(
                label, path, device, batch_size, registered or architecture
            )
    return list(entrants.values())


def labelled(models: Models, registry: Registry) -> dict[str, str | Learner]:
    targets: dict[str, str | Learner] = {}
    for label, target in _with_labels(models, registry):
        if label in targets:
            raise UserError(
                f"Two models are called {label!r}. Name them apart, as in mine={target}."
            )
        if not label.isprintable() or not label.strip():
            raise UserError(f"{label!r} cannot be a label. Give printable characters.")
        targets[label] = target
    if not targets:
        raise UserError("No model is given. Name one or more.")
    return targets


def _with_labels(models: Models, registry: Registry) -> list[tuple[str, str | Learner]]:
    def as_item(model: str | Learner) -> str | Learner:
        return str(model) if isinstance(model, Path) else model

    if isinstance(models, Mapping):
        return [(str(label), as_item(model)) for label, model in models.items()]
    items = list(map(as_item, models if isinstance(models, list | tuple) else [models]))
    texts = [item for item in items if isinstance(item, str)]
    return [
        _label_and_target(item, texts, registry)
        if isinstance(item, str)
        else (type(item).__name__, item)
        for item in items
    ]


def _label_and_target(item: str, items: Sequence[str], registry: Registry) -> tuple[str, str]:
    label, equals, target = item.partition("=")
    # Folders of hyperparameter sweeps have names like lr=0.01.
    if equals and not Path(item).exists():
        if not label or not target:
            raise UserError(f"{item!r} needs both a label and a model, as in mine=net.pt.")
        return label, target
    names = {*registry, *CONTROLS}
    if item in names:
        return item, item
    stem = _stem(item)
    is_taken = stem in names or sum(_stem(other) == stem for other in items) > 1
    return paths.portable(item) if is_taken else stem, item


def _stem(item: str) -> str:
    if item.startswith((LOCAL, SERVED)):
        kind, _, name = item.partition(":")
        return f"{kind}:{paths.portable(name)}" if Path(name).is_absolute() else item
    return item.rpartition(":")[2] if names_a_class(item) else Path(item).stem


def _load_class(label: str, reference: str) -> Entrant:
    kind = import_class(reference)
    _checked(kind)
    try:
        learner = kind()
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{kind.__name__}() failed with {type(error).__name__}: {error}. "
            "A learner's class must work without arguments."
        ) from error
    identity = {"class": kind.__name__, "sha256": source_hash(kind)}
    return Entrant(label, learner, identity, {"source": paths.portable(reference)})


def _checked(learner: Any) -> Any:
    if not callable(getattr(learner, "answer", None)):
        name = getattr(learner, "__name__", type(learner).__name__)
        raise UserError(
            f"{name} has no method answer(self, support, queries), so it is no learner. Add one. "
            "For a network that mlc-train made, name its checkpoint."
        )
    return learner


def _load_network(
    label: str, path: Path, device: str, batch_size: int, architecture: str | None
) -> Entrant:
    from mlc_lab.models.checkpoints import build_network, read_checkpoint
    from mlc_lab.models.devices import choose_device
    from mlc_lab.models.learner import NetworkLearner
    from mlc_lab.models.registry import BUILT_IN

    chosen_device = choose_device(device)
    checkpoint = read_checkpoint(path)
    network = build_network(checkpoint, path, architecture)
    identity: dict[str, Any] = {"sha256": file_hash(path)}
    if checkpoint.architecture not in BUILT_IN:
        identity["architecture_sha256"] = source_hash(type(network))
    details = {
        "checkpoint": paths.portable(path),
        "architecture": checkpoint.architecture,
        "model_config": dict(checkpoint.model_config),
        "training": dict(checkpoint.training),
        "caveats": checkpoint.caveats(),
        "device": chosen_device.type,
    }
    learner = NetworkLearner(network.to(chosen_device), batch_size)
    return Entrant(label, learner, identity, details, checkpoint.vocabulary)
