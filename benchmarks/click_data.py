"""The click model's workloads, and its examples in each form that `Trainer` takes."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import psclient

CACHED_BATCHES = 16
_FILES = 4


@dataclass(frozen=True)
class Workload:
    """A click model, its batches, and the number of steps in an epoch.

    Attributes:
        source: Where the batches come from. `arguments` has the choices.
        method: "fit", "evaluate" or "predict", or "loop" for a step of the user's own.
        copies: How many times the model has each of its 26 tables.
        is_uniform: Whether each table has the most rows, and all ids are equally likely.
    """

    size: str
    steps: int
    batch_size: int = 1024
    optimizer: str = "Adagrad"
    options: Mapping[str, float] = field(default_factory=lambda: {"learning_rate": 0.01})
    multi_hot: Mapping[str, int] = field(default_factory=dict)
    raw_ids: str | None = None
    source: str = "cached"
    method: str = "fit"
    copies: int = 1
    with_auc: bool = False
    is_uniform: bool = False

    def table_rows(self) -> dict[str, int]:
        counts = [*example("clicks").table_rows().values()] * self.copies
        counts = [max(counts)] * len(counts) if self.is_uniform else counts
        return {f"c{number}": count for number, count in enumerate(counts)}


def example(name: str) -> Any:
    """Returns a module of the folder `examples`."""
    folder = str(Path(__file__).parents[1] / "examples")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(name)


def arrays(work: Workload, batches: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns the inputs and the labels of some batches. The ids usually follow a power law."""
    random, count = np.random.default_rng(0), batches * work.batch_size
    inputs: dict[str, Any] = {}
    for name, rows in work.table_rows().items():
        shape = (count, work.multi_hot[name]) if name in work.multi_hot else (count,)
        ids = random.zipf(1.1, shape) % 1_000_003 * 7919 % rows
        ids = random.integers(rows, size=shape) if work.is_uniform else ids
        inputs[name] = np.char.mod("%08x", ids).astype("S") if work.raw_ids == "string" else ids
    inputs["counts"] = random.random((count, example("clicks").COUNTS), np.float32)
    return inputs, (inputs["counts"][:, :1] > 0.5).astype("float32")


def cached_batches(work: Workload) -> Callable[[], Any]:
    """Returns a dataset function that costs a step no reading."""
    import tensorflow as tf

    examples = arrays(work, CACHED_BATCHES)

    def dataset() -> Any:
        rows = tf.data.Dataset.from_tensor_slices(examples)
        return rows.batch(work.batch_size, drop_remainder=True).cache().repeat()

    return dataset


def arguments(work: Workload, folder: str) -> dict[str, Any]:
    """Returns the arguments by which a method of `Trainer` gets an epoch of a workload's source."""
    if work.source == "cached":
        return {"x": cached_batches(work), "steps_per_epoch": work.steps}
    if work.source in ("tsv", "parquet-tokens"):
        return {"x": _tokens(work, folder)}
    inputs, labels = arrays(work, work.steps)
    if work.source == "arrays":
        return {"x": inputs, "y": labels, "batch_size": work.batch_size}
    if work.source == "from_arrays":
        return {"x": psclient.ShardedDataset.from_arrays((inputs, labels), work.batch_size)}
    if work.source == "tf.data":
        import tensorflow as tf

        rows = tf.data.Dataset.from_tensor_slices((inputs, labels))
        return {"x": rows.batch(work.batch_size).cache()}
    import pyarrow as pa

    counts = inputs["counts"]
    inputs["counts"] = pa.FixedSizeListArray.from_arrays(counts.reshape(-1), counts.shape[1])
    return {"x": _parquet(pa.table({**inputs, "clicked": labels[:, 0]}), work, folder)}


def _tokens(work: Workload, folder: str) -> psclient.ShardedDataset:
    """Returns examples in Criteo's format, whose tokens are hashed as the example does it."""
    import pyarrow as pa
    from pyarrow import csv

    clicks, rows, is_dynamic = example("clicks"), work.table_rows(), bool(work.raw_ids)
    files = clicks.generate(folder, work.steps * work.batch_size, _FILES)
    if work.source == "tsv":
        return clicks.read(files, rows, is_dynamic)
    options = (
        csv.ReadOptions(column_names=[*clicks.COLUMNS]),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=dict.fromkeys(rows, pa.string())),
    )
    table = pa.concat_tables(csv.read_csv(path, *options) for path in files)
    data = _parquet(table, work, folder, columns=clicks.COLUMNS)
    return data.map(lambda fields, clicked: clicks.model_inputs(fields, clicked, rows, is_dynamic))


def _parquet(table: Any, work: Workload, folder: str, **options: Any) -> psclient.ShardedDataset:
    from pyarrow import parquet

    size = len(table) // _FILES
    for number in range(_FILES):
        parquet.write_table(table.slice(number * size, size), f"{folder}/{number}.parquet")
    return psclient.ShardedDataset.from_parquet(
        f"{folder}/*.parquet", work.batch_size, label="clicked", shuffle=True, **options
    )
