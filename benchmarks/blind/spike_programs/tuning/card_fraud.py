"""Flag rare fraudulent card payments with class weights."""

import keras
import numpy as np

keras.utils.set_random_seed(31)
rng = np.random.default_rng(31)
n = 12010
fraud = (rng.random(n) < 0.02).astype("int32")
payments = rng.standard_t(6, size=(n, 18)) + fraud[:, None] * rng.normal(size=18) * 0.8
payments = payments.astype("float32")
scaler = keras.layers.Normalization(mean=payments.mean(0), variance=payments.var(0))
model = keras.Sequential(
    [
        keras.Input((18,)),
        scaler,
        keras.layers.Dense(32, activation="relu"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(2e-3), loss="binary_crossentropy", metrics=[keras.metrics.AUC()])
history = model.fit(
    payments,
    fraud,
    class_weight={0: 1.0, 1: 10.0},
    batch_size=32,
    epochs=3,
    verbose=0,
)
print(history.history)
