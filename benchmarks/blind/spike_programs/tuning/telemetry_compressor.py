"""Compress vehicle telemetry frames with a dense autoencoder."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(9)
rng = np.random.default_rng(9)
frames = np.tanh(rng.normal(size=(3200, 5)) @ rng.normal(size=(5, 32)) * 0.5)
frames = (frames + 0.08 * rng.normal(size=frames.shape)).astype("float32")
data = tf.data.Dataset.from_tensor_slices((frames, frames)).shuffle(3200, seed=9).batch(32)
model = keras.Sequential(
    [
        keras.Input((32,)),
        keras.layers.Dense(64, activation="gelu"),
        keras.layers.Dense(8),
        keras.layers.Dense(64, activation="gelu"),
        keras.layers.Dense(32),
    ]
)
milestones = {0: 2e-3, 3: 1e-3, 5: 5e-2, 6: 2e-4}


def schedule(epoch, lr):
    return milestones.get(epoch, lr)


model.compile(optimizer=keras.optimizers.Adam(), loss="mse")
history = model.fit(data, epochs=8, verbose=0, callbacks=[keras.callbacks.LearningRateScheduler(schedule)])
print(history.history["loss"])
