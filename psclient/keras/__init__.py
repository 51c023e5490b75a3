"""Keras 3's `fit`, `evaluate` and `predict` on a parameter-server cluster."""

from psclient.keras.trainer import Trainer

__all__ = ["Trainer"]
