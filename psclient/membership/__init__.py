"""Which tasks are in the cluster."""
