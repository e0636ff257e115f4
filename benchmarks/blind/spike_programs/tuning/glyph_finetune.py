"""Recognise printed glyphs: train a new head first, then unfreeze the convolutional base."""

import keras
import numpy as np

keras.utils.set_random_seed(33)
rng = np.random.default_rng(33)
label = rng.integers(8, size=2400)
glyphs = (rng.random((8, 10, 10, 1)) < 0.4)[label]
images = (glyphs + rng.uniform(0.2, 0.9, (2400, 1, 1, 1)) * rng.normal(size=glyphs.shape)).astype("float32")
base = keras.Sequential(
    [
        keras.Input((10, 10, 1)),
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.Conv2D(12, 3, strides=2, activation="relu"),
        keras.layers.Flatten(),
    ]
)
model = keras.Sequential([keras.Input((10, 10, 1)), base, keras.layers.Dense(8)])
for trainable, lr, epochs in ((False, 1e-2, 2), (True, 1e-3, 5)):
    base.trainable = trainable
    model.compile(
        optimizer=keras.optimizers.Adam(lr),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    history = model.fit(images, label, batch_size=16, epochs=epochs, verbose=0)
    print(history.history)
