"""What psclient keeps about each concrete function, and finding it quickly."""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from psclient.core.closure import FunctionStats
from psclient.core.journal import Journal
from psclient.graphs.dataflow import Dataflow
from psclient.graphs.input_timing import time_input
from psclient.graphs.rewrite import rewrite
from psclient.graphs.routing import location_of_device
from psclient.graphs.wrappers import Wrapper, WrapperLayout
from psclient.rpc import tensors
from psclient.submit import arguments
from psclient.tfcompat.coordinator import tracing_scope
from psclient.tfcompat.functions import ConcreteFunction, has_one_trace
from psclient.values.outputs import TracedOutputs


class TracedFunction:
    """The facts about one concrete function. It does not keep that function alive.

    Attributes:
        fusible: Whether its outputs can go through the log of a fused call.
        seeded: Whether it has random ops with a fixed seed. Their state is in their kernels, so
            all its calls must use one graph, or each graph would repeat the other's numbers.
        tasks: The ps and client tasks that it places ops on by name, as `py_function` does.
    """

    def __init__(self, concrete: Any, rewrite: bool) -> None:
        self._rewrite = rewrite
        self.name = concrete.graph.name
        self.binder = arguments.ArgumentBinder(concrete)
        self.outputs = TracedOutputs(concrete)
        self.stats = FunctionStats(name=self.name)
        self.fusible = tensors.SERIALIZABLE.issuperset(self.outputs.dtypes)
        graph = concrete.graph.as_graph_def()
        nodes = [*graph.node, *itertools.chain(*(f.node_def for f in graph.library.function))]
        self.seeded = any(
            name in node.attr and node.attr[name].i for node in nodes for name in ("seed", "seed2")
        )
        self.tasks = {task for node in nodes if (task := location_of_device(node.device))}
        self._flow: Dataflow | None = None
        self._wrappers: dict[WrapperLayout, Wrapper] = {}
        self._lock = threading.Lock()

    def wrapper(self, concrete: Any, layout: WrapperLayout) -> Wrapper:
        with self._lock:
            if layout not in self._wrappers:
                self._flow = self._flow or self._dataflow(concrete)
                self._wrappers[layout] = Wrapper(self._flow, layout, self.outputs.portable)
            return self._wrappers[layout]

    def _dataflow(self, concrete: Any) -> Dataflow:
        flow = Dataflow.of(concrete)
        if self._rewrite:
            rewrite(flow)
        time_input(flow)
        return flow


class Tracer:
    """Finds the trace for a call. Asking TensorFlow each time would cost more than a fused run.

    Args:
        on_trace: Called before a new trace is used, since tracing may have made variables.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        journal: Journal,
        on_trace: Callable[[], object],
        *,
        rewrite: bool,
    ) -> None:
        self.rewrite = rewrite
        self._journal = journal
        self._on_trace = on_trace
        self._strategy = strategy
        self._lock = threading.RLock()
        self._traces: weakref.WeakKeyDictionary[Any, TracedFunction] = weakref.WeakKeyDictionary()
        self._shortcuts: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]
        self._shortcuts = weakref.WeakKeyDictionary()

    def find(
        self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, TracedFunction]:
        """Returns the concrete function that `fn` runs for these arguments, and its trace."""
        if isinstance(fn, ConcreteFunction):
            return fn, self._traces.get(fn) or self._trace(fn, time.perf_counter())
        try:
            key = None if has_one_trace(fn) else arguments.key_of((args, kwargs))
        except arguments.NoKey:
            return self._ask_tensorflow(fn, args, kwargs)
        shortcuts = self._shortcuts.get(fn) or self._shortcuts.setdefault(fn, {})
        return shortcuts.get(key) or arguments.remember(
            shortcuts, key, self._ask_tensorflow(fn, args, kwargs)
        )

    def _ask_tensorflow(
        self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, TracedFunction]:
        if has_one_trace(fn):
            args, kwargs = (), {}
        args = [arguments.specs_for_deferred(value) for value in args]
        kwargs = {name: arguments.specs_for_deferred(value) for name, value in kwargs.items()}
        with self._lock, tracing_scope(self._strategy):
            began = time.perf_counter()
            concrete = fn.get_concrete_function(*args, **kwargs)
        return concrete, self._trace(concrete, began)

    def _trace(self, concrete: Any, began: float) -> TracedFunction:
        with self._lock:
            if concrete not in self._traces:
                self._on_trace()
                self._traces[concrete] = TracedFunction(concrete, self.rewrite)
                self._journal.note_trace(concrete.graph.name, began)
            return self._traces[concrete]
