"""What a cluster is made of: specs, the server, its gate, and what it tells its client."""
