"""The recorder's adapter for TensorFlow, and for Keras on TensorFlow."""
