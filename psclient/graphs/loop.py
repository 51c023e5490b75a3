"""A counting loop, built from TensorFlow's primitive control-flow ops.

`tf.while_loop` costs three round trips an iteration to each ps whose variables it uses, before the
body has done anything. This loop costs one, which tells the ps whether to go on.
"""

from __future__ import annotations

import functools

import tensorflow as tf

from psclient.graphs.emit import placed_on
from psclient.graphs.routing import Location
from psclient.tfcompat.tracing.graphs import replace_input

_ops = tf.raw_ops
_FRAME = {"frame_name": "psclient_closures", "parallel_iterations": 1}


class Loop:
    """Builds a loop that counts up from `first`.

    Build the condition and call `proceed_if`. Then build the body and call `repeat_after`. Nothing
    is automatic: a tensor from outside must pass through `enter`, an op of the condition must
    depend on `counter`, and an op of the body must depend on `start` or on `index`.

    Attributes:
        counter: The number of the iteration, for use in the condition.
        index: The same number, for use in the body. `proceed_if` sets it.
        start: Takes a location, and returns an op there that runs at the start of each iteration.
    """

    def __init__(self, first: tf.Tensor) -> None:
        entered = _ops.Enter(data=first, is_constant=False, **_FRAME)
        self.counter = _ops.Merge(inputs=[entered, entered]).output
        self.start = functools.cache(self._start)

    def enter(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns a copy of a tensor from outside that every iteration can use."""
        entered = _ops.Enter(data=tensor, is_constant=True, **_FRAME)
        # TensorFlow ends an iteration when its last op ends, if every input has arrived by then.
        # So an input that comes later and starts no op would stop the loop for good. This op is
        # never pruned. See `test_a_loop_ends_although_an_unused_input_arrives_late`.
        _ops.Merge(inputs=[entered])
        return entered

    def proceed_if(self, condition: tf.Tensor) -> None:
        """Ends the condition. The body runs for as long as `condition` is true."""
        self._goes_on = _ops.LoopCond(input=condition)
        self.index = tf.identity(_ops.Switch(data=self.counter, pred=self._goes_on)[1])

    def final(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the value that a tensor of the condition had when the loop ended."""
        return _ops.Exit(data=_ops.Switch(data=tensor, pred=self._goes_on)[0])

    def repeat_after(self, last: tf.Operation) -> tf.Tensor:
        """Ends the body with the op `last`, and returns the final count."""
        with tf.control_dependencies([self.index, last]):
            following = _ops.NextIteration(data=self.index + 1)
        replace_input(self.counter.op, 1, following)
        return self.final(self.counter)

    def _start(self, location: Location) -> tf.Operation:
        """Adds an op at `location` that runs at the start of each iteration."""
        if location is None:
            return self.index.op
        with placed_on(location), tf.control_dependencies(None):
            return tf.identity(_ops.Switch(data=self._goes_on, pred=self._goes_on)[1]).op
