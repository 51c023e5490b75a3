"""The training runs that `clicks.py` measures. `turns.py` says what a job and a pause are."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import KerasRig

_CACHED_BATCHES = 16


@dataclass(frozen=True)
class Workload:
    """A click model, its batches, and the number of steps in an epoch."""

    size: str
    steps: int
    batch_size: int = 1024
    optimizer: str = "Adagrad"
    options: Mapping[str, float] = field(default_factory=lambda: {"learning_rate": 0.01})
    multi_hot: Mapping[str, int] = field(default_factory=dict)
    raw_ids: str | None = None


def _example(name: str) -> Any:
    folder = str(Path(__file__).parents[1] / "examples")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(name)


def _model(rig: KerasRig, work: Workload) -> Any:
    example = _example("clicks")
    # The legacy optimizers are the fastest that tf-keras has.
    optimizers = rig.keras.optimizers.legacy if rig.legacy else rig.keras.optimizers
    with rig.scope():
        optimizer = getattr(optimizers, work.optimizer)(**work.options)
        rows = example.table_rows()
        return example.click_model(
            rows, work.size, optimizer, work.multi_hot, rig.keras, work.raw_ids
        )


def _cached_batches(work: Workload) -> Callable[[], Any]:
    """Returns a dataset function that costs a step no reading. Its ids follow a power law."""
    import tensorflow as tf

    example, random = _example("clicks"), np.random.default_rng(0)
    count = _CACHED_BATCHES * work.batch_size
    inputs: dict[str, Any] = {}
    for name, rows in example.table_rows().items():
        shape = (count, work.multi_hot[name]) if name in work.multi_hot else (count,)
        inputs[name] = random.zipf(1.1, shape) * 7919 % 1_000_003 % rows
    inputs["counts"] = random.random((count, example.COUNTS), np.float32)
    labels = random.integers(2, size=(count, 1)).astype("float32")

    def dataset() -> Any:
        examples = tf.data.Dataset.from_tensor_slices((inputs, labels))
        return examples.batch(work.batch_size, drop_remainder=True).cache().repeat()

    return dataset


def epochs(rig: KerasRig, work: Workload, count: int) -> None:
    """Pauses after each of `count` epochs."""
    pauses = rig.keras.callbacks.LambdaCallback(on_epoch_end=rig.pause)
    model, data = _model(rig, work), _cached_batches(work)
    rig.fit(model, data, epochs=count, steps_per_epoch=work.steps, callbacks=[pauses])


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
    data, step_ends = _cached_batches(work), []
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


def write_clicks(rig: KerasRig, folder: str, examples: int, files: int) -> list[str]:
    return _example("clicks").generate(folder, examples, files)


def held_out_auc(rig: KerasRig, files: list[str], steps: int) -> float:
    """Trains as the example does, and returns the exact AUC on the last file.

    Each worker goes through the other files in an order of its own.
    """
    import tensorflow as tf

    example = _example("clicks")
    work, rows = Workload("narrow", steps, options=example.ADAGRAD), example.table_rows()

    def parse(lines: tf.Tensor) -> Any:
        """The stock coordinator takes no `ShardedDataset`, so both sides parse with this."""
        defaults = [0, *list(example.COLUMNS.values())[1:]]
        fields = tf.io.decode_csv(lines, defaults, "\t")
        return example.model_inputs(
            dict(zip(example.COLUMNS, fields, strict=True)), fields[0], rows
        )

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
    example = _example("movielens_keras")
    train, _ = example.load_ratings(None).split(held_out=0.1)
    with rig.scope():
        model = example.recommender(train, rig.keras)
    rig.pause()
    rig.fit(model, *example.examples(train), batch_size=example.BATCH_SIZE, epochs=count)
    rig.pause()
