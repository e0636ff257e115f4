"""Fit a siamese model under a loss scaler, with duplicate pairs in each batch of the second phase."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(26)
rng = np.random.default_rng(26)
left, right = rng.normal(size=(2, 160, 5)).astype("float32")
gap = np.abs(left[:, :1] - right[:, :1])


class Siamese(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = keras.layers.Dense(4)

    def call(self, pair):
        offset = self.embed(pair[0]) - self.embed(pair[1])
        return tf.sqrt(tf.reduce_sum(tf.square(offset), 1, keepdims=True))


model = Siamese()
model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01)), "mse")
history = model.fit((left, right), gap, batch_size=16, epochs=2, shuffle=False, verbose=0)
print("pretrain", [round(value, 4) for value in history.history["loss"]])
right[::8] = left[::8]
for epoch in range(4):
    order = np.roll(np.arange(160), int(rng.integers(160)))
    history = model.fit((left[order], right[order]), gap[order], batch_size=16, shuffle=False, verbose=0)
    print("fine-tune", epoch, f"{history.history['loss'][0]:.4f}")
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in model.weights))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
