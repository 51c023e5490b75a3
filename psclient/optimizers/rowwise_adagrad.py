"""`RowwiseAdagrad`, an Adagrad whose state is one number for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from psclient.kinds import Variable
from psclient.store import specs
from psclient.tfcompat.keras.layers import variables_made_at_once
from psclient.tfcompat.keras.optimizers import summed
from psclient.tfcompat.keras.state import storage_of
from psclient.units import is_number
from psclient.variables.stored.creation import Role, making
from psclient.variables.stored.variable import StoredVariable


@keras.saving.register_keras_serializable("psclient")
class RowwiseAdagrad(keras.optimizers.Optimizer):
    """Adagrad with one accumulator for each row, so a table needs hardly more than its own size.

    A step sums the gradients of each row, and adds the mean of their squares to its accumulator.
    A *row* is an entry along a variable's first axis. For a vector, this is plain Adagrad.

    Args:
        learning_rate: A number, a schedule or a function, as for any Keras optimizer.
        initial_accumulator_value: What each accumulator starts as.
        epsilon: Is added to the accumulator, under the root.
        **kwargs: As for any Keras optimizer, such as `weight_decay` and `clipnorm`.

    Example:
        ```python
        table = keras.Variable("ones", (1000, 16))
        optimizer = psclient.keras.RowwiseAdagrad(0.1)
        optimizer.apply([tf.ones([1000, 16])], [table])
        assert optimizer.variables[-1].shape == (1000,)
        ```
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **{"name": "rowwise_adagrad", **kwargs})
        given = {"initial_accumulator_value": initial_accumulator_value, "epsilon": epsilon}
        for name, value in given.items():
            if not is_number(value) or not value >= 0:
                raise ValueError(f"{name} must be a number that is not negative, not {value!r}.")
        self.initial_accumulator_value = float(initial_accumulator_value)
        self.epsilon = float(epsilon)

    def build(self, variables: Sequence[Variable]) -> None:
        """Makes the accumulators. Keras calls it before the first update."""
        if not self.built:
            super().build(variables)
            self._accumulators = [*map(self._add_accumulator, variables)]

    def update_step(self, gradient: Any, variable: Variable, learning_rate: Any) -> None:
        """Updates one ordinary variable. The store has its own form of this."""
        totals = storage_of(self._accumulators[self._get_variable_index(variable)])
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        rows = tf.cast(gradient.values if is_sparse else gradient, totals.dtype)
        if is_sparse:
            gradient = summed(tf.IndexedSlices(rows, gradient.indices))
            ids, rows = gradient.indices, gradient.values
        squares = tf.reduce_mean(tf.square(rows), [*range(1, len(variable.shape))])
        self.assign_add(totals, tf.IndexedSlices(squares, ids) if is_sparse else squares)
        sums = tf.gather(totals, ids) if is_sparse else totals
        rates = tf.cast(learning_rate, rows.dtype) * tf.math.rsqrt(sums + self.epsilon)
        change = rows * rates[(..., *[None] * (len(variable.shape) - 1))]
        self.assign_sub(variable, tf.IndexedSlices(change, ids) if is_sparse else change)

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that make an optimizer like this one."""
        names = "initial_accumulator_value", "epsilon"
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _add_accumulator(self, variable: Variable) -> keras.Variable:
        stored = storage_of(variable)
        name = getattr(variable, "path", variable.name).replace("/", "_").replace(":", "_")
        with (
            making(Role(owner=stored) if isinstance(stored, StoredVariable) else None),
            variables_made_at_once(),
        ):
            return self.add_variable(
                tuple(variable.shape[:1]),
                keras.initializers.Constant(self.initial_accumulator_value),
                specs.working_dtype(keras.backend.standardize_dtype(variable.dtype)),
                name=f"{name}_accumulator",
            )
