"""`ShardedDataset`, the public class for data that is read once in each epoch."""

from __future__ import annotations

import functools
import numbers
import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from psclient.checkpoints.restoring import CheckedState
from psclient.data.data_record import DataSource
from psclient.data.dataset_internals import DatasetInternals
from psclient.data.readers import csv_files, files, generators, parquet
from psclient.data.readers.arrays import read_rows, split_into_shards

Pattern = str | os.PathLike[str]


class ShardedDataset(CheckedState):
    """Data in pieces, called shards, that any worker can read.

    Pass it to `Client.run_epoch` or to `Trainer.fit`, and each batch counts once in an epoch. Pass
    it to `Client.checkpoint` too, to save how far the epoch has got.

    Args:
        shards: File names, numbers, arrays, or tuples or dicts of those. Have several for each
            worker, so that all workers are busy until the end.
        read_fn: Takes one shard, and returns a finite `tf.data.Dataset` of batches. Its ops run on
            the worker. **It must be deterministic**, because a shard is resumed by skipping the
            batches that are done. It is traced once, with the shard as tensors. If it needs the
            Python value it is traced for each shard, which is slower.
        shuffle: Whether to run the shards in another order each epoch.
        seed: Makes those orders repeatable.

    Example:
        ```python
        data = psclient.ShardedDataset([3, 5], lambda n: tf.data.Dataset.range(n).batch(2))
        assert client.run_epoch(lambda batch: tf.size(batch), data).total == 8
        ```
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read_fn: Callable[[Any], tf.data.Dataset],
        *,
        shuffle: bool = False,
        seed: int | None = None,
    ) -> None:
        if isinstance(shards, str | bytes | Mapping) or not isinstance(shards, Iterable):
            raise ValueError(
                f"shards must be a list, not {shards!r}. For a file pattern, use "
                "ShardedDataset.from_files."
            )
        if not callable(read_fn):
            raise ValueError(f"read_fn must be a function of one shard, not {read_fn!r}.")
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise ValueError(f"seed must be a whole number, not {seed!r}.")
        shards = list(shards)
        if not shards:
            raise ValueError("shards is empty: there must be at least one.")
        seed = secrets.randbits(63) if seed is None else int(seed)
        self._internals = DatasetInternals(shards, read_fn, seed if shuffle else None)

    @classmethod
    def from_files(
        cls, pattern: Pattern, read_fn: Callable[[Any], tf.data.Dataset], **order: Any
    ) -> ShardedDataset:
        """Makes a dataset with one shard for each file that matches `pattern`.

        Args:
            pattern: A path, or a pattern with wildcards. Every worker must be able to read the
                files.
            read_fn: Takes one file's path, and returns a finite, deterministic dataset of batches.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            np.savetxt("words.txt", ["one", "two", "three"], fmt="%s")
            data = psclient.ShardedDataset.from_files(
                "*.txt", lambda path: tf.data.TextLineDataset(path).batch(2)
            )
            assert client.run_epoch(lambda lines: tf.size(lines), data).total == 3
            ```
        """
        found = files.matching_files(pattern)
        return _with_source(
            cls(list(found), read_fn, **order), DataSource(files=found, shard_keys=[*found])
        )

    @classmethod
    def from_tfrecords(
        cls,
        pattern: Pattern,
        batch_size: int,
        features: Mapping[str, Any] | None = None,
        **order: Any,
    ) -> ShardedDataset:
        """Makes a dataset of batches of records, with one shard for each TFRecord file.

        A file whose name ends in ".gz" is decompressed.

        Args:
            pattern: A path, or a pattern with wildcards. Every worker must be able to read the
                files.
            batch_size: The number of records in a batch. A file's last batch may be smaller.
            features: What `tf.io.parse_example` should parse. Without it, a batch is raw records.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            with tf.io.TFRecordWriter("clicks.tfrecord") as writer:
                writer.write(b"a record")
            data = psclient.ShardedDataset.from_tfrecords("*.tfrecord", batch_size=32)
            assert client.run_epoch(lambda records: tf.size(records), data).total == 1
            ```
        """
        read_fn, found = files.tfrecord_read_fn(batch_size, features), files.matching_files(pattern)
        source = DataSource("from_tfrecords", int(batch_size), files=found, shard_keys=[*found])
        return _with_source(cls(list(found), read_fn, **order), source)

    @classmethod
    def from_text(cls, pattern: Pattern, batch_size: int, **order: Any) -> ShardedDataset:
        """Makes a dataset of batches of lines, with one shard for each text file.

        The line ends are removed. A file whose name ends in ".gz" is decompressed.

        Args:
            pattern: A path, or a pattern with wildcards. Every worker must be able to read the
                files.
            batch_size: The number of lines in a batch. A file's last batch may be smaller.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            np.savetxt("words.txt", ["one", "two", "three"], fmt="%s")
            data = psclient.ShardedDataset.from_text("*.txt", batch_size=2)
            assert client.run_epoch(lambda lines: tf.size(lines), data).total == 3
            ```
        """
        read_fn, found = files.text_read_fn(batch_size), files.matching_files(pattern)
        source = DataSource("from_text", int(batch_size), files=found, shard_keys=[*found])
        return _with_source(cls(list(found), read_fn, **order), source)

    @classmethod
    def from_csv(
        cls, pattern: Pattern, batch_size: int, columns: Mapping[str, Any], **order: Any
    ) -> ShardedDataset:
        """Makes a dataset whose batches are dicts of columns, with one shard for each CSV file.

        The header and the separator are found by the columns' names, whatever their case and
        spacing. Lines above the header, and empty rows, are skipped.

        Args:
            pattern: A path, or a pattern with wildcards. Every worker must be able to read the
                files.
            batch_size: The number of rows in a batch. A file's last batch may be smaller.
            columns: The columns to read. It maps each name to a `tf.DType` if every row has a
                value, or else to a default value.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            np.savetxt("users.csv", ["name,age", "Ada,36", "Bo,"], fmt="%s")
            data = psclient.ShardedDataset.from_csv("*.csv", 32, {"name": tf.string, "age": 0})
            assert client.run_epoch(lambda rows: tf.reduce_sum(rows["age"]), data).total == 36
            ```
        """
        found = files.matching_files(pattern)
        shards, read_fn = csv_files.shards_and_read_fn(list(found), batch_size, columns)
        source = DataSource("from_csv", int(batch_size), files=found, shard_keys=[*found])
        return _with_source(cls(shards, read_fn, **order), source)

    @classmethod
    def from_parquet(
        cls,
        pattern: Pattern | Sequence[Pattern],
        batch_size: int,
        columns: Sequence[str] | Mapping[str, Any] | None = None,
        *,
        label: str | Sequence[str] | None = None,
        **order: Any,
    ) -> ShardedDataset:
        """Makes a dataset whose batches are dicts of columns, from Parquet files.

        A shard is one row group, or a few small ones. The workers read them with pyarrow, so they
        must be psclient's own servers. A column of lists becomes a `tf.RaggedTensor`.

        Args:
            pattern: A path, a pattern with wildcards, a folder, or a list of those. Folders that
                are named `key=value` become columns. A URL such as `s3://...` is opened by pyarrow.
            batch_size: The number of rows in a batch. A shard's last batch may be smaller.
            columns: The names of the columns to read, or by default all of them. A dict maps each
                name to a `tf.DType` if every row has a value, or else to a default value.
            label: A column's name, or a list of names. Each batch is then `(features, label)`.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Raises:
            ImportError: pyarrow is missing. `pip install 'psclient[parquet]'` installs it.

        Example:
            ```python
            import pandas as pd

            pd.DataFrame({"name": ["Ada", "Bo"], "age": [36, None]}).to_parquet("users.parquet")
            data = psclient.ShardedDataset.from_parquet("users.parquet", 32, {"age": 0})
            assert client.run_epoch(lambda rows: tf.reduce_sum(rows["age"]), data).total == 36
            ```
        """
        shards, read_fn, source = parquet.shards_and_read_fn(pattern, batch_size, columns, label)
        return _with_source(cls(shards, read_fn, **order), source)

    @classmethod
    def from_generator(
        cls,
        shards: Iterable[Any],
        generator_fn: Callable[[Any], Iterable[Any]],
        output_signature: Any,
        **order: Any,
    ) -> ShardedDataset:
        """Makes a dataset from Python code, which runs in the workers' own processes.

        The workers must be psclient's own servers, and not plain `tf.distribute.Server`s.

        Args:
            shards: Any values that can be pickled. Have several for each worker.
            generator_fn: Takes one shard, and yields its batches. **It must be deterministic**,
                because a shard is resumed by skipping the batches that are done. It is pickled now,
                with the values that it uses.
            output_signature: The `tf.TensorSpec`, `tf.RaggedTensorSpec` or `tf.SparseTensorSpec` of
                a batch, or tuples and dicts of those.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            def read(word):
                yield [ord(letter) for letter in word]


            spec = tf.TensorSpec([None], tf.int32)
            data = psclient.ShardedDataset.from_generator(["one", "three"], read, spec)
            assert client.run_epoch(lambda letters: tf.size(letters), data).total == 8
            ```
        """
        pickled, read_fn = generators.shards_and_read_fn(shards, generator_fn, output_signature)
        source = DataSource("from_generator", shard_keys=[shard.value for shard in pickled])
        return _with_source(cls(pickled, read_fn, **order), source)

    @classmethod
    def from_arrays(
        cls, arrays: Any, batch_size: int, *, shard_size: int | None = None, **order: Any
    ) -> ShardedDataset:
        """Makes a dataset of batches of rows from arrays in the client's memory.

        A worker is sent one shard at a time.

        Args:
            arrays: An array, or a tuple or dict of arrays that have the same length.
            batch_size: The number of rows in a batch. A shard's last batch may be smaller.
            shard_size: The number of rows in a shard. By default there are up to 32 shards, or more
                if a shard would be larger than 16 MB.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            data = psclient.ShardedDataset.from_arrays(np.arange(10), batch_size=5)
            assert client.run_epoch(lambda batch: tf.reduce_sum(batch), data).total == 45
            ```
        """
        shards = split_into_shards(arrays, batch_size, shard_size)
        lengths = [len(tf.nest.flatten(shard)[0]) for shard in shards]
        source = DataSource("from_arrays", int(batch_size), sum(lengths), shard_size=lengths[0])
        return _with_source(cls(shards, functools.partial(read_rows, batch_size), **order), source)

    @property
    def epoch(self) -> int:
        """How many epochs have been completed. A checkpoint restores it."""
        return self._internals.epoch_state.positions.epoch

    def serialize(self) -> str:
        """Returns how far the epoch has got, as the JSON text that a checkpoint holds.

        `Client.checkpoint` calls this for you. Every later release of psclient can read the text.

        Example:
            ```python
            data = psclient.ShardedDataset.from_arrays(np.arange(4), batch_size=2)
            position = data.serialize()
            ```
        """
        return self._internals.serialize()

    def deserialize(self, string_value: str | bytes) -> None:
        """Goes to a position that `serialize` returned. Restoring a checkpoint calls this.

        Args:
            string_value: The text from `serialize`. A position between two epochs fits any data.

        Raises:
            ValueError: The position is in the middle of an epoch, and the batch size or the shards
                have changed so that records would be skipped or repeated. The message names the
                change, and the dataset keeps the position that it had.

        Example:
            ```python
            data = psclient.ShardedDataset.from_arrays(np.arange(4), batch_size=2)
            start = data.serialize()
            client.run_epoch(lambda batch: tf.size(batch), data)
            data.deserialize(start)
            assert data.epoch == 0
            ```
        """
        self._internals.deserialize(string_value)


def _with_source(dataset: ShardedDataset, source: DataSource) -> ShardedDataset:
    """Tells a new dataset what its constructor knows about the data, and returns it."""
    dataset._internals.source = source
    return dataset


def dataset_internals(dataset: ShardedDataset) -> DatasetInternals:
    """Returns the object through which other psclient code works with `dataset`."""
    return dataset._internals
