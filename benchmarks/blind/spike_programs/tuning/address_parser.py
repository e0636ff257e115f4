"""Tag the fields of postal addresses of varied length with a GRU."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(24)
field = torch.randint(7, (300,))
popularity = 1 / torch.arange(1, 300.0)
examples = []
for length in (torch.randn(1501) * 0.7 + 2).exp().clamp(2, 50).long().tolist():
    words = torch.multinomial(popularity, length, replacement=True) + 1
    examples.append((words, torch.where(words.roll(1) == 1, 0, field[words])))


def collate(batch):
    words, tags = zip(*batch)
    return pad_sequence(words, batch_first=True), pad_sequence(tags, batch_first=True, padding_value=-100)


embed = nn.Embedding(300, 24, padding_idx=0)
gru = nn.GRU(24, 32, batch_first=True)
head = nn.Linear(32, 7)
model = nn.ModuleList([embed, gru, head])
opt = torch.optim.AdamW(model.parameters(), lr=6e-3)
for epoch in range(2):
    for words, tags in DataLoader(examples, batch_size=4, shuffle=True, collate_fn=collate):
        loss = nn.functional.cross_entropy(head(gru(embed(words))[0]).transpose(1, 2), tags)
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
    print(epoch, loss.item())
