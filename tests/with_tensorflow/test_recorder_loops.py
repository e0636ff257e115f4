"""On every kind of loop the recorder changes nothing while all is well, and names the cause when it is not."""

from functools import partial

import keras
from keras import ops

from tests.support import each_loop
from tests.trainings import fault_line
from tests.with_tensorflow.loops import KERAS_READS_IN_ITS_STEP, LOOPS, fit_mirrored
from tests.with_tensorflow.recorded import data, network, plain, recorded


class Root(keras.layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones", name="scale")

    def call(self, x):
        return ops.sqrt(x * ops.square(self.scale))  # FAULT


def train(loop, spoil=None):
    x, y = data()
    if spoil is not None:
        x[43] = spoil
    model, losses = loop(lambda: network(Root(name="root")), x, y)
    return losses, [variable.numpy().tobytes() for variable in model.variables]


@each_loop(LOOPS, slice(1, None, 4))
def test_a_healthy_job_is_the_same_bit_for_bit(loop, tmp_path):
    alone, watched = plain(partial(train, loop)), recorded(partial(train, loop), tmp_path)
    assert (alone.error, watched.error, watched.said) == (None, None, "")
    assert watched.result == alone.result
    assert watched.verdict["passes"]
    counts = watched.rows(
        "SELECT measure, count(*), count(DISTINCT step), bool_and(isfinite(value)) FROM vitals GROUP BY 1"
    )
    per_step = {"loss": 1, "norm": 7, "gradient_norm": 7, "update_norm": 7}
    if loop is fit_mirrored and KERAS_READS_IN_ITS_STEP:  # Its first step makes variables, and so runs in a branch.
        per_step = {"norm": 7, "update_norm": 7}
    assert {(measure, 16 * count, 16, True) for measure, count in per_step.items()} <= set(counts)


@each_loop(LOOPS, slice(0, None, 12))
def test_a_bad_loss_is_traced_to_its_op_and_sample(loop, tmp_path):
    outcome = recorded(partial(train, loop, -1.0), tmp_path)
    assert (outcome.error, outcome.is_harmed) == (None, True)
    verdict = outcome.verdict
    assert (verdict["kind"], verdict["op_type"], verdict["step"]) == ("op", "Sqrt", 5)
    assert (verdict["source_line"], verdict["phase"]) == (fault_line(Root), "forward")
    assert verdict["layer"].endswith("root")
    assert "sample 3" in outcome.said
    assert "last good state" in outcome.said


@each_loop([loop for loop in LOOPS if "precision" not in loop.__name__], slice(2, None, 12))
def test_a_bad_gradient_under_a_finite_loss_is_traced_to_its_forward_op(loop, tmp_path):
    outcome = recorded(partial(train, loop, 0.0), tmp_path)
    assert (outcome.error, outcome.is_harmed) == (None, True)
    verdict = outcome.verdict
    assert (verdict["kind"], verdict["phase"], verdict["step"]) == ("op", "backward", 5)
    assert verdict["source_line"] == fault_line(Root)
    assert "is all zeros" in outcome.said
