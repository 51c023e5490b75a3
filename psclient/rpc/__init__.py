"""Talks to one TensorFlow server: sends it operations and tensors, and checks its health."""
