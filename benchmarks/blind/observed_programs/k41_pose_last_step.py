"""Fit a direction model with plain TensorFlow variables; the last batch holds a zero-padded row."""

import hashlib

import numpy as np
import tensorflow as tf


def digest(variables):
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


class Direction(tf.Module):
    def __init__(self):
        super().__init__()
        self.kernel = tf.Variable(tf.random.normal((6, 3)))
        self.steps = tf.Variable(0, trainable=False)

    @tf.function
    def train(self, x, target, real):
        with tf.GradientTape() as tape:
            error = x @ self.kernel - target
            distance = tf.sqrt(tf.reduce_sum(error * error, 1) * real)
            loss = tf.reduce_sum(distance) / tf.reduce_sum(real)
        self.kernel.assign_sub(0.3 * tape.gradient(loss, self.kernel))
        self.steps.assign_add(1)
        return loss


def pad(x, target):
    missing = 16 - tf.shape(x)[0]
    real = tf.pad(tf.ones(tf.shape(x)[:1]), [[0, missing]])
    return tf.pad(x, [[0, missing], [0, 0]]), tf.pad(target, [[0, missing], [0, 0]]), real


tf.random.set_seed(41)
rng = np.random.default_rng(41)
imu = rng.normal(size=(399, 6)).astype("float32")
model = Direction()
for batch in tf.data.Dataset.from_tensor_slices((imu, imu[:, :3] - imu[:, 3:])).batch(16).map(pad):
    loss = model.train(*batch)
    if int(model.steps) % 5 == 0:
        print(f"step {int(model.steps)} loss {float(loss):.4f}")
np.save("kernel.npy", model.kernel.numpy())
print(digest(model.variables), rng.random(), float(tf.random.uniform(())))
