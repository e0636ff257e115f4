"""The measures of `health` are those that NumPy gives, from a recording and from dumps alike."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import dumpdb
from tests.trainings import in_child
from tests.with_tensorflow.recorded import data, recorded

DEAD, FLAT = 5, 3


def ailing():
    """Some units of each hidden layer are beyond help. The sigmoid at the end is sure, and no hidden layer."""
    hidden = [layers.Dense(8, "relu", name="rectified"), layers.Dense(8, "tanh", name="bounded")]
    model = keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(2, name="head"), layers.Activation("sigmoid")])
    hidden[0].bias.assign([-50.0] * DEAD + [5.0] * (8 - DEAD))
    hidden[1].kernel.assign(hidden[1].kernel / 50)
    hidden[1].bias.assign([30.0] * FLAT + [0.0] * (8 - FLAT))
    model.layers[2].bias.assign([0.0, 20.0])
    return model


def fit(**how):
    model = ailing()
    model.compile(keras.optimizers.SGD(1e-3), "mse", **how)
    model.fit(*data(192), batch_size=16, shuffle=False, verbose=0)


@pytest.mark.parametrize("how", [{}, {"jit_compile": True}, {"run_eagerly": True}], ids=str)
def test_a_survey_counts_units(how, tmp_path):
    outcome = recorded(lambda: fit(**how), tmp_path)
    counted = "SELECT subject, measure, list(DISTINCT value), list(step ORDER BY step) FROM vitals"
    assert outcome.rows(f"{counted} WHERE measure LIKE '%units' GROUP BY ALL ORDER BY 1") == [
        ("bounded", "saturated_units", [FLAT], [0, 1, 2, 3, 4, 6, 9]),
        ("rectified", "dead_units", [DEAD], [0, 1, 2, 3, 4, 6, 9]),
    ]
    assert outcome.rows("SELECT rule, step, subject, value FROM health()") == [("dead_units", 0, "rectified", DEAD / 8)]


def dumped(directory, program):
    keras.utils.set_random_seed(0)
    tf.debugging.experimental.enable_dump_debug_info(str(directory), "FULL_TENSOR", circular_buffer_size=-1)
    program()
    tf.debugging.experimental.disable_dump_debug_info()


def trends(directory, measures):
    db = dumpdb.ingest(directory)
    found = {(measure, row.subject, row.step): row.value for measure in measures for row in db.trend(measure)}
    return found, [(row.rule, row.step, row.value) for row in db.health()]


def test_a_dump_gives_the_measures_and_findings_of_the_recording(tmp_path):
    in_child(dumped, tmp_path / "dump", fit)
    recorded(fit, tmp_path / "recording")
    measures = ("loss", "norm", "gradient_norm", "update_norm", "dead_units", "saturated_share")
    (of_dump, found), (kept, expected) = (in_child(trends, tmp_path / name, measures) for name in ("dump", "recording"))
    assert {key: of_dump[key] for key in kept} == pytest.approx(kept, rel=1e-3)
    assert found == [*expected, ("cannot_tell", None, None)]  # For the rules that need a recording.


@pytest.mark.slow
def test_a_dump_is_freed_of_its_loss_scale(tmp_path):
    def scaled():
        keras.mixed_precision.set_global_policy("mixed_float16")
        model = keras.Sequential([keras.Input((6,)), layers.Dense(8, "relu", kernel_regularizer="l2"), layers.Dense(1)])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=2.0**18), "mse")
        model.fit(*data(256), batch_size=16, shuffle=False, verbose=0)

    in_child(dumped, tmp_path / "dump", scaled)
    recorded(scaled, tmp_path / "recording")
    measures = ("loss", "loss_scale", "skipped", "gradient_norm")
    (of_dump, _), (kept, _) = (in_child(trends, tmp_path / name, measures) for name in ("dump", "recording"))
    kept = {
        (measure, "update" if subject == "adam" else subject, step): v for (measure, subject, step), v in kept.items()
    }
    finite = {key: value for key, value in kept.items() if np.isfinite(value)}
    assert kept["skipped", "update", 0] == 1
    assert {key: of_dump[key] for key in finite} == pytest.approx(finite, rel=2e-2)


def test_a_frozen_layer_is_not_left_out_and_a_forgotten_one_is(tmp_path):
    def train():
        model = keras.Sequential(
            [keras.Input((6,)), *(layers.Dense(4, name=name) for name in ("frozen", "lost", "head"))]
        )
        model.layers[0].trainable = False
        x, y = data()
        for _ in range(12):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - y))
            for weight, gradient in zip(head := model.layers[2].weights, tape.gradient(loss, head), strict=True):
                weight.assign_sub(0.01 * gradient)

    outcome = recorded(train, tmp_path)
    assert outcome.rows("SELECT DISTINCT layer FROM vitals WHERE measure = 'left_out'") == [("lost",)]
    assert outcome.rows("SELECT rule, severity FROM health()") == [("left_out_variable", "note")]


@pytest.mark.parametrize("source", ["generator", "stateful_op", "counter"])
@pytest.mark.slow
def test_a_survey_sees_past_what_a_function_moves_on(source, tmp_path):
    def train():
        model, generator, counter = ailing(), tf.random.Generator.from_seed(1), tf.Variable(0)
        batches, optimizer = tf.constant(data(160)[0].reshape(10, 16, 6)), keras.optimizers.SGD(1e-3)
        sources = {
            "generator": lambda: generator.uniform((16, 6)),
            "stateful_op": lambda: tf.random.uniform((16, 6)),
            "counter": lambda: batches[counter],
        }

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(sources[source]()))
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            counter.assign_add(1)

        for _ in range(10):
            step()

    found = recorded(train, tmp_path).rows("SELECT step, value FROM vitals WHERE measure = 'dead_units' AND step > 0")
    assert sorted(found) == [(step, DEAD) for step in (1, 2, 3, 4, 6, 9)]


GROWS = """
import sys
import tensorflow as tf

weight = tf.Variable(2.0)
for _ in range(40):
    with tf.GradientTape() as tape:
        loss = tf.square(weight)
    weight.assign_sub(1.1 * tape.gradient(loss, weight))
sys.stdin.read()
print("The end.", file=sys.stderr)
"""


def test_a_warning_is_printed_once_while_the_job_runs(tmp_path):
    (tmp_path / "train.py").write_text(GROWS)
    (tmp_path / "mine.sql").write_text("SELECT dump, step, 'Mine.' AS message FROM vitals WHERE step > 30")
    command = ["timeout", "200", sys.executable, "-m", "dumpdb", "run", "--rule", "mine.sql", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        during = ""
        for line in job.stderr:
            during += line
            if "Mine." in line:
                break
        job.stdin.close()
        after = job.stderr.read()
    assert job.returncode == 0
    assert during.count("The loss grew from 4 at step 0") == 1 and "The end." not in during
    assert "The loss grew" not in after
    assert "Health has 3 warnings" in after and "divergence: as above." in after
