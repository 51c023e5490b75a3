"""The state behind the queue: which closure runs next, where, and with which others."""
