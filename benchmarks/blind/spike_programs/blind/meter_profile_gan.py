"""Generate smart-meter day profiles with a non-saturating GAN in TensorFlow."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(101)
rng = np.random.default_rng(101)
hours = np.arange(12)
profiles = np.exp(-(((hours - rng.normal(7, 1.5, (6400, 1))) / 2.5) ** 2)) + 0.1 * rng.normal(size=(6400, 12))
data = tf.data.Dataset.from_tensor_slices(profiles.astype("float32")).shuffle(6400).batch(64).repeat(7)


def mlp(n_in, n_out):
    return keras.Sequential([keras.Input((n_in,)), keras.layers.Dense(64, "leaky_relu"), keras.layers.Dense(n_out)])


generator = mlp(8, 12)
judge = mlp(12, 1)
g_opt = keras.optimizers.Adam(1e-3, beta_1=0.5)
d_opt = keras.optimizers.Adam(2e-3, beta_1=0.5)


@tf.function
def train_step(real):
    with tf.GradientTape() as g_tape, tf.GradientTape() as d_tape:
        fake_logits = judge(generator(tf.random.normal((64, 8))))
        g_loss = tf.reduce_mean(tf.nn.softplus(-fake_logits))
        d_loss = tf.reduce_mean(tf.nn.softplus(fake_logits) + tf.nn.softplus(-judge(real)))
    g_grads = g_tape.gradient(g_loss, generator.trainable_variables)
    d_grads = d_tape.gradient(d_loss, judge.trainable_variables)
    g_opt.apply_gradients(zip(g_grads, generator.trainable_variables))
    d_opt.apply_gradients(zip(d_grads, judge.trainable_variables))
    return g_loss, d_loss


for real in data:
    g_loss, d_loss = train_step(real)
print(float(g_loss), float(d_loss))
