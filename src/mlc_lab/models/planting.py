"""Starting a Transformer's heads where training would take them only after a long plateau.

The network must first learn to look at neighbours and to match equal tokens, and neither pays
until both work. Planting changes the initial weights alone.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from mlc_lab.base.errors import UserError
from mlc_lab.models.attention import MultiHeadAttention
from mlc_lab.models.positions import frequencies, sinusoids

_WIDTH, _HEADS, _HEAD_WIDTH = 128, 8, 16
# Channels below this are left to the fast position frequencies; tokens get the others.
_FIRST_TOKEN_CHANNEL = 56
_TOKEN_CHANNELS = _WIDTH - _FIRST_TOKEN_CHANNEL
# Spread out, so that the frequencies agree at one offset only.
_FREQUENCY_PAIRS = (0, 2, 4, 7, 10, 14, 19, 25)
_LOOK_GAIN = 3.0
_CARRY_GAIN = 0.8

_ENCODER_OFFSETS = ((-3, -2, -1, 1, 2, 3, 4, 5), (-2, -1, 1, 2))
_DECODER_OFFSETS = (-1, -2, -3)
_CROSS_OFFSETS = (0, 1)
_MATCHING_HEADS = range(4, 8)


@torch.no_grad()
def plant(
    *,
    embeddings: Iterable[nn.Embedding],
    encoder: Sequence[MultiHeadAttention],
    decoder: Sequence[MultiHeadAttention],
    cross: Sequence[MultiHeadAttention],
    feedforward_outputs: Sequence[nn.Linear],
    carry_tokens: bool,
) -> None:
    if (encoder[0].query.in_features, encoder[0].head_count) != (_WIDTH, _HEADS):
        raise UserError(
            f"Hand-initialised heads need width {_WIDTH} and {_HEADS} heads. For another size, "
            'set "plant_heads": false in the training config, or use train_config_plain.json.'
        )
    attentions = [*encoder, *decoder, *cross]
    projections = [p for a in attentions for p in (a.query, a.key, a.value, a.output)]
    for linear in (*projections, *feedforward_outputs):
        # Smaller than Xavier's weights, which would drown the planted ones.
        nn.init.kaiming_uniform_(linear.weight, a=math.sqrt(5))
    for linear in (*(attention.output for attention in attentions), *feedforward_outputs):
        linear.weight *= 0.5
    for embedding in embeddings:
        _separate_tokens_from_positions(embedding)

    for attention, offsets in zip(encoder, _ENCODER_OFFSETS, strict=False):
        _look_at(attention, offsets)
    _look_at(decoder[0], _DECODER_OFFSETS)
    for attention in cross:
        _look_at(attention, _CROSS_OFFSETS)
    for attention in encoder[1:]:
        _match_tokens(attention, _MATCHING_HEADS)

    if carry_tokens:
        _carry_tokens(encoder[0], range(_HEADS))
        for attention in encoder[1:]:
            _carry_tokens(attention, _MATCHING_HEADS)
        for attention in cross:
            _carry_tokens(attention, range(len(_CROSS_OFFSETS)))


def _channels(head: int) -> slice:
    return slice(head * _HEAD_WIDTH, (head + 1) * _HEAD_WIDTH)


def _separate_tokens_from_positions(embedding: nn.Embedding) -> None:
    # The slow frequencies hardly change along a sequence, so their mean is most of them.
    embedding.weight -= sinusoids(torch.arange(100), _WIDTH).mean(0)
    embedding.weight[:, :_FIRST_TOKEN_CHANNEL] = 0


def _look_at(attention: MultiHeadAttention, offsets: Sequence[int]) -> None:
    """Keys read the position, and queries read it turned forward by each head's offset."""
    for head, offset in enumerate(offsets):
        query = attention.query.weight[_channels(head)].mul_(0.2)
        key = attention.key.weight[_channels(head)].mul_(0.2)
        for row, pair in enumerate(_FREQUENCY_PAIRS):
            angle = float(frequencies(_WIDTH)[pair]) * offset
            cos, sin = math.cos(angle), math.sin(angle)
            block = slice(2 * row, 2 * row + 2), slice(2 * pair, 2 * pair + 2)
            key[block] += _LOOK_GAIN * torch.eye(2)
            query[block] += _LOOK_GAIN * torch.tensor([[cos, sin], [-sin, cos]])


def _match_tokens(attention: MultiHeadAttention, heads: Iterable[int]) -> None:
    for head in heads:
        shared = 0.13 * torch.randn(_HEAD_WIDTH, _WIDTH)
        shared[:, :_FIRST_TOKEN_CHANNEL] = 0
        attention.query.weight[_channels(head)] = shared
        attention.key.weight[_channels(head)] = shared


def _carry_tokens(attention: MultiHeadAttention, heads: Iterable[int]) -> None:
    for head in heads:
        value = attention.value.weight[_channels(head)].zero_()
        output = attention.output.weight[:, _channels(head)].zero_()
        value[:, _FIRST_TOKEN_CHANNEL:] = _orthonormal(_HEAD_WIDTH, _TOKEN_CHANNELS)
        output[_FIRST_TOKEN_CHANNEL:] = _CARRY_GAIN * _orthonormal(_TOKEN_CHANNELS, _HEAD_WIDTH)


def _orthonormal(rows: int, columns: int) -> torch.Tensor:
    return nn.init.orthogonal_(torch.empty(rows, columns))
