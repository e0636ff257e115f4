"""On every kind of loop the recorder changes nothing while all is well, and names the cause when it is not."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support import each_loop
from tests.trainings import fault_line
from tests.with_torch.loops import LOOPS, autocast_with_scaler
from tests.with_torch.recorded import data, everything_of, network, plain, recorded

LOSSES = """
    SELECT sum(mean), any_value(value) FROM data d JOIN runs USING (dump, run) JOIN vitals USING (dump, step)
    SEMI JOIN edges e ON e.graph_id = runs.graph_id AND e.src_node = d.node_name AND e.dst_node SIMILAR TO 'loss(\\.1)?'
    WHERE measure = 'loss' GROUP BY step
"""


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return torch.sqrt(x * self.scale.square())  # FAULT


def train(loop, spoil=None):
    (x, y), model = data(), network(root=Root())
    if spoil is not None:
        x[43] = spoil
    loop(model, x, y)
    return everything_of(model)


@each_loop(LOOPS, slice(2, None, 6))
def test_a_healthy_job_is_the_same_bit_for_bit_though_steps_are_run_again(loop, tmp_path):
    alone, watched = plain(partial(train, loop)), recorded(partial(train, loop), tmp_path, steps="0,9")
    assert (alone.error, watched.error) == (None, None)
    assert watched.said.count("\n") == alone.said.count("\n")  # PyTorch's own lines hold the time.
    assert watched.result == alone.result
    assert watched.verdict["passes"]
    counts = watched.rows("SELECT measure, count(*), count(DISTINCT step) FROM vitals GROUP BY 1")
    per_step = {"loss": 1, "norm": 7, "gradient_norm": 7, "update_norm": 7}
    assert {(measure, 16 * count, 16) for measure, count in per_step.items()} <= set(counts)
    again, first = zip(*watched.rows(LOSSES), strict=True)
    assert len(first) == 2
    assert again == pytest.approx(first, rel=1e-5)


@each_loop(LOOPS, slice(0, None, 6))
def test_a_bad_loss_is_traced_to_its_op_and_sample(loop, tmp_path):
    outcome = recorded(partial(train, loop, -1.0), tmp_path)
    assert (outcome.error, outcome.is_harmed) == (None, True)
    assert str(outcome.result) == str(plain(partial(train, loop, -1.0)).result)
    verdict = outcome.verdict
    assert (verdict["kind"], verdict["op_type"], verdict["step"]) == ("op", "sqrt", 5)
    assert (verdict["source_line"], verdict["phase"], verdict["layer"]) == (fault_line(Root), "forward", "root")
    assert "for sample" in outcome.said
    saved = torch.load(tmp_path / "last_good.pt")
    assert saved.get("model", saved)["root.scale"].isfinite().all()


@each_loop([loop for loop in LOOPS if loop is not autocast_with_scaler], slice(1, None, 6))
def test_a_bad_gradient_under_a_finite_loss_is_traced_to_its_forward_op(loop, tmp_path):
    outcome = recorded(partial(train, loop, 0.0), tmp_path)
    assert (outcome.error, outcome.is_harmed) == (None, True)
    verdict = outcome.verdict
    assert (verdict["kind"], verdict["phase"], verdict["step"]) == ("op", "backward", 5)
    assert (verdict["source_line"], verdict["variable"]) == (fault_line(Root), "root.scale")
    assert "is all zeros; the gradient of sqrt at 0" in outcome.said
