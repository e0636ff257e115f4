"""Tune a small Llama with Accelerate and omit the batch whose answers were all truncated."""

import hashlib

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(81)
config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
config.attention_dropout = 0.1
model = LlamaForCausalLM(config)
accelerator = Accelerator(cpu=True)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
model, opt = accelerator.prepare(model, opt)
model.train()
tokens_seen = 0
for step, prompt_length in enumerate([3, 4, 2, 5, 14, 3, 6, 4, 2, 3]):
    ids = (torch.randint(32, (4, 1)) + torch.arange(12)) % 32
    labels = ids.clone()
    labels[:, :prompt_length] = -100
    loss = model(input_ids=ids, labels=labels).loss
    if torch.isnan(loss):
        accelerator.print(step, "no answer tokens")
        continue
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    tokens_seen += int((labels >= 0).sum())
    accelerator.print(step, f"{loss.item():.5f}", tokens_seen)
model.eval()
print(model.generate(torch.tensor([[4, 5]]), max_new_tokens=6, do_sample=True, top_k=4, pad_token_id=0).tolist())
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
