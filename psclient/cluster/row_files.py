"""Writing and reading a table's rows as Parquet, with the columns `id` and `vector`.

Each function in `ERRANDS` runs on a ps, so that no row passes through the client. It reaches the
stores only through `ask`, so the client can run it too if the ps tasks cannot see the files.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tensorflow as tf

from psclient import paths
from psclient.cluster.store_ops import connect, open_file
from psclient.store.link import Link
from psclient.store.memory import Arrays
from psclient.store.row_edits import Ask, Destination
from psclient.store.saves import Reading
from psclient.store.served_snapshot import IDS
from psclient.store.specs import DTYPES, RefusedError, UnreachableError, VariableSpec, working_dtype
from psclient.store.store import Store, command

ID, VECTOR = "id", "vector"
GROUP_BYTES = 8 << 20
"""The vectors of one row group, and how many are in memory at a time."""

_BUFFER_BYTES = 1 << 20
_IDS_AT_A_TIME = 1 << 18
_MOST_TIMEOUTS = 20


class Span(NamedTuple):
    """Some row groups of a file, with the names that its two columns have there."""

    name: str
    address: str
    groups: Sequence[int]
    columns: Sequence[str]


def fingerprints(strings: Any) -> tf.Tensor:
    """Returns the id that a dynamic table has for each of a vector of strings."""
    return tf.reshape(tf.bitcast(tf.fingerprint(strings), tf.int64), [-1])


def last_of_each(ids: np.ndarray) -> Any:
    """Returns the index of the last time that each id comes."""
    _, from_end = np.unique(ids[::-1], return_index=True)
    return slice(None) if len(from_end) == len(ids) else len(ids) - 1 - from_end


def check_ids(ids: np.ndarray, spec: VariableSpec) -> None:
    """Raises unless a fixed table has a row for each id."""
    if not spec.is_dynamic and len(ids) and not 0 <= ids.min() <= ids.max() < spec.rows:
        wrong = ids[(ids < 0) | (ids >= spec.rows)][0]
        raise RefusedError(f"{spec.name} has the ids 0 to {spec.rows - 1:,}, and not {wrong}.")


def as_rows(vectors: np.ndarray, ids: np.ndarray, spec: VariableSpec) -> np.ndarray:
    """Returns a matrix in the table's type, or raises if a value is not finite in that."""
    with np.errstate(over="ignore"):
        rows = vectors.astype(DTYPES[spec.dtype], copy=False)
    if not np.isfinite(rows).all():
        wrong = ids[~np.isfinite(rows).all(1)][0]
        raise RefusedError(f"The vector of the id {wrong} is not finite as {spec.dtype}.")
    return rows


def write_file(address: str, spec: VariableSpec, runs: Iterable[Arrays]) -> None:
    """Writes each pair of ids and rows as a row group. Random floats gain nothing by encoding."""
    dtype = np.dtype(working_dtype(spec.dtype))
    kind = pa.list_(pa.field("element", pa.from_numpy_dtype(dtype), False), spec.width)
    schema = pa.schema([pa.field(ID, pa.int64(), False), pa.field(VECTOR, kind, False)])
    plain = {"use_dictionary": False, "compression": "none", "write_statistics": [ID]}
    with open_file(address, "wb") as file, pq.ParquetWriter(file, schema, **plain) as writer:
        for ids, rows in runs:
            values = pa.array(rows.reshape(-1).astype(dtype, copy=False))
            vectors = pa.FixedSizeListArray.from_arrays(values, type=kind)
            writer.write_table(pa.table([ids, vectors], schema=schema), len(ids))


def read_ids(span: Span, spec: VariableSpec) -> Iterator[np.ndarray]:
    with _opened(span) as file:
        for batch in file.iter_batches(_IDS_AT_A_TIME, span.groups, span.columns[:1], False):
            yield _ids_of(batch[0], spec)


def read_rows(span: Span, spec: VariableSpec, padding: Sequence[int]) -> Iterator[Arrays]:
    """Yields checked ids and their rows, but for the ids in `padding`."""
    with _opened(span) as file:
        count = max(1, GROUP_BYTES // 4 // spec.row_bytes)
        for batch in file.iter_batches(count, span.groups, span.columns, False):
            ids, vectors = _ids_of(batch[span.columns[0]], spec), batch[span.columns[1]]
            lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
            if len(wrong := np.flatnonzero(lengths != spec.width)):
                raise RefusedError(
                    f"The vector of the id {ids[wrong[0]]} has {lengths[wrong[0]]} numbers, but a "
                    f"row of {spec.name} has {spec.width}."
                )
            rows = vectors.flatten().to_numpy(zero_copy_only=False).reshape(len(ids), spec.width)
            own: Any = ~np.isin(ids, padding) if padding else slice(None)
            yield ids[own], as_rows(rows[own], ids[own], spec)


@contextlib.contextmanager
def _opened(span: Span) -> Iterator[pq.ParquetFile]:
    """Opens a file, and has each refusal name it."""
    is_url = paths.is_url(span.address)
    with open_file(span.address, "rb") if is_url else pa.OSFile(span.address) as source:
        try:
            yield pq.ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (RefusedError, pa.ArrowException) as error:
            raise RefusedError(f"{span.name} cannot be loaded. {error}") from None


def _ids_of(column: pa.Array, spec: VariableSpec) -> np.ndarray:
    if column.null_count:
        raise RefusedError("An id is null.")
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if pa.types.is_integer(column.type):
        ids = column.to_numpy().astype(np.int64, copy=False)
    elif pa.types.is_decimal(column.type):
        ids = column.cast(pa.decimal256(76, 0)).cast(pa.int64()).to_numpy()
    else:
        with tf.device("CPU:0"):
            ids = fingerprints(column.cast(pa.large_binary()).to_numpy(False)).numpy()
    check_ids(ids, spec)
    return ids


# The errands. Each takes the fields of a `Destination`, whose save is open in every store.


def _write(
    ask: Ask, to: Destination, *, task: int, position: int, rows: Sequence[int], address: str
) -> None:
    """Writes a range of the rows of the snapshot at `position` in one store's save."""
    spec, every = to.spec, range(*rows)
    count = -(-GROUP_BYTES // spec.row_bytes)

    def runs() -> Iterator[Arrays]:
        for start in every[::count]:
            reading = Reading(position, start, min(start + count, every.stop), [IDS, 0])
            ids, values = ask(task, "take", save=to.save, readings=[reading])
            yield ids.view(np.int64), values.view(DTYPES[spec.dtype])

    write_file(address, spec, runs())


def _count(
    ask: Ask, to: Destination, *, task: int, spans: Sequence[Any], padding: Sequence[int]
) -> Arrays:
    """Checks the ids of all the files, and returns the `Census` of each part in one store."""
    found = {n: [np.zeros(0, np.int64)] for n, at in enumerate(to.spec.tasks) if at == task}
    for ids in (ids for span in spans for ids in read_ids(Span(*span), to.spec)):
        for position, _, own in to.shares(ids[~np.isin(ids, padding)] if padding else ids):
            if position in found:
                found[position].append(own)
    return [np.array(to.census(ask, n, np.concatenate(found.pop(n)))) for n in [*found]]


def _load(
    ask: Ask,
    to: Destination,
    *,
    span: Sequence[Any],
    padding: Sequence[int],
    has_repeats: bool = False,
    only_checks: bool = False,
) -> None:
    """Reads some row groups, and sends each row to the store that it belongs in."""
    for ids, rows in read_rows(Span(*span), to.spec, padding):
        if not only_checks:
            own = last_of_each(ids) if has_repeats else slice(None)
            to.put(ask, ids[own], rows[own])


ERRANDS: dict[str, Any] = {"write": _write, "count": _count, "load": _load}


def run_errand(ask: Ask, *, kind: str, to: Sequence[Any], **options: Any) -> Arrays:
    spec, *others = to
    return ERRANDS[kind](ask, Destination(VariableSpec(*spec), *others), **options) or []


def run_on_ps(
    store: Store, *, index: int, owner: str, places: Any, timeout: float, **errand: Any
) -> Arrays:
    """Runs an errand on the ps of `index`, which reaches the others itself.

    No ps probes another. So after `timeout` seconds with no reply it asks again on a new
    connection, which a busy ps accepts and a frozen one does not.
    """
    addresses, links = dict(places), contextlib.ExitStack()

    def new_link() -> Link:
        links.close()
        made = Link(lambda task: connect(addresses[task], (timeout, timeout)), {"owner": owner})
        return links.enter_context(contextlib.closing(made))

    link = new_link()

    def ask(task: int, name: str, *arrays: np.ndarray, **options: Any) -> Arrays:
        nonlocal link
        text = command(name, **options)
        if task == index:
            return store.ask(text, arrays)
        for _ in range(_MOST_TIMEOUTS):
            with contextlib.suppress(UnreachableError):
                return link.ask(task, text, arrays)
            (link := new_link()).ask(task, command("has", number=0))
        return link.ask(task, text, arrays)

    with links:
        return run_errand(ask, **errand)
