"""Translating a checkpoint of the published MLC code into our format."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.models.symbols import SourceSymbols, TargetSymbols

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
