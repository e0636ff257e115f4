"""Train catalog embeddings with a custom train step that normalizes the table after each update."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(32)


class Matcher(keras.Model):
    def __init__(self):
        super().__init__()
        self.items = keras.layers.Embedding(30, 6)
        self.tracker = keras.metrics.Mean(name="loss")

    def call(self, pairs):
        vectors = self.items(pairs)
        return 3 * tf.reduce_sum(vectors[:, 0] * vectors[:, 1], axis=-1)

    def train_step(self, data):
        pairs, same = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(same, self(pairs)))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        table = self.items.embeddings
        table.assign(table / tf.norm(table, axis=1, keepdims=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


pairs = np.random.randint(1, 30, size=(192, 2))
same = (pairs[:, 0] % 3 == pairs[:, 1] % 3).astype("float32")
model = Matcher()
model(pairs[:1])
start = np.random.normal(size=(30, 6)).astype("float32")
start[0] = 0  # The padding row.
model.set_weights([start])
model.compile(optimizer=keras.optimizers.SGD(1.0))
history = model.fit(pairs, same, batch_size=32, epochs=5, verbose=0, callbacks=[keras.callbacks.TerminateOnNaN()])
print(np.round(history.history["loss"], 5))
weights = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", np.random.random())
