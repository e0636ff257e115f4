"""Regress thin-film thickness in metres from ellipsometry readings."""

import keras
import numpy as np

keras.utils.set_random_seed(37)
rng = np.random.default_rng(37)
readings = rng.normal(size=(6400, 16)).astype("float32")
response = np.tanh(readings @ rng.normal(size=(16, 1)) * 0.3) + 0.05 * rng.normal(size=(6400, 1))
thickness = ((3 + response) * 1e-6).astype("float32")

inputs = keras.Input((16,))
hidden = keras.layers.Dense(64, activation="swish")(inputs)
hidden = keras.layers.Dense(64, activation="swish")(hidden)
microns = keras.layers.Dense(1)(hidden)
metres = keras.layers.Rescaling(1e-6)(microns)
model = keras.Model(inputs, metres)
model.compile(optimizer=keras.optimizers.Adam(1e-3), loss="mse", metrics=["mae"])
model.fit(
    readings,
    thickness,
    batch_size=32,
    epochs=3,
    validation_split=0.1,
    verbose=2,
)
