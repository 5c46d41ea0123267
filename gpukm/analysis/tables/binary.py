"""Parquet and .npy files, read in batches of bounded size."""

import math
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from gpukm.analysis.tables.base import BATCH_ROWS, Batch, Dialect, Table
from gpukm.data.sources import index_columns

_BATCH_CELLS = 1 << 21


def open_parquet_table(path: Path, dialect: Dialect) -> Table:
    """A file, or a directory of files in which a name like `zip=007` is a column of text."""
    from gpukm.data.parquet import list_parquet_files, open_parquet_file  # slow to import

    # Until pandas has registered its Arrow types, a column of periods is read as integers.
    import_module("pandas.core.arrays.arrow.extension_types")
    files = list_parquet_files(path)
    schemas = {}
    for file in files:
        with open_parquet_file(file) as reader:
            schemas[file] = reader.schema_arrow
    stored = _unify_schemas(schemas)
    partition_keys = {file: _parse_partition_keys(Path(file), path.absolute()) for file in files}
    key_names = dict.fromkeys(name for keys in partition_keys.values() for name in keys)
    key_fields = [pa.field(name, pa.string()) for name in key_names if name not in stored.names]
    schema = pa.schema([*stored, *key_fields])

    def read(positions: list[int]) -> Iterator[Batch]:
        fields = [schema.field(position) for position in positions]
        batch_rows = min(BATCH_ROWS, max(1024, _BATCH_CELLS // len(fields)))
        for file in files:
            names = [field.name for field in fields if field.name in schemas[file].names]
            with open_parquet_file(file) as reader:
                try:
                    for batch in reader.iter_batches(batch_rows, columns=names):
                        yield [_get_column(batch, field, partition_keys[file]) for field in fields]
                except (OSError, pa.ArrowInvalid) as error:
                    raise ValueError(f"Cannot read {file}: {error}") from error
        yield [pa.nulls(0, field.type) for field in fields]  # the types, if there are no rows

    return Table(
        schema.names,
        read,
        dialect,
        path.name,
        "binary",
        index=index_columns(stored),
        metadata=stored.metadata,
        files=list(map(Path, files)),
    )


def _unify_schemas(schemas: dict[str, pa.Schema]) -> pa.Schema:
    """Arrow alone would drop the columns that the first file lacks."""
    first_file, first_schema = next(iter(schemas.items()))
    for file, schema in schemas.items():
        index_names = {*index_columns(first_schema), *index_columns(schema)}
        if unshared := ({*schema.names} ^ {*first_schema.names}) - index_names:
            raise ValueError(
                f"Only one of {first_file} and {file} has the column {min(unshared)!r}."
            )
    return pa.unify_schemas(list(schemas.values()), promote_options="permissive")


def _parse_partition_keys(file: Path, root: Path) -> dict[str, str | None]:
    """Only the directories below `root` count, so a single file has no keys."""
    pairs = (name.partition("=") for name in file.relative_to(root).parts[:-1])
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, equals, value in pairs
        if equals
    }


def _get_column(batch: pa.RecordBatch, field: pa.Field, keys: dict[str, str | None]) -> pa.Array:
    if field.name not in batch.schema.names:
        return pa.repeat(pa.scalar(keys.get(field.name), field.type), batch.num_rows)
    column = batch.column(field.name)
    return column if column.type == field.type else column.cast(field.type)


class NpyRows:
    """The rows of a .npy file, read by slice. Reading a truncated memory map would crash."""

    def __init__(self, path: Path) -> None:
        try:
            header: Any = np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise ValueError(f"Cannot read {path.name} as a .npy array: {error}") from error
        self.shape, self.dtype = header.shape, header.dtype
        self._path, self._offset, self._is_row_major = (
            path,
            header.offset,
            header.flags.c_contiguous,
        )

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:])
        if self._is_row_major:
            values = self._read_values(start * width, (stop - start) * width)
            return values.reshape(stop - start, *self.shape[1:])
        starts = range(start, width * self.shape[0], self.shape[0])
        return np.array([self._read_values(index, stop - start) for index in starts]).T

    def _read_values(self, start: int, value_count: int) -> np.ndarray:
        offset = self._offset + start * self.dtype.itemsize
        values = np.fromfile(self._path, self.dtype, value_count, offset=offset)
        if len(values) < value_count:
            raise ValueError(f"{self._path} changed while it was being read.")
        return values
