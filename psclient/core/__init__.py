"""Scheduling without TensorFlow: closures, their queue, cancellation and the worker loop."""
