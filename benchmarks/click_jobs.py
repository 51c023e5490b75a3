"""The training runs that `clicks.py` measures. `turns.py` says what a job and a pause are."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import psclient
from benchmarks import click_data
from benchmarks.click_data import Workload, example
from benchmarks.turns import Contestant, KerasRig


def _model(rig: KerasRig, work: Workload) -> Any:
    # The legacy optimizers are the fastest that tf-keras has.
    optimizers = rig.keras.optimizers.legacy if rig.legacy else rig.keras.optimizers
    with rig.scope():
        optimizer = getattr(optimizers, work.optimizer)(**work.options)
        options = work.multi_hot, rig.keras, work.raw_ids, work.with_auc
        return example("clicks").click_model(work.table_rows(), work.size, optimizer, *options)


def epochs(rig: KerasRig, work: Workload, count: int) -> None:
    """Pauses after each of `count` epochs."""
    model = _model(rig, work)
    with tempfile.TemporaryDirectory() as folder:
        data = click_data.arguments(work, folder)
        if work.method == "fit":
            pauses = rig.keras.callbacks.LambdaCallback(on_epoch_end=rig.pause)
            return rig.fit(model, **data, epochs=count, callbacks=[pauses])
        if work.method == "loop":
            run_epoch = _own_loop(rig, model, data["x"], work.steps)
        else:
            trainer = psclient.keras.Trainer(model, rig.coordinator)
            if work.raw_ids:  # so that the ids have rows
                trainer.fit(**data, verbose=0)
            if work.method == "predict":
                data.pop("y", None)
            run_epoch = functools.partial(getattr(trainer, work.method), **data, verbose=0)
        for _ in range(count):
            run_epoch()
            rig.pause()


def _own_loop(rig: KerasRig, model: Any, data: Any, steps: int) -> Callable[[], object]:
    """Returns what runs an epoch of a step that a user has written."""
    import tensorflow as tf

    client, loss_of = rig.coordinator, rig.keras.losses.binary_crossentropy

    def train(batch: Any) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(batch[1], model(batch[0], training=True)))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights))
        return loss

    with rig.scope():
        model.optimizer.build(model.trainable_weights)
    step = tf.function(lambda batches: client.strategy.run(train, (next(batches),)))
    iterator = iter(client.create_per_worker_dataset(data))
    return lambda: client.fetch([client.schedule(step, (iterator,)) for _ in range(steps)])


def ordinary_epochs(rig: KerasRig, work: Workload, count: int) -> None:
    """Does the same with a small model of ordinary variables, whose values pass the gates."""
    from benchmarks import workloads

    for _ in range(count):
        workloads.rate(rig, "sgd", work.steps)
        rig.pause()


def first_epochs(rig: KerasRig, work: Workload) -> float:
    """Pauses before and after building the model, and after each of two epochs.

    It returns the seconds from the call of `fit` to the end of the first step.
    """
    data, step_ends = click_data.cached_batches(work), []
    hooks = rig.keras.callbacks.LambdaCallback(
        on_epoch_end=rig.pause,
        on_train_batch_end=lambda batch, logs: step_ends.append(time.perf_counter()),
    )
    rig.pause()
    model = _model(rig, work)
    rig.pause()
    began = time.perf_counter()
    rig.fit(model, data, epochs=2, steps_per_epoch=work.steps, callbacks=[hooks])
    return step_ends[0] - began


def time_first_step(contestant: Contestant, work: Workload) -> tuple[float, float]:
    """Returns the seconds from the first layer to the first step's end, and the extra CPU."""
    contestant.start(first_epochs, work)
    contestant.wait()
    building, first, second = (contestant.turn() for _ in range(3))
    return building.seconds + contestant.resume(), first.cpu - second.cpu


def matrix_products(rig: KerasRig, work: Workload, count: int) -> None:
    """Does what `epochs` does, with nothing but a step's matrix products, in one thread."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    shapes = [each.kernel.shape for each in _model(rig, work).layers if hasattr(each, "kernel")]
    operands = [
        [*map(tf.random.normal, [(work.batch_size, a), (a, b), (work.batch_size, b)])]
        for a, b in shapes
    ]

    @tf.function
    def step(operands: Any) -> Any:
        forward = [(x @ w, tf.matmul(x, dy, transpose_a=True)) for x, w, dy in operands]
        return forward, [tf.matmul(dy, w, transpose_b=True) for _, w, dy in operands[1:]]

    concrete = step.get_concrete_function(operands)
    for _ in range(count):
        for _ in range(work.steps):
            concrete(operands)
        rig.pause()


def write_clicks(rig: KerasRig, folder: str, examples: int, files: int) -> list[str]:
    return example("clicks").generate(folder, examples, files)


def held_out_auc(rig: KerasRig, files: list[str], steps: int) -> float:
    """Trains as the example does, and returns the exact AUC on the last file.

    Each worker goes through the other files in an order of its own.
    """
    import tensorflow as tf

    clicks = example("clicks")
    work, rows = Workload("narrow", steps, options=clicks.ADAGRAD), clicks.table_rows()

    def parse(lines: tf.Tensor) -> Any:
        """The stock coordinator takes no `ShardedDataset`, so both sides parse with this."""
        defaults = [0, *list(clicks.COLUMNS.values())[1:]]
        fields = tf.io.decode_csv(lines, defaults, "\t")
        return clicks.model_inputs(dict(zip(clicks.COLUMNS, fields, strict=True)), fields[0], rows)

    def dataset() -> Any:
        paths = tf.data.Dataset.from_tensor_slices(files[:-1]).shuffle(len(files)).repeat()
        lines = paths.flat_map(tf.data.TextLineDataset).batch(work.batch_size, drop_remainder=True)
        return lines.map(parse).prefetch(2)

    model = _model(rig, work)
    rig.fit(model, dataset, steps_per_epoch=steps)
    inputs, labels = parse(tf.constant(Path(files[-1]).read_text().splitlines()))
    scores, clicked = model(inputs).numpy()[:, 0], labels.numpy()[:, 0] == 1
    others = np.sort(scores[~clicked])
    beaten = [np.searchsorted(others, scores[clicked], side) for side in ("left", "right")]
    return float(np.mean(beaten) / len(others))


def two_tower(rig: KerasRig, count: int) -> None:
    """Pauses before and after a `fit` of `count` epochs on MovieLens."""
    movielens = example("movielens_keras")
    train, _ = movielens.load_ratings(None).split(held_out=0.1)
    with rig.scope():
        model = movielens.recommender(train, rig.keras)
    rig.pause()
    rig.fit(model, *movielens.examples(train), batch_size=movielens.BATCH_SIZE, epochs=count)
    rig.pause()
