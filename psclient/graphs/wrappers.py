"""The graphs that wrap a user's function, so that it can be fused and reliably stopped.

`lane.py` owns the resources that these graphs take, and explains each. They are traced with
`wrap_function`, which adds no control edges: every ordering here is spelled out, and what is not
ordered runs side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.core.scheduler.fusion import CALL_SECONDS
from psclient.graphs.dataflow import Dataflow
from psclient.graphs.emit import Emitter, at, parse
from psclient.graphs.loop import Loop
from psclient.graphs.routing import Location, Routes

LOG_OWNER_KEY = -1
"""Under this key the log holds the number of the call that wrote it."""

# A call that overruns its estimate this far stops, and leaves its other members to any worker.
_OVERRUN_SECONDS = 4 * CALL_SECONDS
_HANDLE = tf.TensorSpec([], tf.resource)
_NUMBER = tf.TensorSpec([], tf.int64)
_ops = tf.raw_ops


class WrapperLayout(NamedTuple):
    """What a wrapper depends on, besides the function.

    Attributes:
        homes: Where each input lives, if it is a resource.
        owners: The tasks that the call uses, other than its worker.
        own: The inputs that differ among the members of a fused call. `None` for a lone closure.
        element: Set if members are fed by an iterator, with elements of these tensors. The
            function's first input is then an optional that holds one.
    """

    homes: tuple[Location, ...]
    owners: tuple[Task, ...]
    own: tuple[int, ...] | None
    element: tuple[tf.TensorSpec, ...] | None = None


class Wrapper:
    """A function for workers, which takes the call's number, the tripwire and a lock on each owner.

    For a lone closure, all of the closure's inputs follow, and it returns the closure's outputs,
    passed through `portable`.

    For a fused call there follow the brake, the log, the most members to run, their source, and
    the inputs that all share. The source is a row of serialized tensors for each member, or an
    iterator. It returns the log, which has `log_width` strings for each member that ran, and
    whether the source ran dry.

    Attributes:
        function: The concrete function. Its first output, before those above, is how many seconds
            the work took, without what it cost to start and end the call.
        timed: Whether each closure's outputs end with the seconds that it waited for input.
        traffic: See `Routes.traffic`.
        sources: The user's op behind each of its nodes, by name.
    """

    def __init__(
        self, flow: Dataflow, layout: WrapperLayout, portable: Callable[[Any], Any]
    ) -> None:
        self._flow = flow
        self._layout = layout
        self._portable = portable
        self._routes = Routes(flow, layout.homes)
        self.traffic = self._routes.traffic()
        self.timed = bool(flow.input_seconds or layout.element)
        self._waits: list[tf.Tensor] = []
        self.log_width = max(1, len(flow.outputs) + self.timed)  # "" counts a member with none
        self.sources: dict[str, tf.Operation] = {}
        own = layout.own
        specs = [_NUMBER, _HANDLE, *[_HANDLE for _ in layout.owners]]
        if own is not None:
            rows = tf.TensorSpec([None, len(own)], tf.string)
            specs += [_HANDLE, _HANDLE, _NUMBER, rows if layout.element is None else _HANDLE]
        specs += [p.specs[0] for i, p in enumerate(flow.parameters) if i not in (own or ())]
        self.function = tf.compat.v1.wrap_function(self._guarded, specs, name="psclient")

    def _guarded(self, number: tf.Tensor, wire: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
        """Does the work beside the tripwire, holding the locks."""
        owners = self._layout.owners
        held = {}
        for owner, mutex in zip(owners, rest, strict=False):
            with at(owner):
                held[owner] = _ops.MutexLock(mutex=mutex)
        # On the worker, so that a part which reaches its task after the fence never gets going.
        with at(None), tf.control_dependencies(list(held.values())):
            began = tf.timestamp()
            with tf.control_dependencies([began]):
                begun = tf.identity(number)
        work = self._once if self._layout.own is None else self._repeatedly
        last, outputs = work(begun, *rest[len(owners) :])

        all_clear = trip_token(number) - 1
        with tf.control_dependencies([last, *outputs]):
            ends = [_ops.QueueEnqueueV2(handle=wire, components=[all_clear])]
            with at(None):
                seconds = tf.timestamp() - began
        for owner, lock in held.items():
            with at(owner), tf.control_dependencies(ends[:1]):
                ends.append(_ops.ConsumeMutexLock(mutex_lock=lock))
        ends.append(_tripwire(wire, all_clear))
        # Beside the tripwire is the worker's own CPU, from where a response can carry them.
        with wire.graph.colocate_with(wire), tf.control_dependencies(ends):
            return [tf.identity(tensor) for tensor in (seconds, *outputs)]

    def _once(self, number: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Operation, list[tf.Tensor]]:
        closure = self._emit(inputs, lambda location: number.op)
        return closure.end, [*self._portable(closure.outputs), *self._input_seconds()]

    def _repeatedly(
        self, number: tf.Tensor, brake: tf.Tensor, log: tf.Tensor, *rest: tf.Tensor
    ) -> tuple[tf.Operation, list[tf.Tensor]]:
        count, source, *shared = rest
        owner = tf.constant([LOG_OWNER_KEY], tf.int64), tf.strings.as_string(number)[None]
        cleared = _ops.LookupTableImportV2(table_handle=log, keys=owner[0], values=owner[1])
        seconds = _OVERRUN_SECONDS if self._layout.element is None else CALL_SECONDS
        with tf.control_dependencies([cleared]):
            first, last_start = tf.constant(0, tf.int64), tf.timestamp() + seconds

        loop = Loop(first)
        number, brake, count, last_start = map(loop.enter, (number, brake, count, last_start))
        source, log_in_loop, inputs = (
            loop.enter(source),
            loop.enter(log),
            [*map(loop.enter, shared)],
        )
        with tf.control_dependencies([loop.counter]):
            braked = _ops.ReadVariableOp(resource=brake, dtype=tf.int64) >= number
            in_time = tf.equal(loop.counter, 0) | (tf.timestamp() < last_start)
            wanted = (loop.counter < count) & in_time & ~braked
        feed = self._next_row if self._layout.element is None else self._next_element
        for position, tensor in zip(
            self._layout.own or (), feed(loop, wanted, source), strict=True
        ):
            inputs.insert(position, tensor)

        member = self._emit(inputs, loop.start)
        # After its end and not just its outputs, which can be ready before its writes are done.
        with tf.control_dependencies([member.end]):
            outputs = [*member.outputs, *self._input_seconds()]
            texts = tf.stack([tf.io.serialize_tensor(t) for t in outputs] or [""])
            keys = loop.index * self.log_width + tf.constant([*range(self.log_width)], tf.int64)
            logged = _ops.LookupTableInsertV2(table_handle=log_in_loop, keys=keys, values=texts)
        ran = loop.repeat_after(logged)

        keys = tf.range(ran * self.log_width)
        entries = _ops.LookupTableFindV2(table_handle=log, keys=keys, default_value="")
        return ran.op, [entries, loop.final(wanted)]

    def _next_row(self, loop: Loop, wanted: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
        loop.proceed_if(wanted)
        specs = [self._flow.parameters[position].specs[0] for position in self._layout.own or ()]
        with tf.control_dependencies([loop.index]):
            texts = tf.unstack(tf.gather(rows, loop.index), len(specs)) if specs else []
            return [parse(text, spec) for text, spec in zip(texts, specs, strict=True)]

    def _next_element(self, loop: Loop, wanted: tf.Tensor, iterator: tf.Tensor) -> list[tf.Tensor]:
        """Reads only if a member is wanted, so that no element is read and then dropped."""
        element = self._layout.element or ()
        no, yes = _ops.Switch(data=wanted, pred=wanted)
        with tf.control_dependencies([tf.identity(yes)]):
            asked = tf.timestamp()
        with tf.control_dependencies([asked]):
            optional = _ops.IteratorGetNextAsOptional(
                iterator=iterator,
                output_types=[spec.dtype for spec in element],
                output_shapes=[spec.shape for spec in element],
            )
        with tf.control_dependencies([optional]):
            self._waits.append(tf.timestamp() - asked)
        loop.proceed_if(_ops.Merge(inputs=[no, _ops.OptionalHasValue(optional=optional)]).output)
        return [optional]

    def _emit(self, inputs: Sequence[tf.Tensor], start: Callable[[Location], Any]) -> Emitter:
        closure = Emitter(self._flow, self._routes, inputs, start)
        self.sources = closure.sources
        self._waits += [] if closure.input_seconds is None else [closure.input_seconds]
        return closure

    def _input_seconds(self) -> list[tf.Tensor]:
        return [tf.add_n(self._waits)] if self.timed else []


def trip_token(number: int) -> int:
    """Aborts call `number` when it is put on the tripwire. One less lets that call end."""
    return 2 * number + 1


def _tripwire(wire: tf.Tensor, all_clear: tf.Tensor) -> tf.Operation:
    def next_token(_: tf.Tensor) -> list[tf.Tensor]:
        return [tf.reshape(_ops.QueueDequeueV2(handle=wire, component_types=[tf.int64])[0], [])]

    # Smaller tokens were meant for earlier calls, which ended before they arrived.
    (token,) = tf.while_loop(
        lambda token: token < all_clear, next_token, [all_clear - 1], parallel_iterations=1
    )
    return _ops.Assert(condition=tf.equal(token, all_clear), data=["Cancelled by psclient."])
