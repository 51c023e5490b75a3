"""Turns the function and arguments of `schedule` into a closure for the queue."""
