"""What a training run is: everything that its weights depend on."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.settings import Settings, merged, nested, read_settings, validate
from mlc_lab.base.store import file_hash
from mlc_lab.base.user_code import import_class, training_code
from mlc_lab.core.episodes import Vocabulary
from mlc_lab.learners.prompts import LOCAL
from mlc_lab.loading import locate_checkpoint
from mlc_lab.models import checkpoints
from mlc_lab.models.architecture import Architecture, ModelConfig
from mlc_lab.models.checkpoints import (
    Checkpoint,
    load_weights,
    read_checkpoint,
    seed_initial_weights,
)
from mlc_lab.models.contract import blaming
from mlc_lab.tasks.choosing import TaskChoice, load_task
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.datasets import is_benchmark, is_sampled_by_us
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.mixtures import ORDINARY, read_mixture
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.maml import MetaLoss, MetaOptions, within_episodes
from mlc_lab.training.objectives import (
    InLengthGroups,
    NextTokenLoss,
    Objective,
    OwnLosses,
    PolicyLoss,
    Reward,
    Setup,
)

# From an objective's name, or a user's `file.py:Class`, to the objective.


def _grpo(setup: Setup) -> Objective:
    config, network = setup.config.grpo, setup.network
    assert config is not None
    batching = NextTokenLoss(setup.encoder, share_support=setup.config.share_support)
    return PolicyLoss(network, batching, config, Reward(config.reward, setup.primitives))


def _maml(setup: Setup) -> Objective:
    options = validate(MetaOptions, setup.config.objective_options, "objective_options")
    pairing = partial(within_episodes, options.temperature, setup.seed)
    return MetaLoss(setup.supervised, pairing, options.inner_rate)


BUILT_IN: dict[str, Callable[[Setup], Objective]] = {
    "supervised": lambda setup: setup.supervised,
    "grpo": _grpo,
    "maml": _maml,
}


def look_up(name: str) -> Callable[[Setup], Objective]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise UserError(
            f"There is no objective {name!r}. {suggest(name, BUILT_IN)} "
            "Name your own as file.py:Class."
        )
    found = import_class(name)
    if not issubclass(found, Objective):
        raise UserError(f"{name} must be a subclass of mlc_lab.training.objectives.Objective.")
    if found.__abstractmethods__:
        raise UserError(f"{name} must define {' and '.join(sorted(found.__abstractmethods__))}.")
    return found


# The plan


@dataclass(frozen=True)
class Parent:
    path: Path
    sha256: str
    checkpoint: Checkpoint

    @staticmethod
    def at(path: Path) -> "Parent":
        return Parent(path, file_hash(path), read_checkpoint(path))

    def record(self) -> dict[str, Any]:
        return {"sha256": self.sha256, "training": dict(self.checkpoint.training)}


@dataclass(frozen=True)
class Plan:
    model_name: str
    architecture: type[Architecture]
    model: ModelConfig
    train: TrainConfig
    dataset: DatasetConfig
    seed: int
    parent: Parent | None = None
    corpus: Corpus | None = None
    """What a study made in memory, in place of the dataset."""
    wrap_loss: Callable[[Any], Objective] | None = None
    family: Family = COLOURS
    """The task whose probes, sweeps and parameters the items of a mixture name."""

    def identity(self) -> dict[str, Any]:
        """Give the settings that may not change between a stop and `--resume`."""
        # A pretrained model's own name stands in its config, and may be a path.
        name = self.model_name
        return {
            "model_name": LOCAL if name.startswith(LOCAL) else Path(name).name,
            "model_config": self.model.model_dump(mode="json"),
            "train_config": self.train.model_dump(mode="json"),
            "condition": self.dataset.condition,
            "seed": self.seed,
            "init_from": self.parent.sha256 if self.parent else None,
        }

    def user_code(self) -> dict[str, str]:
        return training_code(self.model_name, self.train.objective_name)

    def initial_network(self, vocabulary: Vocabulary) -> tuple[Architecture, bool]:
        """Build the network for the first step, and say whether heads were planted in it."""
        seed_initial_weights(self.seed)
        with blaming(f"{self.architecture.__name__}(config, vocabulary)"):
            network = self.architecture(self.model, vocabulary)
        if self.parent:
            load_weights(network, self.parent.checkpoint.weights, self.parent.path)
            return network, False
        train = self.train
        return network, train.plant_heads and network.plant_heads(carry_tokens=train.carry_tokens)

    def objective(self, start: Architecture, corpus: Corpus) -> Objective:
        encoder, train = copy.deepcopy(start), self.train
        supervised: Objective
        if start.defines("losses"):
            supervised = OwnLosses(encoder, train.free_steps, self.seed)
        else:
            supervised = NextTokenLoss(encoder, share_support=train.share_support)
            if train.length_groups > 1:
                supervised = InLengthGroups(supervised, train.length_groups)
        if self.wrap_loss and not train.grpo:
            return self.wrap_loss(supervised)
        make = look_up(train.objective_name)
        with blaming(f"{train.objective_name}(setup)"):
            return make(Setup(start, encoder, supervised, train, self.seed, corpus.primitives))


def make_plan(
    *,
    model_name: str | None = None,
    model_config_file: str | None = None,
    train_config_file: str | TrainConfig | None = None,
    dataset_config_file: str | DatasetConfig = "dataset_config.json",
    additional_context: bool | None = None,
    seed: int = 0,
    init_from: str | None = None,
    objective: str | None = None,
    task: TaskChoice = None,
    changes: Mapping[str, Any] | None = None,
    data_dir: str | None = None,
) -> Plan:
    """Make a plan. Settings that are left out come from the parent, or the usual config files."""
    parent, family = None, load_task(task)
    if init_from is not None:
        path, parent_architecture = locate_checkpoint(init_from)
        parent = Parent.at(path)
        model_name = model_name or parent_architecture or _built_in_name(parent)
    model_name = model_name or "mlc_transformer"
    entry = checkpoints.look_up(model_name, family.has_supports)
    if parent:
        _check_same_architecture(parent, model_name)
    with naming("--set"):
        own = by_config(changes or {}, entry.architecture.Config)
    model = _model_values(entry, model_config_file, parent)
    model = merged(model, checkpoints.settings_in(model_name), own["model"])
    train = read_settings(TrainConfig, train_config_file or entry.train_config_file, own["train"])
    dataset = _dataset_for(
        family, read_settings(DatasetConfig, dataset_config_file, own["dataset"])
    )
    if data_dir is not None:
        dataset = DatasetConfig(data_dir=data_dir, condition=dataset.condition)
    if "rename" not in train.model_fields_set and _has_users_episodes(dataset, family):
        train = train.model_copy(update={"rename": False})
    if objective:
        train = validate(TrainConfig, train.model_dump() | {"objective": objective}, "--objective")
    _check_recipe_fits(train, entry.architecture, parent)
    if train.objective_name == "maml" and not family.has_supports:
        raise UserError(
            "The objective maml finds neighbours within an episode, and a fixed split has none. "
            "Run mlc-study maml_small with this --task."
        )
    if additional_context is not None:
        model["additional_context"] = additional_context
    if not train.use_dropout:
        if own["model"].get("dropout"):
            raise UserError("The recipe turns dropout off. Add --set use_dropout=true.")
        model["dropout"] = 0.0
    config = validate(entry.architecture.Config, model, "The model config")
    return Plan(model_name, entry.architecture, config, train, dataset, seed, parent, family=family)


def by_config(changes: Mapping[str, Any], model: type[ModelConfig]) -> dict[str, dict[str, Any]]:
    """Sort dotted keys into the model, training and dataset configs.

    A key needs the prefix `model.`, `train.` or `dataset.` only if two configs have it.
    """
    kinds: dict[str, type[Settings]] = {
        "model": model,
        "train": TrainConfig,
        "dataset": DatasetConfig,
    }
    found: dict[str, dict[str, Any]] = {name: {} for name in kinds}
    for key, value in changes.items():
        parts = key.split(".")
        among = [parts.pop(0)] if parts[0] in kinds and parts[1:] else [*kinds]
        owners = [name for name in among if parts[0] in kinds[name].model_fields]
        if not owners:
            known = (field for name in among for field in kinds[name].model_fields)
            raise UserError(f"No config has the key {key!r}. {suggest(parts[0], known)}")
        if owners[1:]:
            choices = " or ".join(f"{name}.{key}" for name in owners)
            raise UserError(f"Two configs have the key {key!r}. Write {choices}.")
        found[owners[0]] = merged(found[owners[0]], nested(parts, value))
    return found


def _has_users_episodes(config: DatasetConfig, family: Family) -> bool:
    """Tell whether the data hold a user's episodes, whose words may have fixed meanings."""
    items = read_mixture(config.mixture, family) if config.mixture is not None else [config]
    return any(item.data_dir and not is_sampled_by_us(item.data_dir) for item in items)


def _dataset_for(family: Family, config: DatasetConfig) -> DatasetConfig:
    """Replace the default dataset by the task's ordinary episodes, if it has no benchmark."""
    if family.benchmark or config.mixture is not None:
        return config
    if not is_benchmark(Path(config.data_dir), "train"):
        raise UserError(
            f"Both the task {family.name} and the dataset {config.data_dir} would give the "
            "episodes. Drop one, or make the dataset an item of a mixture."
        )
    return DatasetConfig(mixture=[*ORDINARY], condition=config.condition)


def _check_recipe_fits(train: TrainConfig, kind: type[Architecture], parent: Parent | None) -> None:
    look_up(train.objective_name)
    if train.grpo and not kind.defines("next_token_logits"):
        raise UserError(
            f"GRPO samples answers token by token, which {kind.__name__} does not do. "
            "Choose another objective or architecture."
        )
    if train.grpo and not parent:
        raise UserError(
            "GRPO tunes a network that already gives some right answers. Name one with --init-from."
        )
    if train.length_groups > 1 and kind.defines("losses"):
        raise UserError(f"{kind.__name__} makes its own training batches. Drop length_groups.")
    if train.free_steps and not kind.learns_from_parse:
        raise UserError(
            f"free_steps adds parses, and {kind.__name__} does not learn from the parse. "
            "Leave it out of the training config."
        )


def _model_values(
    entry: checkpoints.Entry, file: str | None, parent: Parent | None
) -> dict[str, Any]:
    kind, name = entry.architecture.Config, file or entry.model_config_file
    values = (read_settings(kind, name) if name else kind.model_construct()).model_dump()
    if file or not parent:
        return values
    # A parent's dropout of 0 is what its recipe made of it, and this run has its own recipe.
    inherited = dict(parent.checkpoint.model_config)
    return inherited | {"dropout": inherited.get("dropout") or values["dropout"]}


def _built_in_name(parent: Parent) -> str:
    name = parent.checkpoint.model_name
    if not checkpoints.is_built_in(name):
        raise UserError(
            f"{parent.path} holds the architecture {name}, which is not built in. "
            "Say where it is with --model_name file.py:Class. "
            'An entry in configs/models.json can name both the checkpoint and its "architecture".'
        )
    return name


def _check_same_architecture(parent: Parent, model_name: str) -> None:
    theirs = parent.checkpoint.model_name
    if theirs != model_name and any(map(checkpoints.is_built_in, (theirs, model_name))):
        raise UserError(
            f"{paths.portable(parent.path)} holds {theirs}, not {model_name}. "
            "Change --model_name or --init-from."
        )
