"""Calls the callbacks' batch hooks, and predicts after which batches they will log or save.

A *group* is the batches that share one call of each hook. It has `steps_per_execution` of them.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import numbers
import time
from collections.abc import Callable
from typing import Any

import keras

from psclient.keras.source_protocol import FinishedValues, Flags
from psclient.tfcompat.keras import fitting
from psclient.tfcompat.tracing import summaries
from psclient.values.remote_value import RemoteValue

Logs = dict[str, Any]

# Results arrive in bursts, so the speed that TensorBoard logs is a mean over about this long.
_SPEED_SECONDS = 1.0
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


def check_fit_callbacks(callbacks: Any) -> None:
    """Raises a `ValueError` that names any argument of a callback that `fit` cannot honour."""
    kinds = [type(callback) for callback in fitting.callbacks_in(callbacks)]
    if sum(issubclass(kind, keras.callbacks.BackupAndRestore) for kind in kinds) > 1:
        raise ValueError("fit takes one BackupAndRestore callback, since it can go on from one.")
    for callback in fitting.callbacks_in(callbacks):
        if isinstance(callback, keras.callbacks.TensorBoard) and fitting.profiles(callback):
            raise ValueError(
                "TensorBoard's profile_batch cannot be honoured: it would profile the client, and "
                "the batches run on the workers. Use client.export_trace() or client.diagnose()."
            )
    for board in batch_boards(callbacks):
        if not isinstance(board.update_freq, numbers.Real) or not board.update_freq:
            raise ValueError(
                'update_freq must be "epoch", "batch" or a number of batches, not '
                f"{board.update_freq!r}."
            )


def batch_boards(callbacks: Any) -> list[keras.callbacks.TensorBoard]:
    """Returns the `TensorBoard` callbacks that log batches, and not only epochs."""
    return [
        callback
        for callback in fitting.callbacks_in(callbacks)
        if isinstance(callback, keras.callbacks.TensorBoard) and callback.update_freq != "epoch"
    ]


class BatchHooks:
    """The batch hooks of one run through some data.

    Args:
        model: The model, on which a callback sets a flag to stop early.
        callbacks: The callbacks whose hooks are called.
        mode: "train", "test" or "predict", as in the names of the hooks.
        first: The number of the first batch.
        with_summaries: Whether each batch's value is a pair of its outputs and some summaries.
            They are written between the two hooks, where local Keras runs the step.

    Attributes:
        exist: Whether anything may look at the logs of a batch.
    """

    def __init__(
        self,
        model: keras.Model,
        callbacks: keras.callbacks.CallbackList,
        mode: str,
        first: int = 0,
        with_summaries: bool = False,
    ) -> None:
        self._model = model
        self._callbacks = callbacks
        is_plain = type(callbacks) is keras.callbacks.CallbackList
        self.exist = bool(callbacks.callbacks) or not is_plain
        self._mode = mode
        self._first = first
        self._with_summaries = with_summaries
        self._group_size = int(model.steps_per_execution)
        self._boards = batch_boards(callbacks)
        self._timed_boards = [
            b for b in self._boards if b.write_steps_per_second and mode == "train"
        ]
        self._end_times: collections.deque[float] = collections.deque()  # of the latest groups

    def summaries_wanted(self) -> Flags:
        """Says for each batch to come whether its summaries may be written, if it has any."""
        if not self._with_summaries:
            return None
        if not self._boards:
            return itertools.repeat(True)
        counts = [(fitting.groups_seen(b, self._mode), b.update_freq) for b in self._boards]
        return (
            any((seen + 1 + batch // self._group_size) % freq == 0 for seen, freq in counts)
            for batch in itertools.count()
        )

    def saves(self) -> Flags:
        """Says for each batch to come whether a callback saves after it, or is `None` for never."""
        tests = [*map(fitting.save_forecast, fitting.batch_savers(self._callbacks))]
        if not tests:
            return None
        # Each test counts the batches that it is shown, so `any` must not skip one.
        return (
            done % self._group_size == 0 and sum(test(self._first + done - 1) for test in tests) > 0
            for done in itertools.count(1)
        )

    def call(
        self,
        values: FinishedValues,
        read: Callable[[RemoteValue], Logs],
        report: Callable[[int, Logs | None], None] | None = None,
    ) -> Logs | None:
        """Calls the hooks as the values finish, and returns the last logs.

        Args:
            values: The finished value of each batch. It is closed at the end.
            read: Turns one batch's outputs into logs.
            report: Is told after each group how many batches have run, and the latest logs.
        """
        begin = getattr(self._callbacks, f"on_{self._mode}_batch_begin")
        end = getattr(self._callbacks, f"on_{self._mode}_batch_end")
        stop_flag, done, logs = _STOP_FLAGS[self._mode], self._first, None
        self._end_times.append(time.monotonic())
        with contextlib.closing(values):
            while not getattr(self._model, stop_flag):
                if not (group := [*itertools.islice(values, self._group_size)]):
                    break
                for value in group:
                    logs = read(value[0] if self._with_summaries else value)
                begin(done)
                with fitting.numbering_summaries(self._boards, self._mode):
                    for value in group if self._with_summaries else ():
                        summaries.write_rows(value[1].fetch())
                    if self._timed_boards:
                        self._report_speed()
                    done += len(group)
                    if report:
                        report(done, logs)
                    end(done - 1, logs)
        if not done and not getattr(self._model, stop_flag):
            raise ValueError("The data has no batches.")
        return logs

    def _report_speed(self) -> None:
        """Tells TensorBoard how long a group takes. It would measure the time between its hooks."""
        times = self._end_times
        times.append(time.monotonic())
        while times[-1] - times[1] > _SPEED_SECONDS:
            times.popleft()
        for board in self._timed_boards:
            fitting.set_batch_seconds(board, (times[-1] - times[0]) / (len(times) - 1))
