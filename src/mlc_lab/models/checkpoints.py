"""A checkpoint: weights, with all that is needed to use them and to say where they came from."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlc_lab.base.errors import UserError
from mlc_lab.base.provenance import check_format_version, lineage
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import validate
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.models import published, registry, torch_files
from mlc_lab.models.architecture import Architecture, ModelConfig
from mlc_lab.models.sizes import build_within_limits

FORMAT_VERSION = 1
_HUMAN_LIKE = ("algebraic_noise", "algebraic+biases")


@dataclass(frozen=True)
class Checkpoint:
    architecture: str
    model_config: Mapping[str, Any]
    vocabulary: Vocabulary
    weights: Mapping[str, Tensor]
    training: Mapping[str, Any]
    trained_episodes: Tensor | None = None
    """The `content_key` of each stored episode that it trained on, but for the benchmark's."""

    def caveats(self) -> list[str]:
        """What a reader of its scores should know about how it was trained."""
        runs = lineage(self.training)
        recipes = [run.get("train_config", {}) for run in runs]
        # A task's episodes are trained on as they are drawn, whatever the recipe says.
        of_colours = [
            run.get("train_config", {})
            for run in runs
            if not any("task" in part for part in run.get("distribution", ()))
        ]
        is_recursive = self.architecture == "mlc_recursive"
        readings = self.model_config.get("readings", 1) if is_recursive else 1
        objectives = [recipe.get("objective") for recipe in recipes]
        facts = {
            "started from hand-initialised heads": any(run.get("planted_heads") for run in runs),
            "began with look-ups of primitives and their concatenations": any(
                run.get("lookup_episodes") for run in runs
            ),
            "went on to tiny episodes of the benchmark's simplest rules": any(
                run.get("reached_rule_levels") for run in runs
            ),
            "trained on renamed episodes": any(recipe.get("rename") for recipe in of_colours),
            "also trained on practice episodes or extra queries from the training grammars": any(
                recipe.get("drill_share") or recipe.get("extra_queries") for recipe in of_colours
            ),
            "it learned from the parse of its training inputs, and not from answers alone": any(
                run.get("learned_from_parse") for run in runs
            ),
            "it was also taught the steps of inputs whose answers are longer than any in its "
            "training (free steps)": any(recipe.get("free_steps") for recipe in recipes),
            f"it keeps the best of up to {readings} readings, judged on the support": readings > 1,
            **{f"trained with the objective {name}": bool(name) for name in objectives},
            "trained on targets with people's slips or biases": any(
                run.get("dataset_config", {}).get("condition") in _HUMAN_LIKE for run in runs
            ),
            "tuned by reinforcement learning": any(recipe.get("grpo") for recipe in recipes),
            "its support never sees the query, unlike the published model's": (
                self.model_config.get("support_sees_query") is False
            ),
            "it sorts its support, so part of its indifference to order is built in": bool(
                self.model_config.get("sort_support")
            ),
            "its code was edited while it trained": any(r.get("code_was_edited") for r in runs),
            "its training was stopped early": self.training.get("finished") is False,
        }
        return [fact for fact, holds in facts.items() if holds]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    vocabulary = checkpoint.vocabulary
    content = {
        "format_version": FORMAT_VERSION,
        "architecture": checkpoint.architecture,
        "model_config": dict(checkpoint.model_config),
        "vocabulary": {"words": list(vocabulary.words), "colours": list(vocabulary.colours)},
        "weights": {name: weight.detach().cpu() for name, weight in checkpoint.weights.items()},
        "training": dict(checkpoint.training),
        "trained_episodes": checkpoint.trained_episodes,
    }
    torch_files.write(path, content)


def read_checkpoint(path: Path) -> Checkpoint:
    """In our format or the published one."""
    content = torch_files.read(path)
    try:
        if published.is_published(content):
            content = published.translate(content)
        check_format_version(content["format_version"], FORMAT_VERSION, path)
        vocabulary = content["vocabulary"]
        return Checkpoint(
            architecture=content["architecture"],
            model_config=content["model_config"],
            vocabulary=Vocabulary(tuple(vocabulary["words"]), tuple(vocabulary["colours"])),
            weights=content["weights"],
            training=content["training"],
            trained_episodes=content.get("trained_episodes"),
        )
    except (KeyError, AttributeError, TypeError, IndexError) as error:
        raise UserError(
            f"{path} is no checkpoint of mlc-lab or of the published MLC code (it lacks {error}). "
            "Name a checkpoint that mlc-train wrote."
        ) from None


def build_network(checkpoint: Checkpoint, path: Path, architecture: str | None) -> Architecture:
    """`architecture` says where a user's class is: a checkpoint alone never imports code."""
    if checkpoint.architecture in registry.BUILT_IN:
        architecture = checkpoint.architecture
    elif architecture is None:
        raise UserError(
            f"{path} holds the architecture {checkpoint.architecture}, which is not built in. "
            'Say where it is with --architecture file.py:Class, or with "architecture" in its '
            "entry in configs/models.json."
        )
    if architecture.rpartition(":")[2] != checkpoint.architecture.rpartition(":")[2]:
        raise UserError(
            f"{path} was trained as {checkpoint.architecture}, not {architecture}. Name that class."
        )
    kind = registry.look_up(architecture).architecture
    config = validate(kind.Config, checkpoint.model_config, path)
    return with_weights(kind, config, checkpoint, path)


def with_weights(
    kind: type[Architecture], config: ModelConfig, checkpoint: Checkpoint, path: Path
) -> Architecture:
    """Build the network as its training began, to see what that left unchanged, and load it."""
    with torch.random.fork_rng(devices=[]):
        seed_initial_weights(lineage(checkpoint.training)[-1].get("seed", 0))
        network = build_within_limits(kind, config, checkpoint.vocabulary)
    initial = copy.deepcopy(network.state_dict())
    load_weights(network, checkpoint.weights, path)
    network.keep_to_trained_positions(initial)
    return network


def seed_initial_weights(seed: int) -> None:
    torch.default_generator.manual_seed(stream(seed, "weights").getrandbits(63))


def load_weights(network: Architecture, weights: Mapping[str, Tensor], path: Path) -> None:
    if not all_finite(weights):
        raise UserError(f"{path} holds weights that are not finite. Copy or train it again.")
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise UserError(
            f"The weights in {path} do not fit this {type(network).__name__} ({detail}). "
            "Use the architecture and the model config that they were trained with."
        ) from None


def all_finite(weights: Mapping[str, Tensor]) -> bool:
    return all(weight.isfinite().all() for weight in weights.values())
