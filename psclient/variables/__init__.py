"""Recording, partitioning and making again the variables and tables on the ps tasks."""
