"""From a `--model_name` to an architecture and the configs that go with it."""

from typing import NamedTuple

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.user_code import import_class
from mlc_lab.models.architecture import Architecture, ModelConfig
from mlc_lab.models.decoder import Decoder
from mlc_lab.models.lstm import MemoryLSTM
from mlc_lab.models.recursive import Recursive
from mlc_lab.models.relational import Relational
from mlc_lab.models.transformer import Transformer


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


def look_up(name: str) -> Entry:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise UserError(
            f"There is no architecture {name!r}. {suggest(name, BUILT_IN)} "
            "Name your own as file.py:Class."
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
