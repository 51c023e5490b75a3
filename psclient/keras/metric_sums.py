"""Evaluates metrics so that each batch counts exactly once.

A step that is repeated after a fault would add to a metric on the ps twice. So an evaluation step
writes no metric. It returns its increments, which are the amounts that it would have added, and the
client sums them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from psclient.data.epochs import totals
from psclient.tfcompat.keras import fitting
from psclient.tfcompat.keras.state import storage_of


class MetricIncrementScope(keras.StatelessScope):
    """A scope for tracing a step, which captures what the step adds to the metrics' variables.

    Within it, each of `variables` is a tensor in the graph that starts at zero. Other variables are
    read and written as usual.
    """

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = variables
        self._zeros = [tf.identity(tf.zeros(v.shape, v.dtype)) for v in variables]
        self._graph = tf.compat.v1.get_default_graph()
        self._saw_every_update = True
        super().__init__(list(zip(variables, self._zeros, strict=True)), collect_losses=True)

    def get_current_value(self, variable: keras.Variable) -> Any:
        """Gives Keras a metric's tensor, or else the real variable, whenever it reads one."""
        local = super().get_current_value(variable)
        return storage_of(variable) if local is None else local

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        """Takes each assignment from Keras. It captures a metric's, and carries out any other."""
        variable, value = update
        is_local = super().get_current_value(variable) is not None
        if is_local and value.graph is self._graph:
            super().add_update(update)
        elif is_local or storage_of(variable) is None:
            self._saw_every_update = False  # it is in a branch or a loop, or the variable is new
        else:
            fitting.assign_for_real(variable, value)

    def increments(self) -> list[tf.Tensor]:
        """Returns what the step has added to each variable."""
        return [self.get_current_value(variable) for variable in self._variables]

    def only_adds(self) -> bool:
        """Returns whether the step only adds to the variables, by amounts independent of them.

        Only then is the sum of all batches' increments the same as running the batches in turn.
        """
        stateful = {zero.op for zero in self._zeros}
        for op in self._graph.get_operations():  # each op comes after its inputs
            if any(tensor.op in stateful for tensor in op.inputs):
                stateful.add(op)

        def adds_to(zero: tf.Tensor, total: tf.Tensor) -> bool:
            while total is not zero:
                terms = [tensor for tensor in total.op.inputs if tensor.op in stateful]
                if total.op.type not in ("AddV2", "BiasAdd", "Identity") or len(terms) != 1:
                    return False
                total = terms[0]
            return True

        return self._saw_every_update and all(map(adds_to, self._zeros, self.increments()))


class MetricSums:
    """The values of a model's metric variables, summed in the client."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._variables = model.metrics_variables
        self._sums = totals.add(None, [[variable.numpy() for variable in self._variables]])

    def add(self, increments: Sequence[np.ndarray]) -> None:
        """Adds the increments of one batch."""
        self._sums = [total + more for total, more in zip(self._sums, increments, strict=True)]

    def results(self) -> dict[str, Any]:
        """Returns the metrics' results for the sums so far, and writes no variable."""
        with keras.StatelessScope(self._values()):
            return self._model.get_metrics_result()

    def store(self) -> None:
        """Writes the sums to the metrics' variables."""
        for variable, value in self._values():
            variable.assign(value)

    def _values(self) -> list[tuple[keras.Variable, np.ndarray]]:
        """Returns each variable with its sum, in the variable's dtype."""
        pairs = zip(self._variables, self._sums, strict=True)
        return [(variable, np.asarray(total, variable.dtype)) for variable, total in pairs]
