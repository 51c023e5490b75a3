"""Finding and checking the Parquet files of a table's rows, from their footers alone."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from psclient import paths
from psclient.checkpoints import storage
from psclient.cluster.row_files import ID, VECTOR, Span
from psclient.data.readers import parquet_blocks, parquet_tables
from psclient.data.readers.columns import is_string
from psclient.data.readers.files import File, Pattern, Search, absolute_patterns, map_files
from psclient.store.specs import VariableSpec

SPAN_BYTES = 32 << 20
"""A ps is given row groups with about so many bytes of rows at a time."""

_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType


def find_spans(pattern: Pattern, spec: VariableSpec) -> tuple[list[Span], int]:
    """Returns the row groups of the files that match a pattern, and how many rows they have."""
    files: dict[str, File] = {}
    for each in absolute_patterns(pattern):
        search = Search(each, by_tensorflow=False)
        if not (found := parquet_tables.current_files(search, False, {})):
            raise FileNotFoundError(f"No file matches {search.name}.")
        if paths.is_of_arrow(each):
            storage.locate(each)  # so that each address has the URL's options
        files |= {file.name: file for file in found if file.size != 0 or not file.below}
    checked = map_files(lambda file: [*_spans_of(file, spec)], [*files.values()])
    pairs = [pair for own in checked for pair in own]
    return [span for span, _ in pairs], sum(rows for _, rows in pairs)


def _spans_of(file: File, spec: VariableSpec) -> Iterator[tuple[Span, int]]:
    types, group_rows, _ = parquet_blocks.read_footer(file)
    if not any(group_rows):
        return
    columns = [_name_in(file, [*types], wanted) for wanted in (ID, VECTOR)]
    _check_types(file, types[columns[0]], types[columns[1]], spec)
    with file.open() as source:
        _check_widths(file, pq.ParquetFile(source).metadata, columns[1], spec)
    first = rows = 0
    for stop, count in enumerate(group_rows, 1):
        if (rows := rows + count) * spec.row_bytes >= SPAN_BYTES or stop == len(group_rows):
            groups = [group for group in range(first, stop) if group_rows[group]]
            if groups:
                yield Span(file.name, storage.address_of(file.name), groups, columns), rows
            first, rows = stop, 0


def _name_in(file: File, names: list[str], wanted: str) -> str:
    found = [name for name in names if name.strip().lower() == wanted]
    if wanted not in names and len(found) != 1:
        raise ValueError(f"{file.name} has no column {wanted!r}. It has {names}.")
    return wanted if wanted in names else found[0]


def _check_types(file: File, ids: pa.DataType, vectors: pa.DataType, spec: VariableSpec) -> None:
    ids = ids.value_type if pa.types.is_dictionary(ids) else ids
    is_whole = pa.types.is_integer(ids) or (pa.types.is_decimal(ids) and not ids.scale)
    if not (is_whole or (spec.is_dynamic and is_string(ids))):
        kinds = "whole numbers or strings" if spec.is_dynamic else "whole numbers"
        raise ValueError(f"The ids of {file.name} are {ids}, but {spec.name} takes {kinds}.")
    item = vectors.value_type if isinstance(vectors, _LISTS) else pa.null()
    if not (pa.types.is_floating(item) or pa.types.is_integer(item)):
        raise ValueError(f"The vectors of {file.name} are {vectors}, and not lists of numbers.")


def _check_widths(file: File, metadata: pq.FileMetaData, column: str, spec: VariableSpec) -> None:
    """Raises unless each row group has as many numbers as its rows need, and none is null."""
    leaf = next(n for n, each in enumerate(metadata.schema) if each.path.startswith(f"{column}."))
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunk = group.column(leaf)
        if chunk.is_stats_set and chunk.statistics.null_count:
            raise ValueError(f"A vector in {file.name} is null or empty, or has a null.")
        if chunk.num_values != group.num_rows * spec.width:
            raise ValueError(
                f"The vectors in {file.name} have {chunk.num_values / group.num_rows:g} numbers on "
                f"average, but a row of {spec.name} has {spec.width}."
            )
