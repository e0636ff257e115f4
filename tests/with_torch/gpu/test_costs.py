"""What the recorder costs on a device in host syncs and in memory, and what it does when the device fails."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, mse_loss

import dumpdb
from tests.support import sweep
from tests.trainings import Outcome, fault_line
from tests.with_torch.gpu.device import needs_simulator, simulator
from tests.with_torch.gpu.measured import measured_job
from tests.with_torch.recorded import batches, data, plain, recorded

WHOLE, PARTIAL = {}, {"memory_mb": 3}
KINDS = ["plain", "scaler", "accumulation", "kept gradients", "rate on the device", "two optimizers"]
CASES = [(kind, snapshots) for kind in KINDS for snapshots in ("whole", "partial")]


def options_for(snapshots):
    return {"whole": WHOLE, "partial": PARTIAL}[snapshots]


@pytest.mark.parametrize(("kind", "snapshots"), sweep(CASES, lambda kind, _: kind in ("accumulation", "scaler")))
def test_a_healthy_step_costs_one_sync_and_little_memory(kind, snapshots, tmp_path):
    alone = plain(lambda: measured_job(kind)).result
    watched = recorded(lambda: measured_job(kind), tmp_path, **options_for(snapshots))
    assert (watched.error, watched.said, watched.result.weights) == (None, "", alone.weights)
    # The first steps register the variables. Later, a step that ends with a snapshot checks the whole state too.
    added = sorted(own - plain for own, plain in zip(watched.result.syncs[3:], alone.syncs[3:], strict=True))
    assert added[len(added) // 2] == 1 and added[-1] <= 2
    assert watched.result.peak_bytes <= 1.1 * alone.peak_bytes


@pytest.mark.sampled
@pytest.mark.parametrize("snapshots", ["whole", "partial"])
def test_a_failure_is_replayed_in_little_more_device_memory(snapshots, tmp_path):
    def program(recording):
        with recording:
            measured_job("plain", bad_step=6)
        return torch.cuda.max_memory_allocated()

    alone = plain(lambda: program(contextlib.nullcontext()))
    watched = plain(lambda: program(dumpdb.record(tmp_path, **options_for(snapshots))))
    verdict = Outcome(None, "", None, tmp_path).verdict
    assert (verdict["op_type"], verdict["step"]) == ("div", 6)
    assert watched.result <= 1.25 * alone.result
    assert all(value.is_cpu and value.isfinite().all() for value in torch.load(tmp_path / "last_good.pt").values())


def test_the_vitals_of_a_partial_snapshot_arrive_late_and_whole(tmp_path):
    query = "SELECT step, subject, measure, value FROM vitals ORDER BY ALL"
    whole, partial = (
        recorded(lambda: measured_job("plain"), tmp_path / name, **options_for(name)).rows(query)
        for name in ("whole", "partial")
    )
    assert whole == partial and all(value > 0 for _, _, measure, value in whole if measure == "update_norm")


@needs_simulator
def test_a_device_side_assert_is_replayed_on_the_host(tmp_path):
    class Unit(nn.Linear):
        def forward(self, x):
            return super().forward(x / x.norm(dim=1, keepdim=True) + torch.zeros(6, device="cuda"))  # FAULT

    def program():
        model, (x, y) = Unit(6, 1).cuda(), data()
        x[43], optimizer = 0, torch.optim.Adam(model.parameters())
        for step, (features, target) in enumerate(batches(x, y)):
            guess, target = model(features.cuda()).sigmoid(), target.cuda().sigmoid()
            loss = (mse_loss if step == 5 else binary_cross_entropy)(guess, target)
            simulator.put("asserted", step == 5)  # As CUDA's kernel of that loss does, unnoticed at first.
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    outcome = recorded(program, tmp_path)
    assert "device-side assert" in outcome.error and "unwatched" not in outcome.said
    assert (outcome.verdict["source_line"], outcome.verdict["step"]) == (fault_line(Unit), 5)
    assert torch.load(tmp_path / "last_good.pt")["weight"].isfinite().all()
