"""Classify wafer maps into five defect patterns with a small Keras CNN."""

import keras
import numpy as np

keras.utils.set_random_seed(21)
rng = np.random.default_rng(21)
n = 8000
patterns = rng.random((5, 12, 12, 1))
labels = rng.integers(0, 5, n)
maps = np.clip(0.35 * patterns[labels] + 0.3 + 0.2 * rng.normal(size=(n, 12, 12, 1)), 0, 1).astype("float32")
for row in (2710, 5533, 7104):
    maps[row] = 255 * (1 - maps[row])

model = keras.Sequential(
    [
        keras.Input((12, 12, 1)),
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(32, activation="relu"),
        keras.layers.Dense(5),
    ]
)
model.compile(
    optimizer=keras.optimizers.Adam(2e-3, global_clipnorm=1.0),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
model.fit(maps, labels, batch_size=32, epochs=3, shuffle=True, verbose=2)
