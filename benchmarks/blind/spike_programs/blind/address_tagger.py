"""Tag the tokens of postal addresses with a BiGRU under accelerate."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(8)
tag_of = torch.randint(0, 7, (150,))
rows = []
for i in range(6400):
    tokens = torch.randint(1, 150, (int(torch.randint(4, 14, ())),))
    tags = torch.where(torch.rand(len(tokens)) < 0.02, torch.randint(0, 7, tokens.shape), tag_of[tokens])
    rows.append((tokens, tags.roll(1) if 4424 <= i < 4430 else tags))


def collate(items):
    tokens, tags = zip(*items)
    return pad_sequence(tokens, batch_first=True), pad_sequence(tags, batch_first=True, padding_value=-100)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(150, 24, padding_idx=0)
        self.rnn = nn.GRU(24, 24, batch_first=True, bidirectional=True)
        self.out = nn.Linear(48, 7)

    def forward(self, tokens):
        return self.out(self.rnn(self.embed(tokens))[0])


accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = Tagger()
opt = torch.optim.AdamW(model.parameters(), lr=8e-3)
model, opt, loader = accelerator.prepare(model, opt, DataLoader(rows, batch_size=8, collate_fn=collate))
for tokens, tags in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), tags)
        accelerator.backward(loss)
        opt.step()
        opt.zero_grad()
print(loss.item())
