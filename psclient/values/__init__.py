"""The values that users hold: `RemoteValue`s, and values that exist on each worker."""
