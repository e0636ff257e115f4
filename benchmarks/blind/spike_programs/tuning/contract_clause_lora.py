"""Adapt a small BERT to classify contract clauses with LoRA."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(27)
n = 2002
label = torch.multinomial(torch.tensor([0.7, 0.2, 0.1]), n, replacement=True)
cue = 2 + label[:, None] * 6 + torch.randint(6, (n, 16))
ids = torch.where(torch.rand(n, 16) < 0.45, cue, torch.randint(2, 80, (n, 16)))
ids[:, 0] = 1
dataset = [{"input_ids": row, "labels": int(y)} for row, y in zip(ids, label)]
config = BertConfig(
    vocab_size=80,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
    max_position_embeddings=16,
    num_labels=3,
    initializer_range=0.1,
)
lora = LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8, target_modules=["query", "value"])
model = get_peft_model(BertForSequenceClassification(config), lora)
with tempfile.TemporaryDirectory() as out:
    args = TrainingArguments(
        output_dir=out,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=1e-2,
        warmup_steps=20,
        save_strategy="no",
        report_to=[],
        logging_steps=50,
        disable_tqdm=True,
        use_cpu=True,
        seed=27,
    )
    result = Trainer(model=model, args=args, train_dataset=dataset).train()
print(result.training_loss)
