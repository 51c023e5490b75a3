"""The readers behind the `from_` constructors of `ShardedDataset`, one for each kind of data."""
