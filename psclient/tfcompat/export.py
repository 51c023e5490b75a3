"""The hooks by which TensorFlow's own savers write and read partitioned variables.

Covered by `tests/tfcompat/test_variables.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import sharded_variable
from tensorflow.python.training.saving import saveable_object, saveable_object_util


class SavedInSlices(sharded_variable.ShardedVariable):
    """A base class that lets a partitioned variable be saved from inside a Keras 3 variable.

    A *slice* is TensorFlow's word for the rows of one part in a checkpoint.
    """

    def _serialize_to_tensors(self) -> dict[str, dict[str, Any]]:
        saveables = self._gather_saveables_for_checkpoint()["VARIABLE_VALUE"]("")
        specs: list[saveable_object.SaveSpec] = [saveable.specs[0] for saveable in saveables]
        return {"VARIABLE_VALUE": {spec.slice_spec: spec for spec in specs}}

    def _restore_from_tensors(self, tensors: Mapping[str, Sequence[tf.Tensor]]) -> None:
        for part, rows in zip(self.variables, tensors["VARIABLE_VALUE"], strict=True):
            with tf.device(part.device):
                part.assign(rows, read_value=False)


@functools.cache
def patch_restoring_of_slices() -> None:
    """Makes `tf.train.Checkpoint` restore every part of a partitioned Keras 3 variable.

    TensorFlow saves all the slices that `_serialize_to_tensors` gives, but hands back only one.
    """
    original = saveable_object_util.TrackableSaveable.restore

    def restore(saveable: Any, restored_tensors: Sequence[Any], restored_shapes: Any) -> Any:
        if isinstance(getattr(saveable._trackable, "_value", None), SavedInSlices):
            restored_tensors = [restored_tensors]
        return original(saveable, restored_tensors, restored_shapes)

    saveable_object_util.TrackableSaveable.restore = restore
