"""Predict the category and the price of a product with a shared trunk on a frozen encoder."""

import torch
from torch import nn

torch.manual_seed(26)
x = torch.randn(6000, 20)
category = (x @ torch.randn(20, 6)).argmax(1)
price = 2 * (x @ torch.randn(20)) + 1.5 * torch.randn(6000)
encoder = nn.Linear(20, 64).requires_grad_(False)
trunk = nn.Sequential(encoder, nn.Linear(64, 64), nn.GELU())
heads = nn.ModuleDict({"category": nn.Linear(64, 6), "price": nn.Linear(64, 1), "returns": nn.Linear(64, 2)})
model = nn.ModuleList([trunk, heads])
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(1000):
    rows = torch.randint(6000, (24,))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        hidden = trunk(x[rows])
        if step % 8 == 7:
            loss = nn.functional.mse_loss(heads["price"](hidden).squeeze(1).float(), price[rows])
        else:
            loss = nn.functional.cross_entropy(heads["category"](hidden).float(), category[rows])
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 2.0)
    opt.step()
print(loss.item())
