"""An `hf:` or `openai:` item, as a model spec."""

import hashlib
import logging
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import validate
from mlc_lab.evaluation.episode_scores import model_of
from mlc_lab.evaluation.model_spec import ModelSpec
from mlc_lab.evaluation.results import PROGRESS, read_run
from mlc_lab.learners.language.learner import Backend, LanguageLearner
from mlc_lab.learners.language.prompts import PLAIN_TEMPLATE, read_template
from mlc_lab.learners.language.settings import LOCAL, SERVED, LanguageOptions, LanguageSettings
from mlc_lab.learners.language.store import STORE_FILE, ReplyStore
from mlc_lab.loading.registered import Registry

_log = logging.getLogger(__name__)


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


def _had_plain_prompt(out_dir: Path, label: str) -> bool:
    """If so, the command that made the folder must go on with it, and pay for no reply again."""
    for folder in (out_dir / PROGRESS, out_dir):
        with suppress(UserError, LookupError):
            return bool(read_run(folder)["models"][label]["prompt"] == PLAIN_TEMPLATE)
    return False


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
    if not (settings.prompt or settings.constrain) and _had_plain_prompt(out_dir, label):
        _log.info("%s keeps the plain prompt, which it has in %s.", label, out_dir)
        template = PLAIN_TEMPLATE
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
