"""Tracing the scheduled functions, and what psclient keeps about each concrete function."""

from __future__ import annotations

import threading
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from psclient.core.closure import FunctionStats
from psclient.core.journal import Journal
from psclient.core.scheduler.fusion import CALL_SECONDS
from psclient.graphs.dataflow import Dataflow, spec_of
from psclient.graphs.gpus import drop_missing_gpus, fit_to_gpu
from psclient.graphs.iterator_reads import time_input
from psclient.graphs.routing import location_of_device
from psclient.graphs.store_steps import StoreStep
from psclient.graphs.whole_tables import LEAST_BYTES, WAY_OUT, describe, whole_tables
from psclient.graphs.wrappers import Wrapper, WrapperLayout
from psclient.rpc import large_tensors, tensors
from psclient.submit import arguments
from psclient.tfcompat.coordinator import tracing_scope
from psclient.tfcompat.tracing.function_definitions import nodes_of
from psclient.tfcompat.tracing.functions import ConcreteFunction, has_one_trace, outputs_of
from psclient.values.outputs import TracedOutputDecoder
from psclient.variables.registry import captured_parts, variable_registry

# A function with more ops than this is *large*. To start and end one of its calls costs several
# milliseconds, on the ps tasks too, so each call may be several times as long as usual. So may
# those of one with many stored variables, which end with a round trip of their own.
_MANY_NODES = 500
_MANY_STORED = 16
_LARGE_CALL_SCALE = 8


class TracedFunction:
    """The binder, decoder, measured cost and wrappers of one concrete function.

    It is not that function, and does not keep it alive.

    Attributes:
        name: The name of its graph, for messages.
        binder: Flattens arguments into its inputs.
        decoder: Decodes its results.
        stats: How long it takes and how much it returns. All its closures share this.
        fusible: Whether its outputs can be serialized, as they must be in a fused call.
        always_loops: Whether even a single closure runs in the graph of a fused call. That is so
            for a large function, whose second graph would take seconds to build. It is also so with
            random ops that have a fixed seed, since each graph would repeat the other's numbers.
        tasks: The ps and client tasks that it places ops on by name, as `py_function` does.
        whole_tables: The bytes that a step reads and writes of each table that it uses whole.
        uses_store: Whether its wrappers take the description of the worker's link as a last input.
        stored_inputs: The indexes of the inputs that they do not take, which that link stands for.
    """

    def __init__(self, concrete: Any, rewrite: bool) -> None:
        self._rewrite = rewrite
        self.name = concrete.graph.name
        sizes = (tensors.size_of_spec(spec_of(output)) for output in outputs_of(concrete))
        large_tensors.check_size(f"The result of {self.name}", sum(filter(None, sizes)))
        self.binder = arguments.ArgumentBinder(concrete)
        self.decoder = TracedOutputDecoder(concrete)
        self.fusible = tensors.SERIALIZABLE.issuperset(self.decoder.dtypes)
        graph = concrete.graph.as_graph_def()
        nodes = nodes_of(graph)
        seeded = any(
            name in node.attr and node.attr[name].i for node in nodes for name in ("seed", "seed2")
        )
        large = len(nodes) > _MANY_NODES
        captured = captured_parts(concrete).values()
        large = large or sum(use.is_stored for use in captured) > _MANY_STORED
        self.stats = FunctionStats(name=self.name, call_scale=_LARGE_CALL_SCALE if large else 1)
        self.always_loops = self.fusible and (seeded or large)
        self.tasks = {task for node in nodes if (task := location_of_device(node.device))}
        self._names_a_gpu = any("GPU" in node.device for node in nodes)
        self._flows: dict[tuple[int, bool], Dataflow] = {}  # for each kind of worker and placement
        self._unfitted: Dataflow | None = None
        self._wrappers: dict[WrapperLayout, Wrapper] = {}
        self._lock = threading.Lock()
        self.whole_tables: dict[str, int] = {}
        self.stored_inputs: set[int] = set()
        self.uses_store = False
        for use in captured:
            if use.is_stored and not all(map(variable_registry().has_part, use.parts)):
                raise ValueError(
                    f"{self.name} uses {use.entry.name}, which an earlier client made on other "
                    "servers. Make it again, in this client's scope."
                )
        if any(use.is_stored or use.entry.bytes >= LEAST_BYTES for use in captured):
            self._unfitted = self._make_dataflow(concrete)

    def wrapper(self, concrete: Any, layout: WrapperLayout) -> Wrapper:
        """Returns the graph in which a worker runs `concrete`. It is built once for each layout."""
        with self._lock:
            if layout not in self._wrappers:
                flow = self._flow_for(concrete, layout.gpus, layout.is_soft)
                seconds = self.stats.call_scale * CALL_SECONDS
                self._wrappers[layout] = Wrapper(flow, layout, self.decoder.make_sendable, seconds)
            return self._wrappers[layout]

    def _flow_for(self, concrete: Any, gpus: int, is_soft: bool) -> Dataflow:
        if not (flow := self._flows.get((gpus, is_soft))):
            flow, self._unfitted = self._unfitted or self._make_dataflow(concrete), None
            if gpus:
                fit_to_gpu(flow, is_soft=is_soft)
            if is_soft and self._names_a_gpu:
                drop_missing_gpus(flow, gpus)
            self._flows[gpus, is_soft] = flow
        return flow

    def _make_dataflow(self, concrete: Any) -> Dataflow:
        flow = Dataflow.of(concrete)
        step = StoreStep(flow, rewrite=self._rewrite)
        self.whole_tables = whole_tables(step.table_uses)
        self.stored_inputs, self.uses_store = step.lower(), bool(flow.link)
        time_input(flow)
        return flow


class Tracer:
    """Finds the concrete function for a call, and traces the function if there is none yet.

    It remembers the answers, because asking TensorFlow takes longer than a fused closure runs.

    Args:
        strategy: Functions are traced in its scope.
        journal: Records each trace, and the time that it took.
        on_trace: Called with a new trace before it is used, since tracing may have made variables.
        rewrite: The option of `Client` with this name.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        journal: Journal,
        on_trace: Callable[[Any], object],
        *,
        rewrite: bool,
    ) -> None:
        self.rewrite = rewrite
        self._journal = journal
        self._on_trace = on_trace
        self._strategy = strategy
        self._lock = threading.RLock()
        self._tables_warned_of: set[str] = set()
        self._noted = weakref.WeakSet[Any]()  # the traces that `on_trace` has been called with
        self._by_concrete = weakref.WeakKeyDictionary[Any, TracedFunction]()
        self._called_plainly = weakref.WeakKeyDictionary[Any, TracedFunction]()
        # What `find` has returned, by `tf.function` and then by the trace key of the arguments.
        self._by_arguments = weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]()

    def find(
        self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, TracedFunction]:
        """Returns the concrete function for these arguments, and what is known about it."""
        if isinstance(fn, ConcreteFunction):
            return fn, self._by_concrete.get(fn) or self._find_or_add(fn)
        try:
            key = None if has_one_trace(fn) else arguments.trace_key((args, kwargs))
        except arguments.NoTraceKeyError:
            return self._ask_tensorflow(fn, args, kwargs)
        by_key = self._by_arguments.get(fn) or self._by_arguments.setdefault(fn, {})
        return by_key.get(key) or arguments.add_to_cache(
            by_key, key, self._ask_tensorflow(fn, args, kwargs)
        )

    def trace(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Returns the concrete function alone, which is enough if another one will call it."""
        if has_one_trace(fn):
            args, kwargs = (), {}
        args = [arguments.specs_for_deferred(value) for value in args]
        kwargs = {name: arguments.specs_for_deferred(value) for name, value in kwargs.items()}
        with self._lock:
            with tracing_scope(self._strategy):
                began = time.perf_counter()
                concrete = fn.get_concrete_function(*args, **kwargs)
            self._note(concrete, began)
        return concrete

    def find_adapted(
        self, fn: Any, key: Hashable, adapt: Callable[..., Sequence[Any]], specs: Sequence[Any]
    ) -> Any:
        """Returns the concrete function of `fn(*adapt(*specs))`. It is traced once for each key."""

        def adapted(*args: Any) -> Any:
            return fn(*adapt(*args))

        adapted.__name__ = fn.__name__
        by_key = self._by_arguments.setdefault(fn, {})
        return by_key.get(key) or arguments.add_to_cache(
            by_key, key, self._ask_tensorflow(tf.function(adapted, autograph=False), specs, {})[0]
        )

    def forget_answers(self) -> None:
        """Has `find` ask TensorFlow again, which has dropped some traces."""
        self._by_arguments = weakref.WeakKeyDictionary()

    def describe(self, concrete: Any) -> TracedFunction:
        """Returns what is known about a function that a plain callable calls. It never waits."""
        known = self._by_concrete.get(concrete) or self._called_plainly.get(concrete)
        return known or self._called_plainly.setdefault(concrete, self._examine(concrete))

    def _examine(self, concrete: Any) -> TracedFunction:
        """Describes a new trace, and warns once of each table that is used whole."""
        traced, warned = TracedFunction(concrete, self.rewrite), self._tables_warned_of
        if new := {name: size for name, size in traced.whole_tables.items() if name not in warned}:
            warned.update(new)
            warnings.warn(f"{traced.name} {describe(new)}. {WAY_OUT}", stacklevel=2)
        return traced

    def _ask_tensorflow(
        self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, TracedFunction]:
        concrete = self.trace(fn, args, kwargs)
        return concrete, self._find_or_add(concrete)

    def _find_or_add(self, concrete: Any) -> TracedFunction:
        """Returns what is known about `concrete`."""
        with self._lock:
            if concrete not in self._by_concrete:
                self._note(concrete, time.perf_counter())
                began = time.perf_counter()
                self._by_concrete[concrete] = self._examine(concrete)
                self._journal.tracing += time.perf_counter() - began
            return self._by_concrete[concrete]

    def _note(self, concrete: Any, began: float) -> None:
        """Makes a trace known, if it is new. `began` is when its tracing started."""
        if concrete not in self._noted:
            self._on_trace(concrete)
            self._noted.add(concrete)
            self._journal.note_trace(concrete.graph.name, began)
