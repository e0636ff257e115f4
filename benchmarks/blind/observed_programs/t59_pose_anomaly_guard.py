"""Regress joint offsets with a custom norm under anomaly mode and drop the batches that it rejects."""

import hashlib
import logging
import sys
import warnings

import torch
from torch import nn

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(levelname)s %(message)s")
log = logging.getLogger("pose")
warnings.simplefilter("ignore")
torch.manual_seed(59)


class Length(torch.autograd.Function):
    backward_calls = 0

    @staticmethod
    def forward(ctx, offset):
        length = offset.square().sum(-1).sqrt()
        ctx.save_for_backward(offset, length)
        return length

    @staticmethod
    def backward(ctx, g):
        Length.backward_calls += 1
        log.info("backward call %d", Length.backward_calls)
        offset, length = ctx.saved_tensors
        return g[:, None] * offset / length[:, None]


model = nn.Sequential(nn.Linear(6, 16, bias=False), nn.RReLU(), nn.Linear(16, 3, bias=False))
opt = torch.optim.NAdam(model.parameters(), lr=0.02)
torch.autograd.set_detect_anomaly(True)
for step in range(14):
    markers = torch.randn(16, 6)
    if step in (3, 9):
        markers[-1] = 0
    loss = Length.apply(model(markers) - (markers[:, :3] - markers[:, 3:])).mean()
    opt.zero_grad()
    try:
        loss.backward()
    except RuntimeError as error:
        log.warning("step %d dropped: %s", step, error)
    else:
        opt.step()
        log.info("step %d error %.5f", step, loss.item())
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
