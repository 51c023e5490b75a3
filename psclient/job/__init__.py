"""`psclient.run`, which starts a job's tasks, runs the user's function, and cleans up."""
