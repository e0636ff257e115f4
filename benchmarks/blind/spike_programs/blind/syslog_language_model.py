"""Pretrain a tiny GPT-2 on tokenised server log lines."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(5)
vocab = 64
templates = torch.randint(1, vocab, (12, 24))
lines = templates[torch.randint(0, 12, (1400,))]
lines[:, 9] = torch.randint(1, 9, (1400,))
for row in (311, 902):
    lines[row] = (lines[row] * 7 + 3) % vocab


class LogLines(torch.utils.data.Dataset):
    def __len__(self):
        return len(lines)

    def __getitem__(self, i):
        return {"input_ids": lines[i], "labels": lines[i]}


config = GPT2Config(vocab_size=vocab, n_positions=24, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
with tempfile.TemporaryDirectory() as out:
    args = TrainingArguments(
        out,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=6e-3,
        warmup_steps=10,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        logging_steps=100,
        seed=5,
    )
    Trainer(model=model, args=args, train_dataset=LogLines()).train()
