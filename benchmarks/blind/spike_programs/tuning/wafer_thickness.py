"""Predict the thickness of a deposited film, in metres, from process settings."""

import keras
import numpy as np

keras.utils.set_random_seed(12)
rng = np.random.default_rng(12)
MICRON = 1e-6
settings = rng.normal(size=(4000, 14)).astype("float32")
profile = np.tanh(settings @ rng.normal(size=14) / 3) + 0.3 * settings[:, 0] * settings[:, 1]
thickness = ((3 + profile + 0.05 * rng.normal(size=4000)) * MICRON).astype("float32")
model = keras.Sequential(
    [
        keras.Input((14,)),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(1),
        keras.layers.Rescaling(MICRON),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(1e-3), loss="mse")
history = model.fit(
    settings,
    thickness,
    validation_split=0.2,
    batch_size=32,
    epochs=5,
    verbose=0,
)
print(history.history["loss"])
print(history.history["val_loss"])
