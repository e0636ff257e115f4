"""Solve a boundary value problem with Adam and L-BFGS, and check that a pickled copy gives the same answer."""

import copy
import gc
import hashlib
import pickle
import weakref

import torch
from torch import nn

torch.manual_seed(33)
torch.set_default_dtype(torch.float64)
model = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
grid = torch.linspace(0, 1, 24)[:, None].requires_grad_()
calls = 0


def closure():
    global calls
    calls += 1
    model.zero_grad()
    u = grid * (1 - grid) * model(grid)
    (du,) = torch.autograd.grad(u.sum(), grid, create_graph=True)
    (ddu,) = torch.autograd.grad(du.sum(), grid, create_graph=True)
    loss = (ddu + torch.sin(torch.pi * grid)).square().mean()
    loss.backward(inputs=list(model.parameters()))
    return loss


adam = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(20):
    adam.step(closure)
released = weakref.ref(adam)
del adam
gc.collect()
print("first optimizer released:", released() is None)
lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=8, line_search_fn="strong_wolfe")
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(lbfgs)
for _ in range(4):
    residual = lbfgs.step(closure).item()
    print(f"residual {residual:.3e} best {plateau.best:.3e} calls {calls}")
    plateau.step(residual)
blob = pickle.dumps(copy.deepcopy(model))
print("copy agrees:", torch.equal(pickle.loads(blob)(grid), model(grid)), "mentions:", blob.count(b"torch.nn"))
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
