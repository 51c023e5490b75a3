"""Cheap access to eager tensors, and the cancellation of eager calls.

The public ways to read a tensor cost several times as much, and every `schedule` would pay that.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import cancellation
from tensorflow.python.framework import ops

EagerTensor = ops.EagerTensor
CancellationManager = cancellation.CancellationManager
# Within `cancellable_by(manager)`, `manager.start_cancel()` stops the functions that are called.
cancellable_by = cancellation.CancellationManagerContext


def tensor_type(tensor: tf.Tensor) -> tuple[int, tuple[int, ...]]:
    """Returns the number of the tensor's dtype, and its shape."""
    return tensor._datatype_enum(), tensor._shape_tuple()


def array_view(tensor: tf.Tensor) -> np.ndarray:
    """Returns the tensor's contents as an array, without the copy that `numpy()` makes."""
    array = tensor._numpy()
    return np.array(array, object) if isinstance(array, bytes) else np.asarray(array)
