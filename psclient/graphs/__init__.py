"""From a user's traced function to the graph that a worker runs."""
