"""`Trainer`: the loops of `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from psclient import termination
from psclient.client import Client, internals_of
from psclient.core.deadline import Deadline
from psclient.keras import arguments, steps, targets
from psclient.keras.batch_hooks import BatchHooks, Logs, batch_boards, check_fit_callbacks
from psclient.keras.batch_sources import make_source
from psclient.keras.best_weights import keeping_best_weights
from psclient.keras.consistency import SETTINGS, Consistency
from psclient.keras.fit_reporter import FitReporter
from psclient.keras.fit_state import FitState
from psclient.keras.metric_sums import MetricSums
from psclient.keras.ordered_values import OrderedValues
from psclient.keras.predictions import Predictions
from psclient.keras.publisher import Publisher
from psclient.keras.scoring import score
from psclient.keras.scoring_step import ScoringStep
from psclient.keras.source_protocol import BatchSource, with_flags
from psclient.tfcompat.keras import fitting
from psclient.tfcompat.tracing.summaries import has_summaries
from psclient.values.remote_value import RemoteValue

# How often the logs of `evaluate` are refreshed. It takes milliseconds, too long for every batch.
_RESULT_SECONDS = 0.1

Callbacks: TypeAlias = keras.callbacks.CallbackList


class Trainer:
    """Trains, evaluates and runs a Keras 3 model on a client's cluster.

    Its methods take the same arguments as those of `keras.Model`, and return the same results. Use
    it from one thread at a time.

    Args:
        model: A model that was made and compiled inside `client.strategy.scope()`.
        client: The client whose workers run the steps.
        consistency: What `fit` does about stale gradients. `"auto"` makes up for them when there
            are more than two workers, and nobody waits. With `"sync"` the workers wait for each
            other, so no dense gradient is stale. `"async"` applies each gradient as it comes.

    Example:
        ```python
        with client.strategy.scope():
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        trainer = psclient.keras.Trainer(model, client)
        ```
    """

    def __init__(self, model: keras.Model, client: Client, consistency: str = "auto") -> None:
        if not isinstance(consistency, str) or consistency not in SETTINGS:
            raise ValueError(f'consistency must be "auto", "sync" or "async", not {consistency!r}.')
        if not isinstance(model, keras.Model):
            raise ValueError(
                f"Trainer takes a Keras 3 model, not {type(model)}. With tf-keras, the model's own "
                "fit works."
            )
        if not isinstance(client, Client):
            raise ValueError(f"Trainer takes a psclient.Client, not {client!r}.")
        if not internals_of(client).tracer.rewrite:
            raise ValueError("With Client(rewrite=False), Keras 3 would lose updates.")
        if (gpus := client.strategy.num_replicas_in_sync) > 1:
            raise ValueError(
                f"Trainer uses one GPU for each worker, but these workers see {gpus}. Start a "
                "worker for each GPU, with TaskSpec(gpus=1), --gpus 1 or CUDA_VISIBLE_DEVICES."
            )
        self._model = model
        self._setting = consistency
        self._client = client
        self._internals = internals_of(client)
        self._writers = steps.SummaryWriters()
        self._steps = self._new_steps()
        # Whether each traced step calls `tf.summary`. It is found when a callback has a writer.
        self._has_summaries: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        # Whether the last `fit` had `steps_per_epoch`. The next may then start in the middle of a
        # pass, which does not mean that it resumes an epoch and should keep that epoch's metrics.
        self._last_fit_had_steps = False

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
        """Trains the model on the workers, and returns the history.

        If a ps restarts, it goes on from the newest checkpoint that `client.checkpoint` or a
        `BackupAndRestore` callback made. With neither, it raises `ParameterServerFailureError`.
        It stops with the error of any automatic save, as of weights that are not finite.

        Args:
            x: The data. The client reads arrays, a `tf.data.Dataset`, a `PyDataset` or a generator.
                The workers read a `ShardedDataset`. A function that returns a dataset is read by
                each worker if `steps_per_epoch` is given, and otherwise by the client. A
                distributed dataset is read as the dataset or the function that it was made from.
            y: The targets, if `x` is arrays. Any other `x` has the targets in its batches.
            batch_size: The number of rows in a batch, if `x` is arrays. The default is 32.
            epochs: The number of the epoch to stop after, counting from 1.
            verbose: 0 prints nothing, 1 or `"auto"` a progress bar, and 2 one line for each epoch.
            callbacks: A list of Keras callbacks. Both hooks of a batch are called after it has run.
                `TensorBoard`'s `profile_batch` is refused.
            validation_split: The share of the arrays, taken from their end, to validate on.
            validation_data: The data to evaluate after an epoch: a tuple `(x, y)` or `(x, y,
                sample_weight)` of arrays, or any other kind of `x`. It overrides
                `validation_split`.
            shuffle: Whether to shuffle arrays or a `PyDataset` for each epoch. Other kinds of data
                keep their own order.
            class_weight: Maps each class number to its weight in the loss.
            sample_weight: The weight of each row in the loss, if `x` is arrays.
            initial_epoch: The epoch to start with, counting from 0.
            steps_per_epoch: The number of batches in an epoch. By default an epoch is all the data.
                Endless data needs it. The next epoch goes on in the same pass over the data, and so
                does the next `fit` with a `ShardedDataset`.
            validation_steps: The number of batches to validate on, from the start of the data. The
                default is all of them.
            validation_batch_size: The batch size for validation arrays. The default is
                `batch_size`.
            validation_freq: Validates after every so many epochs, or after each epoch in a list,
                counting from 1.

        Example:
            ```python
            with client.strategy.scope():
                model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
                model.compile("sgd", "mse")
            x, y = np.ones((8, 2), "float32"), np.ones((8, 1), "float32")
            trainer = psclient.keras.Trainer(model, client)
            history = trainer.fit(x, y, batch_size=4, epochs=2, verbose=0)
            assert len(history.history["loss"]) == 2
            ```
        """
        model = self._compiled_model("fit")
        epochs = arguments.check_epochs(epochs)
        initial_epoch = arguments.check_epoch("initial_epoch", initial_epoch)
        validates_after = arguments.check_validation_freq(validation_freq)
        check_fit_callbacks(callbacks)
        if validation_split and validation_data is None:
            if not fitting.are_arrays((x, y, sample_weight)):
                raise ValueError("validation_split needs arrays. Pass validation_data instead.")
            (x, y, sample_weight), validation_data = fitting.split_off_validation(
                (x, y, sample_weight), arguments.check_validation_split(validation_split)
            )
        source = make_source(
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
        validation = None
        if validation_data is not None:
            size = arguments.check_batch_size(
                "validation_batch_size", validation_batch_size or None
            )
            validation = make_source(
                self._client,
                *keras.utils.unpack_x_y_sample_weight(validation_data),
                batch_size=size or batch_size,
                steps=("validation_steps", validation_steps),
            )
        targets.check_target(model, "train_step", source.element_spec)
        if validation:
            targets.check_target(model, "test_step", validation.element_spec)

        with self._writers.during_call(restore=bool(batch_boards(callbacks))):
            self._prepare("train", source)
            consistency = Consistency(self._setting, model, self._internals)
            if self._last_fit_had_steps:
                model.reset_metrics()
            self._last_fit_had_steps = steps_per_epoch is not None
            callbacks = self._callback_list(callbacks, verbose, source, epochs, add_history=True)
            model.stop_training, logs = False, None
            state = FitState(self._client, model, source, callbacks, initial_epoch, epochs)
            record = self._internals.monitor.training
            reporter = FitReporter(record, state, x)
            with state.backing_up(), _stop_reading_after(source, validation):
                callbacks.on_train_begin()
                state.epoch = fitting.take_restored_epoch(model) or state.epoch
                with (
                    record.running(),
                    fitting.saving_within(callbacks.callbacks, termination.unbroken_write),
                    keeping_best_weights(model, callbacks.callbacks, self._internals),
                    state.following_checkpoints(),
                ):
                    while state.epoch < epochs and not model.stop_training:
                        validation_now = validation if validates_after(state.epoch + 1) else None
                        try:
                            logs = self._fit_epoch(state, validation_now, reporter, consistency)
                        except tf.errors.OpError as error:
                            state.recover_from(error)
                    if isinstance(model.optimizer, keras.Optimizer) and epochs > 0:
                        model.optimizer.finalize_variable_values(model.trainable_weights)
                    callbacks.on_train_end(logs)
                self._internals.checkpoints.saver.note_change()  # as `EarlyStopping` may have made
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
        """Returns the model's loss and metrics on some data.

        Each batch counts exactly once, even if a worker fails.

        Args:
            x: The data, of any kind that `fit` takes.
            y: The targets, if `x` is arrays.
            batch_size: The number of rows in a batch, if `x` is arrays. The default is 32.
            verbose: 0 prints nothing, 1 or `"auto"` a progress bar, and 2 one line.
            sample_weight: The weight of each row, if `x` is arrays.
            steps: The number of batches to run. The default is all of them. Endless data needs it.
            callbacks: A list of Keras callbacks.
            return_dict: Whether to return a dict by name. Otherwise the result is a list, or one
                number if the model has no metrics.

        Example:
            ```python
            with client.strategy.scope():
                model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
                model.compile("sgd", "mse")
            x, y = np.ones((8, 2), "float32"), np.ones((8, 1), "float32")
            trainer = psclient.keras.Trainer(model, client)
            assert trainer.evaluate(x, y, verbose=0, return_dict=True)["loss"] >= 0
            ```
        """
        model = self._compiled_model("evaluate")
        source = make_source(
            self._client, x, y, sample_weight, batch_size=batch_size, steps=("steps", steps)
        )
        targets.check_target(model, "test_step", source.element_spec)
        with self._writers.during_call(restore=bool(batch_boards(callbacks))):
            logs = self._evaluate(source, self._callback_list(callbacks, verbose, source))
        return logs if return_dict else fitting.in_metric_order(model, logs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Returns the model's outputs for some data, in the order of the inputs.

        Args:
            x: The inputs, of any kind that `fit` takes.
            batch_size: The number of rows in a batch, if `x` is arrays. The default is 32.
            verbose: 0 prints nothing, 1 or `"auto"` a progress bar, and 2 one line.
            steps: The number of batches to run. The default is all of them. Endless data needs it.
            callbacks: A list of Keras callbacks.

        Example:
            ```python
            with client.strategy.scope():
                model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
                model.compile("sgd", "mse")
            trainer = psclient.keras.Trainer(model, client)
            assert trainer.predict(np.ones((8, 2), "float32"), verbose=0).shape == (8, 1)
            ```
        """
        source = make_source(self._client, x, batch_size=batch_size, steps=("steps", steps))
        step = self._current_steps().predict
        callbacks = self._callback_list(callbacks, verbose, source)
        predictions = Predictions()

        def keep(value: RemoteValue) -> Logs:
            predictions.add(outputs := value.get())
            return {"outputs": outputs}

        self._model.stop_predicting = False
        with self._writers.during_call(restore=False):
            callbacks.on_predict_begin()
            with _stop_reading_after(source):
                BatchHooks(self._model, callbacks, "predict").call(source.run(step), keep)
            callbacks.on_predict_end()
        return predictions.joined()

    def predict_to_parquet(
        self,
        data: Any,
        folder: str | os.PathLike[str],
        keep: str | Sequence[str] = (),
        batch_size: int | None = None,
    ) -> int:
        """Has the workers write the model's outputs as Parquet files, and returns how many rows.

        Each row is written exactly once, whatever fails. The files appear when all are whole, with
        a file `_SUCCESS`, and their names sort in the order of the inputs. An output's column is
        named after its key, or else after its layer, or else "output". A vector becomes a list,
        unless it has just one value.

        If the client has a checkpoint, it first saves what has changed. When a ps restarts it then
        goes on with the same weights. With none, it raises `ParameterServerFailureError`.

        Args:
            data: The inputs, of any kind that `predict` takes.
            folder: A new or empty folder that the client and every worker can write to. It may be
                a URL such as `s3://...`. The workers must be psclient's own servers.
            keep: The columns to write beside the outputs: keys of the batches' features or targets,
                or the `label` of `from_csv` or `from_parquet`. The model need not take them.
            batch_size: The number of rows in a batch, if `data` is arrays. The default is 32.

        Example:
            ```python
            import pandas as pd

            with client.strategy.scope():
                inputs = {"x": keras.Input((2,), name="x")}
                model = keras.Model(inputs, {"score": keras.layers.Dense(1)(inputs["x"])})
            data = {"id": np.arange(8), "x": np.ones((8, 2), "float32")}
            psclient.keras.Trainer(model, client).predict_to_parquet(data, "scores", keep=["id"])
            assert pd.read_parquet("scores").columns.tolist() == ["id", "score"]
            ```
        """
        model_steps, names = self._current_steps(), arguments.check_keep(keep)

        def step_for(label: str | None) -> ScoringStep:
            new = ScoringStep(self._model, model_steps.predict.python_function, names, label)
            return model_steps.scoring.setdefault((names, label), new)

        with self._writers.during_call(restore=False):
            return score(self._client, step_for, data, folder, batch_size)

    def _fit_epoch(
        self,
        state: FitState,
        validation: BatchSource | None,
        reporter: FitReporter,
        consistency: Consistency,
    ) -> Logs:
        """Trains on the rest of one epoch, validates if asked to, and returns the logs.

        After a recovery the epoch may be partly done, or have only its validation left.
        """
        source, callbacks = state.source, state.callbacks
        first, is_last = source.batches_done, state.epoch + 1 == state.epochs
        if not first:
            self._model.reset_metrics()
        reporter.begin_epoch(first)
        callbacks.on_epoch_begin(state.epoch)
        if state.logs is None:
            left = source.length and source.length * (state.epochs - state.epoch) - first
            with consistency.kept(left):
                last = self._train(source, callbacks, first, reporter, consistency)
            self._internals.checkpoints.catch_up(Deadline(None), until_whole=is_last)
            state.logs = self._final_logs(last)
        logs = dict(state.logs)
        if validation:
            reporter.begin_validation()
            logs.update({f"val_{k}": v for k, v in self._evaluate(validation, callbacks).items()})
        if is_last:  # before the callbacks, so that what they save shows a pass that has ended
            source.look_for_end()
        reporter.end_epoch(logs)
        self._internals.monitor.tables.status()  # which warns of a table that is too small
        callbacks.on_epoch_end(state.epoch, logs)
        if self._model.stop_training and not is_last:
            source.look_for_end()
            self._internals.checkpoints.catch_up(Deadline(None))
        state.next_epoch()
        return logs

    def _train(
        self,
        source: BatchSource,
        callbacks: Callbacks,
        first: int,
        reporter: FitReporter,
        consistency: Consistency,
    ) -> Logs | None:
        """Trains on an epoch's batches from number `first` on, and returns the last logs.

        No step runs while a callback saves. If the source knows its order, the steps stop at the
        very batch that the callback is told of.
        """
        step = self._steps.train
        hooks = BatchHooks(self._model, callbacks, "train", first, self._summarizes(step, source))
        savers = [] if source.knows_order else fitting.batch_savers(callbacks)
        with fitting.saving_within(savers, consistency.paused):
            values = consistency.run(source, step, hooks.summaries_wanted(), hooks.saves())
            return hooks.call(values, RemoteValue.fetch, reporter.end_batch)

    def _evaluate(self, source: BatchSource, callbacks: Callbacks) -> Logs:
        """Runs one evaluation with its callbacks, and then puts `source` back at its start."""
        model, step = self._model, self._prepare("metric_increments", source)
        by_sums = self._steps.metrics_are_sums
        model.stop_evaluating = False
        callbacks.on_test_begin()
        model.reset_metrics()
        try:
            evaluate = self._evaluate_by_sums if by_sums else self._evaluate_in_sequence
            hooks = BatchHooks(model, callbacks, "test", 0, self._summarizes(step, source))
            logs = self._final_logs(evaluate(source, hooks))
        finally:
            source.rewind()
        callbacks.on_test_end(logs)
        return logs

    def _evaluate_by_sums(self, source: BatchSource, hooks: BatchHooks) -> Logs | None:
        """Evaluates batches in parallel, and stores the sum of their increments in the metrics."""
        sums, logs, next_refresh = MetricSums(self._model), {}, Deadline(0)

        def add_batch(value: RemoteValue) -> Logs:
            nonlocal logs, next_refresh
            sums.add(value.fetch())
            if hooks.exist and next_refresh.passed():
                logs, next_refresh = fitting.plain_logs(sums.results()), Deadline(_RESULT_SECONDS)
            return logs

        hooks.call(source.run(self._steps.metric_increments, hooks.summaries_wanted()), add_batch)
        sums.store()
        return None

    def _evaluate_in_sequence(self, source: BatchSource, hooks: BatchHooks) -> Logs | None:
        """Evaluates one batch after another, and returns the last batch's logs.

        This is for metrics that are not sums. Each batch takes the metric values that the one
        before it returned.
        """
        wanted = hooks.summaries_wanted()

        def chain() -> Iterator[RemoteValue]:
            metric_values: Any = [tf.constant(v.numpy()) for v in self._model.metrics_variables]
            specs, calls = with_flags((source.element_spec,), zip(source.read_in_client()), wanted)
            step, _ = self._internals.tracer.find(self._steps.test, (metric_values, *specs), {})
            for args in calls:
                metric_values, logs = self._client.schedule(step, (metric_values, *args))
                yield logs

        return hooks.call(OrderedValues(self._internals).run(chain()), RemoteValue.fetch)

    def _summarizes(self, step: Any, source: BatchSource) -> bool:
        """Returns whether `step` has summaries that a callback would write.

        If not, it runs without the argument that asks for them, and needs no second trace.
        """
        if not self._writers.set_by_callback:
            return False
        concrete = self._internals.tracer.trace(step, (source.element_spec,), {})
        if concrete not in self._has_summaries:
            self._has_summaries[concrete] = has_summaries(concrete)
        return self._has_summaries[concrete]

    def _final_logs(self, last: Logs | None) -> Logs:
        """Returns the metrics' results, or the `last` logs if a custom step has other keys."""
        results = self._model.get_metrics_result()
        return fitting.plain_logs(last if last and last.keys() != results.keys() else results)

    def _compiled_model(self, method: str) -> keras.Model:
        """Returns the model, or raises an error that names `method` if it is not compiled."""
        if not self._model.compiled:
            raise ValueError(f"Call model.compile() before {method}().")
        return self._model

    def _current_steps(self) -> steps.ModelSteps:
        """Checks the client and the model, and returns the steps for the latest `compile`."""
        self._internals.check_usable()
        steps.check_model(self._model)
        if self._steps.compile_token is not fitting.compile_token(self._model):
            self._steps = self._new_steps()
        return self._steps

    def _new_steps(self) -> steps.ModelSteps:
        is_sync = self._setting == "sync"
        return steps.ModelSteps(self._model, self._client.strategy, self._writers, is_sync=is_sync)

    def _prepare(self, name: str, source: BatchSource) -> Any:
        """Creates the model's variables for the batches of `source`, and returns the step `name`.

        It traces that now, so that a variable that is not on a ps is refused before any step.
        """
        step = getattr(self._current_steps(), name)
        with self._client.strategy.scope():
            targets.build(self._model, source.element_spec)
        self._internals.tracer.trace(step, (source.element_spec,), {})
        steps.check_model(self._model)  # again, now that the metrics and all variables exist
        return step

    def _callback_list(
        self, given: Any, verbose: int | str, source: BatchSource, epochs: int = 1, **options: Any
    ) -> Callbacks:
        """Returns the user's callbacks as a `CallbackList`, with a progress bar if `verbose`."""
        if not isinstance(given, keras.callbacks.CallbackList):  # others may restore weights
            given = sorted(fitting.callbacks_in(given), key=lambda one: isinstance(one, Publisher))
        options.update(verbose=verbose, epochs=epochs, steps=source.length, model=self._model)
        return fitting.callback_list(given, add_progbar=verbose != 0, **options)


@contextlib.contextmanager
def _stop_reading_after(*sources: BatchSource | None) -> Iterator[None]:
    """Frees the sources' iterators and threads when the block ends."""
    try:
        yield
    finally:
        for source in filter(None, sources):
            source.stop_reading()
