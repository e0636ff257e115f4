"""Choose which coupon to offer each customer with REINFORCE."""

import keras
import tensorflow as tf

keras.utils.set_random_seed(34)
appeal = tf.random.normal((8, 5))
policy = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32, activation="tanh"), keras.layers.Dense(5)])
opt = keras.optimizers.Adam(4e-3)


@tf.function
def train_step(customers):
    with tf.GradientTape() as tape:
        logp = tf.nn.log_softmax(policy(customers, training=True))
        offer = tf.random.categorical(logp, 1)[:, 0]
        chance = tf.sigmoid(tf.gather(customers @ appeal, offer, batch_dims=1) - 2)
        spend = tf.cast(tf.random.uniform((24,)) < chance, tf.float32) * tf.exp(0.7 * tf.random.normal((24,)))
        advantage = tf.stop_gradient(spend - tf.reduce_mean(spend))
        entropy = -tf.reduce_mean(tf.reduce_sum(tf.exp(logp) * logp, 1))
        loss = -tf.reduce_mean(advantage * tf.gather(logp, offer, batch_dims=1)) - 0.02 * entropy
    opt.apply_gradients(zip(tape.gradient(loss, policy.trainable_variables), policy.trainable_variables))
    return loss, tf.reduce_mean(spend)


revenue = []
for step in range(900):
    loss, spend = train_step(tf.random.normal((24, 8)))
    revenue.append(float(spend))
print(sum(revenue[:50]) / 50, sum(revenue[-50:]) / 50)
