"""Fine-tune LoRA adapters on a small GPT-2 with activation checkpointing, leaving out prompt-only batches."""

import hashlib

import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(55)


class LoRA(nn.Module):
    merges = 0

    def __init__(self, rows, columns):
        super().__init__()
        self.a = nn.Parameter(torch.randn(rows, 2) * 0.1)
        self.b = nn.Parameter(torch.zeros(2, columns))

    def forward(self, weight):
        LoRA.merges += 1
        return weight + nn.functional.dropout(self.a, 0.1, self.training) @ self.b


config = GPT2Config(vocab_size=40, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config).requires_grad_(False)
for block in model.transformer.h:
    parametrize.register_parametrization(block.attn.c_attn, "weight", LoRA(16, 48))
model.gradient_checkpointing_enable({"use_reentrant": False})
model.train()
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
for step in range(10):
    total = 0.0
    for micro in range(2):
        tokens = torch.randint(1, 40, (2, 12))
        labels = tokens.clone()
        labels[:, : 14 if (step, micro) == (4, 1) else 5] = -100
        loss = model(tokens, labels=labels, use_cache=False).loss / 2
        loss.backward()
        total += loss.item()
    if total == total:
        opt.step()
    else:
        print("no answer tokens, window dropped")
    opt.zero_grad()
    print(step, f"{total:.5f}", "merges", LoRA.merges)
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
