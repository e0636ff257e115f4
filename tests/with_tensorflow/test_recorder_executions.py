"""With `steps_per_execution` most batches run in a loop, and are recorded as if each had run by itself."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from dumpdb.recording.adapters.tensorflow.functions.step_loop import StepLoop
from tests.trainings import fault_line
from tests.with_tensorflow.loops import KERAS_READS_IN_ITS_STEP
from tests.with_tensorflow.recorded import data, network, plain, recorded

pytestmark = pytest.mark.skipif(KERAS_READS_IN_ITS_STEP, reason="An early Keras 3 runs each execution as one step.")
ROWS = 8 * 60 + 3  # The last batch has another shape.
BAD_STEP = 51  # In the middle of an execution, and far from a survey.
BAD_ROW = 8 * BAD_STEP + 3
VITALS = "SELECT step, epoch, batch, global_step, subject, measure, value FROM vitals ORDER BY ALL"


class Root(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(x)  # FAULT


def fit(per_execution=16, epochs=2, change=lambda x, y: None, validation=lambda x, y: None, **options):
    """Trains, and returns the logs, the variables, and how many batches ran in a loop."""
    looped = []
    take_steps = StepLoop.take_steps
    StepLoop.take_steps = lambda loop: looped.extend(steps := take_steps(loop)) or steps
    (x, y), (held_x, held_y) = data(ROWS), data(ROWS)
    change(x, y)
    validation(held_x, held_y)
    model = network(Root(name="root"))
    model.compile(**{"optimizer": "adam", "loss": "mse", **options}, steps_per_execution=per_execution)
    history = model.fit(x, y, 8, epochs, verbose=0, shuffle=False, validation_data=(held_x, held_y))
    return history.history, [variable.numpy().tobytes() for variable in model.variables], len(looped)


def make_negative(x, y):
    x[BAD_ROW] = -1


@pytest.mark.parametrize("options", [{}, pytest.param({"jit_compile": True}, marks=pytest.mark.slow)], ids=str)
def test_a_healthy_job_is_the_same_bit_for_bit_and_most_of_it_runs_in_a_loop(tmp_path, capfd, options):
    alone, watched = plain(partial(fit, **options)), recorded(partial(fit, **options), tmp_path)
    assert (watched.error, watched.said, watched.verdict["passes"]) == (None, "", True)
    assert watched.result[:2] == alone.result[:2]
    assert watched.result[2] > 0.75 * 4 * 61  # Of two epochs of training and validation.
    assert watched.rows("SELECT count(*), max(batch) FROM vitals WHERE measure = 'loss'") == [(2 * 61, 60)]
    assert "loop_optimizer" not in capfd.readouterr().err


@pytest.mark.slow
def test_the_vitals_are_those_of_single_steps(tmp_path):
    assert recorded(fit, tmp_path / "looped").rows(VITALS) == recorded(partial(fit, 1), tmp_path / "single").rows(
        VITALS
    )


@pytest.mark.slow
def test_a_nan_within_an_execution_is_traced_to_its_step_op_and_row(tmp_path):
    outcome = recorded(partial(fit, epochs=1, change=make_negative), tmp_path)
    facts = [outcome.verdict[name] for name in ("op_type", "source_line", "step", "batch", "sample", "dataset_index")]
    assert facts == ["Sqrt", fault_line(Root), BAD_STEP, BAD_STEP, 3, BAD_ROW]
    assert "last good state" in outcome.said


@pytest.mark.slow
def test_a_nan_within_a_validation_is_traced_to_its_batch(tmp_path):
    outcome = recorded(partial(fit, epochs=1, validation=make_negative), tmp_path)
    single = recorded(partial(fit, 1, epochs=1, validation=make_negative), tmp_path / "single")
    assert outcome.verdict["batch"] == BAD_STEP
    assert outcome.verdict["story"].splitlines()[0] == single.verdict["story"].splitlines()[0]


@pytest.mark.slow
def test_an_error_within_an_execution_names_its_op_and_keeps_the_steps_before(tmp_path):
    def label(x, y):
        y[:] = 0
        y[BAD_ROW] = 7

    def loss(labels, logits):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(labels[:, 0], tf.int32), tf.tile(logits, [1, 2]))

    outcome = recorded(partial(fit, change=label, validation=lambda x, y: y.fill(0), loss=loss), tmp_path)
    assert "InvalidArgumentError" in outcome.error
    assert "in loss" in outcome.error  # The stack of the op.
    assert "_watched" not in outcome.error
    assert "dumpdb/recording" not in outcome.error
    assert [outcome.verdict[name] for name in ("fault", "step", "sample")] == ["label_out_of_range", BAD_STEP, 3]


@pytest.mark.slow
def test_a_chosen_step_within_an_execution_is_traced(tmp_path):
    outcome = recorded(partial(fit, epochs=1), tmp_path, steps=str(BAD_STEP))
    assert outcome.rows("SELECT step FROM runs") == [(BAD_STEP,)]
    assert outcome.result[2] > 61


@pytest.mark.slow
def test_batches_of_many_shapes_give_the_same_weights(tmp_path):
    def program():
        lengths = np.random.default_rng(0).integers(1, 9, 80)
        x, y = data(8)
        batches = tf.data.Dataset.from_tensor_slices(lengths).map(lambda n: (tf.constant(x)[:n], tf.constant(y)[:n]))
        model = network()
        model.compile("adam", "mse", steps_per_execution=16)
        model.fit(batches, epochs=2, verbose=0, shuffle=False)
        return [variable.numpy().tobytes() for variable in model.variables]

    watched = recorded(program, tmp_path)
    assert watched.result == plain(program).result
    assert watched.rows("SELECT count(*) FROM vitals WHERE measure = 'loss'") == [(160,)]


@pytest.mark.slow
def test_a_loop_holds_few_large_batches_even_after_a_small_one(tmp_path):
    def program():
        lengths = []
        take_steps = StepLoop.take_steps
        StepLoop.take_steps = lambda loop: lengths.append(len(steps := take_steps(loop))) or steps
        rows = tf.data.Dataset.range(61).batch(1).map(lambda n: tf.where(n[0] < 43, 1, 1000))
        batches = rows.map(lambda count: (tf.ones((count, 1000)), tf.ones((count, 1))))  # The later ones have 4 MB.
        model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(1)])
        model.compile("adam", "mse", steps_per_execution=100)
        model.fit(batches, verbose=0, shuffle=False)
        return lengths

    assert recorded(program, tmp_path).result[-5:] == [4, 4, 4, 4, 2]
