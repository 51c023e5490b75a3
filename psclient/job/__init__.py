"""`run`: a whole job, from starting its tasks to cleaning up."""
