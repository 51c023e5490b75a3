"""Runs calls on one worker."""

from __future__ import annotations

import itertools
import struct
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.core.call_report import CallReport
from psclient.core.cancellation import CancelScope
from psclient.core.closure import Closure
from psclient.execution.controls import CallCanceller, CallControls
from psclient.execution.worker_cache import WorkerCache
from psclient.graphs.locate import locate
from psclient.graphs.routing import location_of_device
from psclient.graphs.wrappers import Wrapper, WrapperLayout
from psclient.rpc import health, tensors
from psclient.rpc.channel import EagerChannel, Operand
from psclient.rpc.operands import OperandCache
from psclient.submit.arguments import DeferredTensor
from psclient.submit.closures import PlainWork, TracedWork
from psclient.tfcompat.coordinator import dispatching_to
from psclient.tfcompat.eager import CancellationManager, cancellable_by
from psclient.values import per_worker, remote_value
from psclient.values.per_worker import PerWorkerValues, ReplicaStore

# An abort restarts the call's iterators and may leave half a step written. So a closure that is
# known to be short gets time to finish, and any other a moment in case it is nearly done.
_SHORT_SECONDS = 0.1
_LEAST_GRACE = 0.02
_SETUP_SECONDS = 1.0  # for a worker to build a graph that is new to it


class Feed(NamedTuple):
    """Where the members of a looped call get their own inputs. See `Wrapper`."""

    limit: int
    source: Operand
    element: tuple[tf.TensorSpec, ...] | None = None


class RemoteRunner:
    """Runs calls on one worker, and lets any failure of a machine come out as an `OpError`.

    Args:
        escalate: See `CallCanceller`.

    Attributes:
        finished: The results that the latest call had when it was told to stop. They outlast a
            worker that then has to be killed.
    """

    def __init__(
        self,
        channel: EagerChannel,
        channels: Mapping[Task, EagerChannel],
        operands: OperandCache,
        store: ReplicaStore,
        escalate: Callable[[threading.Event], None],
    ) -> None:
        self.cache = WorkerCache(channel)
        self.finished: list[Any] = []
        self._escalate = escalate
        self._warm: weakref.WeakSet[Wrapper] = weakref.WeakSet()
        self.channel = channel
        self.controls = CallControls(channel)
        self.operands = operands
        self._channels = channels
        self._store = store
        self._numbers = itertools.count(1)

    def run(self, call: Sequence[Closure], scope: CancelScope) -> CallReport:
        work = call[0].work
        with dispatching_to(self._store):
            if isinstance(work, TracedWork):
                return self._run_traced([closure.work for closure in call], scope)
            if isinstance(work, PlainWork):
                return self._run_plain(work, scope)
            return work.run(self, scope)

    def call(self, work: TracedWork, feed: Feed | None, scope: CancelScope) -> CallReport:
        """Makes one remote call: of `work` itself, or of members like it that `feed` supplies.

        The report's `more` says that the feed has not run dry.
        """
        concrete, trace, inputs, own, held = work
        # Captures are read now, since tables and the worker's index differ from worker to worker.
        shared = {
            position: None if position in held else self._resolve(tensor)
            for position, tensor in enumerate([*inputs, *concrete.captured_inputs])
            if not feed or position not in own
        }
        homes = tuple(_home(shared.get(position)) for position in range(len(concrete.inputs)))
        tasks = tuple(sorted(trace.tasks.union(filter(None, homes))))
        layout = (
            WrapperLayout(homes, tasks, own, feed.element)
            if feed
            else WrapperLayout(homes, tasks, None)
        )
        wrapper = trace.wrapper(concrete, layout)
        owners = [self._channels[task] for task in tasks]

        controls, number = self.controls, next(self._numbers)
        operands: list[Operand] = [
            tensors.encode_int(number),
            controls.wire,
            *map(controls.lock_on, owners),
        ]
        if feed:
            operands += controls.brake, controls.log, tensors.encode_int(feed.limit), feed.source
        for position, tensor in shared.items():
            if position in held:
                operands.append(self.cache.handles[held[position]])
            else:
                operands.append((tensors.encode if position in own else self.operands.of)(tensor))

        def running() -> int:
            if not feed or feed.element:  # the batches of a shard are all one closure's
                return 0
            finished[:] = _from_log(controls.read_log(number), wrapper).results
            return len(finished)

        grace, finished = _grace(trace.stats.seconds, cold=wrapper not in self._warm), self.finished
        self._warm.add(wrapper)
        canceller = CallCanceller(controls, number, grace, scope.spares, self._escalate)
        scope.on_cancel(lambda: canceller.start(running))
        try:
            timing, *outputs = self.channel.call(wrapper.function, operands)
        except tf.errors.OpError as error:
            if health.is_transport_error(error):
                raise  # the worker may be running still, and then the fence would never open
            failure = locate(error, trace.name, wrapper.sources)
        else:
            seconds = max(0.0, float(tensors.decode_array(timing)))  # its clock may be set back
            if not feed:
                return _report([outputs], wrapper)._replace(seconds=seconds)
            report = _from_log(tensors.decode_strings(outputs[0]), wrapper)
            more = bool(feed.element) and not tensors.decode_array(outputs[1])
            return report._replace(more=more, seconds=seconds)
        finally:
            canceller.call_ended()

        controls.fence(owners)
        self._restart_iterators([part.source for part in inputs if type(part) is DeferredTensor])
        report = _from_log(controls.read_log(number) if feed else [], wrapper)
        if canceller.aborted_at is None:
            return report._replace(error=failure)
        # That member may have finished after all, and the next has then not begun.
        in_shard = bool(feed and feed.element)
        return report._replace(interrupted=in_shard or canceller.aborted_at == len(report.results))

    def _run_plain(self, work: PlainWork, scope: CancelScope) -> CallReport:
        manager = CancellationManager()
        scope.on_cancel(manager.start_cancel)
        given = work.args, work.kwargs
        args, kwargs = per_worker.localize(remote_value.resolve(given))
        try:
            with tf.device(self._store.device), cancellable_by(manager):
                result = work.fn(*args, **kwargs)
            return CallReport([tensors.to_client(result)])
        except tf.errors.OpError as error:
            self._restart_iterators(tf.nest.flatten(given))
            cancelled = scope.cancelled and isinstance(error, tf.errors.CancelledError)
            return CallReport(interrupted=True) if cancelled else CallReport(error=error)

    def _run_traced(self, members: list[TracedWork], scope: CancelScope) -> CallReport:
        first, feed = members[0], None
        if len(members) > 1 or (first.trace.seeded and first.trace.fusible):
            rows = [tensors.encode(self._resolve(m.inputs[i])) for m in members for i in first.own]
            feed = Feed(len(members), tensors.encode_strings(rows, (len(members), len(first.own))))
        return self.call(first, feed, scope)

    def _resolve(self, tensor: tf.Tensor | DeferredTensor) -> tf.Tensor:
        if type(tensor) is not DeferredTensor:
            return tensor
        if isinstance(tensor.source, PerWorkerValues):
            return self._store.replica(tensor.source).components()[tensor.position]
        return per_worker.flat_tensors(remote_value.tensors_of(tensor.source))[tensor.position]

    def _restart_iterators(self, arguments: Sequence[Any]) -> None:
        """An abort can leave an iterator at "End of sequence" for good, even an endless one."""
        for argument in arguments:
            if isinstance(argument, PerWorkerValues):
                if self._store.replica(argument).holds_iterator():
                    self._store.discard(argument)


def _home(tensor: tf.Tensor | None) -> Task | None:
    if tensor is None or tensor.dtype is not tf.resource:
        return None
    return location_of_device(tensor.device)


def _grace(seconds: float | None, *, cold: bool) -> float:
    if seconds is None or seconds > _SHORT_SECONDS:
        return _LEAST_GRACE
    return _LEAST_GRACE + 2 * seconds + cold * _SETUP_SECONDS


def _from_log(log: list[bytes], wrapper: Wrapper) -> CallReport:
    width = wrapper.log_width
    return _report([log[at : at + width] for at in range(0, len(log), width)], wrapper)


def _report(results: list[list[bytes]], wrapper: Wrapper) -> CallReport:
    # A serialized float64 ends with its eight bytes, and decoding it properly would cost far more.
    waits = [struct.unpack("d", each.pop()[-8:])[0] for each in results] if wrapper.timed else []
    size = sum(map(len, itertools.chain.from_iterable(results)))
    return CallReport(results, result_bytes=size, input_seconds=sum(waits), traffic=wrapper.traffic)
