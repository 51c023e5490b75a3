"""Decoders that turn the result of a closure into the structure that its function returned."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from psclient.kinds import ConcreteFunction, Structure
from psclient.rpc import tensors
from psclient.tfcompat.tracing.functions import outputs_of, specs_of

_serials = itertools.count()


class OutputDecoder:
    """Turns the result of a closure into tensors or NumPy values.

    This base class serves plain callables, whose result is a structure of tensors already.

    Attributes:
        spec: The `TypeSpec`s of the outputs, in their structure. It is set only if `has_spec`.
        has_spec: Whether the types of the outputs are known before the closure has run.
        serial: A number that no other decoder has.
    """

    spec: Any = None
    has_spec = False

    def __init__(self) -> None:
        self.serial = next(_serials)

    def as_tensors(self, result: Any) -> Any:
        """Returns the outputs as tensors in the client."""
        return result

    def as_arrays(self, result: Any) -> Any:
        """Returns the outputs as NumPy values."""
        return tensors.to_numpy(self.as_tensors(result))


class TypedOutputDecoder(OutputDecoder):
    """The decoder of a known structure of tensors, such as a value from `Client.put`."""

    has_spec = True

    def __init__(self, structure: Structure) -> None:
        super().__init__()
        self.spec = tf.nest.map_structure(_without_name, specs_of(structure))


class TracedOutputDecoder(TypedOutputDecoder):
    """The decoder of a concrete function's outputs.

    The result of such a closure is a flat list of serialized tensors. They are decoded only when
    someone asks for them.

    Attributes:
        dtypes: The type of each tensor in that list.
    """

    def __init__(self, concrete: ConcreteFunction) -> None:
        super().__init__(concrete.structured_outputs)
        self._output_type = concrete.function_type.output
        self.dtypes = [tensor.dtype for tensor in outputs_of(concrete)]
        leaves = tf.nest.flatten(self.spec)
        self._all_dense = all(
            isinstance(leaf, tf.TensorSpec) and leaf.dtype not in tensors.OPAQUE for leaf in leaves
        )
        self._one_tensor = self._all_dense and isinstance(self.spec, tf.TensorSpec)
        self._dataset_positions = set()
        position = 0
        for leaf in leaves:
            if isinstance(leaf, tf.data.DatasetSpec):
                self._dataset_positions.add(position)
            if isinstance(leaf, tf.TypeSpec):
                position += len(leaf.flatten())

    def make_sendable(self, outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Replaces each dataset in `outputs` by its serialized graph, while a graph is being built.

        A dataset tensor cannot leave the process that made it. `as_tensors` rebuilds the dataset.
        """
        return [
            tf.raw_ops.DatasetToGraphV2(input_dataset=tensor, strip_device_assignment=True)
            if position in self._dataset_positions
            else tensor
            for position, tensor in enumerate(outputs)
        ]

    def as_tensors(self, result: Sequence[bytes]) -> Any:
        flat = [
            tf.raw_ops.DatasetFromGraph(
                graph_def=tensors.decode_tensor(result[position], tf.string)
            )
            if position in self._dataset_positions
            else tensors.decode_tensor(result[position], dtype)
            for position, dtype in enumerate(self.dtypes)
        ]
        return self._output_type.from_tensors(iter(flat))

    def as_arrays(self, result: Sequence[bytes]) -> Any:
        if self._one_tensor:
            return tensors.decode_array(result[0])
        if self._all_dense:
            arrays = [tensors.decode_array(result[i]) for i in range(len(self.dtypes))]
            return tf.nest.pack_sequence_as(self.spec, arrays)
        return super().as_arrays(result)


def _without_name(spec: Any) -> Any:
    """Returns `spec` with no name, if it is a `TensorSpec`.

    TensorFlow compares the names of specs, so a named one would not fit a concrete function that
    was traced for a tensor.
    """
    return tf.TensorSpec(spec.shape, spec.dtype) if type(spec) is tf.TensorSpec else spec
