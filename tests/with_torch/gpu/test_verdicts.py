"""Verdicts on work that the dispatcher of the program's own thread does not see, or sees with padding."""

import ctypes
import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.trainings import fault_line, in_child
from tests.with_torch.gpu.device import IS_REAL, needs_simulator, needs_two_devices
from tests.with_torch.gpu.jobs import Normalize, loader, network, train
from tests.with_torch.recorded import recorded


def facts(program, directory, *names):
    outcome = recorded(program, directory)
    assert outcome.is_harmed and not outcome.error, (outcome.said, outcome.error)
    sample = re.search(r"sample (\d+)", outcome.verdict["story"])
    return tuple((outcome.verdict | {"sample": sample and int(sample[1])})[name] for name in names)


def memory_at(address, like):
    """Only a simulated device's memory can be reached from the host like this."""
    return np.ctypeslib.as_array((ctypes.c_float * like.numel()).from_address(address)).reshape(like.shape)


@np.errstate(all="ignore")
def normalize(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


class Kernel(nn.Module):
    def __init__(self, launch):
        super().__init__()

        class Function(torch.autograd.Function):
            forward = staticmethod(lambda _, x: launch(x))
            backward = staticmethod(lambda _, gradient: gradient)

        self.function = Function

    def forward(self, x):
        return self.function.apply(x)


def like_triton(x):
    result = torch.empty_like(x)
    memory_at(result.data_ptr(), x)[:] = normalize(memory_at(x.data_ptr(), x))  # FAULT
    return result


def in_place(x):
    result = x * 2
    memory_at(result.data_ptr(), x)[:] = normalize(memory_at(result.data_ptr(), x))  # FAULT
    return result


def like_an_extension(x):
    """C++ takes addresses without Python."""
    result = torch.zeros_like(x)  # FAULT
    rows = memory_at(x.untyped_storage().data_ptr(), x)
    memory_at(result.untyped_storage().data_ptr(), x)[:] = normalize(rows)
    return result


def extension_in_place(x):
    result = x * 2
    rows = memory_at(result.untyped_storage().data_ptr(), x)
    rows[:] = normalize(rows)
    return result


def doubling(x):
    result = torch.empty_like(x)
    memory_at(result.data_ptr(), x)[:] = 2 * memory_at(x.data_ptr(), x)
    return result


@needs_simulator
@pytest.mark.sampled
@pytest.mark.parametrize("launch", [like_triton, in_place, like_an_extension])
def test_a_kernel_that_bypasses_the_dispatcher_is_named_itself(launch, tmp_path):
    def program():
        train(network(Kernel(doubling), Kernel(launch), Kernel(doubling)))

    found = facts(program, tmp_path, "op_type", "layer", "source_line", "step", "sample")
    assert found == ("unseen_kernel", "2", fault_line(launch), 4, 3)


@pytest.mark.slow
@needs_simulator
def test_a_kernel_that_leaves_no_sign_of_its_line_gets_none(tmp_path):
    found = facts(lambda: train(network(Kernel(extension_in_place))), tmp_path, "op_type", "source_line")
    assert found == ("unseen_kernel", None)


@needs_simulator
@pytest.mark.slow
def test_a_kernel_that_passes_a_nan_on_is_not_blamed(tmp_path):
    found = facts(lambda: train(network(Normalize(), Kernel(doubling))), tmp_path, "op_type", "source_line")
    assert found == ("div", fault_line(Normalize))


@needs_simulator
@pytest.mark.slow
def test_the_kernel_of_a_fused_optimizer_is_named(tmp_path):
    class SignDescent(torch.optim.Optimizer):
        @np.errstate(all="ignore")
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            gradient = memory_at(weight.grad.data_ptr(), weight)
            memory_at(weight.data_ptr(), weight)[:] -= gradient / abs(gradient)  # FAULT

    def program():
        model = nn.Linear(8, 1, bias=False).cuda()
        optimizer = SignDescent(model.parameters(), {})
        for x, _ in loader():
            optimizer.zero_grad()
            model(x[3].cuda()).sum().backward()
            optimizer.step()

    found = facts(program, tmp_path, "op_type", "phase", "source_line", "step")
    assert found == ("unseen_kernel", "update", fault_line(SignDescent), 4)


class Root(nn.Module):
    def forward(self, x):
        return x.square().sqrt()  # FAULT


@pytest.mark.sampled
@needs_two_devices
@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
@pytest.mark.parametrize(("layer", "phase"), [(Normalize, "forward"), (Root, "backward")])
def test_a_fault_in_a_thread_of_data_parallel_is_named(layer, phase, tmp_path):
    def program():
        train(nn.DataParallel(network(layer()), [0, 1]), loader(blank=8 * 4 + 6))

    found = facts(program, tmp_path, "phase", "layer", "source_line", "step", "sample")
    assert found == (phase, "1", fault_line(layer), 4, 6)


@pytest.mark.slow
def test_a_fault_in_a_pool_of_threads_is_named(tmp_path):
    def program():
        class Halves(nn.Sequential):
            def forward(self, x):
                return torch.cat(list(pool.map(super().forward, x.chunk(2))))

        pool = ThreadPoolExecutor(2)
        train(Halves(*network(Normalize())))

    assert facts(program, tmp_path, "op_type", "source_line", "sample") == ("div", fault_line(Normalize), 3)


def simulate_efficient_attention():
    """As the real kernel does, it pads logsumexp with +Inf to a multiple of 32 queries."""
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")

    def forward(query, key, value, *_, **__):
        output, sums = aten._scaled_dot_product_flash_attention_for_cpu(query.cpu(), key.cpu(), value.cpu())
        sums = functional.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf)
        return output.cuda(), sums.cuda(), torch.tensor(0), torch.tensor(0)

    def backward(gradient, query, key, value, _, output, sums, *__, **___):
        given = gradient, query, key, value, output, sums[..., : query.shape[2]].contiguous()
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(tensor.cpu() for tensor in given), 0, False
        )
        return *(gradient.cuda() for gradient in gradients), None

    library.impl("_scaled_dot_product_efficient_attention", forward, "CUDA")
    library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CUDA")
    return library


@pytest.mark.slow
def test_the_padding_of_attention_is_not_blamed_for_an_overflow_in_its_gradient(tmp_path):
    libraries = []

    class Attention(nn.Linear):
        def forward(self, x):
            query, key, value = super().forward(x).view(8, 1, 20, 24).chunk(3, -1)
            return torch._scaled_dot_product_efficient_attention(query, key * 10, value * 100, None, True)[0]

    def program():
        libraries.append(IS_REAL or simulate_efficient_attention())
        model = Attention(8, 20 * 24).cuda().half()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step, (x, _) in enumerate(loader(None)):
            optimizer.zero_grad()
            (model(x.cuda().half()).float().sum() * (60_000 if step == 3 else 1e-3)).backward()
            optimizer.step()

    op_type, step, story = facts(program, tmp_path, "op_type", "step", "story")
    assert (op_type, step) == ("_scaled_dot_product_efficient_attention_backward", 3), story


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_model_may_hold_every_narrow_type(tmp_path):
    names = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "complex32"]

    class Scales(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = nn.ParameterList(
                nn.Parameter(torch.ones(8).to(getattr(torch, name)), False) for name in names
            )
            for name in names:
                self.register_buffer(name, torch.ones(8).to(getattr(torch, name)))

        def forward(self, x):
            for scale in (*self.frozen, *self.buffers()):
                x = x * scale.to(torch.complex64).real
            return x

    def program():
        train(network(Scales(), Normalize()))

    assert facts(program, tmp_path, "op_type", "step") == ("div", 4)
    saved = in_child(lambda: {name: value.dtype for name, value in torch.load(tmp_path / "last_good.pt").items()})
    assert [saved[f"1.{name}"] for name in names] == [getattr(torch, name) for name in names]


def test_an_optimizer_that_steps_in_a_thread_of_autograd_counts_its_steps(tmp_path):
    def program():
        model = network(Normalize())
        optimizers = {weight: torch.optim.SGD([weight], lr=0.1) for weight in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        for x, y in loader():
            functional.mse_loss(model(x.cuda()), y.cuda()).backward()

    assert facts(program, tmp_path, "op_type", "step", "sample") == ("div", 4, 3)
