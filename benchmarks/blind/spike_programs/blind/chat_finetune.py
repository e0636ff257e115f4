"""Fine-tune a tiny GPT-2 on dialogues of very different lengths, scoring only the replies."""

import tempfile

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(47)
rng = np.random.default_rng(47)
follow = rng.integers(1, 60, (60, 3))
dataset = []
for length in np.clip(rng.lognormal(2.7, 0.8, 1400), 4, 96).astype(int):
    ids = [int(rng.integers(1, 60))]
    for choice in rng.choice(3, length - 1, p=[0.85, 0.12, 0.03]):
        ids.append(int(follow[ids[-1], choice]))
    dataset.append({"input_ids": ids, "labels": [-100] * (length // 2) + ids[length // 2 :]})


def collate(items):
    ids = pad_sequence([torch.tensor(i["input_ids"]) for i in items], batch_first=True)
    labels = pad_sequence([torch.tensor(i["labels"]) for i in items], batch_first=True, padding_value=-100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


config = GPT2Config(vocab_size=60, n_positions=96, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
with tempfile.TemporaryDirectory() as out:
    args = TrainingArguments(
        out,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=8e-3,
        lr_scheduler_type="cosine",
        warmup_steps=15,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        logging_steps=100,
    )
    Trainer(model=GPT2LMHeadModel(config), args=args, train_dataset=dataset, data_collator=collate).train()
