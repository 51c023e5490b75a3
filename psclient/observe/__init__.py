"""Views of what a client is doing. Nothing here changes it."""
