"""Train a pairwise ranker in a graph that counts queries and skips a query with no ordered pair."""

import hashlib

import keras
import numpy as np
import tensorflow as tf


def digest(variables):
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


keras.utils.set_random_seed(36)
model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
opt = keras.optimizers.Adam(0.02)
opt.build(model.trainable_variables)
noise = tf.random.Generator.from_seed(3)
visits = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
skipped = tf.Variable(0)
audit, traces = [], []


@tf.function
def train_step(query, docs, clicks):
    traces.append(1)
    visits.insert(query, visits.lookup(query) + 1)
    tf.numpy_function(lambda q: audit.append(int(q)), [query], [])
    with tf.GradientTape() as tape:
        scores = model(docs + 0.05 * noise.normal(tf.shape(docs)))
        pairs = tf.cast(clicks[:, None] > clicks[None], tf.float32)
        loss = tf.reduce_sum(pairs * tf.nn.softplus(tf.transpose(scores) - scores)) / tf.reduce_sum(pairs)
    grads = tape.gradient(loss, model.trainable_variables)
    if tf.math.is_finite(loss):
        opt.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    else:
        skipped.assign_add(1)
    return loss


docs = np.random.randn(20, 12, 5).astype("float32")
clicks = (docs[..., 0] > 0).astype("float32")
clicks[8] = 0
for query, x, y in tf.data.Dataset.from_tensor_slices((np.arange(20), docs, clicks)):
    print(f"query {int(query)} loss {float(train_step(query, x, y)):.4f}")
print("skipped", int(skipped), "traces", len(traces), "audit", audit)
print("visits", visits.lookup(tf.range(20, dtype=tf.int64)).numpy().tolist())
print(digest(model.weights), float(noise.uniform(())), np.random.rand())
