"""Speed and memory, measured against the stock coordinator in the same run."""
