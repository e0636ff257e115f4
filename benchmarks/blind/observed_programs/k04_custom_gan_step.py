"""Fit a GAN through a custom train step with two optimizers and a generator-fed dataset."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(4)
rng, traces = np.random.default_rng(4), []


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.maker = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(2)])
        self.judge = keras.Sequential([keras.Input((2,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
        self.maker_opt, self.judge_opt = keras.optimizers.Adam(3e-3), keras.optimizers.RMSprop(3e-3)
        self.seeds, self.built = keras.random.SeedGenerator(4), True

    def train_step(self, real):
        traces.append(1)
        with tf.GradientTape(persistent=True) as tape:
            fake_score = self.judge(self.maker(keras.random.normal((16, 3), seed=self.seeds)))
            judge_loss = tf.reduce_mean(tf.nn.softplus(-self.judge(real)) + tf.nn.softplus(fake_score))
            maker_loss = tf.reduce_mean(tf.nn.softplus(-fake_score))
        for net, opt, loss in ((self.judge, self.judge_opt, judge_loss), (self.maker, self.maker_opt, maker_loss)):
            opt.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
        return {"judge_loss": judge_loss, "maker_loss": maker_loss}


def batches():
    for _ in range(30):
        yield rng.normal(1, 0.3, (16, 2)).astype("float32")


dataset = tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec((16, 2), tf.float32))
gan = Gan()
gan.compile()
history = gan.fit(dataset, epochs=3, steps_per_epoch=10, shuffle=False, verbose=0)
print({key: [float(v) for v in values] for key, values in history.history.items()}, "traces", len(traces))
print("weights", [sum(float(w.sum()) for w in net.get_weights()) for net in (gan.maker, gan.judge)])
print("draws", rng.random(), float(keras.random.normal((), seed=gan.seeds)))
