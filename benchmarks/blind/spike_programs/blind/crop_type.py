"""Identify crop type from seasonal vegetation indices with a stepped learning rate."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(9)
rng = np.random.default_rng(9)
crop = rng.integers(0, 6, 4800)
indices = (0.9 * rng.normal(size=(6, 18))[crop] + rng.normal(size=(4800, 18))).astype("float32")
data = tf.data.Dataset.from_tensor_slices((indices, crop)).shuffle(4800, seed=9).batch(48)
RATES = {0: 3e-3, 3: 1e-3, 5: 3e-1, 6: 1e-4}


def stepped(epoch, lr):
    return RATES.get(epoch, lr)


model = keras.Sequential(
    [
        keras.Input((18,)),
        keras.layers.Dense(96, activation="relu"),
        keras.layers.Dense(96, activation="relu"),
        keras.layers.Dense(6, activation="softmax"),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(3e-3), loss="sparse_categorical_crossentropy")
model.fit(data, epochs=8, callbacks=[keras.callbacks.LearningRateScheduler(stepped)], verbose=2)
