"""`dumpdb replay` and `dumpdb.restore` with Keras and TensorFlow."""

import re

import keras
import pytest
import tensorflow as tf

import dumpdb
from tests.replays import Project
from tests.with_tensorflow.recorded import data, network, plain, recorded

HEAD = """
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
X = np.random.uniform(1, 2, (92, 6)).astype("float32")
X[90] = 0
Y = X[:, :1] * 2
def unit(x):
    return x / tf.norm(x, axis=-1, keepdims=True)
layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
"""
FIX = "tf.norm(x, axis=-1, keepdims=True)", "(tf.norm(x, axis=-1, keepdims=True) + 1e-6)"
FIT = """
model = keras.Sequential([keras.layers.Lambda(unit), *layers])
model.compile(keras.optimizers.Adam(), "mse")
saving = keras.callbacks.ModelCheckpoint("model.weights.h5", save_weights_only=True, save_freq=1)
model.fit(X, Y, 8, epochs=2, shuffle=False, callbacks=[saving], verbose=0)
"""
STEP = """
model, optimizer = keras.Sequential(layers), keras.optimizers.Adam()
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(unit(x) + tf.random.normal(tf.shape(x)), training=True) - y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss
"""
OVER_DATASET = (
    "for x, y in tf.data.Dataset.from_tensor_slices((X, Y)).batch(8):\n    print('loss', float(step(x, y)))\n"
)
OVER_SLICES = "for i in range(0, 92, 8):\n    print('loss', float(step(X[i : i + 8], Y[i : i + 8])))\n"
LOOPS = {
    "eager": STEP + OVER_DATASET,
    "eager slices": STEP + OVER_SLICES,
    "function": STEP + "step = tf.function(step)\n" + OVER_DATASET,
    "function slices": STEP + "step = tf.function(step)\n" + OVER_SLICES,
}
FITS = {
    "loss scaling": ("Adam()", "LossScaleOptimizer(keras.optimizers.Adam())"),
    "accumulation": ("Adam()", "Adam(gradient_accumulation_steps=4)"),
    "steps per execution": ('"mse"', '"mse", steps_per_execution=4'),
    "xla": ('"mse"', '"mse", jit_compile=True'),
    "shuffled": ("shuffle=False", "shuffle=True"),
}


@pytest.mark.slow
def test_a_fix_of_fit_is_proved_and_its_checkpoint_stays_as_it_is(tmp_path):
    project = Project(tmp_path, HEAD + FIT)
    project.record()
    checkpoint = (tmp_path / "model.weights.h5").read_bytes()
    assert "Sample 2 is row 90" in project.replay(1)
    project.edit(*FIX)
    assert "Step 11 is clean." in project.replay(0)
    assert (tmp_path / "model.weights.h5").read_bytes() == checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("kind", FITS)
def test_the_replay_of_fit_fails_until_the_op_is_fixed(kind, tmp_path):
    before, after = Project(tmp_path, HEAD + FIT.replace(*FITS[kind])).check_fix(*FIX)
    assert "RealDiv of 0 by 0" in before and "not loaded" not in after


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_the_replayed_step_is_the_step_that_a_fixed_job_takes(loop, tmp_path):
    project = Project(tmp_path, HEAD + LOOPS[loop])
    _, after = project.check_fix(*FIX)
    losses = re.findall(r"(?m)^loss (\S+)", project.record())
    assert float(re.search(r"Loss: (\S+)", after)[1]) == pytest.approx(float(losses[11]), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [FIT, LOOPS["function"]], ids=["arrays", "tf.data"])
@pytest.mark.parametrize("fix", ["X[90] = 1", "X = X[X.any(1)]"])
def test_a_fix_in_the_dataset_is_read_through_todays_dataset(loop, fix, tmp_path):
    _, after = Project(tmp_path, HEAD + loop).check_fix("X[90] = 0\n", f"X[90] = 0\n{fix}\n")
    assert "the rows of the dataset" in after


def test_a_fix_in_a_shuffled_pipeline_is_proved_on_a_step_with_a_nested_function(tmp_path):
    pipeline = """
model = keras.Sequential([keras.layers.Lambda(tf.function(lambda x: x - 0.5)), *layers])
model.compile("adam", "mse")
rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(92).map(lambda x, y: (unit(x), y)).batch(8)
model.fit(rows, epochs=2, shuffle=False, verbose=0)
"""
    project = Project(tmp_path, HEAD + pipeline)
    project.record()
    project.edit(*FIX)
    assert "read through today's dataset" in project.replay(0)


def compiled():
    model = network(keras.layers.Lambda(lambda x: x / tf.norm(x, axis=1, keepdims=True)))
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.9)), "mse")
    return model


def batches():
    x, y = data()
    x[43] = 0
    return [(x[start : start + 8], y[start : start + 8]) for start in range(0, 64, 8)]


def fit(model, some):
    model.fit(tf.data.Dataset.from_tensor_slices(tuple(map(list, zip(*some, strict=True)))), shuffle=False, verbose=0)
    return [variable.numpy().tolist() for variable in (*model.weights, *model.optimizer.variables)]


def test_a_resumed_fit_equals_one_that_skipped_the_batch(tmp_path):
    def resumed():
        keras.utils.set_random_seed(5)
        compiled()  # As in a notebook, the layers of the next model get other numbers.
        model = compiled()
        point = dumpdb.restore(tmp_path, model)
        return fit(model, list(point.remaining_batches(batches()))), (point.step, point.epoch, point.batch)

    assert f"dumpdb.restore({str(tmp_path)!r}, model)." in recorded(lambda: fit(compiled(), batches()), tmp_path).said
    outcome = plain(resumed)
    assert outcome.error is None and "DumpdbWarning" not in outcome.said
    assert outcome.result == (plain(lambda: fit(compiled(), batches()[:5] + batches()[6:])).result, (5, 0, 5))
