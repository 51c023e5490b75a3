"""Every private Keras import and attribute that psclient relies on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, tf_dataset_adapter
from keras.src.utils import python_utils

are_arrays = array_data_adapter.can_convert_arrays
class_weighting = tf_dataset_adapter.make_class_weight_map_fn
plain_logs = python_utils.pythonify_logs
split_off_validation = array_slicing.train_validation_split


# Data.


class Batching:
    """Keras's own way of making batches, a pass over the data at a time."""

    def __init__(self, x: Any, **options: Any) -> None:
        self._adapter = data_adapters.get_data_adapter(x, **options)
        self._begun = False

    def begin(self, seed: int) -> tf.data.Dataset:
        self.end()
        adapter, self._begun = self._adapter, True
        if isinstance(adapter, array_data_adapter.ArrayDataAdapter):
            adapter._epoch = seed
        adapter.on_epoch_begin()
        dataset, count = adapter.get_tf_dataset(), adapter.num_batches
        return dataset.apply(tf.data.experimental.assert_cardinality(count)) if count else dataset

    def end(self) -> None:
        """Calls a `PyDataset`'s hook, and stops its threads."""
        if self._begun:
            self._begun = False
            self._adapter.on_epoch_end()


def join_predictions(batches: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return trainer.convert_to_np_if_not_ragged(trainer.potentially_ragged_concat(parts))

    return keras.tree.map_structure(join, *batches, none_is_leaf=False)


# Models.


def build(model: keras.Model, element_spec: Any) -> None:
    """Makes the variables of the layers, losses, metrics and optimizer."""
    try:
        model._symbolic_build(data_batch=element_spec)
    except (AttributeError, RuntimeError):
        # A step of its own may use the batch in any way, and tracing that makes the variables.
        ordinary = all(
            getattr(type(model), step) is getattr(keras.Model, step)
            for step in ("train_step", "test_step")
        )
        if ordinary and not model.built:
            raise


def compilation(model: keras.Model) -> object:
    """Something that each `compile` replaces."""
    return model._loss_tracker


def layers_of(model: keras.Model) -> list[keras.Layer]:
    return model._flatten_layers()


def take_restored_epoch(model: keras.Model) -> int | None:
    """Where `BackupAndRestore` says to go on."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def in_metric_order(model: keras.Model, logs: Mapping[str, Any]) -> Any:
    return model._flatten_metrics_in_order(logs)


def callback_list(callbacks: Any, **options: Any) -> keras.callbacks.CallbackList:
    """One that calls its hooks in the caller's thread, which has nothing else to do."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(callbacks, **options)
    callbacks._async_train = callbacks._async_test = callbacks._async_predict = False
    return callbacks


# Variables.


def storage(variable: keras.Variable) -> Any:
    """The TensorFlow variable inside, or `None` if it has not been made yet."""
    return variable._value


def assign_for_real(variable: keras.Variable, value: tf.Tensor) -> None:
    """Even within a `StatelessScope`."""
    variable._direct_assign(value)


class VariableStandIn:
    """What an optimizer asks of a variable, apart from its values."""

    def __init__(self, variable: Any) -> None:
        self._unique_id = variable._unique_id


# Optimizers.


def has_ordinary_decay(optimizer: keras.Optimizer) -> bool:
    return type(optimizer)._apply_weight_decay is keras.Optimizer._apply_weight_decay


def adam_slots(optimizer: keras.optimizers.Adam, variable: Any) -> tuple[Any, Any]:
    index = optimizer._get_variable_index(variable)
    return storage(optimizer._momentums[index]), storage(optimizer._velocities[index])


def decays(optimizer: keras.Optimizer, variable: Any) -> bool:
    return optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)


def growing_in_time(
    optimizer: keras.optimizers.LossScaleOptimizer,
) -> contextlib.AbstractContextManager[None]:
    """Keras raises the loss scale at one exact count, which two workers can jump together."""
    original = optimizer._stateful_handle_finite_grads

    def handle(*args: Any) -> None:
        excess = tf.convert_to_tensor(optimizer.step_counter) - (optimizer.dynamic_growth_steps - 1)
        optimizer.step_counter.assign_sub(tf.maximum(excess, 0))
        original(*args)

    return _overridden(optimizer, _stateful_handle_finite_grads=handle)


def updating_with(
    optimizer: keras.Optimizer, clip: Callable[..., Any], update: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Within this, `clip` wraps the optimizer's clipping, and `update` decays and updates."""
    original = optimizer._clip_gradients
    return _overridden(
        optimizer,
        _clip_gradients=lambda gradients: clip(original, gradients),
        _apply_weight_decay=lambda variables: None,
        update_step=update,
    )


@contextlib.contextmanager
def _overridden(optimizer: keras.Optimizer, **overrides: Any) -> Iterator[None]:
    vars(optimizer).update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del vars(optimizer)[name]
