"""Datasets, file readers and epochs."""
