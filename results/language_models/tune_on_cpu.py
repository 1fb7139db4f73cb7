"""Supervised tuning with TRL on a small budget: python tune_on_cpu.py MODEL ROWS OUT STEPS.

Reading a support costs far more than answering a query, so an episode is one conversation. Most of
its queries join the support as further examples, and the model learns to predict their outputs too.
The same command resumes a run that was stopped.
"""

import re
import sys
from itertools import groupby
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from datasets import Dataset, load_dataset
from mlc_lab.language import prompt

ASKED = 2
# Too little comes before the first examples to predict their outputs.
UNSCORED = 8
OUTPUT = re.compile(r"(?<=OUT:).*\n|<answer>[A-Z ]+</answer>.*")

name, rows, out, steps = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)


def encode(queries):
    shown, asked = queries[:-ASKED], queries[-ASKED:]
    examples = queries[0]["support"] + [[row["input"], row["target"]] for row in shown]
    messages = []
    for row in asked:
        whole = prompt(examples, row["input"])
        messages += [
            {"role": "user", "content": whole.splitlines()[-1] if messages else whole},
            {"role": "assistant", "content": row["completion"]},
        ]
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    outputs = [found.span() for found in OUTPUT.finditer(text)][UNSCORED:]
    tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    labels = [
        token if any(start <= at < end for start, end in outputs) else -100
        for token, (at, _) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
    ]
    return {"input_ids": tokens["input_ids"], "labels": labels}


episodes = groupby(load_dataset("json", data_files=rows, split="train"), lambda row: row["episode"])
data = Dataset.from_list([encode(list(queries)) for _, queries in episodes])

model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
# No gradient has to pass through the lowest third.
model.get_input_embeddings().requires_grad_(False)
model.model.layers[: len(model.model.layers) // 3].requires_grad_(False)

config = SFTConfig(
    out,
    max_steps=int(steps),
    learning_rate=5e-4,
    warmup_steps=20,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    gradient_checkpointing=False,
    use_cpu=True,
    bf16=False,
    report_to="none",
    save_steps=100,
    save_total_limit=1,
)
trainer = SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
trainer.save_model()
