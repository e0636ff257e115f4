"""The rules of health on faults that give no NaN, each beside healthy loops that look alike."""

import copy
import socket
from functools import partial

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.with_torch.recorded import recorded


def network(*more):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *more, nn.Linear(8, 1))


def loss_of(model, x=None):
    x = torch.randn(8, 6) if x is None else x
    return (model(x) - x[:, :1]).float().square().mean()


def loop(order="zero backward step", model=None, optimizer=None, steps=30, loss=loss_of):
    """Trains with the given calls in each step."""
    model = model or network()
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    calls = {
        "zero": optimizer.zero_grad,
        "fill": partial(optimizer.zero_grad, set_to_none=False),
        "backward": lambda: loss(model).backward(),
        "step": optimizer.step,
    }
    for _ in range(steps):
        for name in order.split():
            calls[name]()


def optimizer_of_a_copy():
    model = network()
    loop(model=copy.deepcopy(model), optimizer=torch.optim.Adam(model.parameters()))


def replaced_head():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model[2] = nn.Linear(8, 1)
    loop(model=model, optimizer=optimizer)


def only_the_head():
    model = network()
    loop(model=model, optimizer=torch.optim.Adam(model[2].parameters()))


def gan(generator_steps=range(30)):
    generator, critic = nn.Linear(6, 6), network()
    of_generator, of_critic = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
    for step in range(30):
        fake = generator(torch.randn(8, 6))
        of_critic.zero_grad()
        loss_of(critic, fake.detach()).backward()
        of_critic.step()
        of_generator.zero_grad()
        critic(fake).square().mean().backward()
        if step in generator_steps:
            of_generator.step()


def assigned_gradients():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(30):
        gradients = torch.autograd.grad(loss_of(model), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()


def master_weights():
    model = network()
    masters = [nn.Parameter(parameter.detach().clone()) for parameter in model.parameters()]
    optimizer = torch.optim.Adam(masters)
    for _ in range(30):
        model.zero_grad()
        loss_of(model).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.clone()
        optimizer.step()
        with torch.no_grad():
            for master, parameter in zip(masters, model.parameters(), strict=True):
                parameter.copy_(master)


def dropped_gradients_of_the_head():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(30):
        optimizer.zero_grad()
        loss_of(model).backward()
        model[2].weight.grad = None
        optimizer.step()


def attack():
    model, shift = network(), torch.zeros(6, requires_grad=True)
    unused = torch.optim.Adam(model.parameters())
    loop(model=model, optimizer=torch.optim.Adam([shift]), loss=lambda model: loss_of(model, torch.randn(8, 6) + shift))
    return len(unused.param_groups)


def idle_helpers():
    """Trains only the head. Its optimizer also has a lazy layer, and another optimizer steps with no gradient."""
    model, spare = network(), nn.ModuleList([nn.LazyLinear(1), nn.Linear(3, 3)])
    other = torch.optim.SGD(spare[1].parameters())
    other.step()
    loop(model=model, optimizer=torch.optim.Adam([*model[2].parameters(), *spare[0].parameters()]))


def penalty_now_and_then():
    steps = iter(range(90))

    def loss(model):
        return loss_of(model) + (1000 * model[0].weight.square().sum() if next(steps) == 70 else 0)

    model = network()
    loop(model=model, optimizer=torch.optim.Adam(model.parameters(), 1e-5), steps=90, loss=loss)


def idle_and_then_healthy():
    loop("zero backward")
    loop("backward " * 8 + "step zero", steps=12)


class WithPooler(nn.Module):
    """Computes its pooler in every call, as BERT does, and does not return the result."""

    def __init__(self, cut=lambda body, x: body(x)):
        super().__init__()
        self.body, self.pooler, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.cut = cut

    def forward(self, x):
        hidden = self.cut(self.body, x)
        self.pooler(hidden)
        return self.head(hidden)


def frozen():
    model = network(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False))
    model[0].bias.requires_grad_(False)
    loop(model=model)


def validation(mode):
    model = network(nn.Dropout(0.1))
    loop(model=model, steps=12)
    with torch.no_grad():
        loss_of(model.train(mode)).item()


def half_adam():
    model = network().half()
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    loop(model=model, optimizer=optimizer, loss=lambda model: loss_of(model, torch.randn(8, 6).half()) / 1000)


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.scale = kind, 1.0
        self.attention, self.head = nn.MultiheadAttention(6, 1, batch_first=True), nn.Linear(6, 1)

    def forward(self, x):
        self.scale *= 1.2
        tokens = x[None] * self.scale
        if self.kind == "module":
            mixed = self.attention(tokens, tokens, x[None], need_weights=False)[0]
        elif self.kind == "fused":
            mixed = nn.functional.scaled_dot_product_attention(tokens, tokens, x[None])
        else:
            mixed = (tokens @ tokens.mT).softmax(-1) @ x
        return self.head(mixed[0])


class Stream(IterableDataset):
    def __init__(self, is_sharded):
        self.is_sharded = is_sharded

    def __iter__(self):
        generator = torch.Generator().manual_seed(get_worker_info().id * self.is_sharded)
        return iter(torch.randn(80, 6, generator=generator))


def workers(is_sharded, collate=torch.stack):
    loader = DataLoader(Stream(is_sharded), 8, num_workers=2, collate_fn=collate)
    next(iter(loader))
    batches = iter(loader)
    loop(steps=20, loss=lambda model: loss_of(model, torch.as_tensor(next(batches))))


def rank(number, port, wraps, own_data, averages):
    distributed.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=number, world_size=2)
    torch.manual_seed(0)
    model = DistributedDataParallel(network()) if wraps else network()
    torch.manual_seed(number * own_data)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        for parameter in model.parameters() if averages else ():
            distributed.all_reduce(parameter.data)
            parameter.data /= 2
        loop(model=model, optimizer=optimizer, steps=15)
    del model, optimizer
    distributed.destroy_process_group()


def ranks(wraps=True, own_data=True, averages=False):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torch.multiprocessing.start_processes(rank, (port, wraps, own_data, averages), 2, start_method="fork")


def model_loop(make, *arguments):
    return lambda: loop(model=make(*arguments))


# Each case has the rules that warn, those that give a note, and a part of the message.
FAULTS = {
    "never zeroed": (partial(loop, "backward step"), ["uncleared_gradient"], [], "piled up over 16 updates"),
    "never steps": (partial(loop, "zero backward"), ["idle_optimizer"], [], "its optimizer, Adam, never steps"),
    "zeroed before the step": (partial(loop, "backward zero step"), ["idle_optimizer"], [], "gone when Adam steps"),
    "optimizer of a copy": (optimizer_of_a_copy, ["wrong_parameters"], [], "holds other parameters"),
    "replaced head": (replaced_head, ["wrong_parameters"], [], "`2.weight` has had a gradient"),
    "generator never steps": (partial(gan, ()), ["idle_optimizer"], [], "`generator.weight`"),
    "detached body": (model_loop(WithPooler, lambda body, x: body(x).detach()), ["no_gradient"], [], "`body.bias`"),
    "tiny loss": (partial(loop, loss=lambda model: loss_of(model) * 1e-9), ["gradient_near_epsilon"], [], "1e-08"),
    "float16 Adam": (half_adam, ["state_underflow"], [], "100% of the second moment of `Adam`"),
    **{
        f"{kind} attention": (model_loop(Attention, kind), ["attention_logits"], [], "attention logit")
        for kind in ("module", "fused", "plain")
    },
    "same stream in each worker": (partial(workers, False), ["identical_batches"], [], "2 workers"),
    "same arrays in each worker": (partial(workers, False, np.stack), ["identical_batches"], [], "2 workers"),
    "idle, and then a healthy model": (idle_and_then_healthy, ["idle_optimizer"], [], "never steps"),
    "no DDP": (partial(ranks, wraps=False), ["replica_drift"], [], "have differed for 44 steps"),
    "same data in each rank": (partial(ranks, own_data=False), ["identical_batches"], [], "All 2 ranks"),
}
HEALTHY = {
    "accumulation": (partial(loop, "backward backward backward step fill"), [], [], ""),
    "probe before the step": (partial(loop, "backward zero backward step"), [], [], ""),
    "assigned gradients": (assigned_gradients, [], [], ""),
    "master weights": (master_weights, [], [], ""),
    "dropped gradients": (dropped_gradients_of_the_head, [], ["idle_optimizer"], "gone when Adam steps"),
    "attack": (attack, [], [], ""),
    "idle helpers": (idle_helpers, [], ["not_in_optimizer"], "no optimizer holds it"),
    "penalty now and then": (penalty_now_and_then, [], ["loss_shift"], "computes more than the others"),
    "GAN": (gan, [], [], ""),
    "generator starts late": (partial(gan, range(25, 30)), [], [], ""),
    "only the head": (only_the_head, [], ["not_in_optimizer"], "no optimizer holds it"),
    "unused pooler": (model_loop(WithPooler), [], ["no_gradient"], "`pooler.bias`"),
    "body under no_grad": (
        model_loop(WithPooler, torch.no_grad()(lambda body, x: body(x))),
        [],
        ["left_out_variable", "no_gradient"],
        "`body.bias`",
    ),
    "frozen": (frozen, [], ["frozen_layers"], "72.7% of the weights are frozen: `0.bias`, `2`."),
    "dropout in validation": (partial(validation, True), [], ["training_mode"], "training mode: `2`."),
    "validation": (partial(validation, False), [], [], ""),
    "sharded stream": (partial(workers, True), [], [], ""),
    "DDP": (ranks, [], [], ""),
    "local SGD": (partial(ranks, wraps=False, averages=True), [], [], ""),
}
QUICK = ("never zeroed", "never steps", "no DDP", "unused pooler")
CASES = FAULTS | HEALTHY


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES])
def test_findings(name, tmp_path):
    program, warnings, notes, said = CASES[name]
    job = recorded(program, tmp_path / "job")
    assert job.error is None and "stopped" not in job.said
    rows = job.rows("SELECT severity, rule, message FROM health() WHERE rule <> 'cannot_tell' ORDER BY rule")
    assert [rule for severity, rule, _ in rows if severity == "warning"] == warnings
    assert warnings or [rule for _, rule, _ in rows] == notes
    assert said in " ".join(message for _, _, message in rows)
