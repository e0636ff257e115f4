"""Learn a shelf restocking policy with REINFORCE and a mean baseline."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(103)
rng = np.random.default_rng(103)
policy = keras.Sequential([keras.Input((1,)), keras.layers.Dense(24, "tanh"), keras.layers.Dense(5)])
opt = keras.optimizers.Adam(5e-3)
act = tf.function(lambda obs: tf.random.categorical(policy(obs), 1)[:, 0])


@tf.function
def update(obs, actions, advantage):
    with tf.GradientTape() as tape:
        nll = tf.nn.sparse_softmax_cross_entropy_with_logits(actions, policy(obs))
        loss = tf.reduce_mean(nll * advantage)
    opt.apply_gradients(zip(tape.gradient(loss, policy.trainable_variables), policy.trainable_variables))
    return loss


for episode in range(400):
    stock = rng.integers(0, 8, 6)
    history = []
    for day in range(8):
        obs = (stock[:, None] / 4 - 1).astype("float32")
        order = act(obs).numpy()
        sold = np.minimum(stock + order, rng.poisson(2, 6))
        stock = np.minimum(stock + order - sold, 12)
        history.append((obs, order, sold - 0.4 * order - 0.2 * stock))
    obs, orders, rewards = map(np.stack, zip(*history))
    returns = np.cumsum(rewards[::-1], 0)[::-1]
    advantage = (returns - returns.mean(1, keepdims=True)).astype("float32")
    update(obs.reshape(-1, 1), orders.ravel(), advantage.ravel())
    if episode % 66 == 0:
        print(episode, rewards.mean())
