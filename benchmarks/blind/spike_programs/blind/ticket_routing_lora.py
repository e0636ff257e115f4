"""Route support tickets to queues by adapting a small BERT with LoRA."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(19)
queues = torch.randint(0, 4, (2400,))
tokens = torch.randint(1, 20, (2400, 12)) + 20 * queues[:, None]
dataset = [{"input_ids": t, "labels": int(q)} for t, q in zip(tokens, queues)]

config = BertConfig(
    vocab_size=80,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
    max_position_embeddings=16,
    num_labels=4,
)
base = BertForSequenceClassification(config)
opt = torch.optim.AdamW(base.parameters(), lr=3e-3, weight_decay=0.01)
lora = LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8, target_modules=["query", "value"])
model = get_peft_model(base, lora)

with tempfile.TemporaryDirectory() as out:
    args = TrainingArguments(
        out,
        per_device_train_batch_size=8,
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        logging_steps=100,
    )
    trainer = Trainer(model=model, args=args, train_dataset=dataset, optimizers=(opt, None))
    trainer.train()
print(trainer.state.global_step)
