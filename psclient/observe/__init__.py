"""Read-only views of a client: status, diagnosis, progress bars, timeline, metrics, dashboard."""
