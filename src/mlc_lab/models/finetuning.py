"""A pretrained model of Hugging Face as an architecture, which our own loop can fine-tune."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.base.errors import UserError, require
from mlc_lab.base.store import model_folder_hash
from mlc_lab.core.episodes import Task, Vocabulary, Words
from mlc_lab.learners.prompts import LOCAL
from mlc_lab.models.architecture import Architecture, ModelConfig, TargetSymbols, padded

_NEVER = -1e4
_SPARE_PIECES = 8


class PretrainedConfig(ModelConfig):
    pretrained: str = ""
    """A name on the hub, or a folder. `--model_name hf:NAME` sets it."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    whole_tokens: bool = False
    """Whether it writes each output token in one step, and none of its own sub-words."""


def local_weights(model_name: str) -> dict[str, str]:
    """Identify a pretrained model that is a folder, whose files can change under its name."""
    folder = Path(model_name.removeprefix(LOCAL)).expanduser()
    is_folder = model_name.startswith(LOCAL) and folder.is_dir()
    return {"pretrained_sha256": model_folder_hash(folder)} if is_folder else {}


class PieceSymbols(TargetSymbols):
    """All the sub-word pieces of a tokenizer, and then `SOS`, `EOS`, `PAD`."""

    has_one_spelling = False

    def __init__(self, vocabulary: Vocabulary, tokenizer: Any, pieces: int, name: str) -> None:
        super().__init__(vocabulary)
        self.start, self.end, self.pad, self.size = range(pieces, pieces + 4)
        self._tokenizer, self._name = tokenizer, name
        # Each token is tried first and after another, since a space may be part of a piece.
        spellings = (self.ids((token, token)) for token in vocabulary.colours)
        self._most_pieces = max((len(own) + 1) // 2 + 1 for own in spellings)

    def ids(self, colours: Words) -> list[int]:
        ids: list[int] = self._tokenizer.encode(" ".join(colours), add_special_tokens=False)
        if (back := self.tokens(ids)) != colours or {*ids} & {*self._tokenizer.all_special_ids}:
            lost = next((token for token in colours if token not in back), colours[0])
            raise UserError(
                f"The tokenizer of {self._name} cannot write the output token {lost!r}, so no "
                "answer with it could be right. Set whole_tokens in the model config, respell it "
                "in your data, or take another model."
            )
        return ids

    def tokens(self, symbols: Sequence[int]) -> Words:
        return tuple(self._tokenizer.decode(symbols, clean_up_tokenization_spaces=False).split())

    def most_symbols(self, tokens: int) -> int:
        return tokens * self._most_pieces + _SPARE_PIECES


class PromptPieces(NamedTuple):
    ids: Int[Tensor, "query piece"]
    present: Bool[Tensor, "query piece"]


class Pretrained(Architecture):
    """Reads a query's bare input, after any support, and writes the output as text."""

    Config = PretrainedConfig
    config: PretrainedConfig
    takes_any_words = True

    def __init__(self, config: PretrainedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        require("transformers", "hf")
        from mlc_lab.models.pretrained import load_network, load_tokenizer, no_end_token

        own, self._tokenizer = load_tokenizer(config.pretrained)
        self._is_seq2seq = own.is_encoder_decoder
        self._end = self._tokenizer.eos_token_id
        if self._end is None:
            raise no_end_token(config.pretrained)
        self.model = load_network(config.pretrained, own, torch.float32)
        # Rotary positions go on without end, where a table of positions stops.
        is_rotary = getattr(own, "rope_parameters", None)
        self._context = None if is_rotary else getattr(own, "max_position_embeddings", None)
        pieces = self.model.get_output_embeddings().weight.shape[0]
        if config.whole_tokens:
            self._first_symbol, self._end_score = pieces, len(vocabulary.colours)
            self._add_whole_tokens(pieces)
        else:
            self._first_symbol, self._end_score = 0, self._end
            self.target = PieceSymbols(vocabulary, self._tokenizer, pieces, config.pretrained)
            self.writes_any_tokens = True
        self._set_dropout()

    def make_batch(self, tasks: Sequence[Task]) -> PromptPieces:
        prompts = [self._prompt(task, query) for task in tasks for query in task.queries]
        rows = self._tokenizer(prompts, verbose=False).input_ids
        # A causal model goes on from its prompt's end, so its padding stands on the left.
        ids = padded([row if self._is_seq2seq else row[::-1] for row in rows], -1)
        ids = ids if self._is_seq2seq else ids.flip(1)
        return PromptPieces(ids.where(ids >= 0, self._end), ids >= 0)

    def encode(self, batch: PromptPieces) -> Any:
        if not self._is_seq2seq:
            return batch
        self._check_context(batch.ids.shape[1])
        encoded = self.model.get_encoder()(input_ids=batch.ids, attention_mask=batch.present)
        return {"encoder_outputs": encoded, "attention_mask": batch.present}

    def next_token_logits(
        self, encoded: Any, prefixes: Int[Tensor, "query step"]
    ) -> Float[Tensor, "query step symbol"]:
        inputs = self._inputs(encoded, prefixes, prefixes.shape[1])
        return self._with_marks(self.model(**inputs, use_cache=False).logits)

    def continue_decoding(
        self, encoded: Any, prefixes: Int[Tensor, "query step"], state: Any
    ) -> tuple[Float[Tensor, "query symbol"], Any]:
        inputs = self._inputs(encoded, prefixes, 1)
        if state is not None:
            newest = inputs.keys() & {"decoder_input_ids", "input_ids", "position_ids"}
            inputs |= {key: inputs[key][:, -1:] for key in newest}
        output = self.model(**inputs, cache=state, use_cache=True)
        return self._with_marks(output.logits[:, -1]), output.cache

    def _prompt(self, task: Task, query: Words) -> str:
        shown = task.support if self.config.additional_context else ()
        text = "".join(f"{' '.join(i)} => {' '.join(o)} ; " for i, o in shown) + " ".join(query)
        # Nothing else would tell a causal model that the input has ended.
        return text if self._is_seq2seq else f"{text}\n"

    def _inputs(self, encoded: Any, prefixes: Tensor, scored: int) -> dict[str, Any]:
        """Give the model's arguments, for the scores after the last so many steps."""
        symbols = prefixes[:, 1:]
        written = (symbols + self._first_symbol).where(symbols < self.target.start, self._end)
        if self._is_seq2seq:
            self._check_context(prefixes.shape[1])
            first = self.model.config.decoder_start_token_id
            return {**encoded, "decoder_input_ids": functional.pad(written, (1, 0), value=first)}
        present = functional.pad(encoded.present, (0, written.shape[1]), value=True)
        self._check_context(present.shape[1])
        return {
            "input_ids": torch.cat([encoded.ids, written], dim=1),
            "attention_mask": present,
            "position_ids": (present.cumsum(1) - 1).clamp(min=0),
            "logits_to_keep": scored,
        }

    def _check_context(self, pieces: int) -> None:
        if self._context and pieces > self._context:
            raise UserError(
                f"A sequence of {pieces} sub-words cannot fit the context of {self._context} that "
                f"{self.config.pretrained} has. Use shorter pairs or supports, or another model."
            )

    def _with_marks(self, logits: Tensor) -> Tensor:
        """Move the score of the model's own end token to where ours stands."""
        never = torch.full_like(logits[..., :1], _NEVER)
        before, end, after = logits.tensor_split([self._end_score, self._end_score + 1], dim=-1)
        pieces = [before] if self.config.whole_tokens else [before, never, after]
        return torch.cat([*pieces, never, end, never], dim=-1)

    @torch.no_grad()
    def _add_whole_tokens(self, pieces: int) -> None:
        """Give each output token an embedding and a score, which start as its sub-words' mean."""
        spellings = self._tokenizer([*self.vocabulary.colours], add_special_tokens=False).input_ids

        def means(table: Tensor) -> Tensor:
            return torch.stack([table[ids or [self._end]].mean(0) for ids in spellings])

        scores = self.model.get_output_embeddings().weight
        readout = nn.Linear(scores.shape[1], len(spellings) + 1, bias=False)
        readout.weight.copy_(torch.cat([means(scores), scores[[self._end]]]))
        table = self.model.resize_token_embeddings(pieces + len(spellings), mean_resizing=False)
        table.weight[pieces:] = means(table.weight)
        self.model.set_output_embeddings(readout)
        if hasattr(self.model, "final_logits_bias"):  # BART and its kin add it to the scores.
            self.model.final_logits_bias = torch.zeros(1, readout.out_features)

    def _set_dropout(self) -> None:
        """Each kind of model has other names for its rates, and some are plain numbers."""
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = self.config.dropout
            for name, value in vars(module).items():
                if name.endswith("dropout") and isinstance(value, float) and value:
                    vars(module)[name] = self.config.dropout
