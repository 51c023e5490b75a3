"""Turning the arguments of `schedule` into a closure."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient import units
from psclient.core.cached_values import CachedValue
from psclient.core.closure import Closure, FunctionStats
from psclient.core.placement import Placement, ResourceAmounts
from psclient.rpc import tensors
from psclient.submit.arguments import DeferredTensor
from psclient.submit.cached_tensors import CachedTensors, size_of_result
from psclient.submit.tracing import TracedFunction, Tracer
from psclient.tfcompat.eager import tensor_type
from psclient.tfcompat.functions import ConcreteFunction, Function
from psclient.values.outputs import Outputs
from psclient.values.per_worker import PerWorkerValues
from psclient.values.remote_value import RemoteValue, check_priority, closure_of

_TRACEABLE = (Function, ConcreteFunction)
_OPAQUE = {dtype.as_datatype_enum for dtype in tensors.OPAQUE}
_PLAIN_OUTPUTS = Outputs()


class TracedWork(NamedTuple):
    """A call of a concrete function.

    Attributes:
        inputs: An eager tensor or a `DeferredTensor` for each input that it has not captured.
        own: The positions in `inputs` that may differ among the members of a fused call.
        held: The inputs that a worker keeps a copy of, by position.
    """

    concrete: Any
    trace: TracedFunction
    inputs: list[Any]
    own: tuple[int, ...]
    held: Mapping[int, CachedValue] = {}


class PlainWork(NamedTuple):
    """A call of a Python function, whose ops run on the worker one by one."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def check_call(fn: Any, args: Any, kwargs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Returns `args` and `kwargs`, with `None` made empty."""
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
    """Traces, checks and flattens at the call of `schedule`, so that mistakes raise there."""

    def __init__(self, tracer: Tracer, cached_values: CachedTensors, *, fuse: bool) -> None:
        self._cached_tensors = cached_values
        self._tracer = tracer
        self._fuse = fuse
        self._warned = False

    def make(self, fn: Any, args: Any, kwargs: Any) -> tuple[Closure, Outputs]:
        args, kwargs = check_call(fn, args, kwargs)
        if not tf.executing_eagerly():
            raise RuntimeError("schedule cannot be called inside a tf.function.")
        if not isinstance(fn, _TRACEABLE):
            return self._plain(fn, args, kwargs), _PLAIN_OUTPUTS

        concrete, trace = self._tracer.find(fn, args, kwargs)
        inputs = trace.binder.bind(fn, args, kwargs)
        shared: list[tuple[int, object]] = []
        own, held, sources, unsized, size = [], {}, [], [], 0
        for position, tensor in enumerate(inputs):
            if type(tensor) is not DeferredTensor:
                if tensor_type(tensor)[0] in _OPAQUE:
                    shared.append((position, id(tensor)))
                    continue
                size += tensors.size_of(tensor)
            elif isinstance(tensor.source, PerWorkerValues):
                shared.append((position, tensor))
                continue
            else:
                spec = concrete.inputs[position]
                sources.append(closure_of(tensor.source))
                if spec.dtype in tensors.OPAQUE:
                    shared.append((position, tensor))
                    continue
                if cached := self._cached_tensors.of(tensor, spec):
                    held[position] = cached
                    shared.append((position, cached))
                    continue
                if (known := tensors.size_by(spec)) is None:
                    unsized.append(tensor)
                size += known or 0
            own.append(position)
        fusion_key = (trace, *shared) if self._fuse and trace.fusible else None
        work = TracedWork(concrete, trace, inputs, tuple(own), held)
        closure = Closure(work, (), trace.stats, fusion_key, size)
        if sources:
            closure.inputs, closure.cached_values = _distinct(sources), _distinct(held.values())
        if unsized:
            closure.late_size = lambda: sum(map(size_of_result, unsized))
        return closure, trace.outputs

    def _plain(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Closure:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{fn!r} is not a tf.function, so its Python runs in the client, each of its ops "
                "is a round trip to the worker, and it is never fused. Decorate it with "
                "@tf.function to make it fast.",
                stacklevel=4,
            )
        leaves = tf.nest.flatten((args, kwargs))
        sources = [closure_of(leaf) for leaf in leaves if isinstance(leaf, RemoteValue)]
        return Closure(
            PlainWork(fn, tuple(args), dict(kwargs)),
            _distinct(sources),
            FunctionStats(name=str(getattr(fn, "__name__", type(fn).__name__))),
        )


def _distinct(things: Collection[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(things))


def direct(
    closure: Closure, priority: Any, worker: Any, prefer: Any, resources: Any, timeout: Any
) -> None:
    """Checks the options of `schedule`, and gives them to the closure."""
    closure.priority = check_priority(priority)
    if timeout is not None and units.check_seconds("timeout", timeout) < math.inf:
        closure.timeout = timeout
    if worker is not None and prefer is not None:
        raise ValueError("Pass worker or prefer, not both.")
    if worker is not None or prefer is not None or resources is not None:
        closure.placement = Placement(
            None if worker is None else units.check_count("worker", worker, least=0),
            None if prefer is None else units.check_count("prefer", prefer, least=0),
            ResourceAmounts.of(units.parse_resources(resources)),
        )
