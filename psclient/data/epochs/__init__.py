"""Epochs in which every record is read once, by whichever workers there are."""
