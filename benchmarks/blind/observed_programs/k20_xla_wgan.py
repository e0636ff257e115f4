"""Train a WGAN with a gradient penalty and two optimizers in an XLA-compiled train_step, then save it."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(20)
rng = np.random.default_rng(20)


def mlp(outputs):
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(outputs)])


class WGAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(2), mlp(1)
        self.generator_opt, self.critic_opt = keras.optimizers.RMSprop(0.005), keras.optimizers.RMSprop(0.01)
        self.seeds = keras.random.SeedGenerator(20)
        self.built = True

    def train_step(self, real):
        print("tracing train_step", real.shape)
        z = keras.random.normal(tf.shape(real), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generator(z)
            middle = (real + fake) / 2
            with tf.GradientTape() as inner:
                inner.watch(middle)
                score = self.critic(middle)
            slope = tf.sqrt(tf.reduce_sum(inner.gradient(score, middle) ** 2, 1) + 1e-8)
            g_loss = -tf.reduce_mean(self.critic(fake))
            c_loss = -g_loss - tf.reduce_mean(self.critic(real)) + 5 * tf.reduce_mean((slope - 1) ** 2)
        for net, opt, loss in ((self.critic, self.critic_opt, c_loss), (self.generator, self.generator_opt, g_loss)):
            opt.apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)
        return {"critic": c_loss, "generator": g_loss}


gan = WGAN()
gan.compile(jit_compile=True)
data = tf.data.Dataset.from_tensor_slices(rng.normal(2, 0.5, (128, 2)).astype("float32"))
history = gan.fit(data.shuffle(128, seed=1).batch(16, drop_remainder=True), epochs=3, verbose=0, shuffle=False)
print(history.history, "seed state", gan.seeds.state.numpy())
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in gan.weights))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
gan.generator.save_weights("generator.h5")
