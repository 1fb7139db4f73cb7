"""Fine-tuning tiny random models whose tokenizer writes a letter at a time, and lacks `{`."""

import json
import string
from pathlib import Path

import pytest
import torch
from mlc_lab.scripts.study import main as study

import mlc_lab
from mlc_lab import UserError
from mlc_lab.models.checkpoints import read_checkpoint

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

PIECES = ["<end>", "<unknown>", "\n", "▁", *string.ascii_letters]
SHARED = {"vocab_size": len(PIECES), "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
PAIRS = {"a": "XA", "b": "YB", "a b": "XA YB"}
RECIPE = {"epochs": 1, "episodes_per_epoch": 1200, "batch_size": 8, "warmup_episodes": 40}
RECIPE |= {"learning_rate": 0.01, "dropout": 0, "precision": "float32"}


@pytest.fixture(params=["t5", "gpt2"])
def model(request):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    torch.manual_seed(0)
    if request.param == "t5":
        sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 4}
        config = transformers.T5Config(**SHARED, **sizes, decoder_start_token_id=0)
        network = transformers.T5ForConditionalGeneration(config)
    elif request.param == "bart":
        sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 32}
        config = transformers.BartConfig(**SHARED, **sizes, decoder_start_token_id=0)
        network = transformers.BartForConditionalGeneration(config)
    else:
        config = transformers.GPT2Config(**SHARED, n_embd=32, n_layer=2, n_head=2)
        network = transformers.GPT2LMHeadModel(config)
    letters = Tokenizer(
        models.BPE(dict(zip(PIECES, range(99), strict=False)), [], unk_token="<unknown>")
    )
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<end>", unk_token="<unknown>"
    )
    network.save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    return "hf:tiny"


def split(train):
    Path("mine").mkdir()
    for part, pairs in {"train": train, "dev": {"a a": "XA XA"}, "test": {"c": "ZC"}}.items():
        Path(f"mine/{part}.tsv").write_text("".join(f"{i}\t{o}\n" for i, o in pairs.items()))
    return "mine"


def test_it_learns_its_pairs_resumes_exactly_and_is_asked_new_tokens(model):
    run = {"task": split(PAIRS), "settings": RECIPE}
    whole = mlc_lab.train(model, out_dir="whole", **run)
    assert mlc_lab.load(whole).ask([], [*PAIRS]) == [*PAIRS.values()]
    mlc_lab.train(model, out_dir="parts", max_steps=70, **run)
    parts = mlc_lab.train(model, out_dir="parts", resume=True, **run)
    ours, theirs = (read_checkpoint(path).weights for path in (whole, parts))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    result = mlc_lab.evaluate([whole], task="mine")
    assert result.predictions["status"].tolist() != ["unknown_token"]
    assert "it is hf:tiny, fine-tuned" in result.caveats()["net"]
    grpo = RECIPE | {"objective": "grpo", "use_dropout": False, "learning_rate": 0.001}
    tuned = mlc_lab.train(init_from=whole, out_dir="grpo", task="mine", settings=grpo, max_steps=2)
    assert "tuned by reinforcement learning" in read_checkpoint(tuned).caveats()


def test_a_target_that_the_tokenizer_cannot_write_is_refused_before_training(model):
    with pytest.raises(UserError, match=r"cannot write the output token '\{'"):
        mlc_lab.train(model, task=split(PAIRS | {"a a b": "{ XA"}), out_dir="out")
    assert not [path for path in Path("out").glob("*") if path.is_file()]


def test_with_whole_tokens_it_learns_what_its_tokenizer_cannot_write(model):
    pairs = {"a": "XA", "b": "{", "a b": "XA {"}
    settings = RECIPE | {"whole_tokens": True}
    network = mlc_lab.train(model, out_dir="whole", task=split(pairs), settings=settings)
    assert mlc_lab.load(network).ask([], [*pairs]) == [*pairs.values()]


@pytest.mark.parametrize("model", ["bart"], indirect=True)
def test_whole_tokens_suit_a_model_with_a_bias_on_its_scores(model):
    settings = RECIPE | {"whole_tokens": True}
    network = mlc_lab.train(model, out_dir="out", task=split(PAIRS), settings=settings, max_steps=2)
    assert read_checkpoint(network).weights["model.final_logits_bias"].shape == (1, 3)


@pytest.mark.parametrize("model", ["gpt2"], indirect=True)
@pytest.mark.parametrize("kind", ["splits", "episodes"])
def test_a_study_never_reuses_the_runs_of_other_weights_in_the_same_folder(model, refusal, kind):
    train = {"epochs": 1, "episodes_per_epoch": 2, "batch_size": 2, "sort_by_length": False}
    arm = {"model_name": model, "train": train | {"held_out_episodes": 1}}
    data = {
        "splits": {"splits": [split(PAIRS)]},
        "episodes": {"tests": [{"default": True}], "episodes": 1, "training_data": []},
    }
    config = {"kind": kind, "seeds": [0], "arms": {"plain": arm}, **data[kind]}
    Path("s.json").write_text(json.dumps(config))
    study(["s.json", "--out-dir=out"])
    config = transformers.AutoConfig.from_pretrained("tiny")
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    assert "pretrained_sha256" in refusal(study, "s.json", "--out-dir=out")


def test_maml_is_refused_on_a_split_where_each_pair_would_be_its_own_neighbour():
    with pytest.raises(UserError, match="a fixed split has none"):
        mlc_lab.train("mlc_lstm", out_dir="out", task=split(PAIRS), settings={"objective": "maml"})


@pytest.mark.parametrize("model", ["gpt2"], indirect=True)
def test_a_model_without_an_end_token_is_refused(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    tokenizer.eos_token = None
    tokenizer.save_pretrained("tiny")
    config = transformers.AutoConfig.from_pretrained("tiny", eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    with pytest.raises(UserError, match="no end token"):
        mlc_lab.evaluate([model], mlc_lab.sample(1, sweep="length_x")[:1])
    with pytest.raises(UserError, match="no end token"):
        mlc_lab.train(model, out_dir="out", task=split(PAIRS), settings=RECIPE)


@pytest.mark.parametrize("model", ["gpt2", "bart"], indirect=True)
def test_a_pair_that_is_longer_than_the_models_context_is_refused(model):
    pairs = PAIRS | {" ".join(["abcdefghijklmnopqrstuvwxyz"] * 40): "XA"}
    with pytest.raises(UserError, match="context of 1024"):
        mlc_lab.train(model, out_dir="out", task=split(pairs), settings=RECIPE)
