"""Cheap access to eager tensors, and the cancellation of eager ops."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import cancellation
from tensorflow.python.framework import ops

EagerTensor = ops.EagerTensor
CancellationManager = cancellation.CancellationManager
cancellable_by = cancellation.CancellationManagerContext

# Tensors. The public ways to ask these things cost several times as much, on every `schedule`.


def tensor_type(tensor: tf.Tensor) -> tuple[int, tuple[int, ...]]:
    return tensor._datatype_enum(), tensor._shape_tuple()


def array_view(tensor: tf.Tensor) -> np.ndarray:
    """The tensor's own memory, not a copy."""
    array = tensor._numpy()
    return np.array(array, object) if isinstance(array, bytes) else np.asarray(array)
