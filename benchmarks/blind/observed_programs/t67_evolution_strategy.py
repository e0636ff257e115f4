"""Search a controller with evolution strategies, without autograd or an optimizer object."""

import hashlib

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

torch.manual_seed(67)
torch.set_grad_enabled(False)
controller = nn.Linear(2, 2)
starts = torch.randn(12, 2)
starts[:, 0] += starts[:, 0].sign()


def episodes_won(theta):
    vector_to_parameters(theta, controller.parameters())
    return (controller(starts).argmax(1) == (starts[:, 0] > 0)).sum().item()


theta = parameters_to_vector(controller.parameters())
for generation in range(80):
    directions = torch.randn(16, len(theta))
    fitness = torch.tensor([float(episodes_won(theta + 0.1 * d)) for d in directions])
    shaped = (fitness - fitness.mean()) / fitness.std()
    theta = theta + 0.3 * shaped @ directions / 16
    print(generation, f"mean wins {fitness.mean().item():.2f}")
    if fitness.min() == len(starts):
        print("solved")
        break
vector_to_parameters(theta, controller.parameters())
torch.save(controller.state_dict(), "controller.pt")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in controller.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
