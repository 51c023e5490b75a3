"""Parquet files that the workers write, in which each batch of a dataset is once."""
