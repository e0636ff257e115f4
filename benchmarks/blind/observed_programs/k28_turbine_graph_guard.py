"""Train a turbine model in a graph that counts its batches and omits non-finite updates."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(28)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
opt = keras.optimizers.SGD(0.05, momentum=0.9)
opt.build(model.trainable_variables)
generator = tf.random.Generator.from_seed(28)
seen = tf.Variable(0)
audit, traces = [], []


def record(total):
    audit.append(float(total))
    return np.float32(np.random.uniform(0.95, 1.05))


@tf.function
def train_step(wind, power):
    traces.append(wind.shape)
    seen.assign_add(1)
    gain = tf.numpy_function(record, [tf.reduce_sum(wind)], tf.float32)
    wind = tf.ensure_shape(wind * gain, wind.shape) + 0.01 * generator.normal(wind.shape)
    with tf.GradientTape() as tape:
        target = tf.sqrt(power)
        loss = tf.reduce_mean(tf.square(model(wind) - target))
    grads = tape.gradient(loss, model.trainable_variables)
    if tf.math.is_finite(tf.linalg.global_norm(grads)):
        opt.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    return loss


wind = np.random.uniform(size=(120, 3)).astype("float32")
power = wind[:, :1] ** 3
power[43] = -0.02  # An idle turbine draws power.
for batch in tf.data.Dataset.from_tensor_slices((wind, power)).batch(10):
    print(f"{float(train_step(*batch)):.5f}")
print("traces", len(traces), "batches", int(seen), len(audit), "updates", int(opt.iterations))
print(generator.normal([]).numpy())
weights = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", np.random.random())
