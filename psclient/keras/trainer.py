"""`Trainer`: the loops of `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from psclient.client import Client
from psclient.core.deadline import Deadline
from psclient.keras import _private, sources, steps
from psclient.keras.counting import Sums
from psclient.keras.resuming import FitState
from psclient.keras.sources import Source, Values
from psclient.keras.window import InflightWindow
from psclient.units import check_count
from psclient.values.remote_value import RemoteValue

# Working out results from the sums takes milliseconds, which is too long to do for every batch.
_RESULT_SECONDS = 0.1

Callbacks: TypeAlias = keras.callbacks.CallbackList
Logs = dict[str, Any]


class Trainer:
    """Runs a Keras 3 model on a client's cluster. Use it from one thread at a time.

    The methods take the arguments of `keras.Model`'s, and return what those return. `x` may also be
    a `ShardedDataset`, or a function that returns a dataset.

    Args:
        model: Made and compiled inside `client.strategy.scope()`.
    """

    def __init__(self, model: keras.Model, client: Client) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(
                f"Trainer takes a Keras 3 model, not {type(model)}. With tf-keras, the model's own "
                "fit works."
            )
        if not isinstance(client, Client):
            raise ValueError(f"Trainer takes a psclient.Client, not {client!r}.")
        if not client._tracer.rewrite:
            raise ValueError("With Client(rewrite=False), Keras 3 would lose updates.")
        if (gpus := client.strategy.num_replicas_in_sync) > 1:
            raise ValueError(
                f"Trainer uses one GPU for each worker, but these workers see {gpus}. Start a "
                "worker for each GPU, with CUDA_VISIBLE_DEVICES."
            )
        self._model = model
        self._client = client
        self._steps = steps.Steps(model, client.strategy)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
    ) -> keras.callbacks.History:
        """Trains asynchronously, and returns the history.

        If a ps restarts, it goes on from the newest checkpoint that `client.checkpoint` or a
        `BackupAndRestore` callback made. With neither, it raises `ParameterServerFailureError`.
        """
        model = self._compiled("fit")
        if not isinstance(validation_freq, list | tuple | range):
            check_count("validation_freq", validation_freq)
            validation_freq = range(0, epochs + 1, validation_freq)  # type: ignore[arg-type]
        if validation_split and validation_data is None:
            if not _private.are_arrays((x, y, sample_weight)):
                raise ValueError("validation_split needs arrays. Pass validation_data instead.")
            (x, y, sample_weight), validation_data = _private.split_off_validation(
                (x, y, sample_weight), validation_split
            )
        source = sources.make(
            self._client,
            x,
            y,
            sample_weight,
            batch_size=batch_size,
            steps=("steps_per_epoch", steps_per_epoch),
            training=True,
            shuffle=shuffle,
            class_weight=class_weight,
        )
        self._trace(self._prepare(source).train, source)
        validation = None
        if validation_data is not None:
            validation = sources.make(
                self._client,
                *keras.utils.unpack_x_y_sample_weight(validation_data),
                batch_size=validation_batch_size or batch_size,
                steps=("validation_steps", validation_steps),
            )

        callbacks = self._callbacks(callbacks, verbose, source, epochs, add_history=True)
        model.stop_training, logs = False, None
        callbacks.on_train_begin()
        first = _private.take_restored_epoch(model) or initial_epoch
        course = FitState(self._client, model, source, first)
        with course.kept(callbacks), _resting(source, validation):
            while course.epoch < epochs and not model.stop_training:
                due = validation if course.epoch + 1 in validation_freq else None
                try:
                    logs = self._epoch(course, source, due, callbacks)
                except tf.errors.OpError as error:
                    course.recover_from(error)
        if isinstance(model.optimizer, keras.Optimizer) and epochs > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.on_train_end(logs)
        return model.history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """Returns the loss and the metrics. Each batch counts exactly once, whatever fails."""
        model = self._compiled("evaluate")
        source = sources.make(
            self._client, x, y, sample_weight, batch_size=batch_size, steps=("steps", steps)
        )
        logs = self._evaluate(source, self._callbacks(callbacks, verbose, source))
        return logs if return_dict else _private.in_metric_order(model, logs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Returns the outputs, in the order of the inputs."""
        source = sources.make(self._client, x, batch_size=batch_size, steps=("steps", steps))
        step = self._current_steps().predict
        callbacks = self._callbacks(callbacks, verbose, source)
        batches = []

        def keep(value: RemoteValue) -> Logs:
            batches.append(value.get())
            return {"outputs": batches[-1]}

        self._model.stop_predicting = False
        callbacks.on_predict_begin()
        with _resting(source):
            self._follow(source.run(step), keep, callbacks, "predict", "stop_predicting")
        callbacks.on_predict_end()
        return _private.join_predictions(batches)

    def _epoch(
        self, course: FitState, source: Source, validation: Source | None, callbacks: Callbacks
    ) -> Logs:
        first = source.taken
        if not first:
            self._model.reset_metrics()
        callbacks.on_epoch_begin(course.epoch)
        if course.logs is None:
            values = source.run(self._steps.train)
            last = self._follow(
                values, RemoteValue.fetch, callbacks, "train", "stop_training", first
            )
            course.logs = self._final(last)
        logs = dict(course.logs)
        if validation:
            logs.update({f"val_{k}": v for k, v in self._evaluate(validation, callbacks).items()})
        callbacks.on_epoch_end(course.epoch, logs)
        course.next_epoch()
        return logs

    def _evaluate(self, source: Source, callbacks: Callbacks) -> Logs:
        model, compiled = self._model, self._prepare(source)
        self._trace(compiled.count, source)
        model.stop_evaluating = False
        callbacks.on_test_begin()
        model.reset_metrics()
        start = source.mark()
        try:
            evaluate = self._by_sums if compiled.countable else self._batch_by_batch
            logs = self._final(evaluate(source, callbacks))
        finally:
            source.return_to(start)
        callbacks.on_test_end(logs)
        return logs

    def _by_sums(self, source: Source, callbacks: Callbacks) -> Logs | None:
        sums, logs, stale = Sums(self._model), {}, Deadline(0)

        def count(value: RemoteValue) -> Logs:
            nonlocal logs, stale
            sums.add(value.fetch())
            if stale.passed():
                logs, stale = _private.plain_logs(sums.results()), Deadline(_RESULT_SECONDS)
            return logs

        self._follow(source.run(self._steps.count), count, callbacks, "test", "stop_evaluating")
        sums.store()
        return None

    def _batch_by_batch(self, source: Source, callbacks: Callbacks) -> Logs | None:
        """For metrics that are no sums: each batch waits for the state that the last one left."""
        client = self._client

        def chain() -> Iterator[RemoteValue]:
            state: Any = [tf.constant(v.numpy()) for v in self._model.metrics_variables]
            step, _ = client._tracer.find(self._steps.test, (state, source.element_spec), {})
            for batch in source.read():
                state, logs = client.schedule(step, (state, batch))
                yield logs

        values = InflightWindow(client._queue, client._membership).in_order(chain())
        return self._follow(values, RemoteValue.fetch, callbacks, "test", "stop_evaluating")

    def _follow(
        self,
        values: Values,
        read: Callable[[RemoteValue], Logs],
        callbacks: Callbacks,
        mode: str,
        stop: str,
        first: int = 0,
    ) -> Logs | None:
        """Calls the batch hooks as values finish, until they end or the flag `stop` is set."""
        begin, end = (getattr(callbacks, f"on_{mode}_batch_{when}") for when in ("begin", "end"))
        done, logs = first, None
        with contextlib.closing(values):
            while not getattr(self._model, stop):
                group = [*map(read, itertools.islice(values, self._model.steps_per_execution))]
                if not group:
                    break
                begin(done)
                done, logs = done + len(group), group[-1]
                end(done - 1, logs)
        if not done and not getattr(self._model, stop):
            raise ValueError("The data has no batches.")
        return logs

    def _final(self, last: Logs | None) -> Logs:
        """The metrics' results, unless a custom step reports something else."""
        results = self._model.get_metrics_result()
        return _private.plain_logs(last if last and last.keys() != results.keys() else results)

    def _compiled(self, method: str) -> keras.Model:
        if not self._model.compiled:
            raise ValueError(f"Call model.compile() before {method}().")
        return self._model

    def _current_steps(self) -> steps.Steps:
        self._client._check_usable()
        steps.check(self._model)
        if self._steps.compilation is not _private.compilation(self._model):
            self._steps = steps.Steps(self._model, self._client.strategy)
        return self._steps

    def _prepare(self, source: Source) -> steps.Steps:
        current = self._current_steps()
        with self._client.strategy.scope():
            _private.build(self._model, source.element_spec)
        return current

    def _trace(self, step: Any, source: Source) -> None:
        self._client._tracer.find(step, (source.element_spec,), {})
        steps.check(self._model)  # again, now that the metrics and all variables exist

    def _callbacks(
        self, given: Any, verbose: int | str, source: Source, epochs: int = 1, **options: Any
    ) -> Callbacks:
        options.update(verbose=verbose, epochs=epochs, steps=source.length, model=self._model)
        return _private.callback_list(given, add_progbar=verbose != 0, **options)


@contextlib.contextmanager
def _resting(*used: Source | None) -> Iterator[None]:
    try:
        yield
    finally:
        for source in filter(None, used):
            source.rest()
