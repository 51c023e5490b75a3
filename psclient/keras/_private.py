"""Every private Keras import and attribute that psclient relies on."""

from __future__ import annotations

import contextlib
import itertools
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


def batching(x: Any, **options: Any) -> Callable[[int], tf.data.Dataset]:
    """Keras's own way of making batches. The function takes a seed for any shuffling."""
    adapter, passes = data_adapters.get_data_adapter(x, **options), itertools.count()

    def batches(seed: int) -> tf.data.Dataset:
        if isinstance(adapter, array_data_adapter.ArrayDataAdapter):
            adapter._epoch = seed
        elif next(passes):
            adapter.on_epoch_end()
        adapter.on_epoch_begin()
        dataset, count = adapter.get_tf_dataset(), adapter.num_batches
        return dataset.apply(tf.data.experimental.assert_cardinality(count)) if count else dataset

    return batches


def join_predictions(batches: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return trainer.convert_to_np_if_not_ragged(trainer.potentially_ragged_concat(parts))

    return keras.tree.map_structure(join, *batches, none_is_leaf=False)


# Models.


def build(model: keras.Model, element_spec: Any) -> None:
    """Makes the variables of the layers, losses, metrics and optimizer."""
    model._symbolic_build(data_batch=element_spec)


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


@contextlib.contextmanager
def updating_with(
    optimizer: keras.Optimizer, clip: Callable[..., Any], update: Callable[..., Any]
) -> Iterator[None]:
    """Within this, `clip` wraps the optimizer's clipping, and `update` decays and updates."""
    original = optimizer._clip_gradients
    overrides = {
        "_clip_gradients": lambda gradients: clip(original, gradients),
        "_apply_weight_decay": lambda variables: None,
        "update_step": update,
    }
    vars(optimizer).update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del vars(optimizer)[name]
