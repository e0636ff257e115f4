"""Run a learning-rate range test, then clear the session and train a new model at the chosen rate."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(25)
rng = np.random.default_rng(25)
x = rng.normal(size=(480, 6)).astype("float32")
y = x[:, :1] - 2 * x[:, 1:2]


def build(rate):
    keras.backend.clear_session()
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(12, "leaky_relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


class RangeTest(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.curve = []

    def on_train_batch_end(self, batch, logs=None):
        rate = float(self.model.optimizer.learning_rate)
        self.curve.append((logs["loss"], rate))
        self.model.optimizer.learning_rate = rate * 1.6


finder = RangeTest()
build(1e-3).fit(x, y, batch_size=16, verbose=0, shuffle=False, callbacks=[finder])
chosen = min(point for point in finder.curve if np.isfinite(point[0]))[1] / 10
print("chosen rate", f"{chosen:.5f}")
model = build(chosen)
history = model.fit(x, y, batch_size=16, epochs=3, verbose=0, shuffle=False)
print([round(value, 5) for value in history.history["loss"]])
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in model.weights))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
