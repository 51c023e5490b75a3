"""From the arguments of `schedule` to a closure."""
