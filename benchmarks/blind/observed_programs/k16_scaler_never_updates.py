"""Fine-tune with a loss scaler and a norm penalty on a new adapter whose weights start at zero."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(16)
rng = np.random.default_rng(16)
x = rng.normal(size=(256, 6)).astype("float32")
y = x[:, :1] - x[:, 1:2]


def group_lasso(w):
    norms = tf.sqrt(tf.reduce_sum(tf.square(w), axis=0))
    return 1e-3 * tf.reduce_sum(norms)


base = keras.Sequential([keras.Input((6,)), keras.layers.Dense(12, "tanh"), keras.layers.Dense(1)])
base.compile(keras.optimizers.Adam(0.02), "mse")
print("pretraining", base.fit(x, y, batch_size=32, epochs=2, verbose=0).history["loss"])
base.trainable = False
inputs = keras.Input((6,))
adapter = keras.layers.Dense(6, use_bias=False, kernel_initializer="zeros", kernel_regularizer=group_lasso)
model = keras.Model(inputs, base(inputs + adapter(inputs)))
model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01)), "mse")
history = model.fit(x, y + x[:, 2:3], batch_size=16, epochs=5, verbose=0, callbacks=[keras.callbacks.TerminateOnNaN()])
print("fine-tuning", np.round(history.history["loss"], 4).tolist())
state = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", float(keras.random.uniform(())))
