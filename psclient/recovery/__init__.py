"""Carrying on after a ps has failed, and saving before a preemption."""
