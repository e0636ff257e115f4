"""Small training programs whose fault, or health, is known by construction.

A cause is the op that makes the first harmful NaN or infinity. An infinity that is there by design is never one.
Each program builds a graph and returns what to fetch and what to feed at each step.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.debug import WatchOptions


@dataclass(frozen=True)
class Cause:
    run: int
    node_name: str  # A regular expression, since TensorFlow numbers the nodes of feeds and inlined functions.
    made: str  # "NaN", "+Inf" or "-Inf"
    occurrence: int | None = 0  # None for an op that dumps nothing.


@dataclass(frozen=True)
class Program:
    build: Callable
    cause: Cause | None
    watch: WatchOptions | None = None
    optimized: bool = False
    control_flow_v2: bool = False


PROGRAMS = {}
HEALTHY = None
FINE = [1.0, 2.0]
WITH_ZERO = [0.0, 2.0]
WITH_NEGATIVE = [-1.0, 2.0]
CAUSAL = np.array([[0, -np.inf], [0, 0]], np.float32)
# A summary cannot be made of a resource handle, which would otherwise fail the run.
SUMMARY = WatchOptions(["DebugNumericSummary"], tolerate_debug_op_creation_failures=True)
MUTED = WatchOptions(["DebugNumericSummary(mute_if_healthy=true)"], tolerate_debug_op_creation_failures=True)


def program(cause, **options):
    def register(build):
        PROGRAMS[build.__name__] = Program(build, cause, **options)
        return build

    return register


def weighted_input(resource=True):
    """A feed, and its product with weights that stay close to 1."""
    x = tf.placeholder(tf.float32, [2], name="x")
    return x, tf.multiply(x, tf.Variable([1.0, 1.0], name="w", use_resource=resource), name="hidden")


def train(terms, x, batches, optimizer=None):
    loss = tf.reduce_sum(terms, name="loss")
    step = (optimizer or tf.train.GradientDescentOptimizer(1e-4)).minimize(loss, name="train")
    return [loss, step], [{x: batch} for batch in batches]


def failing_at_step_2(batch):
    return [FINE, FINE, batch, FINE]


def masked(hidden, mask=CAUSAL):
    return tf.add(tf.stack([hidden, hidden], name="scores"), mask, name="masked")


def attend(hidden, mask=CAUSAL):
    return tf.nn.softmax(masked(hidden, mask), name="attention") * FINE


def loop(body, start, steps=4, name="loop", **options):
    return tf.while_loop(lambda i, _: i < steps, lambda i, h: (i + 1, body(i, h)), [0, start], name=name, **options)[1]


def as_float(counter):
    return tf.cast(counter, tf.float32)


# Faults in the forward pass


@program(Cause(2, "log", "-Inf"))
def log_of_zero():
    x, hidden = weighted_input()
    return train(tf.log(hidden, name="log") * [0.0, -1.0], x, failing_at_step_2(WITH_ZERO))


@program(Cause(2, "root", "NaN"))
def sqrt_of_negative_with_reference_variable():
    x, hidden = weighted_input(resource=False)
    return train(tf.sqrt(hidden, name="root"), x, failing_at_step_2(WITH_NEGATIVE))


@program(Cause(2, "share", "NaN"))
def zero_over_zero():
    x, hidden = weighted_input()
    return train(tf.realdiv(hidden, tf.reduce_sum(hidden), name="share") * FINE, x, failing_at_step_2([0, 0]))


@program(Cause(2, "exp", "+Inf"))
def exp_overflow():
    x, hidden = weighted_input()
    powers = tf.exp(hidden, name="exp")
    return train(powers / tf.reduce_sum(powers), x, [FINE, [1, 40], [1, 412], FINE])


@program(Cause(2, "half", "+Inf"))
def float16_cast_overflow():
    x, hidden = weighted_input()
    half = tf.cast(hidden, tf.float16, name="half")
    return train(tf.cast(half, tf.float32), x, failing_at_step_2([1, 70000]))


@program(Cause(2, "log", "NaN"))
def bfloat16_log_of_negative():
    x, hidden = weighted_input()
    logs = tf.log(tf.cast(hidden, tf.bfloat16), name="log")
    return train(tf.cast(logs, tf.float32), x, failing_at_step_2(WITH_NEGATIVE))


@program(Cause(2, r"_arg_x_0_\d+", "NaN"))
def nan_feed():
    x, hidden = weighted_input()
    return train(tf.square(hidden), x, failing_at_step_2([np.nan, 1]))


@program(Cause(2, r"_arg_x_0_\d+", "+Inf"))
def infinite_feed():
    x, hidden = weighted_input()
    return train(tf.nn.softmax(hidden) * FINE, x, failing_at_step_2([np.inf, 1]))


@program(Cause(4, "square", "+Inf"))
def divergence():
    """The weights grow by a factor of 200,000 a step, so their square passes 3.4e38 at the fifth."""
    x, hidden = weighted_input()
    return train(tf.square(hidden, name="square"), x, [[1, 1]] * 6, tf.train.GradientDescentOptimizer(1e5))


@program(Cause(2, "log", "NaN"))
def fault_on_second_device():
    with tf.device("/cpu:0"):
        x, hidden = weighted_input()
    with tf.device("/cpu:1"):
        logs = tf.log(hidden, name="log")
    with tf.device("/cpu:0"):
        return train(tf.square(logs), x, failing_at_step_2(WITH_NEGATIVE))


# Faults that leave the loss finite at first


@program(Cause(2, "gradients/root_grad/SqrtGrad", "+Inf"))
def gradient_of_sqrt_at_zero():
    x, hidden = weighted_input()
    return train(tf.sqrt(hidden, name="root"), x, [FINE, FINE, WITH_ZERO])


@program(Cause(2, "gradients/norm_grad/SqrtGrad", "+Inf"))
def gradient_of_norm_with_reference_variable():
    x, hidden = weighted_input(resource=False)
    return train(tf.sqrt(tf.reduce_sum(tf.square(hidden)), name="norm"), x, failing_at_step_2([0, 0]))


@program(Cause(2, "gradients/log_grad/Reciprocal", "+Inf"))
def where_trap():
    """`where` discards the -Inf of the logarithm, but the gradient multiplies 1/0 by 0."""
    x, hidden = weighted_input()
    return train(tf.where(hidden > 0, tf.log(hidden, name="log"), hidden), x, failing_at_step_2(WITH_ZERO))


@program(Cause(0, "train/update_w/ResourceApplyAdam", "NaN", occurrence=None))
def adam_without_epsilon():
    """A gradient of 0 makes the update 0/0 inside the optimizer's op, whose inputs are all finite."""
    x, hidden = weighted_input()
    return train(hidden, x, [WITH_ZERO, FINE, FINE], tf.train.AdamOptimizer(epsilon=0))


@program(Cause(1, "train/update_w/ApplyGradientDescent", "-Inf"))
def update_overflows_reference_variable():
    """The update waits for the loss, which could otherwise read the variable after it is spoiled."""
    x, hidden = weighted_input(resource=False)
    loss = tf.reduce_sum(hidden, name="loss")
    with tf.control_dependencies([loss]):
        step = tf.train.GradientDescentOptimizer(1e20).minimize(loss, name="train")
    return [loss, step], [{x: batch} for batch in ([0, 0], [1, 1e20], FINE)]


@program(Cause(0, "scale(/.*)?|scaled/ReadVariableOp", "NaN"))
def variable_bad_from_the_start():
    x, hidden = weighted_input()
    return train(tf.multiply(hidden, tf.Variable([np.nan, 1.0], name="scale"), name="scaled"), x, [FINE] * 2)


@program(Cause(1, "gradients/root_grad/SqrtGrad", "+Inf"))
def embedding_row_spoiled_and_read_later():
    ids = tf.placeholder(tf.int32, [1], name="ids")
    table = tf.Variable([FINE, WITH_ZERO, FINE], name="table")
    return train(tf.sqrt(tf.nn.embedding_lookup(table, ids), name="root"), ids, [[0], [1], [2], [1]])


# Bad values that do no harm


@program(HEALTHY)
def no_bad_values():
    x, hidden = weighted_input()
    return train(tf.square(hidden), x, [FINE] * 2)


@program(HEALTHY)
def constant_mask():
    x, hidden = weighted_input()
    return train(attend(hidden), x, [FINE] * 2)


@program(HEALTHY)
def mask_made_by_log():
    x, hidden = weighted_input()
    return train(attend(hidden, tf.log([[1.0, 0.0], [1.0, 1.0]], name="mask")), x, [FINE] * 2)


@program(HEALTHY)
def fed_mask():
    x, hidden = weighted_input()
    mask = tf.placeholder(tf.float32, [2, 2], name="mask")
    fetches, feeds = train(attend(hidden, mask), x, [FINE] * 2)
    return fetches, [{**feed, mask: CAUSAL} for feed in feeds]


@program(HEALTHY)
def branch_discarded_by_where():
    x, hidden = weighted_input()
    return train(hidden * tf.where(x > 0, tf.log(x), x), x, [FINE, WITH_NEGATIVE, FINE])


@program(HEALTHY)
def masked_gradient():
    x, hidden = weighted_input()
    optimizer = tf.train.GradientDescentOptimizer(1e-4)
    loss = tf.reduce_sum(tf.sqrt(hidden), name="loss")
    [(gradient, w)] = optimizer.compute_gradients(loss)
    step = optimizer.apply_gradients([(tf.where(tf.is_finite(gradient), gradient, tf.zeros(2)), w)])
    return [loss, step], [{x: batch} for batch in (FINE, WITH_ZERO, FINE)]


@program(HEALTHY)
def loss_scaling_skips_an_update():
    x, hidden = weighted_input()
    loss = tf.reduce_sum(tf.cast(tf.square(tf.cast(hidden, tf.float16)), tf.float32), name="loss")
    [w] = tf.trainable_variables()
    gradient = tf.gradients(loss * 1024, w)[0] / 1024
    optimizer = tf.train.GradientDescentOptimizer(1e-4)
    step = tf.cond(tf.reduce_all(tf.is_finite(gradient)), lambda: optimizer.apply_gradients([(gradient, w)]), tf.no_op)
    return [loss, step], [{x: batch} for batch in (FINE, [1, 100], FINE)]


@program(HEALTHY, control_flow_v2=True)
def loss_scaling_in_control_flow_v2():
    return loss_scaling_skips_an_update()


@program(HEALTHY)
def clipped_to_infinite_bound():
    x, hidden = weighted_input()
    return train(tf.clip_by_value(hidden, 0.0, np.inf), x, [FINE] * 2)


# A mask and a fault together


@program(Cause(2, "root", "NaN"))
def fault_before_mask():
    x, hidden = weighted_input()
    return train(attend(tf.sqrt(hidden, name="root")), x, failing_at_step_2(WITH_NEGATIVE))


@program(Cause(0, "exp", "+Inf"))
def fault_before_log_mask_in_first_step():
    x, hidden = weighted_input()
    mask = tf.log([[1.0, 0.0], [1.0, 1.0]], name="mask")
    return train(attend(tf.exp(hidden, name="exp"), mask), x, [[1, 100], FINE])


@program(Cause(2, "exp", "+Inf"))
def exp_overflow_after_mask():
    x, hidden = weighted_input()
    powers = tf.exp(masked(hidden), name="exp")
    return train(powers / tf.reduce_sum(powers, 1, keepdims=True), x, failing_at_step_2([1, 100]))


@program(Cause(2, "attention", "NaN"))
def fully_masked_row():
    x, hidden = weighted_input()
    mask = tf.where(x > 0, tf.zeros(2), tf.constant([-np.inf] * 2, name="minus_infinity"), name="padding")
    return train(attend(hidden, mask), x, [WITH_ZERO, WITH_ZERO, [0, 0], FINE])


@program(Cause(0, "log", "-Inf"))
def entropy_of_masked_attention():
    """The softmax absorbs the mask, and leaves an exact 0 for the logarithm."""
    x, hidden = weighted_input()
    weights = attend(hidden)
    return train(weights * tf.log(weights, name="log"), x, [FINE] * 2)


@program(Cause(0, "mask", "NaN"))
def mask_multiplied_by_zero():
    x, hidden = weighted_input()
    mask = tf.multiply(as_float(x <= 0), -np.inf, name="mask")
    return train(attend(hidden, mask), x, [WITH_ZERO] * 2)


@program(Cause(0, "inverse", "+Inf"))
def fault_beside_log_of_fed_mask_in_first_step():
    x, hidden = weighted_input()
    keep = tf.placeholder(tf.float32, [2, 2], name="keep")
    terms = attend(tf.reciprocal(hidden, name="inverse"), tf.log(keep, name="mask"))
    fetches, [feed] = train(terms, x, [WITH_ZERO])
    return fetches, [{**feed, keep: [[1, 0], [1, 1]]}]


@program(Cause(2, "log", "-Inf"))
def log_of_zero_added_to_masked_scores():
    """The mask and the fault are both -Inf. Only the fault is in the column that the loss takes."""
    x, hidden = weighted_input()
    scores = masked(hidden) + tf.log(x, name="log")
    return train(scores[:, 0], x, failing_at_step_2(WITH_ZERO))


# Control flow


@program(Cause(1, "loop/root", "NaN", occurrence=3))
def parallel_loop():
    x, hidden = weighted_input()
    total = loop(lambda i, h: h + tf.sqrt(x - as_float(i), name="root"), tf.zeros(2), 6, parallel_iterations=10)
    return train(total * hidden, x, [[9, 9], [2.5, 9]])


@program(Cause(1, "outer/inner/inverse", "+Inf", occurrence=4))
def nested_loops():
    x, hidden = weighted_input()

    def inner(i, start):
        return loop(lambda j, h: h + tf.reciprocal(x - as_float(3 * i + j), name="inverse"), start, 3, "inner")

    return train(loop(inner, tf.zeros(2), 2, "outer") * hidden, x, [[9, 9], [4, 9]])


@program(Cause(1, "loop/cond/log", "-Inf", occurrence=1))
def cond_in_loop():
    """The branch runs in odd iterations only, so iteration 3 is its second occurrence."""
    x, hidden = weighted_input()

    def body(i, h):
        return tf.cond(tf.equal(i % 2, 1), lambda: h + tf.log(x - as_float(i), name="log"), lambda: h + 1)

    return train(loop(body, tf.zeros(2), 5) * hidden, x, [[9, 9], [3, 9]])


@program(Cause(1, "loop/exp", "+Inf", occurrence=3))
def gradient_through_loop():
    """Repeated exp takes 1 to 2.7, 15, 3.8e6 and infinity, and -9 to no more than 16."""
    x, hidden = weighted_input()
    return train(loop(lambda _, h: tf.exp(h, name="exp"), hidden), x, [[-9, -9], [1, -9]])


@program(Cause(1, "gradients/scan/while/root_grad/SqrtGrad", "+Inf", occurrence=1))
def gradient_only_fault_through_tensor_array():
    x, hidden = weighted_input()
    states = tf.scan(lambda state, item: state + tf.sqrt(item, name="root"), hidden, 0.0)
    return train(states, x, [FINE, WITH_ZERO])


@program(Cause(1, "log", "NaN"))
def fault_before_tensor_array():
    x, hidden = weighted_input()
    states = tf.scan(lambda state, item: tf.tanh(state + item), tf.log(hidden, name="log"), 0.0)
    return train(states, x, [FINE, [1, -1]])


@program(Cause(1, "(.*/)?root", "NaN", occurrence=3), control_flow_v2=True)
def loop_in_control_flow_v2():
    return parallel_loop()


@program(Cause(1, "loop/root", "NaN", occurrence=3))
def fault_and_mask_in_loop():
    x, hidden = weighted_input()

    def body(i, total):
        return total + tf.reduce_sum(attend(tf.sqrt(x - as_float(i), name="root")), 0)

    return train(loop(body, tf.zeros(2), 5) * hidden, x, [[9, 9], [2.5, 9]])


@program(Cause(1, "loop/log", "NaN", occurrence=3))
def loop_discards_its_first_bad_value():
    """Iterations 0 and 3 both take the logarithm of a negative number. `where` discards the first."""
    x, hidden = weighted_input()

    def body(i, total):
        logs = tf.log(x - tf.gather([20.0, 0.0, 0.0, 5.0], i), name="log")
        return total + tf.where_v2(i > 0, logs, 0.0)

    return train(loop(body, tf.zeros(2)) * hidden, x, [[9, 9], [4, 9]])


# Dumps that show less


@program(Cause(2, "root", "NaN"), watch=SUMMARY)
def numeric_summaries():
    return fault_before_mask()


@program(HEALTHY, watch=SUMMARY)
def numeric_summaries_of_healthy_run():
    return constant_mask()


@program(Cause(2, "exp", "+Inf"), watch=MUTED)
def muted_summaries():
    return exp_overflow_after_mask()


@program(HEALTHY, watch=MUTED)
def muted_summaries_of_healthy_run():
    return constant_mask()


@program(Cause(2, "root", "NaN"), watch=WatchOptions(node_name_regex_allowlist="(hidden|root|masked|loss)$"))
def few_nodes_watched():
    return fault_before_mask()


@program(Cause(2, "root", "NaN"))
def only_train_op_fetched():
    (_, step), feeds = sqrt_of_negative_with_reference_variable()
    return [step], feeds


@program(Cause(2, "exp", "+Inf"), optimized=True)
def graph_optimizers_on():
    return exp_overflow_after_mask()
