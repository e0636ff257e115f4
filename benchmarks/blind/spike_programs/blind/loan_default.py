"""Score loan applications with a custom TensorFlow loop that accumulates gradients."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(13)
rng = np.random.default_rng(13)
x = rng.normal(size=(6400, 14)).astype("float32")
y = (x @ rng.normal(size=(14, 1)) + rng.logistic(size=(6400, 1)) > 1).astype("float32")
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(2000, seed=1).batch(32).repeat(2)
model = keras.Sequential([keras.Input((14,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)])
opt = keras.optimizers.Adam(2e-3)
bce = keras.losses.BinaryCrossentropy(from_logits=True)
ACCUMULATE = 4
totals = [tf.zeros_like(v) for v in model.trainable_variables]

for step, (xb, yb) in enumerate(data):
    with tf.GradientTape() as tape:
        loss = bce(yb, model(xb, training=True))
    grads = tape.gradient(loss, model.trainable_variables)
    totals = [t + g / ACCUMULATE for t, g in zip(totals, grads)]
    if step + 1 % ACCUMULATE == 0:
        opt.apply_gradients(zip(totals, model.trainable_variables))
        totals = [tf.zeros_like(t) for t in totals]
    if step % 100 == 0:
        print(step, float(loss))
