"""A model's `train_step`, `test_step` and `predict_step`, as functions for workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from psclient.keras import _private, updates
from psclient.keras.counting import Counting
from psclient.rpc import tensors
from psclient.tfcompat.variables import adopt_partitioned
from psclient.variables.partitioned import PartitionedVariable


class Steps:
    """The steps of one compilation of a model. Each takes a batch, and is traced on first use.

    Attributes:
        train: Returns the logs.
        count: Returns what the batch adds to each metric variable.
        countable: Once `count` is traced: whether its sums give the logs that Keras would.
        test: Takes the metrics' state first, and returns the next state and the logs. Running it
            twice does no harm, whatever the metrics do.
        predict: Returns the outputs.
    """

    def __init__(self, model: keras.Model, strategy: tf.distribute.Strategy) -> None:
        self.compilation = _private.compilation(model)
        self.countable = False
        self._model = model
        self._strategy = strategy
        self.train, self.count, self.test, self.predict = (
            tf.function(step, autograph=False)
            for step in (self._train, self._count, self._test, self._predict)
        )

    def _train(self, batch: Any) -> dict[str, Any]:
        with updates.by_rows_and_parts(self._model):
            return _flat(self._run(self._model.train_step, batch))

    def _count(self, batch: Any) -> list[tf.Tensor]:
        def count(batch: Any) -> list[tf.Tensor]:
            with Counting(self._model.metrics_variables) as counting:
                logs = _flat(self._model.test_step(batch))
                all_metrics = logs.keys() == self._model.get_metrics_result().keys()
            self.countable = all_metrics and counting.only_adds()
            return counting.increments()

        return self._run(count, batch)

    def _test(self, state: list[tf.Tensor], batch: Any) -> tuple[list[tf.Tensor], dict[str, Any]]:
        variables = self._model.metrics_variables
        for variable, value in zip(variables, state, strict=True):
            variable.assign(value)
        logs = _flat(self._run(self._model.test_step, batch))
        return [*map(tf.convert_to_tensor, variables)], logs

    def _predict(self, batch: Any) -> Any:
        return self._run(self._model.predict_step, batch)

    def _run(self, step: Callable[[Any], Any], batch: Any) -> Any:
        return self._strategy.run(step, (batch,))


def _flat(logs: Any) -> dict[str, Any]:
    if logs is not None and not isinstance(logs, Mapping):
        raise ValueError(f"train_step and test_step must return a dict of logs, not {logs!r}.")
    flat: dict[str, Any] = {}
    for name, value in (logs or {}).items():
        flat.update(_flat(value) if isinstance(value, Mapping) else {name: value})
    return {name: tf.convert_to_tensor(value) for name, value in flat.items()}


def check(model: keras.Model) -> None:
    """Refuses, by name, what cannot be honoured on a cluster."""
    if model.run_eagerly:
        raise ValueError("run_eagerly=True cannot be honoured: workers run graphs, not Python.")
    if model.compiled and model.jit_compile:
        raise ValueError(
            "jit_compile=True cannot be honoured: XLA cannot compile a step whose variables are "
            "on other machines. Compile the model with jit_compile=False."
        )
    optimizers = updates.optimizers_of(model)
    if any(optimizer.gradient_accumulation_steps for optimizer in optimizers):
        raise ValueError(
            "gradient_accumulation_steps cannot be honoured: workers that do not wait for each "
            "other would lose each other's sums. Use a larger batch."
        )
    state = [variable for optimizer in optimizers for variable in optimizer.variables]
    for variable in (*model.weights, *model.metrics_variables, *state):
        # One that is older than the client is still of TensorFlow's own class.
        stored = adopt_partitioned(PartitionedVariable, _private.storage(variable))
        if (
            not isinstance(stored, PartitionedVariable)
            and tensors.task_of(stored.device).job != "ps"
        ):
            raise ValueError(
                f"The variable {variable.path} is not on a parameter server. Make the model, its "
                "optimizer and its metrics, and compile it, inside `with client.strategy.scope():`."
            )
