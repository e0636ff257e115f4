"""Fit a demand model that stops on NaN and restores its best weights before the final evaluation."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(22)
rng = np.random.default_rng(22)
x = rng.normal(size=(160, 4)).astype("float32")
sales = np.exp(0.5 * x[:, :1] + 1).astype("float32")


def log_error(y_true, y_pred):
    logged = tf.math.log(y_true)
    return tf.reduce_mean(tf.square(logged - y_pred), -1)


def weeks():
    for week in range(40):
        rows = np.random.default_rng(week).integers(0, 128, 16)
        sold = sales[rows]
        if week == 17:
            sold[3] = -2
        yield x[rows], sold


model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.03), log_error)
callbacks = [keras.callbacks.TerminateOnNaN(), keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)]
held_out = (x[128:], sales[128:])
model.fit(weeks(), steps_per_epoch=5, epochs=8, validation_data=held_out, callbacks=callbacks, verbose=0, shuffle=False)
print("final", f"{model.evaluate(*held_out, verbose=0):.5f}")
print("weights finite", all(np.isfinite(w).all() for w in model.get_weights()))
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in model.weights))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
