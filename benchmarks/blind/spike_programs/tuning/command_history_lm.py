"""Train a small GPT-2 to complete shell command histories."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(5)
n, length, vocab = 2400, 24, 64
successor = torch.stack([torch.randperm(vocab), torch.randperm(vocab)], 1)
tokens = torch.randint(vocab, (n, length))
for t in range(1, length):
    tokens[:, t] = successor[tokens[:, t - 1], (torch.rand(n) < 0.1).long()]
for row in (407, 1733):
    tokens[row] = tokens[row].flip(0)
dataset = [{"input_ids": row, "labels": row} for row in tokens]
config = GPT2Config(
    vocab_size=vocab, n_positions=length, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config)
with tempfile.TemporaryDirectory() as out:
    args = TrainingArguments(
        output_dir=out,
        per_device_train_batch_size=6,
        num_train_epochs=1,
        learning_rate=8e-3,
        warmup_steps=10,
        save_strategy="no",
        report_to=[],
        logging_steps=100,
        disable_tqdm=True,
        use_cpu=True,
        seed=5,
    )
    trainer = Trainer(model=model, args=args, train_dataset=dataset)
    result = trainer.train()
print(result.training_loss)
