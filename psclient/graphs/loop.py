"""A counting loop, built from TensorFlow's primitive control-flow ops.

`tf.while_loop` costs three round trips an iteration to each ps whose variables it uses, before the
body has done anything. This one costs one: the verdict on whether to go on.
"""

from __future__ import annotations

import functools

import tensorflow as tf

from psclient.graphs.emit import at
from psclient.graphs.routing import Location
from psclient.tfcompat.graphs import replace_input

_ops = tf.raw_ops
_FRAME = {"frame_name": "psclient_members", "parallel_iterations": 1}


class Loop:
    """Call `proceed_if`, build the body, then call `repeat_after`.

    Nothing is automatic: a tensor from outside must pass through `enter`, an op of the condition
    must depend on `counter`, and an op of the body must depend on `start` or on `index`.
    """

    def __init__(self, first: tf.Tensor) -> None:
        entered = _ops.Enter(data=first, is_constant=False, **_FRAME)
        self.counter = _ops.Merge(inputs=[entered, entered]).output
        self.start = functools.cache(self._start)

    def enter(self, tensor: tf.Tensor) -> tf.Tensor:
        return _ops.Enter(data=tensor, is_constant=True, **_FRAME)

    def proceed_if(self, condition: tf.Tensor) -> None:
        self._verdict = _ops.LoopCond(input=condition)
        self.index = tf.identity(_ops.Switch(data=self.counter, pred=self._verdict)[1])

    def final(self, tensor: tf.Tensor) -> tf.Tensor:
        """What a tensor of the condition was when the loop ended."""
        return _ops.Exit(data=_ops.Switch(data=tensor, pred=self._verdict)[0])

    def repeat_after(self, last: tf.Operation) -> tf.Tensor:
        """Closes the loop, and returns how many iterations ran."""
        with tf.control_dependencies([self.index, last]):
            following = _ops.NextIteration(data=self.index + 1)
        replace_input(self.counter.op, 1, following)
        return self.final(self.counter)

    def _start(self, location: Location) -> tf.Operation:
        """An op in `location` that runs at the start of each iteration."""
        if location is None:
            return self.index.op
        with at(location), tf.control_dependencies(None):
            return tf.identity(_ops.Switch(data=self._verdict, pred=self._verdict)[1]).op
