"""Stop a diverging fit with TerminateOnNaN and start again with a new model and a lower learning rate."""

import keras
import numpy as np

keras.utils.set_random_seed(5)
x = np.random.normal(size=(256, 5)).astype("float32")
y = x.sum(1, keepdims=True)


def attempt(rate):
    keras.backend.clear_session()
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    history = model.fit(x, y, batch_size=16, epochs=3, verbose=0, callbacks=[keras.callbacks.TerminateOnNaN()])
    return model, history.history["loss"]


rate = 2.0
while True:
    model, losses = attempt(rate)
    print("rate", rate, "losses", losses)
    if np.isfinite(losses[-1]):
        break
    rate /= 100

model.save_weights("final.weights.h5")
print("weights", sum(float(w.sum()) for w in model.get_weights()), "draw", np.random.rand())
