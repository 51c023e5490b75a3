"""Recording and partitioning the variables and tables on the ps tasks."""
