"""Turns closures into remote calls on one worker, and the responses into reports."""

from __future__ import annotations

import contextlib
import itertools
import struct
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.cluster.spec import Task
from psclient.core.cached_values import CachedValue
from psclient.core.cancellation import CancelScope
from psclient.core.closure import Closure
from psclient.core.outcome import CallReport
from psclient.execution.controls import CallCanceller, CallControls
from psclient.execution.iterators import END_ERRORS, IteratorDoubts
from psclient.execution.plain_calls import Abandoned, PlainCall
from psclient.graphs.eager_seeds import own_numbers
from psclient.graphs.iterator_reads import IteratorReads
from psclient.graphs.locate import locate
from psclient.graphs.routing import location_of_device
from psclient.graphs.wrappers import Wrapper, WrapperLayout
from psclient.rpc import health, large_tensors, tensors
from psclient.rpc.channel import EagerChannel, Operand
from psclient.rpc.health import ProbedChannel
from psclient.rpc.operands import OperandCache
from psclient.submit.arguments import DeferredTensor
from psclient.submit.cached_tensors import tensor_of
from psclient.submit.closures import PlainWork, TracedWork
from psclient.tfcompat.coordinator import dispatching_to
from psclient.tfcompat.devices import placement_is_soft
from psclient.values import per_worker, remote_value
from psclient.values.per_worker import PerWorkerValues, ReplicaStore

# An abort may break the call's iterators and leave half a step written. So a closure that is
# known to be short gets time to finish, and any other a moment in case it is nearly done.
_SHORT_SECONDS = 0.1
_LEAST_GRACE = 0.02
_SETUP_SECONDS = 1.0  # for a worker to build a graph that is new to it


class StepSource(NamedTuple):
    """Where each step of a fused call gets the inputs that differ from step to step.

    Attributes:
        limit: The most steps to run.
        operand: A row of serialized tensors for each closure, or a shard's iterator.
        element: The tensors of one batch. It is set only if `operand` is an iterator.
    """

    limit: int
    operand: Operand
    element: tuple[tf.TensorSpec, ...] | None = None


class WorkerCache:
    """Sends cached values to one worker, and frees them there.

    The scheduler decides which values the worker should keep, and this class carries that out.
    Only the worker's own thread uses it.

    Attributes:
        handles: For each value that the worker has, the name by which a call refers to its copy.
    """

    def __init__(self, channel: EagerChannel) -> None:
        self._channel = channel
        self.handles: dict[CachedValue, RemoteTensorHandle] = {}

    def keep_only(self, wanted: Collection[CachedValue]) -> None:
        """Frees the worker's copy of every value that is not in `wanted`."""
        for cached in self.handles.keys() - wanted:
            self._channel.release(self.handles.pop(cached))

    def send_missing(self, cached_values: Collection[Any]) -> None:
        """Sends each value that the worker lacks, unless the user has dropped that value."""
        for cached in cached_values:
            if cached not in self.handles and (tensor := cached.tensor()) is not None:
                self.handles[cached] = large_tensors.send(self._channel, tensor)


class RemoteRunner:
    """Sends calls to one worker, and turns each response into a `CallReport`.

    A failure of a machine may be raised as an `OpError`. The `WorkerSession` finds out which one.

    Args:
        escalate: See `CallCanceller`.

    Attributes:
        finished: The results that the latest call had when it was told to stop. They are kept
            here so that they survive if the worker then has to be killed.
        links: The links between other tasks that the latest call may need.
    """

    def __init__(
        self,
        channel: ProbedChannel,
        channels: Mapping[Task, EagerChannel],
        operands: OperandCache,
        store: ReplicaStore,
        escalate: Callable[[threading.Event], None],
    ) -> None:
        self.cache = WorkerCache(channel)
        self.finished: list[Any] = []
        self.links: Collection[tuple[Task, Task]] = ()
        self._escalate = escalate
        self._called_before: weakref.WeakSet[Wrapper] = weakref.WeakSet()
        self.channel = channel
        self.controls = CallControls(channel)
        self.operands = operands
        self._channels = channels
        self._store = store
        self._iterators = IteratorDoubts(store)
        self._arguments: Sequence[Any] = ()  # of the running closure, with its per-worker values
        self._reads: IteratorReads | None = None  # of its latest call
        self._plain_call: PlainCall | None = None
        self._numbers = itertools.count(1)

    def run(self, call: Sequence[Closure], scope: CancelScope) -> CallReport:
        """Runs the closures of one call, in the way that their kind of work needs."""
        work, runs_again = call[0].work, False
        with dispatching_to(self._store):
            try:
                if isinstance(work, TracedWork):
                    report = self._run_traced([closure.work for closure in call], scope)
                elif isinstance(work, PlainWork):
                    report = self._run_plain(work, scope)
                else:
                    return work.run(self, scope)
                runs_again = isinstance(report.error, END_ERRORS) and (
                    self._iterators.restart_broken(self._arguments)
                    or self._iterators.replace_empty_shares(self._arguments)
                    or self._iterators.leave_ended_shares(self._arguments)
                )
                return report._replace(error=None, interrupted=True) if runs_again else report
            finally:
                arguments, self._arguments, self._reads = self._arguments, (), None
                for value in () if runs_again else _per_worker_values(arguments):
                    self._store.pass_turn(value)

    def call(self, work: TracedWork, source: StepSource | None, scope: CancelScope) -> CallReport:
        """Makes one remote call: of `work` itself, or of steps like it with inputs from `source`.

        The report's `has_more_steps` says that an iterator may have more batches.
        """
        with contextlib.ExitStack() as until_done:
            return self._call(work, source, scope, until_done)

    def _call(
        self,
        work: TracedWork,
        source: StepSource | None,
        scope: CancelScope,
        until_done: contextlib.ExitStack,
    ) -> CallReport:
        concrete, traced, inputs, per_step, cached = work
        # Captures are read now, since tables and the worker's index differ from worker to worker.
        captured = concrete.captured_inputs if len(inputs) < len(concrete.inputs) else ()
        shared = {
            position: None if position in cached else self._resolve(tensor)
            for position, tensor in enumerate([*inputs, *captured])
            if (not source or position not in per_step) and position not in traced.stored_inputs
        }
        positions = [n for n in range(len(concrete.inputs)) if n not in traced.stored_inputs]
        locations = (*(_location_of(shared.get(n)) for n in positions), *[None] * traced.uses_store)
        tasks = tuple(sorted(traced.tasks.union(filter(None, locations))))
        varying, element = (per_step, source.element) if source else (None, None)
        layout = WrapperLayout(
            locations, tasks, varying, element, self.channel.gpus(), placement_is_soft()
        )
        wrapper = traced.wrapper(concrete, layout)
        self._reads, self.links = wrapper.reads, wrapper.links
        if wrapper.reads.ends_silently and self._iterators.restart_in_doubt(self._arguments):
            return self._call(work, source, scope, until_done)
        function, attrs = wrapper.for_stream(self._store.random_stream)
        task_channels = [self._channels[task] for task in tasks]

        controls, number = self.controls, next(self._numbers)
        operands: list[Operand] = []
        for fence in map(controls.fence_on, task_channels):
            operands += fence.tripwire, fence.lock
        operands += tensors.encode_int(number), controls.tripwire
        if source:
            limit = tensors.encode_int(source.limit)
            operands += controls.brake, controls.log, limit, source.operand
        elif wrapper.logged:
            operands.append(controls.log)
        for position, tensor in shared.items():
            if position in cached:
                operands.append(self.cache.handles[cached[position]])
            elif position in per_step:
                operands.append(tensors.encode(tensor))
            elif large_tensors.is_large_and_local(tensor):
                operands.append(reference := large_tensors.send(self.channel, tensor))
                until_done.callback(self.channel.release, reference)
            else:
                operands.append(self.operands.of(tensor))
        if traced.uses_store:
            operands.append(controls.store_link(self._channels))

        def running_step() -> int:
            if not source or source.element:  # the batches of a shard are all one closure's
                return 0
            finished[:] = _report_from_log(controls.read_log(number), wrapper).results
            return len(finished)

        finished, in_shard = self.finished, bool(source and source.element)
        grace = _grace(traced.stats.seconds, first_call=wrapper not in self._called_before)
        self._called_before.add(wrapper)
        canceller = CallCanceller(controls, number, grace, scope.spares, self._escalate)
        scope.on_cancel(lambda: canceller.start(running_step))
        try:
            timing, *outputs = self.channel.call(function, operands, uses_gpu=True, **attrs)
        except tf.errors.OpError as error:
            if health.is_transport_error(error):
                raise  # the session finds out which machine has failed, and fences the rest
            raised = error
            failure = locate(error, traced.name, wrapper.user_ops, wrapper.table_names)
        else:
            canceller.call_ended()  # before any entry is taken from the log
            seconds = max(0.0, float(tensors.decode_array(timing)))  # its clock may be set back
            if wrapper.logged:
                report = _report_from_log(self._entries_of(outputs[0], wrapper), wrapper)
            else:
                report = _report([outputs], wrapper)
            has_more_steps = in_shard and not tensors.decode_array(outputs[1])
            return report._replace(
                has_more_steps=has_more_steps, seconds=seconds, whole_tables=traced.whole_tables
            )
        finally:
            canceller.call_ended()

        controls.fence_aborted_call(task_channels)
        if traced.uses_store:
            controls.await_pushes()
        self._note_failure(wrapper, raised, aborted=canceller.aborted_step is not None)
        del raised  # its traceback refers to this frame
        report = _report_from_log(controls.read_log(number) if source else [], wrapper)
        if canceller.aborted_step is None:
            if source and not in_shard:  # the wait for the last push comes after the last result
                report = report._replace(results=report.results[: source.limit - 1])
            return report._replace(error=failure)
        # That step may have finished after all, and the next has then not begun.
        return report._replace(
            interrupted=in_shard or canceller.aborted_step == len(report.results)
        )

    def interrupt_cancelled_python(self) -> None:
        """Ends the Python code of a plain callable, if one is running and has been cancelled."""
        if plain_call := self._plain_call:
            plain_call.interrupt_if_cancelled()

    def _run_plain(self, work: PlainWork, scope: CancelScope) -> CallReport:
        """Runs a plain Python function in this thread, with its ops placed on the worker."""
        given = work.args, work.kwargs
        self._arguments = tf.nest.flatten(given)
        self._iterators.restart_in_doubt(self._arguments)
        args, kwargs = per_worker.replace_with_replicas(remote_value.resolve(given))
        for value in _per_worker_values(self._arguments):
            self._store.replica(value).note_reads(0, is_exact=False)
        self._plain_call = PlainCall(
            work, scope, lambda traced, scope: self.call(traced, None, scope), self._escalate
        )
        try:
            with own_numbers(self._store.random_stream):
                return CallReport([self._plain_call.run(self._store.device, args, kwargs)])
        except Abandoned:
            return CallReport(interrupted=True)
        except (tf.errors.OpError, StopIteration) as error:
            if scope.cancelled and isinstance(error, tf.errors.CancelledError):
                self._iterators.note_failure(self._arguments, in_doubt=True)
                return CallReport(interrupted=True)
            return CallReport(error=error)
        finally:
            self._plain_call = None

    def _run_traced(self, works: list[TracedWork], scope: CancelScope) -> CallReport:
        first, source = works[0], None
        self._arguments = [part.source for part in first.inputs if type(part) is DeferredTensor]
        if len(works) > 1 or first.traced.always_loops:
            rows = [self._resolve(w.inputs[i]) for w in works for i in first.varying_positions]
            encoded = tensors.encode_each(rows, (len(works), len(first.varying_positions)))
            source = StepSource(len(works), encoded)
        report = self.call(first, source, scope)
        if self._arguments and self._reads and self._reads.exist:
            counts = self._reads.counts(len(report.results), report.loop_turns)
            for position, part in enumerate(first.inputs):
                if type(part) is DeferredTensor and isinstance(part.source, PerWorkerValues):
                    replica = self._store.replica(part.source)
                    replica.note_reads(counts[position], is_exact=self._reads.all_counted)
        return report

    def _resolve(self, tensor: tf.Tensor | DeferredTensor) -> tf.Tensor:
        """Returns the tensor for one input, which may be a replica or another closure's result."""
        if type(tensor) is not DeferredTensor:
            return tensor
        if isinstance(tensor.source, PerWorkerValues):
            return self._store.replica(tensor.source).flat_tensors()[tensor.position]
        return tensor_of(tensor)

    def _note_failure(self, wrapper: Wrapper, error: tf.errors.OpError, *, aborted: bool) -> None:
        """Notes what a failed call may have done to the iterators of the running closure."""
        if not wrapper.reads.exist or (isinstance(error, END_ERRORS) and not aborted):
            return
        in_doubt = aborted or wrapper.may_have_interrupted_a_read(error)
        self._iterators.note_failure(self._arguments, in_doubt=in_doubt)

    def _entries_of(self, log: bytes, wrapper: Wrapper) -> list[Any]:
        """Returns the entries of the log that a call has returned, with the large ones fetched."""
        entries = tensors.decode_strings(log)
        if not wrapper.may_be_large:
            return entries
        return [entry or self.controls.take_from_log(key) for key, entry in enumerate(entries)]


def _per_worker_values(arguments: Sequence[Any]) -> set[PerWorkerValues]:
    return {argument for argument in arguments if isinstance(argument, PerWorkerValues)}


def _location_of(tensor: tf.Tensor | None) -> Task | None:
    """Returns the task that has a handle's resource or a dataset, or else `None`."""
    if tensor is None or (tensor.dtype is not tf.resource and tensor.dtype is not tf.variant):
        return None
    return location_of_device(tensor.device)


def _grace(seconds: float | None, *, first_call: bool) -> float:
    """Returns how long a cancelled step may go on before it is aborted, given its usual time."""
    if seconds is None or seconds > _SHORT_SECONDS:
        return _LEAST_GRACE
    return _LEAST_GRACE + 2 * seconds + first_call * _SETUP_SECONDS


def _report_from_log(log: list[bytes], wrapper: Wrapper) -> CallReport:
    """Returns the report of the steps whose outputs are in `log`."""
    width = wrapper.log_width
    return _report([log[at : at + width] for at in range(0, len(log), width)], wrapper)


def _report(results: list[list[bytes]], wrapper: Wrapper) -> CallReport:
    # A serialized float64 ends with its eight bytes, and decoding it properly would cost far more.
    waits = [struct.unpack("d", each.pop()[-8:])[0] for each in results] if wrapper.timed else []
    loops = wrapper.reads.loop_counters
    turns = [sum(int(tensors.decode_array(each.pop())) for each in results) for _ in loops][::-1]
    size = sum(map(len, itertools.chain.from_iterable(results)))
    return CallReport(
        results,
        result_bytes=size,
        input_seconds=sum(waits),
        traffic=wrapper.traffic,
        loop_turns=turns,
    )
