"""Pickling a user's functions for another process, together with their source."""
