"""The signature that a Keras 3 model is exported with. Keras's own describes dense tensors only.

Covered by `tests/serving/test_signatures.py`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src import export
from keras.src.export import export_utils

from psclient.kinds import Structure
from psclient.tfcompat.keras.graphs import graph_of

_COMPOSITES = tf.RaggedTensorSpec, tf.SparseTensorSpec
_inputs: weakref.WeakKeyDictionary[Any, Structure] = weakref.WeakKeyDictionary()


def note_inputs(model: keras.Model, specs: Structure) -> None:
    """Records what a model is trained on. Keras keeps only the shapes of a subclass's inputs."""
    _inputs[model] = specs


@functools.cache
def keep_composite_inputs() -> None:
    """Has `model.export` take a ragged or sparse input as that, from now on in this process."""
    original = export.export_saved_model

    def export_saved_model(
        model: Any, filepath: Any, verbose: Any = None, input_signature: Any = None, **options: Any
    ) -> None:
        known = _known_signature(model) if input_signature is None else input_signature
        if not any(isinstance(_composite_or_given(x), _COMPOSITES) for x in tf.nest.flatten(known)):
            return original(model, filepath, verbose, input_signature, **options)
        archive, _ = archive_of(model, known)
        archive.write_out(filepath, verbose=verbose is None or verbose)

    export.export_saved_model = export_saved_model


def archive_of(model: keras.Model, signature: Any = None) -> tuple[Any, Any]:
    """Returns an archive that has a model as its endpoint `serve`, and the trace of that."""
    signature = _known_signature(model) if signature is None else signature
    if signature is None:  # Keras would guess floats, which round large ids
        raise ValueError(
            f"The types of the inputs of {model.name} are not known. Pass input_signature, or give "
            "the model a keras.Input."
        )
    if not isinstance(signature, list | tuple):
        raise ValueError(f"input_signature must be a list of arguments, not {signature!r}.")
    specs = [*keras.tree.map_structure(_spec_of, signature)]
    archive = keras.export.ExportArchive()
    if not any(isinstance(spec, _COMPOSITES) for spec in tf.nest.flatten(specs)):
        serve = archive.track_and_add_endpoint("serve", model, specs)
        return archive, serve.get_concrete_function()
    serve = tf.function(model.__call__, input_signature=specs, autograph=False)
    trace = serve.get_concrete_function()
    archive.track(model)
    archive.add_endpoint("serve", serve)

    def serve_components(*tensors: tf.Tensor) -> Any:
        return serve(*tf.nest.pack_sequence_as(specs, tensors, expand_composites=True))

    archive.add_endpoint("serving_default", serve_components, _components(model, specs))
    return archive, trace


def _known_signature(model: keras.Model) -> list[Any] | None:
    """Returns the inputs of a model's graph, or else the specs of the batches that it has had."""
    if graph_of(model):
        return [(vars(model).get("_functional") or model)._inputs_struct]
    return [tf.nest.map_structure(_of_any_size, _inputs[model])] if model in _inputs else None


def _of_any_size(batch: Any) -> Any:
    return batch._unbatch()._batch(None) if batch and batch.shape.rank else batch


def _composite_or_given(given: Any) -> Any:
    if isinstance(given, keras.KerasTensor) and (given.sparse or getattr(given, "ragged", False)):
        shape = None, *given.shape[1:]
        if given.sparse:
            return tf.SparseTensorSpec(shape, given.dtype)
        splits = given.row_splits_dtype or "int64"
        return tf.RaggedTensorSpec(shape, given.dtype, given.ragged_rank, splits)
    return given


def _spec_of(given: Any) -> tf.TypeSpec:
    spec = _composite_or_given(given)
    return spec if isinstance(spec, _COMPOSITES) else export_utils.make_tf_tensor_spec(given)


def _components(model: keras.Model, specs: Sequence[Any]) -> list[tf.TensorSpec]:
    """Returns the dense tensors that a signature takes for some inputs, named after those."""
    graph, found = graph_of(model), []
    leaves = keras.tree.flatten_with_path(specs)
    for number, (path, spec) in enumerate(leaves):
        name = graph.inputs[number].name if graph else f"input_{number}"
        name = getattr(spec, "name", None) or (path[-1] if isinstance(path[-1], str) else name)
        parts, ends = tf.nest.flatten(spec, expand_composites=True), [""]
        if isinstance(spec, tf.SparseTensorSpec):
            ends = ["_indices", "_values", "_dense_shape"]
        elif isinstance(spec, tf.RaggedTensorSpec):
            ends = ["_values", "_row_splits", *(f"_row_splits_{n}" for n in range(2, len(parts)))]
        pairs = zip(parts, ends, strict=False)
        found += [tf.TensorSpec(part.shape, part.dtype, name + end) for part, end in pairs]
    return found
