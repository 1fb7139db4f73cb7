"""The names in `configs/models.json`, and the language models among the items of `--models`."""

import hashlib
import pickle
import zipfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import Field

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings, read_object, validate
from mlc_lab.evaluation.scoring import CONTROLS, ModelSpec
from mlc_lab.evaluation.summaries import model_of
from mlc_lab.learners.language.learner import STORE_FILE, Backend, LanguageLearner, ReplyStore
from mlc_lab.learners.language.prompts import (
    LOCAL,
    PLAIN_TEMPLATE,
    SERVED,
    LanguageOptions,
    LanguageSettings,
    read_template,
)

# The names in `configs/models.json`.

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


# An `hf:` or `openai:` item, as a model spec.


def language_settings(
    item: str, options: LanguageOptions, registry: Registry
) -> LanguageSettings | None:
    """None if the item is no language model."""
    entry = registry.get(item)
    if isinstance(entry, LanguageSettings):
        return validate(LanguageSettings, entry.model_dump() | options.settings, item)
    if item in (LOCAL, SERVED):
        raise UserError(f"{item} needs a model's name after the colon.")
    if item.startswith((LOCAL, SERVED)):
        return validate(LanguageSettings, {"model": item} | options.settings, item)
    return None


def template_of(settings: LanguageSettings) -> str:
    """A constrained model could not write the mark that the default asks for."""
    is_plain = settings.constrain and not settings.prompt
    return PLAIN_TEMPLATE if is_plain else read_template(settings.prompt)


def replies_file(options: LanguageOptions, out_dir: Path) -> Path:
    return Path(options.replies or out_dir / STORE_FILE).expanduser()


def load_language_model(
    label: str,
    settings: LanguageSettings,
    options: LanguageOptions,
    *,
    out_dir: Path,
    device: str,
    batch_size: int,
    seed: int,
) -> ModelSpec:
    template = template_of(settings)
    if model_of(label) != label:
        # Labels such as mine@1 ask for samples of their own.
        seed = stream(seed, label.removeprefix(model_of(label))).getrandbits(32)
    source = f"{LOCAL}{paths.portable(settings.name)}" if settings.is_local else settings.model
    # What a reply depends on, besides its prompt.
    asking: dict[str, Any] = {
        "model": source,
        "temperature": settings.temperature,
        "max_tokens": settings.token_limit,
        "constrain": settings.constrain,
    }
    backend: Backend
    if settings.is_local:
        _require("transformers", "hf")
        from mlc_lab.models.devices import choose_device
        from mlc_lab.models.pretrained import LocalModel

        backend = local = LocalModel(settings, choose_device(device), batch_size, seed)
        asking["revision"] = local.revision
        if local.date:
            asking["date"] = local.date
        if settings.template_arguments:
            asking["template_arguments"] = settings.template_arguments
    elif settings.template_arguments:
        raise UserError(
            f"template_arguments need a local model, and {label!r} is served. Most servers take "
            "them in extra_body, as chat_template_kwargs."
        )
    else:
        _require("openai", "openai")
        from mlc_lab.learners.language.served import Server

        backend = server = Server(settings)
        asking |= {"extra_body": settings.extra_body, "address": server.address}
    if settings.temperature != 0:
        asking["seed"] = seed
    store = ReplyStore(replies_file(options, out_dir))
    prompting = {
        "prompt_sha256": hashlib.sha256(template.encode()).hexdigest(),
        "support_order": settings.support_order,
    }
    details = {"source": source, "prompt": template, "caveats": _caveats(settings)}
    learner = LanguageLearner(backend, settings, template, asking, store, options)
    return ModelSpec(label, learner, asking | prompting, details)


def _caveats(settings: LanguageSettings) -> list[str]:
    facts = {
        "its output was limited to the support's colours": settings.constrain,
        f"its support was {settings.support_order}": settings.support_order != "given",
        f"it sampled at temperature {settings.temperature}": bool(settings.temperature),
    }
    return [fact for fact, holds in facts.items() if holds]


def _require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise UserError(
            f"{extra}: models need the package {package}. In the clone, run "
            f"`uv sync --extra {extra}` or `pip install '.[{extra}]'`."
        )
