"""What runs in each task that an engine starts: a server, the chief, the evaluator and the rest."""
