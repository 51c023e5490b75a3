"""A variable whose value TensorFlow does not hold, and the Python ops that reach that value.

Such a variable has a handle in the client, whose resource is never made. Each of its ops takes that
handle, so TensorFlow orders the ops, captures the variable and finds its gradient as for any other.
In a SavedModel it is an ordinary variable. Covered by `tests/variables/test_stored.py`.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.function.trace_type import default_types
from tensorflow.python.eager import record as tapes
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops, script_ops
from tensorflow.python.saved_model import save_context
from tensorflow.python.training.saving.saveable_object import SaveSpec

from psclient.tfcompat.attributes import attributes_set

has_tape = tapes.could_possibly_record
note_use = resource_variable_ops.variable_accessed
"""Tells the gradient tapes, and the function that is being traced, that a variable is used."""

_TOKEN = "psclient-variable-"
_numbers = itertools.count()
# TensorFlow has an op for each of these, which only a real variable can take.
_RARE_WRITES = (
    *(f"scatter_{how}" for how in ("max", "min", "mul", "div")),
    *(f"scatter_nd_{how}" for how in ("update", "max", "min")),
    "batch_scatter_update",
    "_strided_slice_assign",
)


def is_exporting() -> bool:
    """Returns whether a function is being traced for a SavedModel."""
    return save_context.in_save_context() and not tf.executing_eagerly()


class ResourcelessVariable(resource_variable_ops.BaseResourceVariable):
    """A base class whose subclass says how to read and write. All else follows from that.

    Args:
        exported_shape: Its shape in a SavedModel.
    """

    def __init__(
        self, name: str, shape: Any, dtype: Any, exported_shape: Any, options: Mapping[str, Any]
    ) -> None:
        self._exported_shape = tf.TensorShape(exported_shape)
        with tf.init_scope(), _unplaced(), tf.device("CPU:0"):
            handle = _new_handle(exported_shape, dtype)
            name = f"{ops.get_name_scope()}/{name}".lstrip("/")
        super().__init__(
            shape=shape,
            dtype=dtype,
            handle=handle,
            handle_name=name,
            unique_id=f"{name}_{ops.uid()}",
            trainable=options["trainable"],
            distribute_strategy=options["distribute_strategy"],
        )
        _tell_the_tracing_function(self)

    def read_whole(self) -> tf.Tensor:
        raise NotImplementedError

    def read_rows(self, ids: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def write_whole(self, value: tf.Tensor, *, add: bool) -> Any:
        """Replaces the value, or adds to it. In a graph it returns the op."""
        raise NotImplementedError

    def write_rows(self, ids: tf.Tensor, values: tf.Tensor, *, add: bool) -> Any:
        raise NotImplementedError

    def write_changes(self, old: tf.Tensor, new: tf.Tensor) -> Any:
        """Replaces each element that is still `old`, so that it undoes no other writer's work."""
        raise NotImplementedError

    def slices(self) -> Mapping[str, Any]:
        """Returns the parts that TensorFlow's own saver reads and writes, by their slice.

        Each has a `device`, a `read` and a `write`. With none, the whole passes through the client.
        """
        return {}

    def exported_resources(self) -> list[Any]:
        """Returns the resources that a SavedModel needs beside it."""
        return []

    # The public methods of a variable.

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if is_exporting():
            return super().sparse_read(indices, name)
        return self.read_rows(tf.convert_to_tensor(indices))

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.raw_ops.GatherNd(params=self.value(), indices=indices, name=name)

    def is_initialized(self, name: str | None = None) -> tf.Tensor:
        return tf.constant(True)

    def assign(
        self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        if is_exporting():
            return super().assign(value, use_locking, name, read_value)
        op = self.write_whole(self._fitting(value), add=False)
        return self if read_value else op

    def assign_add(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        if is_exporting():
            return super().assign_add(delta, use_locking, name, read_value)
        op = self.write_whole(self._fitting(delta), add=True)
        return self if read_value else op

    def assign_sub(self, delta: Any, *args: Any, **options: Any) -> Any:
        return self.assign_add(0 - self._fitting(delta), *args, **options)

    def scatter_update(self, sparse_delta: Any, use_locking: bool = False, name: Any = None) -> Any:
        if is_exporting():
            return super().scatter_update(sparse_delta, use_locking, name)
        self.write_rows(*self._ids_and_rows(sparse_delta), add=False)
        return self

    def scatter_add(self, sparse_delta: Any, use_locking: bool = False, name: Any = None) -> Any:
        if is_exporting():
            return super().scatter_add(sparse_delta, use_locking, name)
        self.write_rows(*self._ids_and_rows(sparse_delta), add=True)
        return self

    def scatter_sub(self, sparse_delta: Any, use_locking: bool = False, name: Any = None) -> Any:
        ids, rows = self._ids_and_rows(sparse_delta)
        return self.scatter_add(tf.IndexedSlices(0 - rows, ids))

    def scatter_nd_add(self, indices: Any, updates: Any, name: Any = None) -> Any:
        indices, updates = tf.convert_to_tensor(indices), tf.convert_to_tensor(updates, self.dtype)
        shape = tf.constant(self.shape.as_list(), indices.dtype)
        return self.assign_add(tf.scatter_nd(indices, updates, shape))

    def scatter_nd_sub(self, indices: Any, updates: Any, name: Any = None) -> Any:
        return self.scatter_nd_add(indices, 0 - tf.convert_to_tensor(updates, self.dtype))

    def _fitting(self, value: Any) -> tf.Tensor:
        value = tf.convert_to_tensor(value, self.dtype)
        if not self.shape.is_compatible_with(value.shape):
            raise ValueError(
                f"A value of the shape {value.shape} does not fit {self.name}, whose shape is "
                f"{self.shape}."
            )
        return value

    def _ids_and_rows(self, delta: Any) -> tuple[tf.Tensor, tf.Tensor]:
        if not isinstance(delta, tf.IndexedSlices):
            raise TypeError(f"sparse_delta must be a tf.IndexedSlices, not {delta!r}.")
        ids, rows = (
            tf.convert_to_tensor(delta.indices),
            tf.convert_to_tensor(delta.values, self.dtype),
        )
        if rows.shape.rank == 0:
            row = tf.constant(self.shape[1:].as_list(), tf.int32)
            rows = tf.broadcast_to(rows, tf.concat([tf.shape(ids), row], 0))
        return ids, rows

    # TensorFlow's hooks.

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        return super()._read_variable_op(no_copy) if is_exporting() else self.read_whole()

    def __tf_tracing_type__(self, context: Any) -> Any:
        """Has a function that is given it capture it, since no stand-in could reach its value."""
        return _Itself(self)

    def _serialize_to_tensors(self) -> dict[str, Any]:
        def spec(text: str, read: Callable[[], tf.Tensor], device: str) -> SaveSpec:
            return SaveSpec(read, text, "", self.dtype, device)

        found = {text: spec(text, part.read, part.device) for text, part in self.slices().items()}
        return {"VARIABLE_VALUE": found or {"": spec("", self.value, self.handle.device)}}

    def _restore_from_tensors(self, tensors: Mapping[str, Any]) -> None:
        parts, values = self.slices(), tensors["VARIABLE_VALUE"]
        if isinstance(values, Mapping):
            values = [values[text] for text in parts]
        values = tf.nest.flatten(values)
        if len(values) == 1:
            self._fitting(values[0])
        if not parts:
            self.assign(*values)
        for part, value in zip(parts.values(), values, strict=False):
            part.write(value)

    def _export_to_saved_model_graph(self, *args: Any, **options: Any) -> Any:
        with attributes_set(self, _shape=self._exported_shape):
            return super()._export_to_saved_model_graph(*args, **options)

    def _write_object_proto(self, proto: Any, options: Any) -> None:
        with attributes_set(self, _shape=self._exported_shape):
            super()._write_object_proto(proto, options)


class _Itself(default_types.Weakref):
    """The type of an argument that only the very same variable has."""

    def __init__(self, variable: Any) -> None:
        self._ref, self._ref_hash = weakref.ref(variable), id(variable)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self._ref() is other._ref() is not None

    def __hash__(self) -> int:
        return self._ref_hash

    def cast(self, value: Any, _: Any) -> Any:
        if value is not self._ref():
            raise ValueError("This trace is for another variable.")
        return value


def _through_a_copy(name: str) -> Callable[..., Any]:
    """Returns a method that has an ordinary copy of the whole variable do what `name` does."""

    def method(self: ResourcelessVariable, *args: Any, **options: Any) -> Any:
        copy = resource_variable_ops.BaseResourceVariable(
            shape=self.shape, dtype=self.dtype, handle=_new_handle(self.shape, self.dtype)
        )
        copy._trainable = False
        copy.assign(old := self.value())
        getattr(copy, name)(*args, **options)
        self.write_changes(old, copy.value())
        return self

    return method


for _name in _RARE_WRITES:
    setattr(ResourcelessVariable, _name, _through_a_copy(_name))


class ExportedResource(tf.saved_model.experimental.TrackableResource):
    """A base class for a resource that exists only in a SavedModel, which fills it as it loads.

    Functions that are traced for an export capture `handle`, which here refers to nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        with tf.init_scope(), _unplaced(), tf.device("CPU:0"):
            name = resource_variable_ops.context.anonymous_name()
            self.handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=name)
        self._resource_handle, self.shared_name = self.handle, uuid.uuid4().hex

    def create(self) -> tf.Tensor:
        """Adds the ops that make it, and returns its handle."""
        raise NotImplementedError

    def fill(self) -> None:
        """Adds the ops that run once the variables have been restored."""

    def _create_resource(self) -> tf.Tensor:
        return self.create()

    def _initialize(self) -> None:
        self.fill()

    def _destroy_resource(self) -> None:
        if is_exporting():
            tf.raw_ops.DestroyResourceOp(resource=self.handle)


def _tell_the_tracing_function(variable: ResourcelessVariable) -> None:
    """Has a `tf.function` that makes a variable trace again, as it does for an ordinary one.

    Its first trace may hold what is true only before the variable exists, such as a first loss
    scale. See `test_a_step_that_makes_variables_is_traced_again`.
    """
    for _, creator in reversed(ops.get_default_graph()._variable_creator_stack):
        if getattr(creator, "__name__", "") == "variable_capturing_scope":
            made = inspect.getclosurevars(creator).nonlocals["created_variables"]
            return made.append(weakref.ref(variable))


def _new_handle(shape: Any, dtype: Any) -> tf.Tensor:
    in_graph = not tf.executing_eagerly()
    name = resource_variable_ops.context.anonymous_name() if in_graph else None
    return resource_variable_ops._variable_handle_from_shape_and_dtype(
        shape, dtype, name, None, in_graph
    )


@contextlib.contextmanager
def _unplaced() -> Iterator[None]:
    with ops.colocate_with(None, ignore_existing=True), tf.device(None):
        yield


def python_op(
    function: Callable[..., Sequence[Any]],
    variables: Sequence[ResourcelessVariable],
    operands: Sequence[tf.Tensor],
    result: tf.TensorSpec | None = None,
    *,
    writes: bool,
    gradient: Callable[..., Any] | None = None,
) -> Any:
    """Runs `function(*operands)` on arrays in the client, as one op that uses some variables.

    Args:
        function: Returns a list that has the result, if there is one.
        gradient: Takes that of the result, and the operands. It returns that of the first variable.

    Returns:
        The result. If there is none, it is the op in a graph, and otherwise `None`.
    """
    for variable in variables if gradient else ():
        note_use(variable)
    with tapes.stop_recording():
        if tf.executing_eagerly():
            # The identity is an op, by which a plain callable can be stopped.
            found = function(*(tf.identity(each).numpy() for each in operands))
            output = result and tf.convert_to_tensor(found[0], result.dtype)
        else:
            output = _in_graph(function, variables, operands, result, writes, gradient)
    if gradient:
        tapes.record_operation(
            "psclient",
            [output],
            [variables[0].handle],
            backward_function=lambda dy: [gradient(dy, *operands)],
            forward_function=None,
        )
    return output


def _in_graph(
    function: Callable[..., Any],
    variables: Sequence[ResourcelessVariable],
    operands: Sequence[tf.Tensor],
    result: tf.TensorSpec | None,
    writes: bool,
    gradient: Callable[..., Any] | None,
) -> Any:
    count, token = len(variables), f"{_TOKEN}{next(_numbers)}"

    def call(*inputs: Any) -> Any:
        return function(*inputs[count:])

    call.function = function  # type: ignore[attr-defined]
    script_ops._py_funcs._funcs[token] = call
    with _unplaced():
        inputs = [*(variable.handle for variable in variables), *operands]
        made = tf.raw_ops.PyFunc(input=inputs, token=token, Tout=[result.dtype] if result else [])
    op = made[0].op if result else made
    # The registry of tokens is weak. The handle lives as long as any function that has the op.
    variables[0].handle.__dict__.setdefault("_psclient_ops", []).append(call)
    if not writes:
        mark_read_only(op, range(count))
    if gradient:
        op._gradient_function = lambda op, dy: [
            gradient(dy, *map(tf.identity, op.inputs[count:])),  # which may be of another graph
            *[None] * (len(op.inputs) - 1),
        ]
    if result:
        made[0].set_shape(result.shape)
    return made[0] if result else op


def mark_read_only(op: tf.Operation, inputs: Sequence[int]) -> None:
    """Tells the tracing function that an op only reads the resources of some of its inputs."""
    op._set_attr("_read_only_resource_inputs", AttrValue(list={"i": inputs}))


def is_variable_token(token: bytes) -> bool:
    """Returns whether a `PyFunc` op with this token is one of `python_op`'s."""
    return token.startswith(_TOKEN.encode())


def function_of(token: bytes) -> Any:
    """Returns what `python_op` was given for the op with this token, or `None` for any other."""
    call = script_ops._py_funcs.get(token.decode()) if is_variable_token(token) else None
    return call and call.function
