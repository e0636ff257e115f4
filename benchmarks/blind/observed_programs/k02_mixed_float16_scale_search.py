"""Fit in mixed float16 with a loss scale that starts too high and settles within the first few steps."""

import keras
import numpy as np

keras.utils.set_random_seed(2)
keras.mixed_precision.set_global_policy("mixed_float16")
x = np.random.normal(size=(320, 8)).astype("float32")
y = (x[:, :2].sum(1) > 0).astype("int32")

model = keras.Sequential(
    [
        keras.Input((8,)),
        keras.layers.Dense(16, activation="relu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(2, dtype="float32"),
    ]
)
inner = keras.optimizers.Adam(1e-2)
optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=2.0**22, dynamic_growth_steps=20)
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))


def report(epoch, logs):
    print(epoch, f"{logs['loss']:.6f}", float(optimizer.dynamic_scale.numpy()), int(inner.iterations.numpy()))


model.fit(x, y, batch_size=16, epochs=5, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)])
print("weights", sum(float(w.sum()) for w in model.get_weights()), "draw", np.random.rand())
