"""Train a tiny Llama on note sequences with a warmup-stable-decay schedule."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(2)
successors = torch.randint(0, 48, (48, 2))
notes = [torch.randint(0, 48, (3200,))]
for _ in range(19):
    notes.append(successors[notes[-1], torch.randint(0, 2, (3200,))])
dataset = [{"input_ids": row, "labels": row} for row in torch.stack(notes, 1)]


def schedule(step):
    if step < 20:
        return (step + 1) / 20
    if step < 300:
        return 1.0
    return max(0.1, (400 - step) / (step - 299))


config = LlamaConfig(
    vocab_size=48,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=32,
)
model = LlamaForCausalLM(config)
opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(opt, schedule)
with tempfile.TemporaryDirectory() as out:
    args = TrainingArguments(
        out,
        per_device_train_batch_size=8,
        max_steps=400,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        logging_steps=100,
    )
    Trainer(model=model, args=args, train_dataset=dataset, optimizers=(opt, scheduler)).train()
