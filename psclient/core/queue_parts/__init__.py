"""The parts of the queue, one for each of its users, and the locked state that they share."""
