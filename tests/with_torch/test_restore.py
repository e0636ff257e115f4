"""`dumpdb.restore`: a job that is restored and resumed equals one that skipped the bad batch."""

import re
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import dumpdb
from tests.with_torch.recorded import data, network, plain, recorded


class Job:
    """A shuffled training with dropout, batch norm and a scheduler. One row is all zeros."""

    def __init__(self, width=8, own_generator=False):
        x, y = data()
        x[43] = 0
        generator = torch.Generator().manual_seed(1) if own_generator else None
        self.loader = DataLoader(TensorDataset(x, y), 8, shuffle=True, generator=generator)
        self.model = network(wide=nn.Sequential(nn.Linear(6, width), nn.Linear(width, 6)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        parts = [lr_scheduler.LinearLR(self.optimizer, total_iters=4), lr_scheduler.ExponentialLR(self.optimizer, 0.9)]
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, parts, [4])

    def train(self, batches, is_guarded=False, skips=False):
        for x, y in batches:
            if skips and not x.any(1).all():
                continue
            norm = x.norm(dim=1, keepdim=True)
            (self.model(x / (norm.clamp_min(1e-6) if is_guarded else norm)) - y).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()

    def state(self):
        moments = [state["exp_avg"] for state in self.optimizer.state.values()]
        tensors = [*self.model.state_dict().values(), *moments, torch.get_rng_state()]
        return [tensor.tolist() for tensor in tensors], self.scheduler.get_last_lr()


@pytest.mark.parametrize(
    ("options", "job_options"),
    [({}, {}), ({"memory_mb": 1}, {"width": 9000}), pytest.param({}, {"own_generator": True}, marks=pytest.mark.slow)],
)
def test_a_resumed_job_equals_one_that_skipped_the_batch(options, job_options, tmp_path):
    def failing():
        job = Job(**job_options)
        job.train(job.loader, is_guarded=True)
        job.train(job.loader)

    def skipping():
        job = Job(**job_options)
        job.train(job.loader, is_guarded=True)
        job.train(job.loader, skips=True)
        job.train(job.loader, skips=True)
        return job.state()

    def resumed():
        torch.manual_seed(5)
        job = Job(**job_options)
        point = dumpdb.restore(tmp_path, job.model, job.optimizer, job.scheduler)
        job.train(point.remaining_batches(job.loader))
        job.train(job.loader, skips=True)
        return job.state(), (point.epoch, point.step - point.batch, point.failing_step - point.step)

    assert "The last good state loads with dumpdb.restore(" in recorded(failing, tmp_path, **options).said
    outcome = plain(resumed)
    assert (outcome.error, outcome.said) == (None, "")
    assert outcome.result == (plain(skipping).result, (1, 8, 0))


def test_a_notebook_goes_on_with_the_same_objects(tmp_path):
    def notebook():
        job = Job()
        scaler = torch.amp.GradScaler("cpu")
        with dumpdb.record(tmp_path) as recording:
            job.train(job.loader)
        spoiled = job.model.head.weight.isnan().any().item()
        point = dumpdb.restore(recording, job.model, job.optimizer, job.scheduler, scaler)
        count = job.scheduler.last_epoch
        job.train(job.loader, is_guarded=True)
        return spoiled, count == point.step, job.model.head.weight.isfinite().all().item()

    assert plain(notebook).result == (True, True, True)


class Holder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.backbone = model

    def forward(self, x):
        return self.backbone(x)


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["hidden"]))


def same(model):
    return model


@pytest.mark.parametrize(
    ("trained", "restored"),
    [
        (Holder, same),
        pytest.param(same, Holder, marks=pytest.mark.slow),
        pytest.param(same, torch.compile, marks=pytest.mark.slow),
        pytest.param(with_lora, with_lora, marks=pytest.mark.slow),
    ],
)
def test_the_printed_line_works_for_wrapped_models(trained, restored, tmp_path):
    def made(wrap):
        model = wrap(network())
        return model, torch.optim.Adam(weight for weight in model.parameters() if weight.requires_grad)

    def failing():
        model, optimizer = made(trained)
        for step, x in enumerate(data()[0].split(8)[:6]):
            before = [weight.tolist() for weight in model.parameters()]
            (model(x) / (step != 5)).mean().backward()
            optimizer.step()
        return before

    outcome = recorded(failing, tmp_path)
    line = re.search(r"loads with (dumpdb.restore\(.*\))\.", outcome.said)[1]

    def resumed():
        torch.manual_seed(5)
        model, optimizer = made(restored)
        warnings.simplefilter("error")
        point = eval(line, {"dumpdb": dumpdb, "model": model, "optimizer": optimizer})
        steps = {float(state["step"]) for state in optimizer.state.values()}
        return [weight.tolist() for weight in model.parameters()], point.step, steps

    assert plain(resumed).result == (outcome.result, 5, {5})


@pytest.mark.slow
def test_objects_that_do_not_fit_are_refused(tmp_path):
    recorded(lambda: (job := Job()).train(job.loader), tmp_path)
    assert "fits these objects" in plain(lambda: dumpdb.restore(tmp_path, nn.Linear(3, 5))).error
    assert "A str cannot be restored" in plain(lambda: dumpdb.restore(tmp_path, Job().model, "x")).error
    assert "has not saved step 99" in plain(lambda: dumpdb.restore(tmp_path, Job().model, step=99)).error


@pytest.mark.slow
def test_a_lowered_learning_rate_stays_and_what_is_left_out_is_named(tmp_path):
    def made(rate):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), rate)
        return model, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer)

    def failing():
        model, optimizer, _ = made(0.1)
        for step, x in enumerate(data()[0].split(8)):
            (model(x) / (step != 5)).mean().backward()
            optimizer.step()

    def resumed():
        model, optimizer, scheduler = made(1e-4)
        with pytest.warns(dumpdb.DumpdbWarning, match="state of the SGD was not loaded"):
            dumpdb.restore(tmp_path, model)
        dumpdb.restore(tmp_path, model, optimizer, scheduler)
        return optimizer.param_groups[0]["lr"]

    recorded(failing, tmp_path)
    assert plain(resumed).result == 1e-4


def test_copies_of_numpy_batches_are_bounded_and_a_dataset_needs_no_length(tmp_path):
    class Rows:
        def __len__(self):
            raise NotImplementedError

        def __getitem__(self, index):
            return np.ones((200_000, 6), "float32")

    def program():
        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        tracemalloc.start()
        for batch in DataLoader(Rows(), sampler=range(60), collate_fn=np.stack):
            model(torch.from_numpy(batch[0, :4].copy())).mean().backward()
            optimizer.step()
        return tracemalloc.get_traced_memory()[1]

    outcome = recorded(program, tmp_path)
    assert outcome.said == "" and outcome.result < 100_000_000
