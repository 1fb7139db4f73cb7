"""With tiny random models, whose replies are nonsense that depends on every token of the prompt."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from mlc_lab.scripts.eval.score import main

from mlc_lab import UserError, experiments
from mlc_lab.learners.prompts import DEFAULT_TEMPLATE, LanguageSettings, make_prompt
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY

pytestmark = pytest.mark.slow
transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
Tokenizer, models, pre_tokenizers = (
    tokenizers.Tokenizer,
    tokenizers.models,
    tokenizers.pre_tokenizers,
)

TOKENS = [
    "<end>",
    "<unknown>",
    "IN:",
    "OUT:",
    "a",
    *DEFAULT_VOCABULARY.words,
    *DEFAULT_VOCABULARY.colours,
]
SHARED = {"vocab_size": len(TOKENS), "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
ROTARY = {
    **SHARED,
    **SIZES,
    "intermediate_size": 32,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
# With tied weights, these only repeat their last token.
UNTIED = {"tie_word_embeddings": False}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**ROTARY),
    "gpt2": lambda: transformers.GPT2Config(**SHARED, **SIZES),
    "window": lambda: transformers.MistralConfig(**ROTARY, sliding_window=9),
    "gemma2": lambda: transformers.Gemma2Config(**ROTARY, head_dim=16, sliding_window=9, **UNTIED),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **ROTARY, head_dim=16, sliding_window=9, **UNTIED
    ),
    "neox": lambda: transformers.GPTNeoXConfig(**SHARED, **SIZES, intermediate_size=32),
    "phi3": lambda: transformers.Phi3Config(**ROTARY),
    "qwen2": lambda: transformers.Qwen2Config(**ROTARY),
    "qwen3": lambda: transformers.Qwen3Config(**ROTARY, head_dim=16),
    "neo": lambda: transformers.GPTNeoConfig(
        **SHARED,
        hidden_size=32,
        num_layers=2,
        num_heads=2,
        attention_types=[[["global", "local"], 1]],
        **UNTIED,
        window_size=24,
        initializer_range=0.5,
    ),
    "rwkv": lambda: transformers.RwkvConfig(**SHARED, hidden_size=16, num_hidden_layers=2),
    "t5": lambda: transformers.T5Config(
        **SHARED,
        d_model=32,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
        initializer_factor=8.0,
    ),
}


def make(kind, seed=0):
    words = Tokenizer(models.WordLevel({t: i for i, t in enumerate(TOKENS)}, unk_token="<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split('"', "removed")]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    torch.manual_seed(seed)
    family = (
        transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    )
    network = family.from_config(CONFIGS[kind]()).eval()
    if kind == "rwkv":  # It starts with no memory of earlier tokens.
        for weight in network.parameters():
            torch.nn.init.normal_(weight)
    network.generation_config.repetition_penalty = 5.0
    tokenizer.save_pretrained(kind)
    network.save_pretrained(kind)
    return tokenizer, network


def rows(kind, batch_size=64, seed=0, overwrite=False, **settings):
    options = experiments.LanguageOptions({"max_tokens": 8, **settings})
    out = f"out{batch_size}{seed}{len(settings)}"
    return experiments.validation(
        [f"hf:{kind}"],
        out,
        limit=2,
        language=options,
        batch_size=batch_size,
        seed=seed,
        overwrite=overwrite,
    ).table()


@pytest.mark.parametrize("kind", CONFIGS)
def test_caching_and_batching_give_the_replies_of_plain_greedy_generation(
    kind, validation, monkeypatch
):
    tokenizer, network = make(kind)
    if kind == "qwen2":  # For this kind, transformers passes over the class of the saved tokenizer.
        monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    plain = []
    for episode in validation[:2]:
        for query in episode.task.queries:
            ids = torch.tensor(
                [tokenizer.encode(make_prompt(DEFAULT_TEMPLATE, episode.support, query, "given"))]
            )
            given = network.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, repetition_penalty=1.0
            )
            plain.append(
                tokenizer.decode(
                    given[0, 1 if kind == "t5" else ids.shape[1] :], skip_special_tokens=True
                )
            )
    assert len(set(plain)) > 1
    for batch_size in (1, 7) if kind in ("llama", "t5") else (7,):
        assert [row["reply"] for row in rows(kind, batch_size)] == plain


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_episodes_of_one_query_get_the_same_replies_in_one_batch(kind, validation):
    make(kind)
    lone = [replace(e, queries=e.queries[:1], tags=()) for e in validation[:6]]
    given = {"data": lone, "language": experiments.LanguageOptions({"max_tokens": 8})}
    one, six = (
        experiments.validation([f"hf:{kind}"], f"out{size}", batch_size=size, **given).table()
        for size in (1, 6)
    )
    assert one == six
    assert len({row["reply"] for row in one}) > 1


def test_sampling_depends_on_the_seed_and_not_on_the_batch():
    make("llama")
    one, seven, other = (
        [r["reply"] for r in rows("llama", *run, temperature=2)] for run in [(1, 0), (7, 0), (7, 1)]
    )
    assert one == seven != other


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_constrained_model_gives_only_the_supports_colours(kind, validation):
    make(kind)
    shown = {e.id: {c for pair in e.support for c in pair.output} for e in validation[:2]}

    def keeps_to_them(row):
        return row["reply"] and shown[row["episode"]] >= set(row["reply"].split())

    assert not all(map(keeps_to_them, rows(kind)))
    assert all(map(keeps_to_them, rows(kind, constrain=True)))


def reciting(words, special, template=None):
    """A model that says these words after any prompt."""
    said = ["<unknown>", *words, "<end>"]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(said)}, "<unknown>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="<unknown>", eos_token="<end>", chat_template=template
    )
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    size = len(said)
    sizes = {"vocab_size": size, "hidden_size": size, "intermediate_size": size, "head_dim": 2}
    network = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            **sizes, num_hidden_layers=1, num_attention_heads=1, eos_token_id=size - 1
        )
    ).requires_grad_(False)
    for weight in network.model.layers.parameters():
        weight.zero_()
    network.model.embed_tokens.weight.copy_(torch.eye(size))
    network.lm_head.weight.copy_(torch.eye(size).roll(1, 0))
    tokenizer.save_pretrained("reciting")
    network.save_pretrained("reciting")


def answers(**settings):
    return {(r["status"], r["prediction"]) for r in rows("reciting", overwrite=True, **settings)}


def test_reasoning_in_special_tokens_is_not_read():
    reciting(["[THINK]", "Answer:", "BLUE", "[/THINK]", "RED"], ["[THINK]", "[/THINK]"])
    assert answers() == {("ok", "RED")}


def test_a_template_that_writes_todays_date_gives_the_same_prompt_every_day():
    template = "{{ messages[0].content }}{% if strftime_now('%Y') == '2025' %}<think>{% endif %}"
    reciting(["BLUE", "</think>", "RED"], [], template)
    assert answers(max_tokens=1) == {("cut_off", "")}


def test_reasoning_that_the_template_opens_is_no_answer_until_it_ends():
    template = "{{ messages[0].content }}{% if thinking is not false %}<think>{% endif %}"
    reciting(["<answer>", "BLUE", "</answer>", "Done", "</think>", "RED"], [], template)
    assert answers() == {("ok", "RED")}
    assert answers(max_tokens=4) == {("cut_off", "")}
    assert answers(max_tokens=4, template_arguments={"thinking": False}) == {("ok", "BLUE")}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen2", "t5"])
def test_a_folder_without_a_tokenizer_is_refused(refusal, kind):
    make(kind)
    for path in Path(kind).glob("tokenizer*"):
        path.unlink()
    message = refusal(main, "validation", "--out-dir=out", "--episodes=1", f"--models=hf:{kind}")
    assert f"hf:{kind}" in message
    assert "tokenizer" in message


def test_new_weights_in_the_same_folder_are_never_scored_stale():
    make("llama")
    before = rows("llama")
    make("llama", seed=1)
    with pytest.raises(UserError, match="other weights"):
        rows("llama")
    assert rows("llama", overwrite=True) != before


def test_a_prompt_that_is_too_long_and_a_folder_with_no_model_are_refused(refusal):
    make("llama")
    arguments = ["validation", "--out-dir=out", "--episodes=1"]
    assert "context of 256" in refusal(main, *arguments, "--models=hf:llama", "--max-tokens=200")
    assert "Cannot load hf:out" in refusal(main, *arguments, "--models=hf:out")


def test_replies_in_half_precision_are_kept_apart_from_those_in_float32(monkeypatch):
    from mlc_lab.models.pretrained import LocalModel

    make("llama")[1].bfloat16().save_pretrained("llama")
    on_a_gpu = LocalModel(LanguageSettings(model="hf:llama"), torch.device("cuda"), None, 0)
    assert on_a_gpu.precision == "bfloat16"

    def run(out):
        options = experiments.LanguageOptions({"max_tokens": 8}, replies="replies.sqlite")
        given = {"limit": 1, "language": options, "device": "cpu", "with_figures": False}
        result = experiments.validation(["hf:llama"], out, **given)
        return options.requests, "it ran in bfloat16" in result.caveats()["hf:llama"]

    assert [run("full"), run("again")] == [(10, False), (0, False)]
    monkeypatch.setattr(LocalModel, "precision", "bfloat16")
    assert run("half") == (10, True)
