"""The graphs that wrap a user's function, so that it can be fused and reliably stopped.

`lane.py` owns the resources that these graphs take, and explains each. They are traced with
`wrap_function`, which adds no control edges: every ordering here is spelled out, and what is not
ordered runs side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.core.fusion import CALL_SECONDS
from psclient.runtime import _private
from psclient.runtime.tensors import device_of

CALL_NAME = "closure"
"""The name scope of the user's function, and so of the nodes that errors mention."""
LOG_OWNER_KEY = -1
"""Under this key the log holds the number of the call that wrote it."""

# A call that overruns its estimate this far stops, and leaves its other members to any worker.
_OVERRUN_SECONDS = 4 * CALL_SECONDS
_HANDLE = tf.TensorSpec([], tf.resource)
_NUMBER = tf.TensorSpec([], tf.int64)
_ops = tf.raw_ops


def lone(concrete: Any, owners: Sequence[Task], portable: Callable[[Any], Any]) -> Any:
    """Runs `concrete` once, with no loop, and returns `portable` of its outputs.

    Takes the call's number, the tripwire, a lock on each of `owners`, and all of its inputs.
    """

    def psclient_lone(number: tf.Tensor, wire: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
        locks, inputs = rest[: len(owners)], rest[len(owners) :]

        def work() -> tuple[tf.Operation, list[tf.Tensor]]:
            call = _call(concrete, inputs)
            return call, portable(call.outputs)

        return _guarded(work, number, wire, dict(zip(owners, locks, strict=True)))

    specs = [_NUMBER, _HANDLE, *[_HANDLE for _ in owners], *map(_spec, concrete.inputs)]
    return tf.compat.v1.wrap_function(psclient_lone, specs)


def fused(concrete: Any, owners: Sequence[Task], own: Sequence[int]) -> Any:
    """Runs `concrete` once for each member, in order, and logs each one's outputs.

    Takes what `lone` takes, but in place of the inputs: the brake, the log, a row of serialized
    tensors for each member (its inputs at the positions `own`), and the inputs that all share.
    Returns the log: `log_width` strings for each member that ran.
    """
    shared = [position for position in range(len(concrete.inputs)) if position not in own]
    width = log_width(concrete)

    def psclient_fused(number: tf.Tensor, wire: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
        locks, (brake, log, rows, *common) = rest[: len(owners)], rest[len(owners) :]
        for position, tensor in zip(shared, common, strict=True):
            _private.copy_handle_data(concrete.inputs[position], tensor)
        count = tf.shape(rows, tf.int64)[0]
        last_start = tf.timestamp() + _OVERRUN_SECONDS

        def more(i: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([i]):
                braked = _ops.ReadVariableOp(resource=brake, dtype=tf.int64) >= number
                in_time = tf.equal(i, 0) | (tf.timestamp() < last_start)
            return (i < count) & in_time & ~braked

        def member(i: tf.Tensor) -> list[tf.Tensor]:
            inputs = dict(zip(shared, common, strict=True))
            for position, text in zip(own, tf.unstack(tf.gather(rows, i), len(own)), strict=True):
                spec = concrete.inputs[position]
                inputs[position] = tf.ensure_shape(tf.io.parse_tensor(text, spec.dtype), spec.shape)
            with tf.control_dependencies([i]):
                call = _call(concrete, [inputs[position] for position in sorted(inputs)])
            # On the call and not on its outputs, which can be ready before its writes are done.
            with tf.control_dependencies([call]):
                texts = tf.stack([tf.io.serialize_tensor(t) for t in call.outputs] or [""])
                keys = i * width + tf.constant([*range(width)], tf.int64)
                logged = _ops.LookupTableInsertV2(table_handle=log, keys=keys, values=texts)
            with tf.control_dependencies([logged]):
                return [i + 1]

        def work() -> tuple[tf.Operation, list[tf.Tensor]]:
            owner = tf.constant([LOG_OWNER_KEY], tf.int64), tf.strings.as_string(number)[None]
            cleared = _ops.LookupTableImportV2(table_handle=log, keys=owner[0], values=owner[1])
            with tf.control_dependencies([cleared]):
                first = tf.identity(tf.constant(0, tf.int64))
            (ran,) = tf.while_loop(more, member, [first], parallel_iterations=1)
            keys = tf.range(ran * width)
            return ran.op, [_ops.LookupTableFindV2(table_handle=log, keys=keys, default_value="")]

        return _guarded(work, number, wire, dict(zip(owners, locks, strict=True)))

    specs = [_NUMBER, _HANDLE, *[_HANDLE for _ in owners], _HANDLE, _HANDLE]
    specs.append(tf.TensorSpec([None, len(own)], tf.string))
    specs += [_spec(concrete.inputs[position]) for position in shared]
    return tf.compat.v1.wrap_function(psclient_fused, specs)


def log_width(concrete: Any) -> int:
    """A member with no outputs logs an empty string, so that it can be counted."""
    return max(1, len(concrete.outputs))


def trip_token(number: int) -> int:
    """Aborts call `number` when it is put on the tripwire. One less lets that call end."""
    return 2 * number + 1


def _guarded(
    work: Callable[[], tuple[tf.Operation, list[tf.Tensor]]],
    number: tf.Tensor,
    wire: tf.Tensor,
    locks: dict[Task, tf.Tensor],
) -> list[tf.Tensor]:
    """Does `work` beside the tripwire, holding `locks`. Returns `number`, then its outputs."""
    held = {}
    for task, mutex in locks.items():
        with tf.device(device_of(task)):
            held[task] = _ops.MutexLock(mutex=mutex)
    with tf.control_dependencies(list(held.values())):
        last, outputs = work()

    all_clear = trip_token(number) - 1
    with tf.control_dependencies([last, *outputs]):
        ends = [_ops.QueueEnqueueV2(handle=wire, components=[all_clear])]
        for task, lock in held.items():
            with tf.device(device_of(task)):
                ends.append(_ops.ConsumeMutexLock(mutex_lock=lock))

    def next_token(_: tf.Tensor) -> list[tf.Tensor]:
        return [tf.reshape(_ops.QueueDequeueV2(handle=wire, component_types=[tf.int64])[0], [])]

    # Smaller tokens were meant for earlier calls, which ended before they arrived.
    (token,) = tf.while_loop(
        lambda token: token < all_clear, next_token, [all_clear - 1], parallel_iterations=1
    )
    ends.append(_ops.Assert(condition=tf.equal(token, all_clear), data=["Cancelled by psclient."]))
    with tf.control_dependencies(ends):
        return [tf.identity(tensor) for tensor in (number, *outputs)]


def _call(concrete: Any, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    for parameter, tensor in zip(concrete.inputs, inputs, strict=True):
        _private.copy_handle_data(parameter, tensor)
    with tf.name_scope(CALL_NAME):
        return _private.call_op(concrete, inputs)


def _spec(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)
