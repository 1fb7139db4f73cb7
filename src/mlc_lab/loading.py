"""From an item of `--models` to a learner: a name, a checkpoint, a class or a language model."""

import logging
import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, overload

from pydantic import Field

from mlc_lab.base import paths
from mlc_lab.base.errors import IncompleteError, UserError, require, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings, device_name, read_object, validate
from mlc_lab.base.store import file_hash
from mlc_lab.base.user_code import fingerprint, import_class, names_a_class, running
from mlc_lab.core.episodes import MAX_OUTPUT_TOKENS, Episode, Example, Pairs, Words, examples_of
from mlc_lab.core.learner import OK, UNASKED, Learner, NoAnswer, ask
from mlc_lab.evaluation import given_answers
from mlc_lab.evaluation.identity import stored_episodes
from mlc_lab.evaluation.scoring import (
    CONTROLS,
    ModelSpec,
    NeedsEpisodes,
    as_seen_by,
    control,
    is_shortcut,
    score,
)
from mlc_lab.evaluation.summaries import model_of
from mlc_lab.evaluation.tables import text_hash
from mlc_lab.learners.language import STORE_FILE, Backend, LanguageLearner, ReplyStore
from mlc_lab.learners.prompts import (
    LOCAL,
    PLAIN_TEMPLATE,
    SERVED,
    LanguageOptions,
    LanguageSettings,
    read_template,
)
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Family

# The names in `configs/models.json`.

_REGISTRY = Path("configs", "models.json")


class Registered(Settings):
    checkpoint: str
    architecture: str | None = None
    answer_with: dict[str, Any] = Field(default={})
    """Changes to the checkpoint's model config, under which its weights answer."""


Registry: TypeAlias = Mapping[str, Registered | LanguageSettings]


def registered_models() -> Registry:
    """Read the shipped names, and those of `configs/models.json` in the working directory."""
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
    """Give the file behind a name or a path, and the architecture that its entry names.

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
    """Give the settings of an item of `--models`, or None if it is no language model."""
    entry = registry.get(item)
    if isinstance(entry, LanguageSettings):
        return validate(LanguageSettings, entry.model_dump() | options.settings, item)
    if item in (LOCAL, SERVED):
        raise UserError(f"{item} needs a model's name after the colon.")
    if item.startswith((LOCAL, SERVED)):
        return validate(LanguageSettings, {"model": item} | options.settings, item)
    return None


def template_of(settings: LanguageSettings, family: Family) -> str:
    """Give a model's prompt. A constrained one gets `plain`, as it cannot write the mark."""
    if settings.constrain and not family.has_supports:
        raise family.lacks("--constrain")
    is_plain = settings.constrain and not settings.prompt
    return PLAIN_TEMPLATE if is_plain else read_template(settings.prompt, family.has_supports)


def replies_file(options: LanguageOptions, out_dir: Path) -> Path:
    return Path(options.replies or out_dir / STORE_FILE).expanduser()


def load_language_model(
    label: str,
    settings: LanguageSettings,
    options: LanguageOptions,
    template: str,
    *,
    out_dir: Path,
    device: str,
    batch_size: int | None,
    seed: int,
) -> ModelSpec:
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
        require("transformers", "hf")
        from mlc_lab.models.devices import choose_device
        from mlc_lab.models.pretrained import LocalModel

        backend = local = LocalModel(settings, choose_device(device), batch_size, seed)
        asking["revision"] = local.revision
        if local.precision != "float32":
            asking["precision"] = local.precision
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
        require("openai", "openai")
        from mlc_lab.learners.served import Server

        backend = server = Server(settings)
        asking |= {"extra_body": settings.extra_body, "address": server.address}
    if settings.temperature != 0:
        asking["seed"] = seed
    store = ReplyStore(replies_file(options, out_dir))
    prompting = {
        "prompt_sha256": text_hash(template),
        "support_order": settings.support_order,
    }
    details = {"source": source, "prompt": template, "caveats": _caveats(settings, asking)}
    learner = LanguageLearner(backend, settings, template, asking, store, options)
    return ModelSpec(label, learner, asking | prompting, details)


def _caveats(settings: LanguageSettings, asking: Mapping[str, Any]) -> list[str]:
    facts = {
        "its output was limited to the support's colours": settings.constrain,
        f"its support was {settings.support_order}": settings.support_order != "given",
        f"it sampled at temperature {settings.temperature}": bool(settings.temperature),
        f"it ran in {asking.get('precision')}": "precision" in asking,
    }
    return [fact for fact, holds in facts.items() if holds]


# A loaded learner, which can be asked in plain text.

_LEAST_CAP, _CAP_FACTOR = 256, 4
_log = logging.getLogger(__name__)


class Model:
    """What `mlc_lab.load` gives. Results know it by the same identity as its item of `--models`."""

    def __init__(self, spec: ModelSpec, family: Family = COLOURS) -> None:
        self.spec, self._task = spec, family.record.get("task")

    def spec_for(self, label: str, family: Family) -> ModelSpec:
        """Give the spec to score on this task. A control's name means another learner in each."""
        name, identity = self.spec.identity.get("control"), self.spec.identity
        if name and not self._task:
            return control(name, label, family)
        if name and self._task != family.record.get("task"):
            identity = {**identity, "task": self._task}
        return replace(self.spec, label=label, identity=identity)

    def __repr__(self) -> str:
        return f"Model({self.spec.label!r})"

    @overload
    def ask(self, support: Pairs, queries: str | Words) -> str | NoAnswer: ...
    @overload
    def ask(self, support: Pairs, queries: list[str] | list[Words]) -> list[str | NoAnswer]: ...
    def ask(self, support: Pairs, queries: str | Words | list[str] | list[Words]) -> object:
        """Answer a list of queries, or one: a text, or a tuple of tokens."""
        is_one, label = isinstance(queries, str | tuple), self.spec.label
        if isinstance(queries, tuple) and any(" " in str(token) for token in queries):
            raise UserError("A tuple is the tokens of one query. Give several queries as a list.")
        listed: list[Any] = [queries] if is_one else [*queries]
        shown, asked = examples_of(support), examples_of((query, "?") for query in listed)
        given = self.answer(shown, [query.input for query in asked])
        known = {word.casefold() for pair in shown for word in pair.input}
        if unseen := [
            w for words, _ in asked for w in words if shown and w.casefold() not in known
        ]:
            _log.warning("The support lacks %r, so %s cannot know what it means.", unseen[0], label)
        if shown and "checkpoint" in self.spec.details:
            self._warn_of_misfit(shown)
        answers = [a if isinstance(a, NoAnswer) else " ".join(a) for a in given]
        return answers[0] if is_one else answers

    def _warn_of_misfit(self, support: Sequence[Example]) -> None:
        """Warn if a network gets the support's own inputs wrong, since it answers anyway."""
        longest = max(len(pair.output) for pair in support)
        again = Episode(tuple(support), tuple(support))
        (predictions,) = score(
            self.spec.learner, as_seen_by(self.spec.learner, [again], ""), longest
        )
        if (fitted := sum(prediction.correct for prediction in predictions)) < len(support):
            _log.warning(
                "%s gives the right output for only %d of the support's own %d inputs.",
                *(self.spec.label, fitted, len(support)),
            )

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        learner, label = self.spec.learner, self.spec.label
        if isinstance(learner, NeedsEpisodes):
            raise UserError(f"{label} answers only whole episodes. Score it, or ask a learner.")
        asked = Episode(tuple(support), tuple(Example(q, ()) for q in queries), source="The task")
        (spelt,) = as_seen_by(learner, [asked], label)
        if isinstance(learner, LanguageLearner):
            learner.expect([asked])
        (answers,) = ask(learner, [spelt.task], self._cap(support)) if queries else [[]]
        if any(answer.status == UNASKED for answer in answers):
            raise IncompleteError(f"Some requests to {label} failed or were not made.")
        return [a.words if a.status == OK else NoAnswer(a.status) for a in answers]

    def _cap(self, support: Sequence[Example]) -> int:
        """Bound an answer's length, or a network that never stops would write for a minute."""
        trained = self.spec.details.get("training", {}).get("came_out", {}).get("output_lengths")
        if not (trained and getattr(self.spec.learner, "has_probabilities", False)):
            return MAX_OUTPUT_TOKENS
        longest = max(*map(int, trained), 0, *(len(pair.output) for pair in support))
        return min(MAX_OUTPUT_TOKENS, max(_LEAST_CAP, _CAP_FACTOR * longest))


# Items of `--models`, and learners in memory, as specs.

Models: TypeAlias = Sequence[str | Learner] | Mapping[str, str | Learner]
"""Items as `--models` takes them, or learners; a mapping gives them labels."""


class Pending(NamedTuple):
    """A model as far as it is known without torch, which takes seconds to import."""

    load: Callable[[], ModelSpec]
    identity: Mapping[str, Any]
    """As much of the model's identity as is known before it is loaded."""
    is_checkpoint: bool = False

    @staticmethod
    def of(spec: ModelSpec) -> "Pending":
        return Pending(lambda: spec, spec.identity, "checkpoint" in spec.details)


def load_specs(models: Models, *, device: str, **options: Any) -> list[ModelSpec]:
    """Find the models and load them at once. The options are those of `find_models`."""
    return load_pending(find_models(models, device=device, **options), device)


def find_models(
    models: Models,
    *,
    device: str,
    batch_size: int | None = None,
    architecture: str | None = None,
    language: LanguageOptions | None = None,
    out_dir: Path = Path(),
    seed: int = 0,
    family: Family = COLOURS,
) -> dict[str, Pending]:
    """Resolve each item by its label, and raise every mistake before a network is loaded."""
    device = device_name(device)
    language, registry = language or LanguageOptions(), registered_models()
    found: dict[str, Pending] = {}
    for label, target in labelled(models, registry).items():
        if isinstance(target, type):
            raise UserError(f"{target.__name__} is a class. Give a learner: {target.__name__}().")
        if isinstance(target, Model):
            found[label] = Pending.of(target.spec_for(label, family))
        elif not isinstance(target, str):
            identity = {"object": type(target).__name__}
            found[label] = Pending.of(ModelSpec(label, _checked(target), identity))
        elif target in CONTROLS or (is_shortcut(target) and not Path(target).exists()):
            found[label] = Pending.of(control(target, label, family))
        elif target.startswith(given_answers.PREFIX):
            found[label] = Pending.of(_load_answers(label, target))
        elif settings := language_settings(target, language, registry):
            if not settings.max_tokens and (needed := family.reply_tokens()):
                most = max(needed, settings.token_limit)
                settings = settings.model_copy(update={"max_tokens": most})
            load = partial(
                load_language_model,
                *(label, settings, language, template_of(settings, family)),
                out_dir=out_dir,
                device=device,
                batch_size=batch_size,
                seed=seed,
            )
            found[label] = Pending(load, {})
        elif names_a_class(target):
            found[label] = Pending.of(_load_class(label, target))
        else:
            path, registered = locate_checkpoint(target, registry)
            known: dict[str, Any] = {"sha256": file_hash(path)}
            if isinstance(entry := registry.get(target), Registered) and entry.answer_with:
                known["answer_with"] = entry.answer_with
            kind = registered or architecture
            load = partial(load_network, label, path, known, device, batch_size, kind)
            found[label] = Pending(load, known, is_checkpoint=True)
    return found


def load_pending(found: Mapping[str, Pending], device: str) -> list[ModelSpec]:
    if device not in ("auto", "cpu"):
        from mlc_lab.models.devices import choose_device

        choose_device(device)
    return [model.load() for model in found.values()]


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
        else (item.spec.label if isinstance(item, Model) else type(item).__name__, item)
        for item in items
    ]


def _label_and_target(item: str, items: Sequence[str], registry: Registry) -> tuple[str, str]:
    label, equals, target = item.partition("=")
    # Folders of hyperparameter sweeps have names like lr=0.01.
    if equals and not _path_in(item).exists():
        if not label or not target:
            raise UserError(f"{item!r} needs both a label and a model, as in mine=net.pt.")
        return label, target
    names = {*registry, *CONTROLS}
    if item in names:
        return item, item
    stem = _stem(item)
    is_taken = stem in names or sum(_stem(other) == stem for other in items) > 1
    return paths.portable(item) if is_taken else stem, item


def _path_in(item: str) -> Path:
    """Give the file or folder that an item would name, without its prefix or its class."""
    path = item.removeprefix(given_answers.PREFIX).removeprefix(LOCAL)
    return Path(path.rpartition(":")[0] if names_a_class(item) else path)


def _stem(item: str) -> str:
    item = item.removeprefix(given_answers.PREFIX)
    if item.startswith((LOCAL, SERVED)):
        kind, _, name = item.partition(":")
        return f"{kind}:{paths.portable(name)}" if Path(name).is_absolute() else item
    return item.rpartition(":")[2] if names_a_class(item) else Path(item).stem


def _load_answers(label: str, item: str) -> ModelSpec:
    path = Path(item.removeprefix(given_answers.PREFIX)).expanduser()
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give answers:FILE a table of answers.")
    identity = {"answers": True, "files_sha256": file_hash(path)}
    details = {"source": paths.portable(path), "caveats": ["its answers were made elsewhere"]}
    return ModelSpec(label, given_answers.GivenAnswers(path), identity, details)


def _load_class(label: str, reference: str) -> ModelSpec:
    kind = import_class(reference)
    _checked(kind)
    try:
        with running(kind):
            learner = kind()
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{kind.__name__}() failed with {type(error).__name__}: {error}. "
            "A learner's class must work without arguments."
        ) from error
    code, files = fingerprint(kind, learner)
    identity = {"class": reference.rpartition(":")[2], "sha256": code, **files}
    return ModelSpec(label, learner, identity, {"source": paths.portable(reference)})


def _checked(learner: Any) -> Any:
    if not callable(getattr(learner, "answer", None)):
        name = getattr(learner, "__name__", type(learner).__name__)
        raise UserError(
            f"{name} has no method answer(self, support, queries), so it is no learner. Add one. "
            "For a network that mlc-train made, name its checkpoint."
        )
    return learner


def load_network(
    label: str,
    path: Path,
    known: Mapping[str, Any],
    device: str,
    batch_size: int | None,
    architecture: str | None,
) -> ModelSpec:
    from mlc_lab.models.checkpoints import build_network, is_built_in, read_checkpoint
    from mlc_lab.models.decoding import NetworkLearner
    from mlc_lab.models.devices import choose_device

    chosen_device = choose_device(device)
    checkpoint = read_checkpoint(path)
    if file_hash(path) != known["sha256"]:
        raise UserError(f"{path} was written again just now. Score a copy, or wait for its run.")
    changes = known.get("answer_with", {})
    checkpoint = replace(checkpoint, model_config={**checkpoint.model_config, **changes})
    with chdir(Path.cwd()):  # A user's architecture may go elsewhere.
        network = build_network(checkpoint, path, architecture)
    identity = dict(known)
    details: dict[str, Any] = {
        "checkpoint": paths.portable(path),
        "architecture": checkpoint.architecture,
        "model_config": dict(checkpoint.model_config),
        "training": dict(checkpoint.training),
        "caveats": checkpoint.caveats(),
        "device": chosen_device.type,
    }
    if not is_built_in(checkpoint.architecture):
        code, files = fingerprint(type(network), network)
        identity |= {"architecture_sha256": code, **files}
    learner = NetworkLearner(network.to(chosen_device), batch_size)
    seen = stored_episodes(checkpoint.training, checkpoint.trained_episodes)
    return ModelSpec(label, learner, identity, details, checkpoint.vocabulary, seen)
