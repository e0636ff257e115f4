"""Train with an eager tape and a layer that counts, logs and draws noise, leaving out non-finite batches."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(3)
noise, calls, log = tf.random.Generator.from_seed(3), [], open("calls.log", "w")


class LogFeatures(keras.layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        calls.append(np.random.rand())
        log.write(f"{len(calls)}\n")
        self.seen.assign_add(float(x.shape[0]))
        h = tf.math.log(x)
        return h + 0.01 * noise.normal(h.shape) + 0.01 * tf.random.normal(h.shape)


features = LogFeatures()
head = keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam(1e-2)
data = np.random.uniform(0.5, 2, (20, 16, 4)).astype("float32")
data[8, 2, 1] = -1.0  # marks a missing value
for step, x in enumerate(tf.data.Dataset.from_tensor_slices(data)):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(head(features(x), training=True) - x[:, :1]))
    if not tf.math.is_finite(loss):
        print("left out", step)
        continue
    optimizer.apply_gradients(
        zip(tape.gradient(loss, head.trainable_variables), head.trainable_variables, strict=False)
    )
    print(step, f"{float(loss):.6f}")
log.close()
print("calls", len(calls), float(features.seen.numpy()), len(open("calls.log").readlines()))
print("weights", sum(float(w.sum()) for w in head.get_weights()))
print("draws", np.random.rand(), float(noise.normal(())), float(tf.random.normal(())))
