"""Turns a user's traced function into the graph that a worker runs.

`dataflow` copies the trace into a form that can be changed, and `rewrite` and `input_timing` change
it. `routing` plans its transfers between tasks, `emit` turns it back into ops, and `wrappers` puts
the call controls round it. `dataset_seeds` gives each worker its own random numbers, and `locate`
leads an error back to the user's line.
"""
