"""Descriptions of clusters, and ways to start one. Nothing here knows about the client."""
