"""Loss spikes and silent failures in Keras jobs."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.with_tensorflow.recorded import plain, recorded

BAD_ROWS = [965, 970]


def table(bad_rows=()):
    random = np.random.default_rng(0)
    x = random.normal(size=(1280, 4)).astype("float32")
    y = x.sum(1, keepdims=True) + random.normal(3, 0.1, (1280, 1)).astype("float32")
    y[list(bad_rows)] += 200
    return x, y


def fit(*hidden, bad_rows=(), loss="mse", optimizer=None, rows=1280, **options):
    x, y = table(bad_rows)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(16, name="first"), *hidden, layers.Dense(1, name="head")])
    model.compile(optimizer or keras.optimizers.Adam(0.02, clipnorm=5), loss)
    model.fit(x[:rows], y[:rows], batch_size=16, shuffle=False, verbose=0, **options)
    return [weight.tolist() for weight in model.get_weights()]


def tape():
    x, y = table(BAD_ROWS)
    model, optimizer = keras.Sequential([layers.Dense(1)]), keras.optimizers.SGD(0.05, clipnorm=5)
    for start in range(0, 1280, 16):
        with tf.GradientTape() as recorder:
            loss = tf.reduce_mean(tf.square(model(x[start : start + 16]) - y[start : start + 16]))
        optimizer.apply(recorder.gradient(loss, model.trainable_weights), model.trainable_weights)


def test_the_rows_are_named_and_the_job_is_unchanged(tmp_path):
    program = partial(fit, bad_rows=BAD_ROWS)
    job = recorded(program, tmp_path / "job")
    assert job.result == plain(program).result
    assert job.incidents == [(60, "spike", "finite")] and "rows 965, 970 of the dataset `x`" in job.said
    assert job.rows("SELECT shape, max > 190 FROM data ORDER BY 2") == [([16, 4], False), ([16, 1], True)]


@pytest.mark.slow
@pytest.mark.parametrize("memory_mb", [None, 1])
def test_a_model_without_whole_snapshots(memory_mb, tmp_path):
    program = lambda: fit(layers.Dense(2000), bad_rows=BAD_ROWS, optimizer=keras.optimizers.Adam(0.003))  # noqa: E731
    job = recorded(program, tmp_path / "job", memory_mb=memory_mb)
    assert job.result == plain(program).result and "rows 965, 970" in job.said


@pytest.mark.slow
def test_an_eager_loop_names_the_samples(tmp_path):
    assert "hold 100% of the excess loss: samples 5, 10." in recorded(tape, tmp_path / "job").said


class AlwaysDropping(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dropout = layers.Dropout(0.1, name="dropout")

    def call(self, x):
        return self.dropout(x, training=True)


def growing_attention():
    x, y = table()
    first, head, optimizer = layers.Dense(16), layers.Dense(1), keras.optimizers.SGD(1e-6)

    @tf.function
    def step(x, y, scale):
        with tf.GradientTape() as recorder:
            tokens = tf.reshape(first(x), [-1, 4, 4])
            mixed = tf.nn.softmax(tf.matmul(tokens, tokens, transpose_b=True) * scale) @ tokens
            loss = tf.reduce_mean(tf.square(head(tf.reshape(mixed, [-1, 16])) - y))
        weights = first.weights + head.weights
        optimizer.apply(recorder.gradient(loss, weights), weights)

    for number in range(30):
        step(x[:16], y[:16], tf.constant(1.4**number))


def half_adam():
    keras.config.set_floatx("float16")
    keras.config.set_dtype_policy("float16")
    fit(rows=480, optimizer=keras.optimizers.Adam(epsilon=1e-3), loss=lambda y, guess: tf.abs(y - guess) / 1000)


def settings():
    fit(
        layers.Dense(4, name="fixed", trainable=False),
        layers.Dropout(0.1, name="off"),
        AlwaysDropping(),
        validation_split=0.5,
    )


@pytest.mark.slow
def test_a_custom_loop_may_give_its_callbacks_no_model(tmp_path):
    def program():
        callbacks = keras.callbacks.CallbackList([keras.callbacks.Callback()])
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
        callbacks.on_train_batch_begin(0)
        callbacks.on_train_batch_end(0)
        tape()

    assert recorded(program, tmp_path / "job").incidents == [(60, "spike", "finite")]


CASES = {
    "settings": (settings, {"frozen_layers": "are frozen: `fixed`.", "training_mode": "training mode: `dropout`."}),
    "tiny loss": (
        partial(fit, rows=480, loss=lambda y, guess: tf.square(y - guess) * 1e-10),
        {"gradient_near_epsilon": "the epsilon of `adam` is 1e-07"},
    ),
    "attention": (growing_attention, {"attention_logits": "The largest attention logit"}),
    "float16 Adam": (half_adam, {"state_underflow": "of the second moment of `adam` has underflowed"}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "settings")) for name in CASES]
)
def test_silent_failures(name, tmp_path):
    program, expected = CASES[name]
    job = recorded(program, tmp_path / "job")
    messages = dict(job.rows("SELECT rule, message FROM health()"))
    assert job.error is None and {rule: said for rule, said in expected.items() if said in messages[rule]} == expected
