"""Train in tf.function with a noise generator and a call counter, and skip non-finite gradients in the graph."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(10)
rng = np.random.default_rng(10)
x = rng.normal(size=(192, 4)).astype("float32")
y = np.exp(x[:, :1] * 0.4)
y[77] = 0.0
model = keras.Sequential(
    [keras.Input((4,)), keras.layers.Dense(12, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
)
opt = keras.optimizers.Adam(0.01)
opt.build(model.trainable_variables)
noise = tf.random.Generator.from_seed(100)
calls = tf.Variable(0)
traces = []


@tf.function
def train_step(xb, yb):
    traces.append(xb.shape)
    calls.assign_add(1)
    with tf.GradientTape() as tape:
        prediction = model(xb + 0.05 * noise.normal(tf.shape(xb)), training=True)
        target = tf.math.log(yb)
        loss = tf.reduce_mean(tf.square(prediction - target))
    grads = tape.gradient(loss, model.trainable_variables)
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in grads])
    if finite:
        opt.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    return loss, finite


data = tf.data.Dataset.from_tensor_slices((x, y)).batch(16).repeat(2)
for step, (xb, yb) in enumerate(data):
    loss, applied = train_step(xb, yb)
    if not applied:
        print("skipped", step)
print("loss", float(loss), "calls", int(calls), "updates", int(opt.iterations.numpy()), "traces", len(traces))
print("noise", float(noise.normal(())))
state = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", float(keras.random.uniform(())))
