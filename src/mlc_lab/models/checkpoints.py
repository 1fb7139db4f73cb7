"""A checkpoint: weights, with all that is needed to use them and to say where they came from."""

import copy
import io
import logging
import pickle
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlc_lab.base import atomic, paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import validate
from mlc_lab.base.store import check_format_version, lineage
from mlc_lab.base.user_code import import_class
from mlc_lab.core.episodes import Vocabulary
from mlc_lab.learners.prompts import LOCAL
from mlc_lab.models.architecture import Architecture, ModelConfig, SourceSymbols, TargetSymbols
from mlc_lab.models.contract import build_within_limits
from mlc_lab.models.decoder import Decoder
from mlc_lab.models.finetuning import Pretrained
from mlc_lab.models.lstm import MemoryLSTM
from mlc_lab.models.recursion import most_candidates
from mlc_lab.models.recursive import Recursive
from mlc_lab.models.relational import Relational
from mlc_lab.models.transformer import Transformer

# Torch files of tensors and plain values, written atomically and read without running code.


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


# Translating a checkpoint of the published MLC code into our format.

_MARKS = {"IO", "SOS", "EOS", "PAD"}
_LAYER_PARTS = {
    "self_attn": "attention",
    "multihead_attn": "cross_attention",
    "linear1": "expand",
    "linear2": "contract",
    "norm1": "attention_norm",
}
_LATER_NORMS = {
    "encoder": {"norm2": "feedforward_norm"},
    "decoder": {"norm2": "cross_norm", "norm3": "feedforward_norm"},
}
_PAD_LOGIT_BELOW_EOS = 50.0
_log = logging.getLogger(__name__)


def is_published(content: dict[str, Any]) -> bool:
    return "nets_state_dict" in content


def translate(content: dict[str, Any]) -> dict[str, Any]:
    inputs, outputs = (content["langs"][side].symbol2index for side in ("input", "output"))
    colours = tuple(s for s in sorted(outputs, key=outputs.get) if s not in _MARKS)
    words = tuple(s for s in sorted(inputs, key=inputs.get) if s not in {*_MARKS, *colours})
    vocabulary = Vocabulary(words, colours)
    source_rows = _rows(inputs, SourceSymbols(vocabulary).names)
    target_rows = _rows(outputs, TargetSymbols(vocabulary).names)
    theirs = content["nets_state_dict"].get("net", content["nets_state_dict"])
    readout_bias = theirs["out.bias"][target_rows]
    if "PAD" not in outputs:
        # The network never had this answer, so it must take no probability from the others.
        readout_bias[TargetSymbols(vocabulary).pad] -= _PAD_LOGIT_BELOW_EOS
    if "PAD" not in inputs:
        _log.warning(
            "This checkpoint has no PAD symbol. Here its encoder sees the EOS that ends a source. "
            "Code that pads with EOS hides that one too, and may give some other answers."
        )
    return {
        "format_version": 1,
        "architecture": "mlc_transformer",
        "model_config": {
            "width": content["emb_size"],
            "heads": 8,
            "encoder_layers": content["nlayers_encoder"],
            "decoder_layers": content["nlayers_decoder"],
            "feedforward_width": content["ff_mult"] * content["emb_size"],
            "activation": content["activation"],
            "dropout": content["dropout"],
            "support_sees_query": True,
        },
        "vocabulary": {"words": words, "colours": colours},
        "weights": {
            "source_embedding.weight": theirs["input_embedding.weight"][source_rows],
            "target_embedding.weight": theirs["output_embedding.weight"][target_rows],
            "readout.weight": theirs["out.weight"][target_rows],
            "readout.bias": readout_bias,
            **_stack_weights(theirs),
        },
        "training": {"origin": "published format"},
    }


def _rows(indices: Mapping[str, int], names: Sequence[str]) -> list[int]:
    """Padding is masked, so where there is no `PAD` the row of `EOS` serves as well as any."""
    return [indices["EOS" if name == "PAD" and name not in indices else name] for name in names]


def _stack_weights(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    ours = {}
    for name, weight in theirs.items():
        match name.split("."):
            case ["transformer", stack, "norm", kind]:
                ours[f"{stack}_norm.{kind}"] = weight
            case ["transformer", stack, "layers", index, part, *rest]:
                prefix = f"{stack}.{index}.{(_LAYER_PARTS | _LATER_NORMS[stack])[part]}"
                if rest[0].startswith("in_proj_"):
                    kind = rest[0].removeprefix("in_proj_")
                    for role, third in zip(("query", "key", "value"), weight.chunk(3), strict=True):
                        ours[f"{prefix}.{role}.{kind}"] = third
                else:
                    ours[".".join([prefix, *rest]).replace("out_proj", "output")] = weight
    return ours


# From a `--model_name` to an architecture and the configs that go with it.


class Entry(NamedTuple):
    architecture: type[Architecture]
    model_config_file: str | None
    train_config_file: str


BUILT_IN = {
    "mlc_transformer": Entry(Transformer, "MLC_TRANSFORMER_config.json", "train_config.json"),
    "mlc_lstm": Entry(MemoryLSTM, "MLC_LSTM_config.json", "train_config_lstm.json"),
    "mlc_relational": Entry(
        Relational, "MLC_RELATIONAL_config.json", "train_config_relational.json"
    ),
    "mlc_recursive": Entry(Recursive, "MLC_RECURSIVE_config.json", "train_config_recursive.json"),
    "mlc_decoder": Entry(Decoder, "MLC_DECODER_config.json", "train_config_decoder.json"),
}


_FOR_SPLITS = {
    "mlc_transformer": "MLC_TRANSFORMER_config_split.json",
    "mlc_lstm": "MLC_LSTM_config_split.json",
}


def is_built_in(name: str) -> bool:
    return name in BUILT_IN or name.startswith(LOCAL)


def settings_in(name: str) -> dict[str, str]:
    """Give the part of a model config that stands in the architecture's name."""
    return {"pretrained": paths.portable(name[len(LOCAL) :])} if name.startswith(LOCAL) else {}


def look_up(name: str, has_supports: bool = True) -> Entry:
    """Without supports, the configs are those for a fixed split."""
    if name.startswith(LOCAL):
        return Entry(Pretrained, None, "train_config_pretrained.json")
    if not has_supports:
        kind, model_config_file, _ = look_up(name)
        return Entry(kind, _FOR_SPLITS.get(name, model_config_file), "train_config_split.json")
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise UserError(
            f"There is no architecture {name!r}. {suggest(name, BUILT_IN)} "
            "Name your own as file.py:Class, or a pretrained model as hf:NAME."
        )
    found = import_class(name)
    if not issubclass(found, Architecture):
        raise UserError(f"{name} must be a subclass of mlc_lab.models.Architecture.")
    if missing := _missing_methods(found):
        raise UserError(f"{name} must define {' and '.join(sorted(missing))}.")
    if not (isinstance(found.Config, type) and issubclass(found.Config, ModelConfig)):
        raise UserError(f"{name}.Config must be a subclass of mlc_lab.models.ModelConfig.")
    return Entry(found, None, "train_config.json")


def _missing_methods(kind: type[Architecture]) -> set[str]:
    needed = set()
    if not (kind.defines("losses") and kind.defines("decode")):
        needed.add("next_token_logits")
    if kind.defines("losses") or kind.defines("make_training_batch"):
        needed |= {"losses", "make_training_batch"}
    return {*kind.__abstractmethods__, *(name for name in needed if not kind.defines(name))}


# The checkpoint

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

    @property
    def model_name(self) -> str:
        """Give the architecture as `--model_name` takes it."""
        is_pretrained = self.architecture == LOCAL
        return f"{LOCAL}{self.model_config['pretrained']}" if is_pretrained else self.architecture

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
            f"it is {self.model_name}, fine-tuned": self.architecture == LOCAL,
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
            f"it samples up to {readings} readings, and searches them and mixtures of their parts "
            f"against the support ({most_candidates(readings, 7)} candidates with seven words)": (
                readings > 1
            ),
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
    write(path, content)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint in our format or in the published one."""
    content = read(path)
    try:
        if is_published(content):
            content = translate(content)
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
    if is_built_in(checkpoint.architecture):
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
    kind = look_up(architecture).architecture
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
