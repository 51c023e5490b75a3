"""Talking to one TensorFlow server."""
