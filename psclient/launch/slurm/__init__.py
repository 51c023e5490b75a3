"""Making one job of the ranks of a Slurm step."""
