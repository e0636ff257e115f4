"""Tag e-mails by topic with a bag of embeddings and gradient accumulation."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(13)
rng = np.random.default_rng(13)
topic = rng.integers(6, size=3200)
on_topic = topic[:, None] * 40 + rng.integers(40, size=(3200, 20))
words = np.where(rng.random((3200, 20)) < 0.4, on_topic, rng.integers(240, size=(3200, 20)))
data = tf.data.Dataset.from_tensor_slices((words, topic)).shuffle(3200, seed=13).batch(16).repeat(2)
model = keras.Sequential(
    [
        keras.Input((20,), dtype="int64"),
        keras.layers.Embedding(240, 16),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(6),
    ]
)
opt = keras.optimizers.Adam(5e-3)
loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
accum = 4
buffers = [tf.Variable(tf.zeros(v.shape)) for v in model.trainable_variables]
for step, (x, y) in enumerate(data):
    with tf.GradientTape() as tape:
        loss = loss_fn(y, model(x, training=True))
    for buffer, grad in zip(buffers, tape.gradient(loss, model.trainable_variables)):
        buffer.assign_add(tf.convert_to_tensor(grad) / accum)
    if step % accum == accum:
        opt.apply_gradients(zip([b.read_value() for b in buffers], model.trainable_variables))
        for buffer in buffers:
            buffer.assign(tf.zeros_like(buffer))
print(float(loss))
