"""Starting tasks by forking them from a fork server, and exchanging messages with them."""
