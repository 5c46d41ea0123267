"""Parquet files, folders of them, and pyarrow datasets."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import fs

from gpukm.data.sources import Source, fill_from_columns, index_columns

_BATCH_VALUES = 1 << 22
_READ_BUFFER = 1 << 16  # bytes per column; without one, a whole row group is read at once


def open_parquet(*paths: Path) -> Source:
    """Files in the given order. A folder stands for all files under it, as pyarrow orders them."""
    files = [file for path in paths for file in list_parquet_files(path)]
    return ParquetSource(fs.LocalFileSystem(), files)


def list_parquet_files(path: Path) -> list[str]:
    # Given a schema, pyarrow opens no file, so every later error can name its file.
    listing = ds.dataset(str(path.absolute()), pa.schema([]), filesystem=fs.LocalFileSystem())
    if not listing.files:
        raise ValueError(f"The folder {path} holds no Parquet files.")
    return listing.files


@contextmanager
def open_parquet_file(path: str, filesystem: Any = None) -> Iterator[Any]:
    """Yield a `ParquetFile` that reads in bounded memory and verifies page checksums."""
    with (filesystem or fs.LocalFileSystem()).open_input_file(path) as stream:
        try:
            file = pq.ParquetFile(
                stream, buffer_size=_READ_BUFFER, pre_buffer=False, page_checksum_verification=True
            )
        except (OSError, pa.ArrowInvalid) as error:
            raise ValueError(f"{path} is truncated, or not a Parquet file: {error}") from error
        yield file


def open_dataset(dataset: Any) -> Source:
    """Plain Parquet is read directly, which bounds memory and can start at any row."""
    if isinstance(dataset, ds.FileSystemDataset) and dataset.format.default_extname == "parquet":
        try:
            fragments = list(dataset.get_fragments())
        except ValueError:  # it has a filter
            return DatasetSource(dataset)
        if any(part.buffer is not None for part in fragments):  # they have no file system
            return DatasetSource(dataset)
        names = _data_columns(dataset.schema)
        in_paths = (ds.get_partition_keys(part.partition_expression) for part in fragments)
        if fragments and all(keys.keys().isdisjoint(names) for keys in in_paths):
            source = ParquetSource(fragments[0].filesystem, dataset.files, names)
            if all(part.num_row_groups == part.metadata.num_row_groups for part in fragments):
                return source
    return DatasetSource(dataset)


class _BatchSource(Source):
    """Packs Arrow record batches of any length into blocks."""

    columns: list[str]

    @abstractmethod
    def _batches(self, start: int, batch_rows: int) -> Iterator[Any]:
        """Record batches of `columns`, from row `start` to the end."""

    def _describe(self, what: str, n_rows: int, names: list[str], kinds: set[Any]) -> None:
        self.n_rows, self.n_columns, self.columns = n_rows, len(names), names
        if not (n_rows and names):
            raise ValueError(f"{what} has {n_rows} rows and {len(names)} columns.")
        narrow = kinds <= {pa.float16(), pa.float32()}
        self.dtype = np.dtype(np.float32 if narrow else np.float64)

    def blocks(self, start: int, max_rows: int) -> Iterator[np.ndarray]:
        batch_rows = min(max_rows, max(1024, _BATCH_VALUES // self.n_columns))
        batches = self._batches(start, batch_rows)
        waiting: list[np.ndarray] = [np.empty(0)]
        for first in range(start, self.n_rows, max_rows):
            block = np.empty((min(max_rows, self.n_rows - first), self.n_columns), self.dtype)
            filled = 0
            while filled < len(block):
                if not len(waiting[0]):
                    if (batch := next(batches, None)) is None:
                        raise ValueError(f"X ended early, at {self.locate(first + filled)}.")
                    waiting = [_numbers(column) for column in batch.columns]
                count = min(len(waiting[0]), len(block) - filled)
                fill_from_columns(block[filled : filled + count], [v[:count] for v in waiting])
                waiting = [values[count:] for values in waiting]
                filled += count
            yield block


class ParquetSource(_BatchSource):
    def __init__(self, filesystem: Any, paths: list[str], chosen: list[str] | None = None) -> None:
        """Without `chosen` columns, every file must have the columns of the first and no others."""
        self._filesystem, self._paths = filesystem, paths
        self._versions = [self._version(path) for path in paths]
        names, lengths, kinds = chosen, [], set()
        for path in paths:
            with open_parquet_file(path, self._filesystem) as file:
                schema, length = file.schema_arrow, file.metadata.num_rows
            present = _data_columns(schema)
            names = present if names is None else names
            if missing := set(names) - set(schema.names):
                raise ValueError(f"{path} lacks column {min(missing)!r}.")
            if chosen is None and (extra := set(present) - set(names)):
                raise ValueError(f"{path} has column {min(extra)!r}, which {paths[0]} lacks.")
            if length:  # writers guess the types of an empty table
                kinds |= _numeric_kinds(schema, names, path)
            lengths.append(length)
        self._starts = [0, *accumulate(lengths)]
        self._describe(paths[0], self._starts[-1], names or [], kinds)

    def locate(self, row: int) -> str:
        index = bisect_right(self._starts, row) - 1
        return f"row {row - self._starts[index]} of {self._paths[index]}"

    def _batches(self, start: int, batch_rows: int) -> Iterator[Any]:
        for index in range(bisect_right(self._starts, start) - 1, len(self._paths)):
            path, row = self._paths[index], 0
            wanted = start - self._starts[index]
            with open_parquet_file(path, self._filesystem) as file:
                for group in range(file.num_row_groups):
                    stop = row + file.metadata.row_group(group).num_rows
                    if stop > wanted:
                        batches = file.iter_batches(batch_rows, [group], self.columns)
                        yield from _skip(self._checked(batches, index, row), wanted - row)
                    row = stop

    def _checked(self, batches: Iterator[Any], index: int, row: int) -> Iterator[Any]:
        path = self._paths[index]
        self._require_unchanged(index)
        try:
            for batch in batches:
                # Parquet reads "a.b" as a path into "a", so it may give more columns than asked.
                yield batch if batch.schema.names == self.columns else batch.select(self.columns)
                row += batch.num_rows
        except (OSError, pa.ArrowInvalid) as error:
            raise ValueError(f"{path} is damaged at or after row {row}: {error}") from error

    def _version(self, path: str) -> tuple[int, int]:
        status = self._filesystem.get_file_info(path)
        return status.size, status.mtime_ns

    def _require_unchanged(self, index: int) -> None:
        if self._version(self._paths[index]) != self._versions[index]:
            raise ValueError(f"{self._paths[index]} changed while it was being read.")


class DatasetSource(_BatchSource):
    """Any other dataset: filtered, in another format, or with columns made of folder names."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        names = _data_columns(dataset.schema)
        kinds = _numeric_kinds(dataset.schema, names, "the dataset")
        # `count_rows` counts whole files, even where only some row groups belong to the dataset.
        n_rows = sum(batch.num_rows for batch in dataset.to_batches(columns=[]))
        self._describe("The dataset", n_rows, names, kinds)

    def locate(self, row: int) -> str:
        skipped = row
        for batch, fragment in self._scanner(_BATCH_VALUES).scan_batches():
            if skipped < batch.num_rows and hasattr(fragment, "path"):
                return f"row {row} of the dataset, in {fragment.path}"
            skipped -= batch.num_rows
        return f"row {row} of the dataset"

    def _batches(self, start: int, batch_rows: int) -> Iterator[Any]:
        return _skip(self._scanner(batch_rows).to_batches(), start)

    def _scanner(self, batch_rows: int) -> Any:
        return self._dataset.scanner(
            columns=self.columns,
            batch_size=batch_rows,
            batch_readahead=1,
            fragment_readahead=1,
            use_threads=False,
        )


def _skip(batches: Iterator[Any], n_rows: int) -> Iterator[Any]:
    for batch in batches:
        if batch.num_rows > max(n_rows, 0):
            yield batch.slice(n_rows) if n_rows > 0 else batch
        n_rows -= batch.num_rows


def _data_columns(schema: Any) -> list[str]:
    index = index_columns(schema)
    return [name for name in schema.names if name not in index]


def _numeric_kinds(schema: Any, names: list[str], where: str) -> set[Any]:
    if len(set(schema.names)) < len(schema.names):
        raise ValueError(f"Two columns of {where} have the same name.")
    kinds = {name: schema.field(name).type for name in names}
    for name, kind in kinds.items():
        if not _is_numeric(kind.value_type if pa.types.is_dictionary(kind) else kind):
            raise ValueError(
                f"Column {name!r} of {where} holds {kind}, not numbers. To leave columns out, "
                "pass pyarrow.dataset.dataset(path, schema=...) with only those to cluster."
            )
    return set(kinds.values())


def _is_numeric(kind: Any) -> bool:
    tests = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal
    return any(test(kind) for test in tests)


def _numbers(column: Any) -> np.ndarray:
    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy(zero_copy_only=False)
