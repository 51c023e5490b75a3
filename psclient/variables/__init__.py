"""What lives on the ps tasks."""
