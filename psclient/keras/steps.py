"""A model's `train_step`, `test_step` and `predict_step`, as functions for workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from psclient.keras import _private, updates
from psclient.keras.metric_sums import MetricIncrementScope
from psclient.rpc import tensors
from psclient.tfcompat.keras_state import storage_of
from psclient.tfcompat.partitioning import adopt_partitioned
from psclient.variables.partitioned import PartitionedVariable


class ModelSteps:
    """The `tf.function`s that workers run for a model. Compiling it again needs new ones.

    Each takes a batch, and is traced on first use.

    Attributes:
        compile_token: Tells which `compile` of the model these steps belong to.
        train: Trains on the batch, and returns the logs.
        metric_increments: Returns what the batch would add to each metric variable.
        metrics_are_sums: Whether summing those increments gives the logs that Keras would give. It
            is set when `metric_increments` is traced.
        test: Takes the metric variables' values before the batch, and returns their next values and
            the logs. So running it twice does no harm, whatever the metrics do.
        predict: Returns the outputs.
    """

    def __init__(self, model: keras.Model, strategy: tf.distribute.Strategy) -> None:
        self.compile_token = _private.compile_token(model)
        self.metrics_are_sums = False
        self._model = model
        self._strategy = strategy
        self.train, self.metric_increments, self.test, self.predict = (
            tf.function(step, autograph=False)
            for step in (self._train, self._metric_increments, self._test, self._predict)
        )

    def _train(self, batch: Any) -> dict[str, Any]:
        with updates.by_rows_and_parts(self._model):
            return _flatten_logs(self._run(self._model.train_step, batch))

    def _metric_increments(self, batch: Any) -> list[tf.Tensor]:
        def metric_increments(batch: Any) -> list[tf.Tensor]:
            with MetricIncrementScope(self._model.metrics_variables) as scope:
                logs = _flatten_logs(self._model.test_step(batch))
                all_metrics = logs.keys() == self._model.get_metrics_result().keys()
            self.metrics_are_sums = all_metrics and scope.only_adds()
            return scope.increments()

        return self._run(metric_increments, batch)

    def _test(
        self, metric_values: list[tf.Tensor], batch: Any
    ) -> tuple[list[tf.Tensor], dict[str, Any]]:
        variables = self._model.metrics_variables
        for variable, value in zip(variables, metric_values, strict=True):
            variable.assign(value)
        logs = _flatten_logs(self._run(self._model.test_step, batch))
        return [*map(tf.convert_to_tensor, variables)], logs

    def _predict(self, batch: Any) -> Any:
        return self._run(self._model.predict_step, batch)

    def _run(self, step: Callable[[Any], Any], batch: Any) -> Any:
        """Calls `step` in the strategy's replica context, where Keras expects its steps to run."""
        return self._strategy.run(step, (batch,))


def _flatten_logs(logs: Any) -> dict[str, Any]:
    """Returns a step's logs, which may be nested dicts or `None`, as one flat dict of tensors."""
    if logs is not None and not isinstance(logs, Mapping):
        raise ValueError(f"train_step and test_step must return a dict of logs, not {logs!r}.")
    flat: dict[str, Any] = {}
    for name, value in (logs or {}).items():
        flat.update(_flatten_logs(value) if isinstance(value, Mapping) else {name: value})
    return {name: tf.convert_to_tensor(value) for name, value in flat.items()}


def check_model(model: keras.Model) -> None:
    """Raises a `ValueError` that names any setting or variable that cannot work on a cluster."""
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
    slots = [variable for optimizer in optimizers for variable in optimizer.variables]
    for variable in (*model.weights, *model.metrics_variables, *slots):
        # A partitioned variable that was made before the client still has TensorFlow's class.
        stored = adopt_partitioned(PartitionedVariable, storage_of(variable))
        if (
            not isinstance(stored, PartitionedVariable)
            and tensors.task_of(stored.device).job != "ps"
        ):
            raise ValueError(
                f"The variable {variable.path} is not on a parameter server. Make the model, its "
                "optimizer and its metrics, and compile it, inside `with client.strategy.scope():`."
            )
