"""Saves a TensorFlow step, and puts it back.

source.py     Describes segments and snapshots as the plain data of a saved step.
loading.py    Names variables, and loads a saved state into them.
restoring.py  The TensorFlow part of `dumpdb.restore`.
datasets.py   Reads rows of today's arrays, and batches of today's tf.data datasets.
"""
