"""Writing a table back out, unchanged, with new columns beside it."""

import csv
import io
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpukm.analysis.atomic import FilePath, replacing
from gpukm.analysis.tables.base import Batch, Table, numbered
from gpukm.analysis.tables.cells import format_cells, plain
from gpukm.analysis.tables.formulas import escaped
from gpukm.analysis.tables.workbook_writing import write_workbook

SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")


def check_suffix(path: FilePath) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"Cannot write {path}: its name must end in {', '.join(SUFFIXES)}.")
    return suffix


def output_names(suffixes: Iterable[str], taken: Iterable[str]) -> list[str]:
    """`cluster` plus each suffix, or `cluster_2` and so on where the table has such a column."""
    taken, suffixes = {name.lower() for name in taken}, list(suffixes)
    stems = chain(["cluster"], (f"cluster_{number}" for number in count(2)))
    choices = ([stem + suffix for suffix in suffixes] for stem in stems)
    return next(names for names in choices if taken.isdisjoint(names))


def write_table(
    path: FilePath,
    table: Table,
    added: Mapping[str, np.ma.MaskedArray],
    rows: Iterable[Batch],
    escape: bool,
    measurements: Collection[str],
) -> list[str]:
    """Write `rows`, which are all of `table`, then `added`, by suffix. Returns the new names.

    `measurements` are the clustered numeric columns, which are numbers in a workbook.
    """
    suffix, names = check_suffix(path), output_names(added, table.names)
    batches = _extended(table, rows, list(added.values()))
    with replacing(path) as file:
        if suffix == ".parquet":
            _write_parquet(file, table.names + names, batches, table.metadata)
        elif suffix == ".xlsx":
            write_workbook(file, table, table.headers + names, batches, measurements)
        else:
            _write_text(file, table, names, batches, "\t" if suffix == ".tsv" else ",", escape)
    return names


def _extended(
    table: Table, rows: Iterable[Batch], added: list[np.ma.MaskedArray]
) -> Iterator[Batch]:
    start = 0
    for batch in rows:
        stop = start + len(batch[0])
        if stop <= len(added[0]):
            yield [_writable(column) for column in batch] + [
                pa.array(values[start:stop]) for values in added
            ]
        start = stop
    if start == 0:
        yield table.make_empty_batch() + [pa.array(values) for values in added]
    if start != len(added[0]):
        raise ValueError(
            f"Now {table.title} has {start:,} rows, but {len(added[0]):,} were clustered."
        )


def _writable(column: pa.Array) -> pa.Array:
    """Arrow's writers do not take Polars' views of text."""
    if pa.types.is_dictionary(column.type):
        return pa.DictionaryArray.from_arrays(
            column.indices, _writable(column.dictionary), ordered=column.type.ordered
        )
    if pa.types.is_string_view(column.type):
        return column.cast(pa.string())
    return column.cast(pa.binary()) if pa.types.is_binary_view(column.type) else column


def _write_parquet(
    file: BinaryIO, names: list[str], batches: Iterator[Batch], metadata: dict[bytes, bytes] | None
) -> None:
    from pyarrow.parquet import ParquetWriter

    first = pa.record_batch(next(batches), names)
    with ParquetWriter(file, first.schema.with_metadata(metadata or {})) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(pa.record_batch(batch, names))


def _write_text(
    file: BinaryIO,
    table: Table,
    names: list[str],
    batches: Iterable[Batch],
    separator: str,
    escape: bool,
) -> None:
    decimal, n_escaped = table.dialect.decimal_mark if table.has_layout else ".", 0
    if separator == decimal:
        separator = ";"

    def as_written(name: str, column: pa.Array) -> pa.Array:
        nonlocal n_escaped
        column = plain(column)
        if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
            return column
        is_float, is_text = (
            pa.types.is_floating(column.type),
            not pa.types.is_primitive(column.type),
        )
        if is_float and decimal == "." and (pc.max(pc.abs(column.cast("f8"))).as_py() or 0) < 1e10:
            return column
        try:
            column = format_cells(column)
        except pa.ArrowException as error:
            raise ValueError(
                f"Text cannot hold column {name!r}, of {column.type}. Write .parquet."
            ) from error
        if decimal != "." and is_float:
            return pc.replace_substring(column, ".", decimal)
        if escape and is_text:
            column, count = escaped(column)
            n_escaped += count
        return column

    header = io.StringIO()
    headers = as_written("", pa.array(table.headers + names)).to_pylist()
    csv.writer(header, delimiter=separator).writerow(headers)
    file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
    for batch in batches:
        columns = list(map(as_written, table.names + names, batch))
        rows = pa.record_batch(columns, numbered(len(columns)))
        try:
            file.write(_as_text(rows, separator, "none"))
        except pa.ArrowInvalid:  # Arrow quotes either all text or none
            file.write(_as_text(rows, separator, "needed"))
    if n_escaped:
        warnings.warn(
            f"Text that a spreadsheet would run as a formula got an apostrophe before it "
            f"({n_escaped:,} in all). To keep it as it is, write .xlsx or .parquet, or pass "
            "`escape=False`.",
            stacklevel=5,
        )


def _as_text(rows: pa.RecordBatch, separator: str, quoting: str) -> pa.Buffer:
    text = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=separator, quoting_style=quoting
    )
    pyarrow.csv.write_csv(rows, text, options)
    return text.getvalue()
