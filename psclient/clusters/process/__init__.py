"""Forking tasks from one process on each machine, and exchanging messages with them."""
