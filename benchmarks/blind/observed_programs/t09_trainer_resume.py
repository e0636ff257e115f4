"""Fine-tune a tiny GPT-2 with Trainer, accumulation and evaluation, then repeat its second half from a checkpoint."""

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
transformers.set_seed(9)
rows = [{"input_ids": ids, "labels": ids} for ids in (torch.randint(30, (80, 1)) + torch.arange(10)) % 30]


def run(resume):
    config = GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=30, eos_token_id=31)
    args = TrainingArguments(
        "out",
        max_steps=12,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=5e-3,
        eval_strategy="steps",
        eval_steps=6,
        save_steps=6,
        logging_steps=3,
        load_best_model_at_end=True,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        seed=9,
    )
    trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=rows[:64], eval_dataset=rows[64:])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    for entry in trainer.state.log_history:
        print({key: entry[key] for key in ("step", "loss", "grad_norm", "eval_loss") if key in entry})
    return trainer.model.eval()


run(None)
model = run("out/checkpoint-6")
sample = model.generate(torch.tensor([[1, 2]]), max_new_tokens=6, do_sample=True, top_k=3, pad_token_id=31)
print("sample", sample.tolist())
print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
