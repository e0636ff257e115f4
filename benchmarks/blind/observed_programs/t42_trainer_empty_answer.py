"""Fine-tune a tiny GPT-2 with Trainer, where truncation removes every answer token of one validation example."""

import hashlib

import torch
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments, set_seed

set_seed(42)


def example(prompt_length):
    ids = torch.randint(1, 40, (12,))
    labels = ids.clone()
    labels[:prompt_length] = -100
    return {"input_ids": ids, "labels": labels}


config = GPT2Config(vocab_size=40, n_positions=12, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
args = TrainingArguments(
    output_dir="trainer_output",
    max_steps=8,
    per_device_train_batch_size=4,
    learning_rate=3e-3,
    logging_steps=2,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
validation = [example(length) for length in (4, 6, 14, 5)]
trainer = Trainer(
    model=model,
    args=args,
    train_dataset=[example(5) for _ in range(32)],
)
trainer.remove_callback(PrinterCallback)
trainer.train()
print("train losses", [round(row["loss"], 4) for row in trainer.state.log_history if "loss" in row])
model.eval()
with torch.no_grad():
    losses = [model(**batch).loss for batch in torch.utils.data.DataLoader(validation, batch_size=1)]
print("validation loss", torch.stack(losses).mean().item())
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
