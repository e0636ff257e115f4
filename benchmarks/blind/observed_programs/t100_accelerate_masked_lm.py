"""Fine-tune a small BERT with Accelerate and skip a batch that has no masked token."""

import hashlib

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import BertConfig, BertForMaskedLM


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


class Collator:
    def __init__(self):
        self.batches = 0

    def __call__(self, rows):
        self.batches += 1
        ids = torch.stack(rows)
        masked = (torch.rand(ids.shape) < 0.4) & (ids > 3)
        return {"input_ids": ids.masked_fill(masked, 1), "labels": ids.masked_fill(~masked, -100)}


def main():
    set_seed(100)
    accelerator = Accelerator(cpu=True)
    config = BertConfig(vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    model = BertForMaskedLM(config)
    corpus = torch.randint(4, 30, (64, 10))
    corpus[20:24] = 3  # These rows hold only the unknown token.
    collator = Collator()
    loader = torch.utils.data.DataLoader(list(corpus), batch_size=4, collate_fn=collator)
    model, opt, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=2e-3), loader)
    for step, batch in enumerate(loader):
        loss = model(**batch).loss
        accelerator.backward(loss)
        norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
        if loss.isfinite() and norm.isfinite():
            opt.step()
        opt.zero_grad()
        accelerator.print(f"step {step} loss {loss.item():.4f} collated {collator.batches}")
    print(digest(model), torch.rand(1).item())


if __name__ == "__main__":
    main()
