"""Getting results out: exports, published changes, and Parquet files of rows and of scores."""
