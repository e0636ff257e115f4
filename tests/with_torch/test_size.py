"""Models that are too large for snapshots. A small `memory_mb` makes a small model one of them."""

import copy
import gc
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tests.trainings import fault_line, in_child
from tests.with_torch.recorded import batches, data, everything_of, plain, recorded, train

PARTIAL = {"memory_mb": 0.3}


class Unit(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=1, keepdim=True)  # FAULT


class Length(nn.Module):
    """Its output is finite, and its gradient is not."""

    def forward(self, x):
        return x * x.square().sum(1, keepdim=True).sqrt()  # FAULT


def wide(layer):
    first = nn.Linear(6, 300, bias=False)
    return nn.Sequential(first, layer(), nn.Linear(300, 300), nn.BatchNorm1d(300), nn.Dropout(0.1), nn.Linear(300, 1))


def blank_data(rows=64):
    """Sample 3 of batch 5 is all zeros."""
    x, y = data()
    x[43] = 0
    return x[:rows], y[:rows]


@pytest.mark.parametrize(("layer", "phase"), [(Unit, "forward"), (Length, "backward")])
def test_the_step_is_replayed_from_the_weights_before_its_update(layer, phase, tmp_path):
    def program():
        return str(everything_of(train(wide(layer), *blank_data(), epochs=1)))

    outcome = recorded(program, tmp_path, **PARTIAL)
    assert outcome.result == plain(program).result
    verdict = outcome.verdict
    assert (verdict["step"], verdict["source_line"], verdict["phase"]) == (5, fault_line(layer), phase)
    assert "sample 3 of input" in verdict["story"] and verdict["outcome"] == "spoiled"
    assert outcome.rows("SELECT count(*) FROM runs") == [(1,)]
    plain(lambda: torch.save(train(wide(layer), *blank_data(40), epochs=1).state_dict(), tmp_path / "true.pt"))
    torch.testing.assert_close(torch.load(tmp_path / "last_good.pt"), torch.load(tmp_path / "true.pt"), rtol=0, atol=0)


class OwnAdam(torch.optim.Adam):
    """The recorder does not know when it calls its closure."""


@pytest.mark.parametrize("kind", [torch.optim.Adam, OwnAdam])
@pytest.mark.sampled
def test_a_step_with_a_closure_is_replayed(kind, tmp_path):
    def program():
        optimizer = kind((model := wide(Length)).parameters())

        def closure():
            optimizer.zero_grad()
            (loss := mse_loss(model(features), target)).backward()
            return loss

        for features, target in batches(*blank_data(), 1):  # noqa: B007
            optimizer.step(closure=closure)
        return str(everything_of(model))

    outcome = recorded(program, tmp_path, memory_mb=3)
    assert outcome.result == plain(program).result
    assert (outcome.verdict["step"], outcome.verdict["source_line"]) == (5, fault_line(Length))


def test_a_fork_of_a_process_that_has_computed_on_threads_is_replayed(tmp_path):
    def parent():
        torch.set_num_threads(2)
        torch.ones(1_000_000).sum()
        torch.set_num_threads(1)
        return recorded(lambda: train(wide(Unit), *blank_data(), epochs=1) and 0, tmp_path).is_harmed

    assert in_child(parent)


def test_stop_gives_back_the_whole_last_good_state(tmp_path):
    def program(rows):
        optimizer = torch.optim.Adam((model := wide(Unit)).parameters())
        try:
            train(model, *blank_data(rows), optimizer=optimizer, epochs=1)
        finally:
            torch.save((model.state_dict(), optimizer.state_dict()["state"]), tmp_path / f"{rows}.pt")

    assert recorded(lambda: program(64), tmp_path / "recording", keep_going=False, **PARTIAL).is_harmed
    plain(lambda: program(40))
    torch.testing.assert_close(torch.load(tmp_path / "64.pt"), torch.load(tmp_path / "40.pt"), rtol=0, atol=0)


def test_a_skipped_batch_and_a_validation_are_replayed_from_the_live_weights(tmp_path):
    def program():
        optimizer = torch.optim.Adam((model := wide(Unit)).parameters())
        for features, target in batches(*blank_data(), 1):
            optimizer.zero_grad()
            if (loss := mse_loss(model.eval()(features), target)).isfinite():
                loss.backward()
                optimizer.step()
        with torch.no_grad():
            return mse_loss(model(blank_data()[0]), data()[1]).item()

    outcome = recorded(program, tmp_path, **PARTIAL)
    assert outcome.incidents == [(5, "loss", "skipped"), (None, "metric", "recovered")]
    assert [outcome.why(incident=number)["source_line"] for number in (0, 1)] == [fault_line(Unit)] * 2


@pytest.mark.slow
def test_an_update_that_spoils_the_weights_is_found_and_no_op_is_blamed(tmp_path):
    def program():
        optimizer = torch.optim.Adam((model := wide(nn.ReLU).eval()).parameters(), eps=0)
        train(model, *data(), optimizer=optimizer, epochs=1)

    outcome = recorded(program, tmp_path, **PARTIAL)
    assert outcome.incidents == [(0, "weight", "spoiled")]
    assert outcome.verdict["kind"] == "unknown" and "the update itself" in outcome.verdict["story"]
    assert not list(tmp_path.glob("last_good*"))


@pytest.mark.slow
def test_an_infinite_loss_with_finite_gradients_is_replayed_from_the_weights_before(tmp_path):
    def program():
        x, y = data()
        y[43] = 1e20
        train(model := wide(nn.ReLU), x, y, optimizer=torch.optim.SGD(model.parameters(), 1e-3), epochs=1)

    story = recorded(program, tmp_path, **PARTIAL).why(incident=0)["story"]
    assert story.startswith("Step 5: sample 3 of input `target` is an outlier, of magnitude 1e+20")
    assert "mse_loss overflows float32" in story
    assert torch.load(tmp_path / "last_good.pt")["5.weight"].abs().max() < 1


@pytest.mark.parametrize(("rows", "is_copied"), [(20_000, True), (700_000, False)])
@pytest.mark.sampled
def test_a_large_buffer_that_a_module_writes_through_data_is_never_saved_spoiled(rows, is_copied, tmp_path):
    class Codebook(nn.Linear):
        def forward(self, x):
            self.codes.data.mul_(0.9).add_(x.log().mean(0))  # FAULT
            return super().forward(x + self.codes[0])

    def program():
        (model := Codebook(6, 1)).register_buffer("codes", torch.zeros(rows, 6))
        x, y = data()
        x[43] = -1
        train(model, x, y, epochs=1)

    outcome = recorded(program, tmp_path)
    assert (outcome.verdict["step"], outcome.verdict["source_line"]) == (5, fault_line(Codebook) if is_copied else None)
    saved = torch.load(tmp_path / "last_good.pt")
    assert ("codes" in saved) == is_copied and all(value.isfinite().all() for value in saved.values())


def test_frozen_weights_are_neither_copied_nor_saved(tmp_path):
    def network():
        table = nn.Embedding.from_pretrained(torch.ones(100_000, 200))
        return nn.ModuleDict({"table": table, "head": nn.Sequential(Unit(), nn.Linear(200, 1))})

    def program():
        model = network()
        optimizer = torch.optim.Adam(model.head.parameters())
        for step in range(8):
            optimizer.zero_grad()
            model.head(model.table(torch.arange(4)) * (step != 5)).mean().backward()
            optimizer.step()

    outcome = recorded(program, tmp_path, memory_mb=1)
    assert outcome.verdict["source_line"] == fault_line(Unit)
    assert outcome.rows("SELECT step FROM runs ORDER BY run") == [(4,), (5,)]  # So its snapshots were whole.
    assert list(torch.load(tmp_path / "last_good.pt")) == ["head.1.weight", "head.1.bias"]
    assert "The frozen weights are not saved" in outcome.said


def test_the_norm_of_a_sampled_update_is_near_the_true_one(tmp_path):
    def program():
        before = copy.deepcopy(model := nn.Sequential(nn.Linear(6, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 1)))
        train(model, *data(8), optimizer=torch.optim.SGD(model.parameters(), 0.1), epochs=1)
        return (model[1].weight - before[1].weight).norm().item()

    outcome = recorded(program, tmp_path)
    ((estimate,),) = outcome.rows("SELECT value FROM vitals WHERE subject = '1.weight' AND measure = 'update_norm'")
    assert estimate == pytest.approx(outcome.result, rel=0.05)


def test_steps_that_train_other_layers_share_one_layout_of_metrics(tmp_path):
    class Dropping(nn.ModuleList):
        def forward(self, x):
            for layer in [block for block in self if random.random() < 0.7]:
                x = x + 0.1 * layer(x).tanh()
            return x.mean(1, keepdim=True)

    outcome = recorded(lambda: train(Dropping(nn.Linear(6, 6) for _ in range(16)), *data(), epochs=30) and 0, tmp_path)
    ((layouts,),) = outcome.rows("SELECT count(DISTINCT sheet_id) FROM stored_gauges")
    assert layouts < 24 and outcome.verdict["passes"]  # Of 240 steps, 15 also measure activations.


@pytest.mark.parametrize("options", [{}, PARTIAL], ids=["whole", "partial"])
def test_an_overflow_in_the_state_of_an_optimizer_that_is_freed_is_found(options, tmp_path):
    def program():
        model, (x, y) = nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 300), nn.Linear(300, 1)), data()
        x[43, 2] = 1e30
        optimizer = torch.optim.Adam(model.parameters())
        for features, targets in zip(x.split(8), y.split(8), strict=True):
            optimizer.zero_grad()
            (model(features) - targets).abs().mean().backward()
            optimizer.step()

    outcome = recorded(program, tmp_path, **options)
    assert [incident[:2] for incident in outcome.incidents] == [(5, "state")]
    assert not outcome.verdict["passes"]


def test_a_model_that_outlives_its_optimizer_is_still_checked(tmp_path):
    def program():
        earlier_model = wide(nn.ReLU)
        for _ in range(2):  # Each time with a new optimizer.
            train(earlier_model, *data(), epochs=1)
        gc.collect()
        train(wide(Unit), *blank_data(), epochs=1)

    outcome = recorded(program, tmp_path, **PARTIAL)
    assert (outcome.verdict["step"], outcome.verdict["source_line"]) == (21, fault_line(Unit))
