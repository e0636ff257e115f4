"""Fit a mixture of experts that masks routes with minus infinity, and resume after an interrupt."""

import hashlib
import signal

import keras
import numpy as np
import tensorflow as tf


def digest(variables):
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


class Experts(keras.layers.Layer):
    def build(self, shape):
        self.gate = self.add_weight(shape=(shape[-1], 4))
        self.experts = self.add_weight(shape=(4, shape[-1], 2))
        self.load = self.add_weight(shape=(4,), initializer="zeros", trainable=False)
        self.lowest = self.add_weight(shape=(), initializer=keras.initializers.Constant(np.inf), trainable=False)
        self.seeds = keras.random.SeedGenerator(7)

    def call(self, x):
        logits = x @ self.gate + keras.random.normal((4,), stddev=0.1, seed=self.seeds)
        threshold = tf.math.top_k(logits, 2).values[:, -1:]
        routes = tf.nn.softmax(tf.where(logits >= threshold, logits, -np.inf))
        self.load.assign_add(tf.reduce_sum(routes, 0))
        self.lowest.assign(tf.minimum(self.lowest, tf.reduce_min(logits)))
        self.add_loss(0.01 * tf.reduce_sum(tf.reduce_mean(routes, 0) ** 2))
        return tf.einsum("be,bi,eio->bo", routes, x, self.experts)


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            signal.raise_signal(signal.SIGINT)


keras.utils.set_random_seed(42)
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.random.randn(96, 5).astype("float32")
y = np.abs(x[:, :2])
layer = Experts()
model = keras.Sequential([keras.Input((5,)), layer])
model.compile(keras.optimizers.RMSprop(0.02), "mse")
try:
    model.fit(x, y, batch_size=16, epochs=5, verbose=0, callbacks=[Interrupt()])
except KeyboardInterrupt:
    print("interrupted after", int(model.optimizer.iterations.numpy()), "updates")
history = model.fit(x, y, batch_size=16, epochs=5, initial_epoch=2, verbose=0)
print("loss", np.round(history.history["loss"], 4).tolist(), "load", layer.load.numpy().tolist())
print(digest(model.weights), np.random.rand())
