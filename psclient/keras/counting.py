"""Metrics that count each batch exactly once.

A step that is repeated after a fault would add to a metric on the ps twice. So an evaluation step
writes nothing. It returns what it would have added, and the client keeps the sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from psclient.data.epochs import totals
from psclient.keras import _private


class Counting(keras.StatelessScope):
    """Within this, while a step is traced, the metrics' `variables` start from zero and are local.

    Other variables are read and written as usual.
    """

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = variables
        self._zeros = [tf.identity(tf.zeros(v.shape, v.dtype)) for v in variables]
        self._graph = tf.compat.v1.get_default_graph()
        self._followed = True
        super().__init__(list(zip(variables, self._zeros, strict=True)), collect_losses=True)

    def get_current_value(self, variable: keras.Variable) -> Any:
        local = super().get_current_value(variable)
        return _private.storage(variable) if local is None else local

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        is_local = super().get_current_value(variable) is not None
        if is_local and value.graph is self._graph:
            super().add_update(update)
        elif is_local or _private.storage(variable) is None:
            self._followed = False  # it is inside a branch or a loop, or has only just been made
        else:
            _private.assign_for_real(variable, value)

    def increments(self) -> list[tf.Tensor]:
        return [self.get_current_value(variable) for variable in self._variables]

    def only_adds(self) -> bool:
        """Whether each variable was only added to, by amounts that no metric's state affects."""
        stateful = {zero.op for zero in self._zeros}
        for op in self._graph.get_operations():  # which are in order
            if any(tensor.op in stateful for tensor in op.inputs):
                stateful.add(op)

        def adds_to(zero: tf.Tensor, total: tf.Tensor) -> bool:
            while total is not zero:
                terms = [tensor for tensor in total.op.inputs if tensor.op in stateful]
                if total.op.type not in ("AddV2", "BiasAdd", "Identity") or len(terms) != 1:
                    return False
                total = terms[0]
            return True

        return self._followed and all(map(adds_to, self._zeros, self.increments()))


class Sums:
    """The state of a model's metrics, kept in the client."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._variables = model.metrics_variables
        self._sums = totals.add(None, [[variable.numpy() for variable in self._variables]])

    def add(self, increments: Sequence[np.ndarray]) -> None:
        self._sums = [total + more for total, more in zip(self._sums, increments, strict=True)]

    def results(self) -> dict[str, Any]:
        with keras.StatelessScope(self._values()):
            return self._model.get_metrics_result()

    def store(self) -> None:
        """Puts it into the metrics themselves."""
        for variable, value in self._values():
            variable.assign(value)

    def _values(self) -> list[tuple[keras.Variable, np.ndarray]]:
        pairs = zip(self._variables, self._sums, strict=True)
        return [(variable, np.asarray(total, variable.dtype)) for variable, total in pairs]
