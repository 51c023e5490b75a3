"""Turning the arguments of `schedule` into a closure."""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient import units
from psclient.core.cached_values import CachedValue
from psclient.core.closure import Closure, FunctionStats
from psclient.core.placement import Placement, ResourceAmounts
from psclient.rpc import large_tensors, tensors
from psclient.submit.arguments import DeferredTensor, copy_arrays
from psclient.submit.cached_tensors import CachedTensors, size_of_result
from psclient.submit.tracing import TracedFunction, Tracer
from psclient.tfcompat.eager import tensor_type
from psclient.tfcompat.tracing.functions import ConcreteFunction, Function
from psclient.values.outputs import OutputDecoder
from psclient.values.per_worker import PerWorkerValues
from psclient.values.remote_value import RemoteValue, check_priority, closure_of

_TRACEABLE = (Function, ConcreteFunction)
_OPAQUE_ENUMS = {dtype.as_datatype_enum for dtype in tensors.OPAQUE}
_PLAIN_DECODER = OutputDecoder()


class TracedWork(NamedTuple):
    """A concrete function, with the inputs of one closure.

    Attributes:
        concrete: The function.
        traced: What psclient knows about that function.
        inputs: An eager tensor or a `DeferredTensor` for each input that it has not captured.
            A plain callable's calls give the captured ones too.
        varying_positions: The positions in `inputs` that may differ within a fused call.
        cached_inputs: The inputs that a worker keeps a copy of, by position.
    """

    concrete: Any
    traced: TracedFunction
    inputs: list[Any]
    varying_positions: tuple[int, ...]
    cached_inputs: Mapping[int, CachedValue] = {}


class PlainWork(NamedTuple):
    """A Python function that is not a `tf.function`, with the arguments of one closure.

    Its Python code runs in the client, on the worker's thread. Each op is a round trip.

    Attributes:
        name: The function's name, for messages.
        describe: Returns what psclient knows about a concrete function that `fn` calls.
    """

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    name: str
    describe: Callable[[Any], TracedFunction]


def check_call(fn: Any, args: Any, kwargs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Checks the types of all three. Returns `args` and `kwargs`, with `None` made empty."""
    if not callable(fn):
        raise ValueError(f"Expected a tf.function or another callable, not {fn!r}.")
    if args is None:
        args = ()
    elif not isinstance(args, tuple | list):
        raise ValueError(
            f"args must be a tuple or a list, not {type(args).__name__}. For a single argument, "
            "write args=(value,)."
        )
    if kwargs is None:
        kwargs = {}
    elif not isinstance(kwargs, Mapping):
        raise ValueError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    return args, kwargs


class ClosureMaker:
    """Makes a closure from a function and its arguments.

    It traces the function and checks the arguments at once, so that a mistake raises in `schedule`.

    Args:
        tracer: Finds the concrete function.
        cached_tensors: Says which arguments the workers keep.
        fuse: Whether several closures may share one remote call.
    """

    def __init__(self, tracer: Tracer, cached_tensors: CachedTensors, *, fuse: bool) -> None:
        self._cached_tensors = cached_tensors
        self._tracer = tracer
        self._fuse = fuse
        self._warned = False

    def make(self, fn: Any, args: Any, kwargs: Any) -> tuple[Closure, OutputDecoder]:
        """Returns the closure for `fn(*args, **kwargs)`, and the decoder of its result."""
        args, kwargs = check_call(fn, args, kwargs)
        if not tf.executing_eagerly():
            raise RuntimeError("schedule cannot be called inside a tf.function.")
        if not isinstance(fn, _TRACEABLE):
            return self._make_plain(fn, args, kwargs), _PLAIN_DECODER

        concrete, traced = self._tracer.find(fn, args, kwargs)
        inputs = traced.binder.bind(fn, args, kwargs)
        # Closures can be fused only if they agree on these inputs, which a call passes once.
        shared_inputs: list[tuple[int, object]] = []
        varying, cached_inputs, input_closures, unknown_sizes, size = [], {}, [], [], 0
        for position, tensor in enumerate(inputs):
            if type(tensor) is not DeferredTensor:
                if tensor_type(tensor)[0] in _OPAQUE_ENUMS:
                    shared_inputs.append((position, id(tensor)))
                    continue
                size += (own_size := tensors.size_of(tensor))
                if own_size > large_tensors.CHUNK_BYTES:  # it is sent ahead of its call
                    shared_inputs.append((position, id(tensor)))
                    continue
            elif isinstance(tensor.source, PerWorkerValues):
                shared_inputs.append((position, tensor))
                continue
            else:
                spec = concrete.inputs[position]
                input_closures.append(closure_of(tensor.source))
                if spec.dtype in tensors.OPAQUE:
                    shared_inputs.append((position, tensor))
                    continue
                if cached_tensor := self._cached_tensors.find_or_add(tensor, spec):
                    cached_inputs[position] = cached_tensor
                    shared_inputs.append((position, cached_tensor))
                    continue
                if (known_size := tensors.size_of_spec(spec)) is None:
                    unknown_sizes.append(tensor)
                size += known_size or 0
            varying.append(position)
        if size > large_tensors.LIMIT_BYTES:
            traced.binder.check_sizes(fn, args, kwargs)
        fusion_key = (traced, *shared_inputs) if self._fuse and traced.fusible else None
        work = TracedWork(concrete, traced, inputs, tuple(varying), cached_inputs)
        closure = Closure(work, (), traced.stats, fusion_key, size)
        if input_closures:
            closure.inputs = _distinct(input_closures)
            closure.cached_values = _distinct(cached_inputs.values())
        if unknown_sizes:
            closure.late_size = lambda: sum(map(size_of_result, unknown_sizes))
        return closure, traced.decoder

    def _make_plain(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Closure:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{fn!r} is not a tf.function, so its Python runs in the client, each of its ops "
                "is a round trip to the worker, and it is never fused. Decorate it with "
                "@tf.function to make it fast.",
                stacklevel=4,
            )
        name, size = str(getattr(fn, "__name__", type(fn).__name__)), 0
        for parameter, value in _by_parameter(fn, name, args, kwargs).items():
            leaves = tf.nest.flatten(value)  # a variable stays where it is
            size += tensors.size_in([leaf for leaf in leaves if not isinstance(leaf, tf.Variable)])
            large_tensors.check_size(f"The argument {parameter!r} of {name}", size)
        args, kwargs = copy_arrays((tuple(args), dict(kwargs)))
        leaves = tf.nest.flatten((args, kwargs))
        input_closures = [closure_of(leaf) for leaf in leaves if isinstance(leaf, RemoteValue)]
        work = PlainWork(fn, args, kwargs, name, self._tracer.describe)
        return Closure(work, _distinct(input_closures), FunctionStats(name=name))


def _by_parameter(
    fn: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Mapping[Any, Any]:
    """Returns the arguments by the names that `fn` has for them, or raises `TypeError`."""
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        try:
            return inspect.signature(fn, follow_wrapped=False).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"The arguments do not fit {name}: {error}.") from None
    return {**dict(enumerate(args)), **kwargs}


def _distinct(things: Collection[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(things))


def apply_options(
    closure: Closure, priority: Any, worker: Any, prefer: Any, resources: Any, timeout: Any
) -> None:
    """Checks the options of `schedule`, and sets the closure's priority, placement and timeout."""
    closure.priority = check_priority(priority)
    if timeout is not None and (seconds := units.check_seconds("timeout", timeout)) < math.inf:
        closure.timeout = seconds
    if worker is not None and prefer is not None:
        raise ValueError("Pass worker or prefer, not both.")
    if worker is not None or prefer is not None or resources is not None:
        closure.placement = Placement(
            None if worker is None else units.check_count("worker", worker, least=0),
            None if prefer is None else units.check_count("prefer", prefer, least=0),
            ResourceAmounts.of(units.parse_resources(resources)),
        )
