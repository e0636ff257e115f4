"""Pretrain a small BERT on short peptides with dynamic masking and frozen position embeddings."""

import tempfile

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments, set_seed

set_seed(83)
motifs = torch.randint(2, 22, (3, 14))
peptides = motifs[torch.randint(0, 3, (1000,))]
peptides = torch.where(torch.rand(1000, 14) < 0.05, torch.randint(2, 22, (1000, 14)), peptides)


def mask_tokens(items):
    ids = torch.stack([item["input_ids"] for item in items])
    hidden = torch.rand(ids.shape) < 0.12
    hidden[torch.arange(len(ids)), torch.randint(0, 14, (len(ids),))] = True
    return {"input_ids": ids.masked_fill(hidden, 1), "labels": ids.masked_fill(~hidden, -100)}


config = BertConfig(
    vocab_size=22,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
    max_position_embeddings=14,
)
model = BertForMaskedLM(config)
model.bert.embeddings.position_embeddings.requires_grad_(False)
with tempfile.TemporaryDirectory() as out:
    args = TrainingArguments(
        out,
        per_device_train_batch_size=4,
        max_steps=600,
        learning_rate=4e-3,
        warmup_steps=20,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        logging_steps=200,
    )
    dataset = [{"input_ids": row} for row in peptides]
    Trainer(model=model, args=args, train_dataset=dataset, data_collator=mask_tokens).train()
