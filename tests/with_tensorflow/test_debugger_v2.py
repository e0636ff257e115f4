"""Dumps small programs with Debugger V2 and asks `why`. The line at fault says so, and fails in step 2."""

import numpy as np
import pytest
import tensorflow as tf

import dumpdb
from tests import support

BAD_STEP = 2
MASK = np.triu(np.full((3, 3), -np.inf, np.float32), 1)


def batches(bad=0.0, count=4):
    return [tf.constant([[1.0, 2.0, bad if step == BAD_STEP else 3.0]] * 3) for step in range(count)]


def weights():
    return tf.Variable(np.full((3, 3), 0.5, np.float32))


def descend(tape, loss, variables):
    for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
        variable.assign_sub(0.001 * gradient)


def train(loss_of, data):
    w = weights()

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(x, w))
        descend(tape, loss, [w])
        return loss

    for x in data:
        step(x)


def attend(x, w):
    return tf.nn.softmax(x @ w + MASK) @ x


def mask():
    train(attend, batches())


def eager_mask():
    w = weights()
    for x in batches():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(attend(x, w))
        descend(tape, loss, [w])


def mask_in_nested_function():
    train(tf.function(attend), batches())


def mask_in_taped_call():
    w, model = weights(), tf.function(attend)
    for x in batches():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, w))
        descend(tape, loss, [w])


def skipped_update():
    w = weights()

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sqrt(x * w))
        gradient = tape.gradient(loss, w)
        if tf.reduce_all(tf.math.is_finite(gradient)):
            w.assign_sub(0.001 * gradient)
        return loss

    for x in batches():
        step(x)


def mask_and_fault():
    def loss_of(x, w):
        attended = attend(x, w)
        return attended * tf.math.log(x)  # at fault

    train(loss_of, batches())


def gradient_only():
    train(lambda x, w: tf.sqrt(x * w), batches())


def eager_layers():
    layers = [weights() for _ in range(3)]
    for x in batches():
        with tf.GradientTape() as tape:
            hidden = x
            for w in layers:
                hidden = tf.tanh(hidden @ w)
            loss = tf.reduce_mean(hidden * tf.math.log(x))  # at fault
        descend(tape, loss, layers)


def bad_argument_of_nested_function():
    inner = tf.function(lambda x, w: x * w + 1)

    def loss_of(x, w):
        logs = tf.math.log(x)  # at fault
        return inner(logs, w)

    train(loss_of, batches())


def traced_alone_then_nested():
    @tf.function
    def inner(x):
        return tf.math.log(x)  # at fault

    inner.get_concrete_function(batches()[0])
    train(lambda x, w: inner(x) * w, batches())


def tape_around_call():
    w = weights()

    @tf.function
    def model(x):
        return w * tf.math.log(x)  # at fault

    for x in batches():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x))
        descend(tape, loss, [w])


def gradient_through_loop():
    def loss_of(x, w):
        total = tf.zeros_like(x)
        for _ in tf.range(3):
            total += w * tf.math.log(x)  # at fault
        return total

    train(loss_of, batches())


def update_in_branch():
    w = weights()

    @tf.function
    def step(x):
        logs = tf.math.log(x)  # at fault
        scaled = 2 * x
        if tf.reduce_sum(x) > 0:
            w.assign_sub(logs + scaled)

    for x in batches():
        step(x)


def train_and_evaluate():
    w = weights()

    @tf.function
    def learn(x):
        w.assign_add(tf.math.log(x))  # at fault

    evaluate = tf.function(lambda x: tf.reduce_mean(x @ w))
    for x in batches():
        learn(x)
        evaluate(x)


def without_a_file():
    names = {"tf": tf}
    exec(compile("def loss_of(x, w):\n    return w * tf.math.log(x)\n", "<cell>", "exec"), names)
    train(tf.autograph.experimental.do_not_convert(names["loss_of"]), batches())


def long_training():
    train(lambda x, w: w * tf.math.log(x), batches(count=12))


def long_eager_training():
    w = weights()
    for x in batches(count=12):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(w * tf.math.log(x))
        descend(tape, loss, [w])


@pytest.fixture
def dumped(tmp_path):
    def dump(program, mode="FULL_HEALTH", buffer=-1):
        root = tmp_path / program.__name__
        tf.debugging.experimental.enable_dump_debug_info(str(root), mode, circular_buffer_size=buffer)
        try:
            program()
        finally:
            tf.debugging.experimental.disable_dump_debug_info()
        return support.ingest(root)

    return dump


@pytest.mark.parametrize("program", [mask, eager_mask, mask_in_nested_function, mask_in_taped_call, skipped_update])
def test_harmless_infinities_are_set_aside(dumped, program):
    why = dumped(program).why()
    assert (list(why), why.gaps) == ([], [])
    assert why.set_aside


@pytest.mark.parametrize(
    "program",
    [
        mask_and_fault,
        eager_layers,
        bad_argument_of_nested_function,
        traced_alone_then_nested,
        tape_around_call,
        gradient_through_loop,
        update_in_branch,
    ],
)
def test_why_names_the_line_at_fault(dumped, program):
    db = dumped(program)
    verdict = db.why()[0]
    assert (verdict.run, verdict.op_type, verdict.source_file) == (BAD_STEP, "Log", __file__)
    assert verdict.source_text.endswith("# at fault")
    assert support.rows(db, "SELECT count(*) FROM runs") == [(4,)]
    assert support.rows(db, "FROM problems") == []


def test_what_a_taped_call_keeps_for_its_gradient_is_no_origin(dumped):
    assert [origin.node_name for origin in dumped(tape_around_call).why()] == ["Log"]


@pytest.mark.parametrize("mode", ["CURT_HEALTH", "FULL_HEALTH", "FULL_TENSOR"])
def test_fault_in_a_gradient_alone(dumped, mode):
    verdict = dumped(gradient_only, mode).why()[0]
    assert (verdict.run, verdict.op_type, verdict.harm_kind) == (BAD_STEP, "SqrtGrad", "variable")


def test_each_of_two_alternating_functions_is_a_run(dumped):
    verdict = dumped(train_and_evaluate).why()[0]
    assert (verdict.run, verdict.op_type) == (2 * BAD_STEP, "Log")


def test_code_without_a_file_keeps_its_line_number(dumped):
    verdict = dumped(without_a_file).why()[0]
    assert (verdict.source_file.endswith("<cell>"), verdict.source_line, verdict.source_text) == (True, 2, None)


@pytest.mark.parametrize(("program", "buffer"), [(long_training, 50), (long_training, 5), (long_eager_training, 50)])
def test_small_buffer_is_named(dumped, program, buffer):
    db = dumped(program, buffer=buffer)
    with pytest.warns(dumpdb.DumpdbWarning, match="incomplete"):
        why = db.why()
    assert "circular_buffer_size" in why[0].caveat
