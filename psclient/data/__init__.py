"""Input data for workers: per-worker datasets, sharded datasets, their readers, and epochs."""
