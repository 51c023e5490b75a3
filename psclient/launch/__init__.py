"""Starting a job's tasks on some engine, keeping them running, and trying the job again."""
