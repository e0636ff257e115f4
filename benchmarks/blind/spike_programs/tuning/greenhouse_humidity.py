"""Estimate greenhouse humidity from twelve hours of sensor readings."""

import keras
import numpy as np

keras.utils.set_random_seed(3)
rng = np.random.default_rng(3)
n = 9600
readings = rng.normal(size=(n, 12, 4)).astype("float32")
decay = np.linspace(0.05, 0.5, 12)
humidity = readings[:, :, 0] @ decay + 0.5 * np.tanh(readings[:, -1, 1]) + 0.1 * rng.normal(size=n)
humidity = humidity.astype("float32")
readings[[3105, 7718], :, 0] = -9.99
model = keras.Sequential(
    [
        keras.Input((12, 4)),
        keras.layers.Conv1D(16, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(32, activation="relu"),
        keras.layers.Dense(1),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(2e-3, global_clipnorm=1.0), loss="mse")
history = model.fit(
    readings,
    humidity,
    batch_size=32,
    epochs=3,
    shuffle=False,
    verbose=0,
)
print(history.history["loss"])
