"""A loss spike on a device: it costs no host sync, and the losses of its samples wait for the end of the job."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from dumpdb.recording.replay import buffer
from tests.with_torch.gpu.device import usage
from tests.with_torch.recorded import plain, recorded


def train(bad_rows):
    """Returns the weights, and the host syncs of each step."""
    features = torch.randn(400, 4)
    targets = features.sum(1, keepdim=True) + 0.1 * torch.randn(400, 1) + 3
    targets[bad_rows] += 200
    model = nn.Sequential(nn.Linear(4, 4096), nn.Linear(4096, 1)).to("cuda")
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    syncs = []
    batches = iter(DataLoader(TensorDataset(features, targets), 8, collate_fn=lambda rows: default_collate(rows)))
    for _ in range(50):
        with usage() as used:
            x, y = next(batches)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x.to("cuda")), y.to("cuda")).backward()
            optimizer.step()
        syncs.append(used.syncs)
    return [weight.tolist() for weight in model.parameters()], syncs


@pytest.mark.parametrize(
    "options", [{"memory_mb": 0.5}, pytest.param({}, marks=pytest.mark.slow)], ids=["partial", "whole"]
)
def test_a_spike_costs_no_sync_and_is_replayed_at_the_end(options, tmp_path, monkeypatch):
    monkeypatch.setattr(buffer, "_LEAST_SECONDS", 1000)  # A snapshot has a sync of its own.
    alone = plain(partial(train, [243])).result
    job = recorded(partial(train, [243]), tmp_path, **options)
    weights, syncs = job.result
    added = [own - plain for own, plain in zip(syncs[28:], alone[1][28:], strict=True)]
    assert weights == alone[0] and set(added) == {1}
    assert job.rows("SELECT step, culprits[1].dataset_index FROM spikes()") == [(30, 243)]
