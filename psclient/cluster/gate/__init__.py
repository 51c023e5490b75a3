"""The check of the job's token at each port, in front of an unmodified TensorFlow.

TensorFlow's connections show a proof of the token as their user agent. A *gate* is a small process
that takes every connection to a task's port, and joins to TensorFlow only those that show a proof.
Nothing here imports TensorFlow, and the gate's own process needs only the standard library.
"""
