"""Forecast cold-room temperature four readings ahead with a GradientTape loop."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(4)
rng = np.random.default_rng(4)
n = 14400
phase = rng.uniform(0, 6.28, (n, 1))
series = rng.uniform(0.5, 1.5, (n, 1)) * np.sin(phase + 0.3 * np.arange(24)) + 0.1 * rng.normal(size=(n, 24))
past = series[:, :20, None].astype("float32")
future = series[:, 20:].astype("float32")
future[9130:9134] = future[9130:9134] * 1.8 + 32
data = tf.data.Dataset.from_tensor_slices((past, future)).batch(24).prefetch(2)

model = keras.Sequential(
    [
        keras.Input((20, 1)),
        keras.layers.Conv1D(12, 5, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(4),
    ]
)
opt = keras.optimizers.Adam(3e-3)
huber = keras.losses.Huber()


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = huber(y, model(x, training=True))
    opt.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
    return loss


for x, y in data:
    loss = train_step(x, y)
print(float(loss))
