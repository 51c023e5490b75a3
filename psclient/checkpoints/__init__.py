"""Saving and restoring checkpoints, and recovering from the failure of a ps."""
