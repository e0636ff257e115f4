"""Fit a heteroscedastic regressor whose raw variance is negative on validation data in the first epochs."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(13)
rng = np.random.default_rng(13)


def gaussian_nll(y, output):
    mean, variance = output[:, :1], output[:, 1:]
    log_variance = tf.math.log(variance)
    return 0.5 * (log_variance + tf.square(y - mean) / variance)


x = rng.uniform(0, 1, (128, 1)).astype("float32")
y = (x * rng.normal(size=(128, 1)) * 2).astype("float32")
x_val = np.linspace(0.5, 4, 16, dtype="float32")[:, None]
y_val = (x_val * rng.normal(size=(16, 1))).astype("float32")
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
model.set_weights([np.array([[0.0, -0.6]]), np.array([0.0, 1.5])])
model.compile(keras.optimizers.Adam(0.01), gaussian_nll)
history = model.fit(x, y, batch_size=32, epochs=12, validation_data=(x_val, y_val), verbose=0).history
print("epochs", len(history["loss"]))
print(f"final loss {history['loss'][-1]:.4f} val_loss {history['val_loss'][-1]:.4f}")
state = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", float(keras.random.uniform(())))
