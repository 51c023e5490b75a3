"""The hooks by which TensorFlow's own savers write and read partitioned variables.

In a SavedModel a partitioned variable is one whole variable. TensorFlow traces each `tf.function`
again for that, and in those traces a stand-in for the whole takes the place of the parts.

Covered by `tests/tfcompat/test_variables.py` and `tests/serving/test_export.py`.
"""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import sharded_variable
from tensorflow.python.eager import context, def_function
from tensorflow.python.saved_model import save, signature_serialization
from tensorflow.python.trackable import data_structures, resource
from tensorflow.python.training.saving import saveable_object_util

from psclient.kinds import Trackable
from psclient.tfcompat.heap import instances_of
from psclient.tfcompat.keras.state import storage_of
from psclient.tfcompat.resourceless import ResourcelessVariable
from psclient.tfcompat.tracing.functions import traces_of
from psclient.tfcompat.variables import handle_of, strategy_of, unwrap_variable

VariablesWriter = Callable[
    [Any, Sequence[Any], str, tf.train.CheckpointOptions, Callable[[], object]], bool
]
"""Is given a SavedModel's view of its objects, those objects, where and how to write their state,
and a function that has TensorFlow write it. It returns `False` if it has called that."""

_this_thread = threading.local()  # `wrote` is set from our writing until the end of that export


class ExportedWhole(sharded_variable.ShardedVariable):
    """A base class for a partitioned variable that a SavedModel holds as one."""


@functools.cache
def patch_restoring_of_slices() -> None:
    """Makes `tf.train.Checkpoint` restore every part of a stored variable.

    TensorFlow saves all the slices that `_serialize_to_tensors` gives, but hands back only one.
    """
    original = saveable_object_util.TrackableSaveable.restore

    def restore(saveable: Any, restored_tensors: Sequence[Any], restored_shapes: Any) -> Any:
        if isinstance(storage_of(saveable._trackable), ResourcelessVariable):
            restored_tensors = [restored_tensors]
        return original(saveable, restored_tensors, restored_shapes)

    saveable_object_util.TrackableSaveable.restore = restore


@functools.cache
def intercept_export(write: VariablesWriter) -> None:
    """Has each SavedModel hold a partitioned variable once, and offers its variables to `write`.

    TensorFlow's own saver reads every part before it writes any. It also runs a function on all
    tasks and then waits for each, so it fails while a worker is lost.
    See `test_a_model_is_exported_while_a_worker_is_lost`.
    """
    build, wait = save._build_meta_graph, context.async_wait
    canonicalize = signature_serialization.canonicalize_signatures
    set_signature = save._AugmentedGraphView.set_signature
    map_resources = save._SaveableView.map_resources

    def build_meta_graph(*args: Any, **kwargs: Any) -> Any:
        _this_thread.wrote = False
        built = build(*args, **kwargs)
        saver, objects = built[2], built[4]
        view, own_save = saver._graph_view, saver.save

        def save_variables(path: str, options: tf.train.CheckpointOptions) -> None:
            by_tensorflow = functools.partial(own_save, path, options=options)
            _this_thread.wrote = write(view, objects, path, options, by_tensorflow)

        return (*built[:2], types.SimpleNamespace(save=save_variables), *built[3:])

    def async_wait() -> None:
        if not vars(_this_thread).pop("wrote", False):
            wait()

    def set_signature_and_relink(view: Any, *args: Any) -> None:
        set_signature(view, *args)
        objects, _ = view.breadth_first_traversal()
        if any(_is_ours(storage_of(each)) for each in objects):
            _link_each_variable_once(view, objects)
            _link_exported_resources(view, objects)
            _link_functions_to_state(view)

    def map_resources_without_copies(view: Any) -> Any:
        mapped = map_resources(view)
        _restore_what_is_read(mapped[0])
        return mapped

    def canonicalize_signatures(signatures: Any) -> Any:
        if isinstance(signatures, Mapping):
            return canonicalize({key: _on_wholes(each) for key, each in signatures.items()})
        return canonicalize(_on_wholes(signatures))

    save._build_meta_graph, context.async_wait = build_meta_graph, async_wait
    save._AugmentedGraphView.set_signature = set_signature_and_relink
    save._SaveableView.map_resources = map_resources_without_copies
    signature_serialization.canonicalize_signatures = canonicalize_signatures


def captured_resources(trace: Any) -> list[Any]:
    """Returns the lookup tables, and the like, that a concrete function uses."""
    owners = (getattr(each, "_parent_trackable", None) for each in trace.graph.external_captures)
    return [owner() for owner in owners if owner]


def _on_wholes(signature: Any) -> Any:
    """Returns a signature, traced again if it was traced earlier, and so reads parts or the store.

    See `test_every_way_of_exporting_writes_a_table_once`.
    """
    if not isinstance(signature, tf.types.experimental.ConcreteFunction):
        return signature
    captured = _captured_by([signature])
    if captured and captured & {*_wholes_by_part(), *_resourceless_handles()}:
        for function in instances_of(def_function.Function):
            if any(trace is signature for trace in traces_of(function)):
                if function.input_signature is not None:  # a trace has named its unnamed specs
                    return function.get_concrete_function()
                args, kwargs = signature.structured_input_signature
                return function.get_concrete_function(*args, **kwargs)
    return signature


def _link_each_variable_once(view: Any, objects: Sequence[Trackable]) -> None:
    """Points each link to the inside of a variable at that variable, so that it is written once.

    Keras lists both the model's variables and those that an earlier trace read. The latter are the
    parts of a partitioned variable, and what the strategy's wrappers hold. A part that an exported
    trace reads must stay. See `test_every_way_of_exporting_writes_a_table_once`.
    """
    variables = [thing for thing in objects if isinstance(thing, tf.Variable)]
    wholes, captured = _wholes_by_part(), _captured_by(objects)
    outermost = {id(thing): thing for thing in objects}
    for thing in objects:
        if (inside := unwrap_variable(storage_of(thing))) is not storage_of(thing):
            outermost[id(inside)] = thing
        elif isinstance(inside, ResourcelessVariable) and inside is not thing:
            outermost[id(inside)] = thing
        elif isinstance(inside, ExportedWhole):
            outermost.setdefault(id(inside), thing)
    for part in variables:
        handle = id(handle_of(unwrap_variable(part)))
        if (whole := wholes.get(handle)) is not None and handle not in captured:
            if id(whole) in outermost or id(whole._saving_variable.handle) in captured:
                outermost[id(part)] = outermost.get(id(whole), whole)
    for children in view._children_cache.values():
        children.update({name: outermost.get(id(to), to) for name, to in children.items()})


def _link_exported_resources(view: Any, objects: Sequence[Trackable]) -> None:
    """Links the root to the resources that stored variables need, so that it can be saved again.

    See `test_a_loaded_export_can_be_saved_again`.
    """
    stored = [each for each in map(storage_of, objects) if isinstance(each, ResourcelessVariable)]
    if found := [each for variable in stored for each in variable.exported_resources()]:
        view._children_cache[view.root]["_psclient_resources"] = data_structures.ListWrapper(found)


def _link_functions_to_state(view: Any) -> None:
    """Has the root's functions and signatures keep the variables and tables alive, once loaded.

    Otherwise `tf.saved_model.load(path).serve(x)` frees them before the call. See
    `test_a_split_table_of_any_type_is_exported`.
    """
    objects, _ = view.breadth_first_traversal()
    kinds = tf.Variable, ExportedWhole, resource.CapturableResource
    state = data_structures.ListWrapper([x for x in objects if isinstance(storage_of(x), kinds)])
    holders = def_function.Function, signature_serialization._SignatureMap
    for holder in [
        child for _, child in view.list_children(view.root) if isinstance(child, holders)
    ]:
        for _, trace in view.list_children(holder):
            view._children_cache[trace]["_psclient_state"] = state


def _restore_what_is_read(in_graph: Any) -> None:
    """Makes a Keras 3 variable on a ps and its inside the same variable of the exported graph.

    Keras makes a copy. A session, such as TensorFlow Serving's, would restore only that copy, and
    the model does not read it. See `test_every_way_of_exporting_writes_a_table_once`.
    """
    for thing in list(in_graph):
        if (stored := storage_of(thing)) is thing:
            continue
        if _is_ours(stored):
            in_graph[thing] = in_graph[stored]


def _wholes_by_part() -> dict[int, ExportedWhole]:
    """Returns each partitioned variable by the id of the handle of each of its parts."""
    return {
        id(handle_of(unwrap_variable(part))): whole
        for whole in instances_of(ExportedWhole)
        for part in whole._variables
    }


def _resourceless_handles() -> set[int]:
    return {id(variable.handle) for variable in instances_of(ResourcelessVariable)}


def _is_ours(thing: Trackable) -> bool:
    """Returns whether `thing` is a variable that a strategy has made, or that is in a store."""
    if isinstance(thing, ExportedWhole | ResourcelessVariable):
        return True
    return isinstance(thing, tf.Variable) and bool(strategy_of(unwrap_variable(thing)))


def _captured_by(objects: Sequence[Trackable]) -> set[int]:
    """Returns the id of each tensor that the traces among `objects` have captured."""
    traces = [each for each in objects if isinstance(each, tf.types.experimental.ConcreteFunction)]
    return {id(tensor) for trace in traces for tensor in trace.graph.external_captures}
