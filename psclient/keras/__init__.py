"""Keras 3's `fit`, `evaluate` and `predict` on a parameter-server cluster, and a layer for it."""

from psclient.keras.dynamic_embedding import DynamicEmbedding
from psclient.keras.trainer import Trainer

__all__ = ["DynamicEmbedding", "Trainer"]
