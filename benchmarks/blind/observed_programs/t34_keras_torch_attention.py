"""Fit a masked attention model with Keras on the PyTorch backend, with early stopping and NaN input padding."""

import hashlib
import os

import numpy as np

os.environ["KERAS_BACKEND"] = "torch"
import keras

keras.utils.set_random_seed(34)
rng = np.random.default_rng(34)
x = rng.normal(size=(96, 6, 4)).astype("float32")
y = x[:, :2, 0].sum(1)
x[np.arange(6)[None] >= rng.integers(2, 7, (96, 1))] = np.nan

inputs = keras.Input((6, 4))
clean = keras.layers.Lambda(lambda t: keras.ops.where(keras.ops.isnan(t), 0.0, t), output_shape=(6, 4))(inputs)
h = keras.layers.Dense(8)(keras.layers.Masking()(clean))
h = keras.layers.MultiHeadAttention(2, 4, dropout=0.1)(h, h)
model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(h)))
model.compile(keras.optimizers.Adam(0.01, clipnorm=1.0), "mse", metrics=["mae"])
stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
history = model.fit(x, y, batch_size=16, epochs=4, validation_split=0.25, callbacks=[stop], verbose=0)
print({name: np.round(values, 4).tolist() for name, values in history.history.items()})
state = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", float(keras.random.uniform(())))
