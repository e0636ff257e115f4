"""Train a sonar model with a loss scaler and add a magnitude penalty in the second phase."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(34)
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(10), keras.layers.Dense(1)])
opt = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01))
opt.build(model.trainable_variables)
echoes = np.random.normal(size=(128, 8)).astype("float32")
ranges = echoes[:, :1] - 0.5 * echoes[:, 4:5]
data = tf.data.Dataset.from_tensor_slices((echoes, ranges)).batch(16)


@tf.function
def train_step(x, y, sparse):
    with tf.GradientTape() as tape:
        hidden = model.layers[0](x)
        hidden *= tf.cast(hidden > 0.1, tf.float32)
        loss = tf.reduce_mean(tf.square(model.layers[1](hidden) - y))
        if sparse:
            loss += 0.01 * tf.reduce_mean(tf.sqrt(tf.reduce_sum(tf.square(hidden[:, :2]), axis=1)))
        scaled = opt.scale_loss(loss)
    opt.apply(tape.gradient(scaled, model.trainable_variables), model.trainable_variables)
    return loss


for epoch in range(7):
    losses = [float(train_step(x, y, epoch >= 3)) for x, y in data]
    print(epoch, f"{np.mean(losses):.5f}")
weights = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", np.random.random())
