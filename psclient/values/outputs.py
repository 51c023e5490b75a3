"""Rebuilding what a function returned from the flat results that a call brings back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from psclient.rpc import tensors
from psclient.tfcompat.functions import outputs_of, specs_of

_serials = itertools.count()


class Outputs:
    """The outputs of a plain callable. Its result is a structure of tensors already."""

    spec: Any = None
    traced = False

    def __init__(self) -> None:
        self.serial = next(_serials)

    def as_tensors(self, result: Any) -> Any:
        return result

    def as_arrays(self, result: Any) -> Any:
        return tensors.to_numpy(self.as_tensors(result))


class GivenOutputs(Outputs):
    """A structure of tensors that was put."""

    traced = True

    def __init__(self, structure: Any) -> None:
        super().__init__()
        self.spec = tf.nest.map_structure(_unnamed, specs_of(structure))


class TracedOutputs(Outputs):
    """The outputs of a trace. Its result is a serialized tensor for each, decoded on demand."""

    traced = True

    def __init__(self, concrete: Any) -> None:
        super().__init__()
        self.spec = tf.nest.map_structure(_unnamed, specs_of(concrete.structured_outputs))
        self._type = concrete.function_type.output
        self.dtypes = [tensor.dtype for tensor in outputs_of(concrete)]
        leaves = tf.nest.flatten(self.spec)
        self._dense = all(
            isinstance(leaf, tf.TensorSpec) and leaf.dtype not in tensors.OPAQUE for leaf in leaves
        )
        self._single = self._dense and isinstance(self.spec, tf.TensorSpec)
        self._datasets = set()
        position = 0
        for leaf in leaves:
            if isinstance(leaf, tf.data.DatasetSpec):
                self._datasets.add(position)
            if isinstance(leaf, tf.TypeSpec):
                position += len(leaf.flatten())

    def portable(self, outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """In a graph: replaces each dataset, which cannot leave its process, by its recipe."""
        return [
            tf.raw_ops.DatasetToGraphV2(input_dataset=tensor, strip_device_assignment=True)
            if position in self._datasets
            else tensor
            for position, tensor in enumerate(outputs)
        ]

    def as_tensors(self, result: Sequence[bytes]) -> Any:
        flat = [
            tf.raw_ops.DatasetFromGraph(
                graph_def=tensors.decode_tensor(result[position], tf.string)
            )
            if position in self._datasets
            else tensors.decode_tensor(result[position], dtype)
            for position, dtype in enumerate(self.dtypes)
        ]
        return self._type.from_tensors(iter(flat))

    def as_arrays(self, result: Sequence[bytes]) -> Any:
        if self._single:
            return tensors.decode_array(result[0])
        if self._dense:
            arrays = [tensors.decode_array(result[i]) for i in range(len(self.dtypes))]
            return tf.nest.pack_sequence_as(self.spec, arrays)
        return super().as_arrays(result)


def _unnamed(spec: Any) -> Any:
    """With a name it would not fit a concrete function that was traced for a tensor."""
    return tf.TensorSpec(spec.shape, spec.dtype) if type(spec) is tf.TensorSpec else spec
