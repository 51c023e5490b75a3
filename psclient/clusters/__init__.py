"""Describing a cluster, and starting its tasks. Nothing in this package knows about the client."""
