"""Running a language model here, with transformers."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.utils.hub import cached_file

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import model_folder_hash
from mlc_lab.core.episodes import Words
from mlc_lab.learners.language import Request
from mlc_lab.learners.prompts import LOCAL, LanguageSettings, Reply, open_reasoning

# The tests show that padding changes none of their replies. Others, such as GPT-Neo and RWKV,
# count it in a window or a recurrent state, so every other kind answers one query at a time.
_IGNORE_PADDING = {
    *("gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral"),
    *("phi3", "qwen2", "qwen3", "t5"),
}
# For episodes of one query, as in the quick suite. Each prompt then has a whole cache of its own.
_USUAL_BATCH_SIZE, _MOST_SUPPORTS_IN_A_BATCH = 64, 10
# Some chat templates write today's date, and a stored reply would then be to another prompt.
_FIXED_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*('[^']*'|"[^"]*")\s*\)""")


def load_tokenizer(name: str) -> tuple[Any, Any]:
    """Give a model's config and its tokenizer."""
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(_expanded(name))
        tokenizer = transformers.AutoTokenizer.from_pretrained(_expanded(name))
    # Without its files, transformers makes up a tokenizer that knows no words.
    if not any(token.isalnum() for token in tokenizer.get_vocab()):
        raise UserError(
            f"{LOCAL}{name} has no tokenizer. Save one there with tokenizer.save_pretrained."
        )
    return config, tokenizer


def load_network(name: str, config: Any, dtype: torch.dtype | str) -> Any:
    is_seq2seq = config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    with _loading(name):
        return kind.from_pretrained(_expanded(name), dtype=dtype)


def no_end_token(name: str) -> UserError:
    return UserError(
        f"{LOCAL}{name} has no end token, so no answer could end. Name a causal or "
        "sequence-to-sequence model, or set its tokenizer's eos_token."
    )


def _expanded(name: str) -> str:
    return str(Path(name).expanduser()) if name[:1] == "~" else name


@contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"Cannot load {LOCAL}{name}: {' '.join(str(error).split())[:300]} Name a "
            "causal or sequence-to-sequence model on the Hugging Face hub, or its folder."
        ) from error


class LocalModel:
    """A Hugging Face model, whose weights are loaded only when there is something to ask."""

    def __init__(
        self, settings: LanguageSettings, device: torch.device, batch_size: int | None, seed: int
    ) -> None:
        self._settings, self._device = settings, device
        self._seed = seed
        self._name = _expanded(settings.name)
        self._config, self.tokenizer = load_tokenizer(settings.name)
        can_be_padded = self._config.model_type in _IGNORE_PADDING
        self._batch_size = (batch_size or _USUAL_BATCH_SIZE) if can_be_padded else 1

    @property
    def revision(self) -> str:
        """The hub's commit, or a hash of the folder's files."""
        if not Path(self._name).is_dir():
            return Path(str(cached_file(self._name, "config.json"))).parent.name
        return model_folder_hash(Path(self._name))

    @property
    def date(self) -> str | None:
        """The day that its chat template writes into each prompt, if it writes one."""
        writes_one = "strftime_now" in str(self.tokenizer.chat_template)
        return _FIXED_DATE.date().isoformat() if writes_one else None

    @property
    def precision(self) -> str:
        """Half precision can change answers, so it is only for a GPU, where memory is scarce."""
        own = self._config.dtype if self._device.type != "cpu" else None
        return str(own or torch.float32).removeprefix("torch.")

    @cached_property
    def _dated_template(self) -> str:
        template: str = self.tokenizer.get_chat_template()
        return _TODAY.sub(lambda call: _FIXED_DATE.strftime(call[1]), template)

    @cached_property
    def network(self) -> Any:
        network = load_network(self._settings.name, self._config, self.precision)
        own = network.generation_config
        ends = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
        ends = [
            end for end in dict.fromkeys([*ends, self.tokenizer.eos_token_id]) if end is not None
        ]
        if not ends:
            raise no_end_token(self._settings.name)
        # A model's own defaults may sample, or punish the repetition that the task asks for.
        network.generation_config = transformers.GenerationConfig(
            max_new_tokens=self._settings.token_limit,
            eos_token_id=ends,
            pad_token_id=ends[0],
            decoder_start_token_id=own.decoder_start_token_id,
            forced_bos_token_id=own.forced_bos_token_id,
        )
        return network.to(self._device).eval()

    def ask(
        self, groups: Sequence[Sequence[Request]], keep: Callable[[Request, Reply], None]
    ) -> None:
        encoded = [[self.encode(request.prompt) for request in group] for group in groups]
        lone: list[tuple[Request, list[int]]] = []

        def answer(asked: Sequence[tuple[Request, list[int]]], size: int, *prefix: Any) -> None:
            for start in range(0, len(asked), size):
                requests, prompts = zip(*asked[start : start + size], strict=True)
                replies = self._generate(requests, prompts, *prefix)
                for request, reply in zip(requests, replies, strict=True):
                    keep(request, reply)

        for group, prompts in zip(groups, encoded, strict=True):
            asked = list(zip(group, prompts, strict=True))
            # A constraint holds for a whole batch, and each support has its own colours.
            if len(group) == 1 and not self._settings.constrain:
                lone += asked
            else:
                answer(asked, self._batch_size, *self._read_prefix(prompts))
        lone.sort(key=lambda pair: len(pair[1]))
        answer(lone, min(self._batch_size, _MOST_SUPPORTS_IN_A_BATCH), 0, None)

    def encode(self, prompt: str) -> list[int]:
        ids: list[int] = self.tokenizer(
            self._as_chat(prompt),
            add_special_tokens=not self.tokenizer.chat_template,
            verbose=False,
        ).input_ids
        stated = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        context = stated or self.tokenizer.model_max_length
        for_reply = 0 if self._config.is_encoder_decoder else self._settings.token_limit
        if len(ids) + for_reply > context:
            reply = f" and max_tokens {for_reply}" if for_reply else ""
            raise UserError(
                f"A prompt of {len(ids)} tokens{reply} "
                f"cannot fit the model's context of {context}. Shorten the prompt or the support, "
                "or lower --max-tokens."
            )
        return ids

    def _as_chat(self, prompt: str) -> str:
        if not self.tokenizer.chat_template:
            return prompt
        text: str = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            **{"chat_template": self._dated_template}
            | self._settings.template_arguments
            | {"add_generation_prompt": True, "tokenize": False},
        )
        return text

    def _reply_text(self, request: Request, tokens: Sequence[int]) -> str:
        """Decode a reply with its reasoning marks: they may be special tokens or end the prompt."""
        own = self.tokenizer
        silent = (own.bos_token_id, own.pad_token_id, own.unk_token_id)
        text: str = own.decode([token for token in tokens if token not in silent])
        if self._settings.constrain:
            return text
        return open_reasoning(self._as_chat(request.prompt).rpartition(request.prompt)[2]) + text

    @torch.no_grad()
    def _read_prefix(self, prompts: Sequence[list[int]]) -> tuple[int, DynamicCache | None]:
        """The length of what the prompts share, and the model's state after it."""
        shared = min(len(commonprefix(prompts)), min(map(len, prompts)) - 1)  # noqa: RUF071
        if self._config.is_encoder_decoder or len(prompts) < 2 or shared < 1:
            return 0, None
        cache = DynamicCache(config=self._config)
        # Padding then lies inside the sequence, which a window or a recurrent state would count.
        if not cache.layers or any(type(layer) is not DynamicLayer for layer in cache.layers):
            return 0, None
        prefix = torch.tensor([prompts[0][:shared]], device=self._device)
        self.network.base_model(prefix, cache=cache, use_cache=True)
        return (shared, cache) if cache.get_seq_length() == shared else (0, None)

    @torch.no_grad()
    def _generate(
        self,
        requests: Sequence[Request],
        prompts: Sequence[list[int]],
        shared: int,
        cache: DynamicCache | None,
    ) -> list[Reply]:
        config, width = self.network.generation_config, max(map(len, prompts))
        rows, masks = [], []
        for ids in prompts:
            at, gap = len(ids) if self._config.is_encoder_decoder else shared, width - len(ids)
            rows.append(ids[:at] + [config.pad_token_id] * gap + ids[at:])
            masks.append([1] * at + [0] * gap + [1] * (len(ids) - at))
        if cache is not None:
            cache = copy.deepcopy(cache)
            cache.batch_repeat_interleave(len(prompts))
        chooser = _Chooser(self._settings, self._seed, requests, self.tokenizer, config)
        generated = self.network.generate(
            torch.tensor(rows, device=self._device),
            attention_mask=torch.tensor(masks, device=self._device),
            logits_processor=transformers.LogitsProcessorList([chooser]),
            **({} if cache is None else {"cache": cache}),
        )
        replies = []
        written = generated[:, 1 if self._config.is_encoder_decoder else width :].tolist()
        for request, row in zip(requests, written, strict=True):
            end = next((i for i, token in enumerate(row) if token in config.eos_token_id), None)
            replies.append(Reply(self._reply_text(request, row[:end]), is_cut_off=end is None))
        return replies


class _Chooser(transformers.LogitsProcessor):
    """Constrains and samples, with a stream for each prompt so that batches do not matter."""

    def __init__(
        self,
        settings: LanguageSettings,
        seed: int,
        requests: Sequence[Request],
        tokenizer: Any,
        config: Any,
    ) -> None:
        self._temperature = settings.temperature or 0
        self._ends: list[int] = config.eos_token_id
        self._streams = [
            torch.Generator().manual_seed(int(r.key[:15], 16) + seed) for r in requests
        ]
        self._spellings = _spellings(tokenizer, requests[0].colours) if settings.constrain else None
        self._forced = int(config.forced_bos_token_id is not None)
        self._start: int | None = None

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        if self._start is None:
            self._start = input_ids.shape[1] + self._forced
        if self._spellings and input_ids.shape[1] >= self._start:
            blocked = torch.full_like(scores, -torch.inf)
            for row, given in enumerate(input_ids[:, self._start :].tolist()):
                blocked[row, self._allowed(given, *self._spellings)] = 0
            scores = scores + blocked
        if self._temperature:
            draws = torch.stack(
                [torch.empty(scores.shape[1]).exponential_(generator=s) for s in self._streams]
            )
            scores = scores / self._temperature - draws.log().to(scores)
        return scores

    def _allowed(
        self, given: Sequence[int], first: list[list[int]], later: list[list[int]]
    ) -> list[int]:
        """The tokens that go on with a sequence of colours, or end it after a whole one."""
        rests = first
        for token in given:
            rests = [rest[1:] for rest in rests if rest[:1] == [token]]
            if [] in rests:
                rests = rests + later
        may_end = not rests or [] in rests
        return list({rest[0] for rest in rests if rest}) + self._ends * may_end


def _spellings(tokenizer: Any, colours: Words) -> tuple[list[list[int]], list[list[int]]]:
    """The tokens of each colour at the start of a reply, and after another colour."""

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
        return ids

    later = [encode(f"a {colour}")[len(encode("a")) :] for colour in colours]
    return later + [encode(colour) for colour in colours], later
