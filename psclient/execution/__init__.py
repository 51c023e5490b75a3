"""Running and stopping calls on one worker."""
