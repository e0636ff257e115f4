"""Train a compiled recurrent cell that carries its state across batches and resets it after a non-finite loss."""

import torch
from torch import nn

torch.manual_seed(11)
graphs = []


def counting_backend(graph, example_inputs):
    graphs.append(graph)
    return graph.forward


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.out, self.drop = nn.Linear(12, 8), nn.Linear(8, 1), nn.Dropout(0.1)

    def forward(self, window, hidden):
        scaled = (window - window.mean(1, keepdim=True)) / window.std(1, keepdim=True)
        hidden = torch.tanh(self.mix(torch.cat([scaled, hidden], 1)))
        return self.out(self.drop(hidden)), hidden


cell = Cell()
compiled = torch.compile(cell, backend=counting_backend, fullgraph=True)
opt = torch.optim.Adam(cell.parameters(), lr=1e-2)
stream, hidden = torch.randn(30, 10, 4), torch.zeros(10, 8)
stream[13, 2] = 1.0  # a stuck sensor
for step, window in enumerate(stream):
    prediction, hidden = compiled(window, hidden.detach())
    loss = (prediction - window[:, -1:]).square().mean()
    if not loss.isfinite():
        print("reset at", step)
        hidden = torch.zeros(10, 8)
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, f"{loss.item():.6f}")
print("graphs", len(graphs), sum(p.double().sum().item() for p in cell.parameters()), torch.rand(1).item())
