"""Every private TensorFlow import and attribute that psclient relies on.

A new TensorFlow release should break this file and `wire.py`, and no other.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism import function_type
from tensorflow.core.function.trace_type import default_types
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import input_lib, ps_values, sharded_variable
from tensorflow.python.distribute.coordinator import coordinator_context, remote_value, values
from tensorflow.python.eager import cancellation, context, executor
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    polymorphic_function,
)
from tensorflow.python.framework import composite_tensor_gradient, func_graph, ops
from tensorflow.python.ops import handle_data_util, resource_variable_ops
from tensorflow.python.trackable import resource
from tensorflow.python.training.saving import saveable_object, saveable_object_util

EagerTensor = ops.EagerTensor
Function = polymorphic_function.Function
ConcreteFunction = concrete_function.ConcreteFunction
CancellationManager = cancellation.CancellationManager
cancellable_by = cancellation.CancellationManagerContext
copy_handle_data = handle_data_util.copy_handle_data
specs_of = func_graph.convert_structure_to_signature
iterator_spec = input_lib.get_iterator_spec_from_dataset
keyword_name = function_type.sanitize_arg_name

# A resource op with this `shared_name` names a new resource each time that it runs.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


# Tensors. The public ways to ask these things cost several times as much, on every `schedule`.


def tensor_type(tensor: tf.Tensor) -> tuple[int, tuple[int, ...]]:
    return tensor._datatype_enum(), tensor._shape_tuple()


def array_view(tensor: tf.Tensor) -> np.ndarray:
    """The tensor's own memory, not a copy."""
    array = tensor._numpy()
    return np.array(array, object) if isinstance(array, bytes) else np.asarray(array)


# The context.


def context_id() -> int:
    """The name under which this process's connection is known on every server."""
    return pywrap_tfe.TFE_GetContextId(context.context()._handle)


def connected_spec() -> dict[str, dict[int, str]]:
    """The tasks that TensorFlow is connected to, this process among them."""
    server_def = context.get_server_def()
    return {job.name: dict(job.tasks) for job in server_def.cluster.job} if server_def else {}


def update_cluster(spec: Mapping[str, Mapping[int, str]]) -> None:
    """Connects to exactly these tasks. Those that stay keep all that they hold."""
    server_def = copy.deepcopy(context.get_server_def())
    server_def.cluster.CopyFrom(
        tf.train.ClusterSpec({job: tasks for job, tasks in spec.items() if tasks}).as_cluster_def()
    )
    server_def.ClearField("cluster_device_filters")
    _lock_the_function_library()
    with _LIBRARY_LOCK:
        context.update_server_def(server_def)


class _Executor(executor.Executor):
    def __del__(self) -> None:
        """Never freed, since a change of the cluster may be looking at any of them."""


_spare_executors: list[_Executor] = []


@contextlib.contextmanager
def own_executor() -> Iterator[None]:
    """Threads share one executor, in which one's failed remote op can fail another's next op.

    Unlike `context.executor_scope`, this waits for nothing, so no frozen task can block it.
    """
    default = _default_executor()
    try:
        ours = _spare_executors.pop()
    except IndexError:
        ours = _Executor(pywrap_tfe.TFE_NewExecutor(False, True, 0))  # synchronous
    context.context().executor = ours
    try:
        yield
    finally:
        context.context().executor = default
        _spare_executors.append(ours)


@functools.cache
def _default_executor() -> _Executor:
    return _Executor(pywrap_tfe.TFE_ContextGetExecutorForThread(context.context()._handle))


_LIBRARY_LOCK = threading.RLock()


@functools.cache
def _lock_the_function_library() -> None:
    """A function that is registered on the tasks while they change fails, in whoever traced it."""

    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _LIBRARY_LOCK:
                return method(*args, **kwargs)

        return call

    for name in ("add_c_function", "add_function_def", "remove_function"):
        setattr(context.context(), name, locked(getattr(context.context(), name)))


# Variables and other resources.


def resource_holders(strategy: Any) -> list[tuple[Any, tf.Tensor]]:
    """Each live variable, table or other resource that has an eager handle, with that handle.

    Variables of other strategies are left out: touching one of a former cluster can segfault.
    """
    kinds = resource_variable_ops.BaseResourceVariable, resource.CapturableResource
    found = [
        (holder, vars(holder).get("_handle", vars(holder).get("_resource_handle_value")))
        for holder in instances_of(kinds)
        if vars(holder).get("_distribute_strategy") in (None, strategy)
    ]
    return [(holder, handle) for holder, handle in found if isinstance(handle, EagerTensor)]


def innermost(variable: Any) -> Any:
    """The real variable, inside the strategy's wrappers."""
    while isinstance(variable, ps_values.AggregatingVariable | ps_values.CachingVariable):
        variable = variable._v
    return variable


def partitions(variable: Any) -> list[tf.Variable]:
    """The parts of a variable that a partitioner has split. None, for anything else."""
    return (
        list(variable.variables) if isinstance(variable, sharded_variable.ShardedVariable) else []
    )


class _GradientOfParts(composite_tensor_gradient.CompositeTensorGradient):
    def get_gradient_components(self, variable: Any) -> list[tf.Tensor]:
        return [part.handle for part in variable.variables]

    def replace_gradient_components(self, variable: Any, gradients: Sequence[Any]) -> Any:
        return variable.join_gradients(gradients)


class _SavedInSlices(sharded_variable.ShardedVariable):
    """The way of saving that a Keras 3 variable asks of the one that it wraps."""

    def _serialize_to_tensors(self) -> dict[str, dict[str, Any]]:
        saveables = self._gather_saveables_for_checkpoint()["VARIABLE_VALUE"]("")
        specs: list[saveable_object.SaveSpec] = [saveable.specs[0] for saveable in saveables]
        return {"VARIABLE_VALUE": {spec.slice_spec: spec for spec in specs}}

    def _restore_from_tensors(self, tensors: Mapping[str, Sequence[tf.Tensor]]) -> None:
        for part, rows in zip(self.variables, tensors["VARIABLE_VALUE"], strict=True):
            with tf.device(part.device):
                part.assign(rows, read_value=False)


class ShardedHooks(_SavedInSlices):
    """Lets a gradient tape take a partitioned variable as one source."""

    __composite_gradient__ = _GradientOfParts()
    # TensorFlow itself saves in whichever way it finds first among the classes.
    _gather_saveables_for_checkpoint = _SavedInSlices._gather_saveables_for_checkpoint

    @property
    def handle(self) -> ShardedHooks:
        return self


def partition_as(kind: Any, strategy: Any, made: Callable[[Any], None]) -> None:
    """Makes the strategy's partitioned variables instances of `kind`, a `ShardedHooks`.

    Args:
        made: Is shown every variable that the strategy makes.
    """
    extended = strategy.extended
    original = type(extended)

    def create(next_creator: Any, **options: Any) -> Any:
        make = functools.partial(original._create_variable, extended, next_creator)
        if isinstance(options.get("colocate_with"), kind):
            variable = options["colocate_with"].create_alike(make, **options)
        else:
            variable = adopt(kind, make(**options))
        made(variable)
        return variable

    def update(variable: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        if not isinstance(variable, kind):
            return original._update(extended, variable, fn, args, kwargs, group)
        result = fn(variable, *args, **kwargs)  # it has no one device to be colocated with
        return result if group else (result,)

    extended._create_variable, extended._update = create, update
    _restore_every_slice()


@functools.cache
def _restore_every_slice() -> None:
    """TensorFlow saves all the slices that `_serialize_to_tensors` gives, but hands back one."""
    original = saveable_object_util.TrackableSaveable.restore

    def restore(saveable: Any, restored_tensors: Sequence[Any], restored_shapes: Any) -> Any:
        if isinstance(getattr(saveable._trackable, "_value", None), _SavedInSlices):
            restored_tensors = [restored_tensors]
        return original(saveable, restored_tensors, restored_shapes)

    saveable_object_util.TrackableSaveable.restore = restore


def adopt(kind: type, variable: Any) -> Any:
    if type(variable) is sharded_variable.ShardedVariable:
        variable.__class__ = kind
    return variable


def create_resource(holder: Any) -> tf.Tensor:
    return holder._create_resource()


def initialize_resource(holder: Any) -> None:
    holder._initialize()


# Functions.


def has_one_trace(fn: Any) -> bool:
    return isinstance(fn, ConcreteFunction) or fn.input_signature is not None


def default_arguments(fn: Any) -> Mapping[str, Any]:
    return fn._default_values if isinstance(fn, Function) else {}


def parameters(concrete: Any) -> list[Any]:
    """The parameters, in the order in which their tensors are passed."""
    return concrete.function_type._sorted_parameters


def repeated_inputs(concrete: Any) -> set[int]:
    """Positions among the flattened arguments where a variable appears for a second time."""
    aliases = [leaf._alias_id() for leaf in concrete.function_type.flat_inputs]
    return {i for i, alias in enumerate(aliases) if alias is not None and alias in aliases[:i]}


def branches(constraint: Any, value: Any) -> list[tuple[Any, Any]] | None:
    """Pairs the parts of a container's type with those of `value`. `None` if they do not pair."""
    if isinstance(constraint, default_types.Dict):
        if isinstance(value, Mapping) and value.keys() == constraint.mapping.keys():
            return [(constraint.mapping[key], value[key]) for key in sorted(value)]
        return None
    if isinstance(constraint, default_types.Attrs) and hasattr(value, "__attrs_attrs__"):
        value = [getattr(value, field.name) for field in value.__attrs_attrs__]
        constraint = constraint.named_attributes
    if isinstance(constraint, default_types.List):
        constraint = constraint.components_tuple
    elif isinstance(constraint, default_types.NamedTuple):
        constraint = constraint.attributes
    if isinstance(constraint, default_types.Tuple) and isinstance(value, list | tuple):
        if len(value) == len(constraint.components):
            return list(zip(constraint.components, value, strict=True))
    return None


def cast_to_tensors(constraint: Any, value: Any) -> list[tf.Tensor]:
    return constraint.to_tensors(constraint.cast(value, trace_type.InternalCastContext()))


def spec_fits(spec: Any, constraint: Any) -> bool:
    return trace_type.from_value(spec).is_subtype_of(constraint)


def outputs_of(concrete: Any) -> list[tf.Tensor]:
    """Without the intermediate tensors that taking its gradient adds to its graph's outputs."""
    return concrete.outputs[: len(concrete.function_type.flat_outputs)]


def graph_that_calls(concrete: Any) -> tf.Graph:
    """A graph with one call of `concrete`, whose inputs include what that has captured."""
    graph = func_graph.FuncGraph(concrete.graph.name)
    with graph.as_default():
        for parameter in concrete.inputs:
            graph.inputs.append(tf.compat.v1.placeholder(parameter.dtype, parameter.shape))
            copy_handle_data(parameter, graph.inputs[-1])
        graph.outputs += concrete._inference_function.call_flat(*graph.inputs)
    graph.control_outputs.append(graph.get_operations()[-1])
    return graph


def graph_of(build: Callable[..., tf.Tensor], specs: Sequence[tf.TensorSpec]) -> tf.Graph:
    """The graph of a pure function. Unlike a trace, it is not sent to every server."""
    graph = func_graph.FuncGraph(build.__name__)
    with graph.as_default():
        graph.inputs += [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        graph.outputs.append(build(*graph.inputs))
    return graph


def functions_of(graph: tf.Graph) -> dict[str, Any]:
    """The functions that ops of `graph` refer to. Each has a `graph` and a `cached_definition`."""
    return dict(graph._functions)


def make_function(name: str, specs: Sequence[tf.TensorSpec], build: Callable[..., Any]) -> Any:
    """A function like those of `functions_of`. `build` returns its outputs and its last op."""
    graph = func_graph.FuncGraph(name)
    with graph.as_default():
        graph.inputs += [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        graph.outputs, end = build(*graph.inputs)
    graph.control_outputs.append(end)
    return atomic_function.from_func_graph(f"{name}_psclient_{ops.uid()}", graph, {})


def add_op(
    kind: str,
    name: str,
    inputs: Sequence[tf.Tensor],
    controls: Sequence[tf.Operation],
    dtypes: Sequence[tf.DType],
    attrs: Mapping[str, Any],
    device: str,
    functions: Sequence[Any],
) -> tf.Operation:
    """Adds an op of any kind to the graph that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    for function in functions:
        graph._add_function_recursive(function)
    with graph.control_dependencies(controls), graph.device(device or None):
        return graph._create_op_internal(kind, list(inputs), dtypes, name=name, attrs=attrs)


def replace_input(op: tf.Operation, position: int, tensor: tf.Tensor) -> None:
    op._update_input(position, tensor)


def element_layout(element_spec: Any) -> tuple[tf.TensorSpec, ...]:
    """The tensors in which an iterator hands over one element."""
    return tuple(structure.get_flat_tensor_specs(element_spec))


def plain_spec(element_spec: Any) -> Any:
    """With `None` where an element has `None`."""
    return tf.nest.map_structure(
        lambda spec: None if spec.value_type is type(None) else spec, element_spec
    )


def iterator_handle(iterator: Any) -> tf.Tensor:
    return iterator._iterator_resource


def dataset_function(source: Any) -> Any:
    """Traces a function, a dataset or a distributed dataset into a function that makes one."""
    return values.get_per_worker_dataset(source, None)._dataset_fn


# What TensorFlow expects of a coordinator.


class CoordinatorHooks:
    """The methods by which lookup tables and per-worker variables find their copies."""

    create_per_worker_resource: Callable[..., Any]

    def _create_per_worker_resources(self, fn: Any, args: Any = None, kwargs: Any = None) -> Any:
        return self.create_per_worker_resource(fn, args, kwargs)

    _create_per_worker_variables = _create_per_worker_resources


class PerWorkerHooks(values.PerWorkerValues):
    """Lets TensorFlow index a per-worker value by worker."""

    replicas: Any

    def __init__(self) -> None:
        """The base class would fix the set of workers."""

    @property
    def _values(self) -> Any:
        return self.replicas


class ReplicaHooks(remote_value.RemoteValue):
    """Lets TensorFlow read one worker's copy. `value` raises what there is to raise."""

    value: Callable[[], Any]
    _status = remote_value.RemoteValueStatus.READY

    def _get_error(self) -> None:
        return None

    def _get_values(self) -> Any:
        return self.value()


def attach(strategy: Any, client: Any) -> None:
    """Makes `client` the strategy's coordinator, and the heir of any that it had."""
    previous = strategy._cluster_coordinator
    if isinstance(previous, tf.distribute.coordinator.ClusterCoordinator):
        previous.join()
        previous._cluster.stop()
    strategy._cluster_coordinator = client
    strategy.extended._used_with_coordinator = True
    if previous is None:
        return
    for thing in instances_of((ps_values.DistributedTable, ps_values.PerWorkerVariable)):
        if vars(thing).get("_coordinator") is not previous:
            continue
        thing._coordinator = client
        if isinstance(thing, ps_values.DistributedTable):
            thing._distributed_table = None
            thing._maybe_build_distributed_table()
        elif thing._per_worker_vars:
            thing._per_worker_vars = None
            thing._maybe_create_per_worker_vars()


def instances_of(kinds: type | tuple[type, ...]) -> list[Any]:
    # Not `isinstance`, which would wake every lazy module and trip over every dead proxy.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]


def resolver_of(strategy: Any) -> Any:
    return strategy._cluster_resolver


@contextlib.contextmanager
def tracing_scope(strategy: Any) -> Iterator[None]:
    """The strategy's scope, without its warning that a function is not being scheduled."""
    extended = strategy.extended
    before, extended._being_scheduled = extended._being_scheduled, True
    try:
        with strategy.scope():
            yield
    finally:
        extended._being_scheduled = before


@contextlib.contextmanager
def dispatching_to(worker: Any) -> Iterator[None]:
    """Tells this thread's TensorFlow calls which `worker.worker_index` they are for."""
    local = coordinator_context._dispatch_context
    before = coordinator_context.get_current_dispatch_context()
    local.current = coordinator_context.DispatchContext(worker)
    try:
        with own_executor():
            yield
    finally:
        local.current = before


def dispatch_target() -> Any:
    """The `worker` of the enclosing `dispatching_to`, or `None`."""
    current = coordinator_context.get_current_dispatch_context()
    return current and current.worker
