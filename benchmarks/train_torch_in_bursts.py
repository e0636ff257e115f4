"""Trains a healthy PyTorch model. For each line on stdin it takes STEPS steps, and prints the mean seconds of one.

Usage: train_torch_in_bursts.py MODEL STEPS (plain | detect_anomaly)
"""

import itertools
import sys
import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


def supervised(optimizer, inputs, labels, loss_of):
    """Yields after each step of the usual loop over a DataLoader."""
    loader = DataLoader(TensorDataset(inputs, labels), 8, shuffle=True)
    for x, y in itertools.chain.from_iterable(itertools.repeat(loader)):
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        yield loss.item()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def encoder(layers, width, length):
    block = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.Sequential(nn.Embedding(2000, width), nn.TransformerEncoder(block, layers), nn.Linear(width, 2000))
    tokens, labels = torch.randint(2000, (2, 512, length))
    return supervised(adamw(model), tokens, labels, lambda x, y: cross_entropy(model(x).flatten(0, 1), y.flatten()))


def distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(2000, (512, 64))
    return supervised(adamw(model), tokens, tokens, lambda x, y: model(x, labels=y).loss)


def dense():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
    inputs, labels = torch.rand(512, 16), torch.randint(10, (512,))
    return supervised(adamw(model), inputs, labels, lambda x, y: cross_entropy(model(x), y))


def sparse_embedding():
    model = nn.EmbeddingBag(2_000_000, 64, sparse=True)
    items, labels = torch.randint(2_000_000, (4096, 128)), torch.randint(64, (4096,))
    optimizer = torch.optim.SparseAdam(model.parameters())
    return supervised(optimizer, items, labels, lambda x, y: cross_entropy(model(x), y))


def policy_gradient():
    """Yields after each update of a policy, which follows 32 actions under `no_grad`, as in PPO."""
    actor = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(actor.parameters())

    def act(observations):
        choice = torch.distributions.Categorical(logits=actor(observations))
        action = choice.sample()
        return action, choice.log_prob(action), choice.entropy()

    while True:
        with torch.no_grad():
            for _ in range(32):
                act(torch.randn(4, 4))
        _, likelihood, entropy = act(torch.randn(64, 4))
        optimizer.zero_grad()
        (-likelihood.mean() - 0.01 * entropy.mean()).backward()
        optimizer.step()
        yield


MODELS = {
    "transformer": lambda: encoder(4, 256, 128),
    "distilgpt2": distilgpt2,
    "tiny transformer": lambda: encoder(2, 32, 16),
    "dense": dense,
    "sparse embedding": sparse_embedding,
    "policy gradient": policy_gradient,
}
name, steps, watcher = sys.argv[1], int(sys.argv[2]), sys.argv[3]
torch.manual_seed(0)
torch.autograd.set_detect_anomaly(watcher == "detect_anomaly")
training = MODELS[name]()
while sys.stdin.readline():
    began = time.perf_counter()
    for _ in range(steps):
        next(training)
    print((time.perf_counter() - began) / steps, flush=True)
