"""Detect rare card fraud with class weights and small batches in Keras."""

import keras
import numpy as np

keras.utils.set_random_seed(107)
rng = np.random.default_rng(107)
n = 4005
fraud = (rng.random(n) < 0.025).astype("int32")
payments = (rng.standard_t(6, (n, 15)) + fraud[:, None] * rng.normal(size=15)).astype("float32")

model = keras.Sequential(
    [
        keras.Input((15,)),
        keras.layers.Dense(32, activation="relu"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(2e-3), loss="binary_crossentropy", metrics=[keras.metrics.AUC()])
model.fit(
    payments,
    fraud,
    batch_size=8,
    epochs=3,
    class_weight={0: 1.0, 1: 15.0},
    validation_split=0.1,
    verbose=2,
)
