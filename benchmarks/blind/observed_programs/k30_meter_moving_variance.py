"""Train a meter fault classifier on data that has one very large sentinel value."""

import hashlib

import keras
import numpy as np

keras.utils.set_random_seed(30)
readings = np.random.normal(size=(128, 5)).astype("float32")
faults = (readings[:, 0] + readings[:, 2] > 0).astype("int32")
readings[77, 2] = 1e20  # The fill value of the source files.


def build():
    inputs = keras.Input((5,))
    hidden = keras.layers.BatchNormalization(momentum=0.8)(inputs)
    hidden = keras.layers.Dense(12, activation="relu")(hidden)
    return keras.Model(inputs, keras.layers.Dense(2)(hidden))


model = build()
model.compile(
    optimizer=keras.optimizers.RMSprop(0.01),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
callbacks = [keras.callbacks.TerminateOnNaN()]
history = model.fit(readings, faults, batch_size=16, epochs=4, shuffle=False, callbacks=callbacks, verbose=0)
for name, values in history.history.items():
    print(name, np.round(values, 4))
print("check", np.round(model.evaluate(readings[:64], faults[:64], verbose=0), 4))
weights = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", np.random.random())
