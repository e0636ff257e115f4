"""Guard the update inside a tf.function, after batch normalization has absorbed the bad batch."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(6)
model = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(8),
        keras.layers.BatchNormalization(),
        keras.layers.Activation("tanh"),
        keras.layers.Dense(1),
    ]
)
optimizer = keras.optimizers.Adam(1e-2)
optimizer.build(model.trainable_variables)
data = np.random.uniform(0.1, 1, (30, 16, 4)).astype("float32")
data[12, 7] = 0.0  # an empty basket


@tf.function
def train_step(counts):
    shares = counts / tf.reduce_sum(counts, axis=1, keepdims=True)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(shares, training=True) - counts[:, :1]))
    gradients = tape.gradient(loss, model.trainable_variables)
    if tf.math.is_finite(loss):
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=False))
    return loss


for step, counts in enumerate(data):
    loss = train_step(tf.constant(counts))
    if step % 5 == 4:
        print(step, f"{float(loss):.6f}")
model.save_weights("basket.weights.h5")
print("updates", int(optimizer.iterations.numpy()))
print("weights", sum(float(w.numpy().sum()) for w in model.trainable_weights), "draw", np.random.rand())
