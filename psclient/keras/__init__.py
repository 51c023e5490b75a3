"""Keras 3's `fit`, `evaluate` and `predict` on a parameter-server cluster, and large tables."""

from psclient.keras.dynamic_embedding import DynamicEmbedding
from psclient.keras.publisher import Publisher
from psclient.keras.tables import table
from psclient.keras.trainer import Trainer
from psclient.optimizers.rowwise_adagrad import RowwiseAdagrad

__all__ = ["DynamicEmbedding", "Publisher", "RowwiseAdagrad", "Trainer", "table"]
