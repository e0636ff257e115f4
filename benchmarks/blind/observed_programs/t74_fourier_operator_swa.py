"""Fit a complex Fourier operator in float64 with lazy layers, SWA and a pickle round trip."""

import copy
import hashlib
import pickle

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

torch.set_default_dtype(torch.float64)
torch.set_default_device("cpu")
torch.manual_seed(74)


class Operator(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(9, dtype=torch.complex128) * 0.1)
        self.local = nn.LazyLinear(16)
        self.mix = nn.utils.parametrizations.orthogonal(nn.Linear(16, 16, bias=False))

    def forward(self, u):
        return self.mix(torch.fft.irfft(torch.fft.rfft(u) * self.modes)) + self.local(u)


model = Operator()
opt = torch.optim.Adam(model.parameters(), lr=0.02)
average = None
for step in range(30):
    u = torch.randn(24, 16)
    loss = nn.functional.mse_loss(model(u), (u.roll(1, 1) + u.roll(-1, 1)) / 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step == 10:
        model, opt = copy.deepcopy((model, opt))
        print("forked", sorted(vars(opt.param_groups[0]["params"][0])), sorted(vars(model.local)))
    if step == 15:
        average = AveragedModel(model)
    if average is not None:
        average.update_parameters(model)
    if step % 5 == 0:
        print(step, loss.item())
restored = pickle.loads(pickle.dumps(opt))
print(type(restored).__name__, len(restored.state), int(average.n_averaged), model.modes.dtype)
torch.save(average.state_dict(), "operator.pt")
print(list(torch.load("operator.pt")))
weights = b"".join(t.detach().numpy().tobytes() for t in average.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
