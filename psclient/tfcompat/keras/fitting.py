"""The private parts of Keras's `fit`, `evaluate` and `predict` that the trainer relies on.

Each entry says which behaviour of Keras it needs. When a new Keras breaks the trainer, look here
first. The tests that are named are in psclient/tests/keras.
"""

from __future__ import annotations

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, tf_dataset_adapter
from keras.src.utils import python_utils

from psclient.kinds import Structure
from psclient.tfcompat.eager import array_view
from psclient.tfcompat.keras.optimizers import overridden

# Tells whether `fit` would take the data as arrays, and not as a dataset or a generator.
are_arrays = array_data_adapter.can_convert_arrays
# Makes the function with which `fit` turns `class_weight` into each batch's sample weights.
class_weighting = tf_dataset_adapter.make_class_weight_map_fn
# Converts logs to the Python numbers that Keras gives to callbacks.
plain_logs = python_utils.pythonify_logs
# Cuts the last rows off the arrays, as `fit` does for `validation_split`.
split_off_validation = array_slicing.train_validation_split


# Data.


class NumpyPass(NamedTuple):
    """One pass over NumPy arrays, from which the batches that Keras would make can be cut.

    Attributes:
        element_spec: The structure and types of one batch.
        arrays: The whole of each flat part, which may have another type.
        order: Returns the indexes of the rows in turn, or `None` if they are not shuffled.
    """

    element_spec: Structure
    arrays: list[np.ndarray]
    batch_size: int
    order: Callable[[], np.ndarray | None]

    def cardinality(self) -> int:
        return math.ceil(len(self.arrays[0]) / self.batch_size)


class DataAdapter:
    """Makes batches of arrays, a `PyDataset` or a generator, exactly as `Model.fit` would.

    It relies on Keras's data adapters, which give a `tf.data.Dataset` for each pass over the data,
    and which expect `on_epoch_begin` and `on_epoch_end` around that pass.
    """

    def __init__(self, x: Any, **options: Any) -> None:
        self._adapter = data_adapters.get_data_adapter(x, **options)
        self._in_pass = False

    def begin_pass(self, seed: int) -> tf.data.Dataset | NumpyPass:
        """Ends any earlier pass, and returns the batches of a new one."""
        if not self._has_numpy_rows():
            return self.dataset(seed)
        adapter = self._adapter
        heads = keras.tree.map_structure(lambda x: np.asarray(x[:1]), adapter._inputs)
        heads = array_slicing.convert_to_sliceable(heads, target_backend="tensorflow")
        size = None if adapter.has_partial_batch else adapter.batch_size

        def spec_of(head: Any) -> tf.TensorSpec:
            return tf.TensorSpec([size, *head.shape[1:]], tf.convert_to_tensor(head).dtype)

        spec = keras.tree.map_structure(spec_of, keras.tree.lists_to_tuples(heads))
        arrays = [*map(np.asarray, tf.nest.flatten(adapter._inputs))]
        return NumpyPass(spec, arrays, adapter.batch_size, lambda: _row_order(adapter, seed))

    def dataset(self, seed: int) -> tf.data.Dataset:
        """Does the same with Keras's own dataset, which has a copy of any arrays.

        Keras's adapter for arrays derives its shuffle from `_epoch`. Setting that to `seed` gives
        each pass its own order, and the same order if the pass is repeated after a fault. Before
        Keras 3.16 its shuffle takes no seed, so it gets shuffled arrays. See
        `test_the_order_of_a_pass_over_arrays_depends_only_on_its_seed`.
        """
        self.end_pass()
        adapter, self._in_pass = self._adapter, True
        if isinstance(adapter, array_data_adapter.ArrayDataAdapter):
            if hasattr(adapter, "_epoch"):
                adapter._epoch = seed
            elif adapter._shuffle and adapter._shuffle != "batch":
                adapter = _with_shuffled_arrays(adapter, seed)
        adapter.on_epoch_begin()
        dataset, count = without_optionals(adapter.get_tf_dataset()), adapter.num_batches
        return dataset.apply(tf.data.experimental.assert_cardinality(count)) if count else dataset

    def end_pass(self) -> None:
        """Ends the pass, if one has begun.

        For a `PyDataset`, Keras then calls its hook and stops its threads. See
        `test_a_py_dataset_hears_of_each_pass_and_its_threads_end`.
        """
        if self._in_pass:
            self._in_pass = False
            self._adapter.on_epoch_end()

    def _has_numpy_rows(self) -> bool:
        """Returns whether a `NumpyPass` will do. See `test_numpy_arrays_are_cut_as_by_keras`."""
        adapter = self._adapter
        return (
            isinstance(adapter, array_data_adapter.ArrayDataAdapter)
            and adapter._shuffle != "batch"
            and all(isinstance(x, np.ndarray) and len(x) for x in tf.nest.flatten(adapter._inputs))
        )


def without_optionals(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a dataset that has `None` for each optional, which is how Keras's steps read one.

    Keras's adapters put an empty one where a batch has `None`. See `test_an_optional_input`.
    """
    if not any(isinstance(spec, tf.OptionalSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        return dataset

    def convert(*batch: Any) -> Any:
        converted = tf.nest.map_structure(
            lambda x: None if isinstance(x, tf.experimental.Optional) else x, batch
        )
        return converted if isinstance(dataset.element_spec, tuple) else converted[0]

    return dataset.map(convert)


def _row_order(adapter: Any, seed: int) -> np.ndarray | None:
    """Returns the order of the rows in `DataAdapter.dataset`. Checkpoints count on it."""
    if not adapter._shuffle:
        return None
    if not hasattr(adapter, "_epoch"):
        return np.random.default_rng(seed).permutation(adapter._num_samples)
    adapter._epoch = seed
    with tf.device("CPU:0"):
        return array_view(adapter._tf_shuffle(tf.range(adapter._num_samples, dtype=tf.int64)))


def _with_shuffled_arrays(adapter: Any, seed: int) -> Any:
    """Returns a copy of an adapter for arrays, which reads shuffled copies of them in order."""
    order = _row_order(adapter, seed)
    arrays = array_slicing.convert_to_sliceable(adapter._inputs)
    shuffled = copy.copy(adapter)
    shuffled._inputs = keras.tree.map_structure(lambda x: x[order], arrays, none_is_leaf=False)
    shuffled._shuffle = False
    return shuffled


def join_predictions(batches: Sequence[Any]) -> Any:
    """Joins the batches of one output, with the two helpers that `Model.predict` uses.

    They give a numpy array, or a ragged tensor if the batches differ in shape. See
    `test_predict_keeps_the_order`.
    """
    return trainer.convert_to_np_if_not_ragged(trainer.potentially_ragged_concat(batches))


# Models.


def build_without_data(model: keras.Model, element_spec: Structure) -> None:
    """Creates all the model's variables, by calling it as the standard steps do."""
    model._symbolic_build(data_batch=element_spec)


def compiled_loss(model: keras.Model) -> Any:
    """Returns what `compute_loss` calls, if the model has been compiled with a loss."""
    return model._compile_loss if model.compiled else None


def has_compiled_metrics(model: keras.Model) -> bool:
    return bool(model._compile_metrics)


def compile_token(model: keras.Model) -> object:
    """Returns an object that changes whenever the model is compiled again.

    It relies on `compile` making a new `_loss_tracker` each time.
    """
    return model._loss_tracker


def take_restored_epoch(model: keras.Model) -> int | None:
    """Returns the epoch that a callback has restored, or `None`, and clears it.

    `BackupAndRestore` leaves the number in `model._initial_epoch` during `on_train_begin`.
    """
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def in_metric_order(model: keras.Model, logs: Mapping[str, Any]) -> Any:
    """Returns the logs as `Model.evaluate` does: one number, or a list in the metrics' order."""
    return model._flatten_metrics_in_order(logs)


# Callbacks. Unless another is named, their tests are in test_callbacks.py.


def callback_list(callbacks: Any, **options: Any) -> keras.callbacks.CallbackList:
    """Returns a `CallbackList` that calls every hook in the caller's thread.

    Keras may run batch hooks in a thread pool, unless the `_async_*` flags are off. The trainer's
    thread only waits for workers, so it can run them itself, in order. See `test_callbacks`.
    """
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(callbacks, **options)
    callbacks._async_train = callbacks._async_test = callbacks._async_predict = False
    return callbacks


def callbacks_in(given: Any) -> list[keras.callbacks.Callback]:
    """Returns the callbacks in a `callbacks` argument, found as `CallbackList` finds them."""
    if isinstance(given, keras.callbacks.CallbackList):
        return given.callbacks
    return keras.tree.flatten(given) if given else []


def profiles(board: keras.callbacks.TensorBoard) -> bool:
    """Returns whether `profile_batch` turns the profiler on. Keras keeps only what it parsed."""
    return board._start_batch > 0


def groups_seen(board: keras.callbacks.TensorBoard, mode: str) -> int:
    """Returns how often `on_train_batch_begin` or `on_test_batch_begin` has been called.

    The callback logs a batch if this count, with that batch, is a multiple of `update_freq`.
    """
    return board._global_train_batch if mode == "train" else board._global_test_batch


@contextlib.contextmanager
def numbering_summaries(boards: Sequence[keras.callbacks.TensorBoard], mode: str) -> Iterator[None]:
    """Makes each callback log a batch that has begun under its number, if `update_freq` picks it.

    Keras does so itself from 3.16. Before, it logs every batch, and a layer's summaries as step 0.
    """
    with contextlib.ExitStack() as stack:
        for board in boards:
            if mode != "predict" and not hasattr(board, "_log_batch_metrics"):
                writer = board._train_writer if mode == "train" else board._val_writer
                board._push_writer(writer, groups_seen(board, mode))
                stack.callback(board._pop_writer)
        yield


def set_batch_seconds(board: keras.callbacks.TensorBoard, seconds: float) -> None:
    """Makes the next `on_train_batch_end` find that its batch began `seconds` ago."""
    board._batch_start_time = time.time() - seconds


def batch_savers(callbacks: Any) -> list[Any]:
    """Returns the callbacks that save after every so many batches.

    `ModelCheckpoint`, `BackupAndRestore` and `OrbaxCheckpoint` share only a private method's name.
    """
    return [
        callback
        for callback in callbacks_in(callbacks)
        if hasattr(callback, "_should_save_on_batch")
        and getattr(callback, "save_freq", "epoch") != "epoch"
    ]


def save_forecast(saver: Any) -> Callable[[int], bool]:
    """Returns a function that is shown each batch's number ahead of `saver`, and says if it saves.

    `_should_save_on_batch` counts batches in attributes of the callback, so this uses a copy.
    """
    return copy.copy(saver)._should_save_on_batch


@contextlib.contextmanager
def saving_within(
    savers: Sequence[Any], context: Callable[[], contextlib.AbstractContextManager[Any]]
) -> Iterator[None]:
    """Makes each of `savers` enter `context()` while it saves, within the block.

    A callback that does not save is left alone. An inner block's context is entered first.
    """

    def wrapped(save: Callable[..., Any]) -> Callable[..., Any]:
        def save_within(*args: Any, **options: Any) -> Any:
            with context():
                return save(*args, **options)

        return save_within

    with contextlib.ExitStack() as stack:
        for saver in savers:
            for name in ("_save_model", "_save_checkpoint"):
                if hasattr(saver, name):
                    stack.enter_context(overridden(saver, **{name: wrapped(getattr(saver, name))}))
        yield


def backing_up_by(
    callback: keras.callbacks.BackupAndRestore,
    load: Callable[[Callable[[], object]], object],
    save: Callable[[], object],
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the callback calls `load` and `save`, and deletes nothing.

    `load` is given the callback's own way to load. The tests are in test_backups.py.
    """
    own_load = callback._load_model
    return overridden(
        callback, _load_model=lambda: load(own_load), _save_model=save, delete_checkpoint=False
    )


def is_swapped(swap: keras.callbacks.SwapEMAWeights) -> bool:
    """Returns whether the callback holds that the model's weights are the averages now."""
    return swap._ema_weights_in_model


def set_swapped(swap: keras.callbacks.SwapEMAWeights, swapped: bool) -> None:
    """Tells the callback whether the model's weights are the averages. It swaps nothing."""
    swap._ema_weights_in_model = swapped


# Variables.


def assign_for_real(variable: keras.Variable, value: tf.Tensor) -> None:
    """Writes `value` to the TensorFlow variable, even within a `StatelessScope`.

    There the public `assign` only records the update in the scope, and `_direct_assign` writes it.
    """
    variable._direct_assign(value)


# Optimizers.


def overdue_loss_scale_growth(
    optimizer: keras.optimizers.LossScaleOptimizer,
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a traced step raises the loss scale even if it is overdue.

    Keras raises the scale only when its step counter equals one exact number, and two workers that
    add to the counter together can jump past it. So the counter is first brought back to that
    number. See `test_the_loss_scale_grows_even_if_workers_have_jumped_its_count`.
    """
    original = optimizer._stateful_handle_finite_grads

    def handle(*args: Any) -> None:
        excess = tf.convert_to_tensor(optimizer.step_counter) - (optimizer.dynamic_growth_steps - 1)
        optimizer.step_counter.assign_sub(tf.maximum(excess, 0))
        original(*args)

    return overridden(optimizer, _stateful_handle_finite_grads=handle)
