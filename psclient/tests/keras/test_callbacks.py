"""The arguments of `fit` and of Keras's callbacks give what they give locally, or are refused."""

import time

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient import ShardedDataset
from psclient.client import internals_of
from psclient.tests.keras.model_pairs import (
    IN_ORDER,
    Hooks,
    X,
    Y,
    assert_close,
    dense,
    model_pair,
    on_cluster,
)
from psclient.tests.models import keras_is_before, partitioner
from psclient.tfcompat.tracing.summaries import default_writer

made = keras.callbacks
X, Y = X[:96], Y[:96]
BATCH_MEANS = X.reshape(6, -1).mean(1)  # with 16 rows in a batch


class Watch(keras.layers.Layer):
    traces = 0

    def __init__(self, summary=True):
        super().__init__()
        self.summary = summary

    def call(self, x):
        Watch.traces += 1
        if self.summary:
            tf.summary.scalar("watched", tf.reduce_mean(x))
        return x


def logged(directory, ending=""):
    """The tag, step and value of each summary whose tag has this ending."""
    return [
        (value.tag, event.step, tf.make_ndarray(value.tensor))
        for path in sorted(directory.glob("events*"))
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag.endswith(ending)
    ]


def assert_watched(directory, steps):
    found = logged(directory, "watched")
    assert [step for _, step, _ in found] == steps
    assert_close([value for *_, value in found], [BATCH_MEANS[(step - 1) % 6] for step in steps])


def saved_arrays(path):
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)


def test_a_layers_summaries_are_logged_for_every_nth_batch_of_any_input(solo, tmp_path):
    _, trainer = on_cluster(solo(), lambda: dense("sgd", Watch()))
    inputs = {
        4: {"x": X, "y": Y, "batch_size": 16, "validation_data": (X, Y)},
        1: {"x": dataset, "steps_per_epoch": 6},
        5: {"x": ShardedDataset.from_arrays((X, Y), 16, shard_size=96)},
    }
    for freq, given in inputs.items():
        board = made.TensorBoard(tmp_path / str(freq), update_freq=freq, write_graph=False)
        trainer.fit(**given, epochs=2, callbacks=[board], **IN_ORDER)
        assert_watched(tmp_path / str(freq) / "train", list(range(freq, 13, freq)))
    assert_watched(tmp_path / "4" / "validation", [4, 8, 12])

    board = made.TensorBoard(tmp_path / "stopped", update_freq="batch", write_graph=False)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(X, Y, 16, callbacks=[board, Hooks(lambda batch: 1 / (1 - batch))], **IN_ORDER)
    assert default_writer() is None
    trainer.fit(X, Y, 16, **IN_ORDER)
    assert_watched(tmp_path / "stopped" / "train", [1, 2])


def test_summaries_from_a_nested_branch_with_grouped_steps_and_a_custom_step(solo, tmp_path):
    class Branch(Watch):
        @tf.function(autograph=False)
        def call(self, x):
            return tf.cond(tf.size(x) > 0, lambda: Watch.call(self, x), lambda: -x)

    class OwnLogs(keras.Sequential):
        def test_step(self, data):
            return {"own": super().test_step(data)["loss"]}

    def make():
        same = keras.layers.Dense(4, kernel_initializer="identity")
        return dense(keras.optimizers.SGD(0.0), same, Branch(), kind=OwnLogs, steps_per_execution=2)

    _, trainer = on_cluster(solo(), make)
    board = made.TensorBoard(tmp_path, update_freq=2)
    trainer.fit(X, Y, 16, validation_data=(X, Y), callbacks=[board], **IN_ORDER)
    for name in ("train", "validation"):
        found = [(step, value) for _, step, value in logged(tmp_path / name, "watched")]
        assert_close(found, [(2, BATCH_MEANS[2]), (2, BATCH_MEANS[3])])


def test_a_model_with_no_summaries_is_not_traced_again_for_tensorboard(solo, tmp_path):
    _, trainer = on_cluster(solo(), lambda: dense("sgd", Watch(summary=False)))
    trainer.fit(X, Y, verbose=0)
    traces = Watch.traces
    board = made.TensorBoard(tmp_path, write_graph=False, update_freq=1)
    trainer.fit(X, Y, verbose=0, callbacks=[board])
    assert Watch.traces == traces and len(logged(tmp_path / "train", "batch_loss")) == 3


def test_the_built_in_callbacks_leave_what_they_leave_locally(solo, tmp_path):
    def make():
        table = keras.layers.Embedding(4, 2, name="table")
        layers = [
            keras.Input((), dtype="int32"),
            table,
            keras.layers.Dense(1, use_bias=False, name="out"),
        ]
        model = keras.Sequential(layers, name="model")
        model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse")
        return model

    def fit(fitter, directory):
        directory.mkdir()
        callbacks = [
            made.SwapEMAWeights(swap_on_epoch=True),
            made.LearningRateScheduler(lambda epoch, rate: rate / 2),
            made.ModelCheckpoint(
                directory / "{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=8
            ),
            made.BackupAndRestore(directory / "backup", 11, True, delete_checkpoint=False),
            made.CSVLogger(directory / "log.csv", separator=";"),
            made.TerminateOnNaN(**{} if keras_is_before("3.13") else {"raise_error": True}),
            made.TensorBoard(directory, 2, True, True, True, 2, 0, 2, {"table": "words.tsv"}),
        ]
        ids = np.arange(96) % 4
        options = {"epochs": 2, "validation_data": (ids, Y), "callbacks": callbacks}
        return fitter.fit(ids, Y, 16, **options, **IN_ORDER).history

    def files(directory):
        paths = [path for path in directory.rglob("*.*") if "events" not in path.name]
        paths = [path for path in paths if not path.is_relative_to(directory / "backup")]
        return sorted(str(path.relative_to(directory)) for path in paths)

    local, model, trainer = model_pair(solo(variable_partitioner=partitioner(2)), make)
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    assert_close(fit(trainer, ours), fit(local, theirs))
    assert_close(model.get_weights(), local.get_weights())
    assert files(ours) == files(theirs) and "2-2.weights.h5" in files(ours)
    assert len([*ours.glob("backup/fit/*.index")]) == 2
    for name in files(ours):
        if name.endswith(".h5"):
            assert_close(saved_arrays(ours / name), saved_arrays(theirs / name))
    assert_close(*(np.loadtxt(d / "log.csv", delimiter=";", skiprows=1) for d in (ours, theirs)))
    for name in ("train", "validation"):
        local_rows = logged(theirs / name)
        if keras_is_before("3.16"):  # it logs every batch, whatever update_freq is
            local_rows = [r for r in local_rows if not r[0].startswith("batch_") or r[1] % 2 == 0]
        for got, expected in zip(logged(ours / name), local_rows, strict=True):
            assert got[:2] == expected[:2]
            if got[2].dtype.kind == "f" and "per_second" not in got[0]:
                assert_close(got[2], expected[2])


def test_a_batch_is_timed_from_before_it_ran(solo, tmp_path):
    _, trainer = on_cluster(solo(), dense)
    board = made.TensorBoard(tmp_path, update_freq=1, write_steps_per_second=True)
    hook_times = []
    clock = made.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: hook_times.append(time.time())
    )
    trainer.fit(X, Y, 96, verbose=0, callbacks=[clock, board])
    assert board._batch_start_time < hook_times[0]
    assert len(logged(tmp_path / "train", "batch_steps_per_second")) == 1


def test_no_step_runs_while_a_callback_saves(client, tmp_path):
    model, trainer = on_cluster(client, lambda: dense(steps_per_execution=2))
    saves = []
    model.save_weights = lambda *_, **__: saves.append(
        (int(model.optimizer.iterations), bool(internals_of(client).queue.barrier.limits))
    )
    saver = made.ModelCheckpoint(tmp_path / "a.weights.h5", save_weights_only=True, save_freq=19)
    trainer.fit(X, Y, 2, epochs=2, callbacks=[saver], **IN_ORDER)
    assert saves == [(20, False), (40, False), (60, False), (80, False)]

    saves.clear()
    trainer.fit(ShardedDataset.from_arrays((X, Y), 2, shard_size=48), verbose=0, callbacks=[saver])
    assert [paused for _, paused in saves] == [True] * 3
    backup = made.BackupAndRestore(tmp_path / "backup", save_freq=False)
    assert trainer.fit(X, Y, 96, verbose=0, callbacks=[backup]).epoch == [0]


def test_each_number_is_honoured_or_refused_by_name(solo, tmp_path):
    model, trainer = on_cluster(solo(), dense)
    for name, values in {
        "epochs": [-1, 1.5, float("nan"), "2", None],
        "initial_epoch": [-1, 0.5],
        "validation_split": [-0.1, 1, float("nan"), "0.1", 1e-30],
        "validation_freq": [0, 1.5, [1.5], [-1], "1"],
    }.items():
        for value in values:
            with pytest.raises(ValueError, match=name):
                trainer.fit(X, Y, verbose=0, **{name: value})
    with pytest.raises(ValueError, match="validation_batch_size"):
        trainer.fit(X, Y, validation_split=0.5, validation_batch_size=-1)
    for name, value in {"profile_batch": 2, "update_freq": 0}.items():
        with pytest.raises(ValueError, match=name):
            trainer.fit(X, Y, callbacks=[made.TensorBoard(tmp_path, **{name: value})])
    assert model.optimizer.iterations.numpy() == 0

    x, y, small = np.tile(X, (5, 1))[:400], np.tile(Y, (5, 1))[:400], np.int8
    history = trainer.fit(
        *(x, y, small(100), small(127), 0),
        initial_epoch=small(125),
        steps_per_epoch=small(2),
        validation_split=np.float32(0.2),
        validation_freq=small(127),
        validation_batch_size=10**30,
    )
    assert history.epoch == [125, 126] and len(history.history["val_loss"]) == 1
    assert model.metrics[0].count.numpy() == 80
    with pytest.warns(UserWarning, match="ran out"):
        trainer.evaluate(X, Y, verbose=0, steps=10**30)

    hooks = Hooks()
    try:
        keras.config.set_max_epochs(2)
        keras.config.set_max_steps_per_epoch(1)
        with pytest.warns(UserWarning, match="keras.config.max_"):
            options = {"validation_data": (X, Y), "validation_freq": np.array([2])}
            history = trainer.fit(X, Y, 16, 10**30, 0, [hooks], **options)
            trainer.fit(ShardedDataset.from_arrays((X, Y), 16), verbose=0, callbacks=[hooks])
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)
    assert hooks.batches == [0, 0, 0] and len(history.history["val_loss"]) == 1
