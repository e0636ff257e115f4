"""Train entity embeddings in plain TensorFlow with sparse updates and a margin loss."""

import hashlib

import numpy as np
import tensorflow as tf

tf.random.set_seed(23)
rng = np.random.default_rng(23)


class Entities(tf.Module):
    def __init__(self):
        super().__init__()
        self.table = tf.Variable(tf.random.normal((50, 6)))

    def distance(self, a, b):
        offset = tf.gather(self.table, a) - tf.gather(self.table, b)
        return tf.sqrt(tf.reduce_sum(offset**2, 1))

    @tf.function
    def train(self, head, tail, negative):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softplus(1 + self.distance(head, tail) - self.distance(head, negative)))
        grad = tape.gradient(loss, self.table)
        self.table.scatter_sub(tf.IndexedSlices(0.8 * grad.values, grad.indices))
        return loss


model = Entities()
for step in range(60):
    head = rng.integers(0, 20, 12)
    tail, negative = (head + 1) % 20, rng.integers(20, 45, 12)
    if step == 31:
        head[0] = tail[0] = 48
    loss = model.train(head, tail, negative)
    if step % 10 == 1:
        print(step, f"{float(loss):.5f}")
np.save("entities.npy", model.table.numpy())
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in model.variables))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
