"""`ShardedDataset`, the public class for data that is read once in each epoch."""

from __future__ import annotations

import numbers
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from psclient.checkpoints.restoring import CheckedState
from psclient.data.data_record import DataSource
from psclient.data.dataset_internals import DatasetInternals
from psclient.data.readers import generators
from psclient.data.readers.arrays import array_layout
from psclient.data.readers.columns import Label
from psclient.data.readers.csv.csv_format import CsvFormat
from psclient.data.readers.file_layouts import FileFormat, FixedFiles, WholeFiles
from psclient.data.readers.files import Pattern
from psclient.data.readers.following import FollowedFiles
from psclient.data.readers.parquet import ParquetFormat
from psclient.data.readers.text import TextFormat
from psclient.data.readers.tfrecords import TFRecordFormat
from psclient.data.shard_layout import Layouts, ShardLayout
from psclient.data.shard_reader import traced_batch_size
from psclient.tfcompat.data import dataset_steps


class ShardedDataset(CheckedState):
    """Data in pieces, called shards, that any worker can read.

    Pass it to `Client.run_epoch` or to `Trainer.fit`, and each batch counts once in an epoch. Pass
    it to `Client.checkpoint` too, to save how far the epoch has got.

    Args:
        shards: File names, numbers, arrays, or tuples or dicts of those. Have several for each
            worker, so that all workers are busy until the end.
        read_fn: Takes one shard, and returns a finite `tf.data.Dataset` of batches. Its ops run on
            the worker. **It must be deterministic**, but for TensorFlow's random ops, because a
            shard is resumed by skipping the batches that are done. It is traced once, with the
            shard as tensors. If it needs the Python value it is traced for each shard.
        shuffle: Whether to run the shards in another order each epoch. The ready-made readers of
            rows, lines and records also mix those, across several shards.
        seed: Makes those orders repeatable. By default it follows from the global seed, if any.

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
        if seed is None:
            first, second = tf.compat.v1.get_seed(None)
            seed = secrets.randbits(63) if first is None else first << 31 | second
        self._internals = DatasetInternals(
            Layouts(ShardLayout(shards)), read_fn, shuffle, int(seed)
        )

    @classmethod
    def from_files(
        cls, pattern: Pattern, read_fn: Callable[[Any], tf.data.Dataset], **order: Any
    ) -> ShardedDataset:
        """Makes a dataset with one shard for each file that matches `pattern`.

        Args:
            pattern: A path, a pattern with wildcards, a folder, or a list of those. Every worker
                must be able to read the files.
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
        return cls._of_files(pattern, WholeFiles(read_fn), False, order)

    @classmethod
    def from_tfrecords(
        cls,
        pattern: Pattern,
        batch_size: int,
        features: Mapping[str, Any] | None = None,
        *,
        compression: str | None = None,
        follow: bool = False,
        **order: Any,
    ) -> ShardedDataset:
        """Makes a dataset of batches of records from TFRecord files.

        A shard is one file, or a range of a large file that is not compressed.

        Args:
            pattern: A path, a pattern with wildcards, a folder, or a list of those. Every worker
                must be able to read the files.
            batch_size: The number of records in a batch. A shard's last batch may be smaller.
            features: What `tf.io.parse_example` should parse. Without it, a batch is raw records.
            compression: "gzip", "zlib" or "none". By default the end of each file's name decides.
            follow: Whether each epoch waits for new files, and reads only those.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            with tf.io.TFRecordWriter("clicks.tfrecord") as writer:
                writer.write(b"a record")
            data = psclient.ShardedDataset.from_tfrecords("*.tfrecord", batch_size=32)
            assert client.run_epoch(lambda records: tf.size(records), data).total == 1
            ```
        """
        return cls._of_files(
            pattern, TFRecordFormat(batch_size, features, compression), follow, order
        )

    @classmethod
    def from_text(
        cls, pattern: Pattern, batch_size: int, *, compression: str | None = None, **order: Any
    ) -> ShardedDataset:
        """Makes a dataset of batches of lines from text files, without their line ends.

        A shard is one file, or a range of a large file that is not compressed.

        Args:
            pattern: A path, a pattern with wildcards, a folder, or a list of those. Every worker
                must be able to read the files.
            batch_size: The number of lines in a batch. A shard's last batch may be smaller.
            compression: "gzip", "zlib" or "none". By default the end of each file's name decides.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            np.savetxt("words.txt", ["one", "two", "three"], fmt="%s")
            data = psclient.ShardedDataset.from_text("*.txt", batch_size=2)
            assert client.run_epoch(lambda lines: tf.size(lines), data).total == 3
            ```
        """
        return cls._of_files(
            pattern, TextFormat("from_text", batch_size, compression), False, order
        )

    @classmethod
    def from_csv(
        cls,
        pattern: Pattern,
        batch_size: int,
        columns: Mapping[str, Any],
        *,
        header: bool = True,
        separator: str | None = None,
        decimal: str = ".",
        label: str | Sequence[str] | None = None,
        compression: str | None = None,
        follow: bool = False,
        **order: Any,
    ) -> ShardedDataset:
        """Makes a dataset whose batches are dicts of columns, from CSV or TSV files.

        The header is found by the columns' names, whatever their case and spacing. Lines above it,
        and empty rows, are skipped. A bad row fails the epoch, and the error names its file, line
        and column. The workers read with pyarrow, so they must be psclient's own servers.

        Args:
            pattern: A path, a pattern with wildcards, a folder, or a list of those. Every worker
                must be able to read the files.
            batch_size: The number of rows in a batch. A shard's last batch may be smaller.
            columns: The columns to read. It maps each name to a `tf.DType` if every row has a
                value, or else to a default value.
            header: Whether each file has a header. If not, `columns` names all columns in order.
            separator: The text between two fields. A space stands for any run of spaces. By
                default it is found among commas, semicolons, tabs, bars, "::" and spaces.
            decimal: The decimal mark, "." or ",".
            label: A column's name, or a list of names. Each batch is then `(features, label)`.
            compression: "gzip", "zlib" or "none". By default the end of each file's name decides.
            follow: Whether each epoch waits for new files, and reads only those.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            np.savetxt("users.csv", ["name,age", "Ada,36", "Bo,"], fmt="%s")
            data = psclient.ShardedDataset.from_csv("*.csv", 32, {"name": tf.string, "age": 0})
            assert client.run_epoch(lambda rows: tf.reduce_sum(rows["age"]), data).total == 36
            ```
        """
        file_format = CsvFormat(batch_size, columns, header, separator, decimal, label, compression)
        return cls._of_files(pattern, file_format, follow, order, label)

    @classmethod
    def from_parquet(
        cls,
        pattern: Pattern,
        batch_size: int,
        columns: Sequence[str] | Mapping[str, Any] | None = None,
        *,
        label: str | Sequence[str] | None = None,
        follow: bool = False,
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
            follow: Whether each epoch waits for new files, and reads only those.
            **order: `shuffle` and `seed`, as for `ShardedDataset`.

        Example:
            ```python
            import pandas as pd

            pd.DataFrame({"name": ["Ada", "Bo"], "age": [36, None]}).to_parquet("users.parquet")
            data = psclient.ShardedDataset.from_parquet("users.parquet", 32, {"age": 0})
            assert client.run_epoch(lambda rows: tf.reduce_sum(rows["age"]), data).total == 36
            ```
        """
        return cls._of_files(
            pattern, ParquetFormat(batch_size, columns, label, follow), follow, order, label
        )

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
        return cls._of(Layouts(ShardLayout(pickled, source)), read_fn, order)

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
        layout, read_fn = array_layout(arrays, batch_size, shard_size)
        return cls._of(Layouts(layout), read_fn, order)

    @classmethod
    def _of_files(
        cls,
        pattern: Pattern,
        file_format: FileFormat,
        follow: bool,
        order: Any,
        label: Label = None,
    ) -> ShardedDataset:
        layouts = (FollowedFiles if follow else FixedFiles)(pattern, file_format)
        layouts.label = label
        return cls._of(layouts, file_format.read_fn(), order)

    @classmethod
    def _of(cls, layouts: Layouts, read_fn: Any, order: Mapping[str, Any]) -> ShardedDataset:
        dataset = cls([0], read_fn, **order)  # which checks these
        checked = dataset._internals
        dataset._internals = DatasetInternals(layouts, read_fn, checked.shuffle, checked.seed)
        return dataset

    def map(self, fn: Callable[..., Any]) -> ShardedDataset:
        """Returns a dataset in which the workers apply `fn` to each batch.

        The new dataset has a position of its own, which begins at the start. So give the one that
        you train on to `Client.checkpoint`.

        Args:
            fn: Takes a batch, or the items of a batch that is a tuple, and returns the new batch.
                It is traced, as in `tf.data.Dataset.map`.

        Example:
            ```python
            data = psclient.ShardedDataset.from_arrays((np.arange(4), np.ones(4, "int64")), 2)
            sums = data.map(lambda x, y: x + y)
            assert client.run_epoch(lambda batch: tf.reduce_sum(batch), sums).total == 10
            ```
        """
        return self._followed_by(fn, lambda batches: dataset_steps.users_map(batches, fn))

    def filter(self, fn: Callable[..., Any]) -> ShardedDataset:
        """Returns a dataset of some of the rows, in full batches, with a position of its own.

        Args:
            fn: Takes a batch, as for `map`, and returns a boolean for each row: whether to keep it.

        Example:
            ```python
            even = psclient.ShardedDataset.from_arrays(np.arange(8), 2).filter(lambda x: x % 2 == 0)
            assert client.run_epoch(lambda batch: tf.reduce_sum(batch), even).total == 12
            ```
        """
        declared = self._internals.usual_layout.source.batch_size

        def kept(batches: tf.data.Dataset) -> tf.data.Dataset:
            return dataset_steps.kept_rows(batches, fn, declared or traced_batch_size(batches))

        return self._followed_by(fn, kept)

    def _followed_by(self, fn: Any, change: Callable[[Any], tf.data.Dataset]) -> ShardedDataset:
        if not callable(fn):
            raise ValueError(f"fn must be a function of one batch, not {fn!r}.")
        old, read_fn = self._internals, self._internals.read_fn

        def read(shard: Any) -> Any:
            batches = read_fn(shard)  # if that is no dataset, `ShardReader` says so
            return change(batches).prefetch(1) if isinstance(batches, tf.data.Dataset) else batches

        return self._of(old.layouts, read, {"shuffle": old.shuffle, "seed": old.seed})

    def __iter__(self) -> Iterator[Any]:
        """Yields every batch in order, as this process reads it. The position does not move."""
        return self._internals.read_in_client()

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


def dataset_internals(dataset: ShardedDataset) -> DatasetInternals:
    """Returns the object through which other psclient code works with `dataset`."""
    return dataset._internals
