"""NumPy's .npy files.

They are read, not mapped: mapped pages count as the process's memory, and a mapped file that
shrinks kills the process.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from gpukm.data.sources import Source, as_block, precision_for, require_matrix

_PIECE_BYTES = 1 << 24  # Ctrl-C takes effect between reads
_BYTES_PER_SEEK = 1 << 16  # fetching one row from a disk takes about as long as streaming this


class NpySource(Source):
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with FileIO(path) as file:
            try:
                old = npy.read_magic(file) == (1, 0)
                read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                shape, self._by_columns, self._stored = read_header(file)
            except (ValueError, TokenError) as error:
                raise ValueError(f"{path} is not a readable .npy file: {error}") from error
            self._offset, self._version = file.tell(), _version(file)
        require_matrix(shape, self._stored, str(path))
        self.n_rows, self.n_columns = shape
        self.dtype = precision_for(self._stored.type.__name__)
        self._row_bytes = self.n_columns * self._stored.itemsize
        self._require_all_bytes(self._version[0])

    def blocks(self, start: int, max_rows: int) -> Iterator[np.ndarray]:
        with self._open() as file:
            for first in range(start, self.n_rows, max_rows):
                yield self._read_block(file, first, min(max_rows, self.n_rows - first))

    def gather(self, rows: np.ndarray) -> np.ndarray | None:
        if self._by_columns or len(rows) * _BYTES_PER_SEEK > self.n_rows * self._row_bytes:
            return None
        taken = np.empty((len(rows), self.n_columns), self._stored)
        with self._open() as file:
            for target, row in zip(taken, rows.tolist(), strict=True):
                self._read_into(target, file, row * self.n_columns)
            self._require_unchanged(file)
        return taken

    def locate(self, row: int) -> str:
        return f"row {row} of {self.path}"

    def _read_block(self, file: FileIO, first: int, n_rows: int) -> np.ndarray:
        if self._by_columns:
            block = np.empty((n_rows, self.n_columns), self._stored, order="F")
            for index, column in enumerate(block.T):
                self._read_into(column, file, index * self.n_rows + first)
        else:
            block = np.empty((n_rows, self.n_columns), self._stored)
            self._read_into(block.reshape(-1), file, first * self.n_columns)
        self._require_unchanged(file)
        return as_block(block, self.dtype)

    def _read_into(self, values: np.ndarray, file: FileIO, index: int) -> None:
        file.seek(self._offset + index * self._stored.itemsize)
        unfilled = values.view(np.uint8).data
        while unfilled:
            count = file.readinto(unfilled[:_PIECE_BYTES])
            if not count:
                self._require_unchanged(file)
                raise ValueError(f"{self.path} ended while it was being read.")
            unfilled = unfilled[count:]

    @contextmanager
    def _open(self) -> Iterator[FileIO]:
        with FileIO(self.path) as file:
            self._require_unchanged(file)
            yield file

    def _require_unchanged(self, file: FileIO) -> None:
        version = _version(file)
        self._require_all_bytes(version[0])
        if version != self._version:
            raise ValueError(f"{self.path} changed while it was being read.")

    def _require_all_bytes(self, size: int) -> None:
        n_values = max(0, size - self._offset) // self._stored.itemsize
        if n_values < self.n_rows * self.n_columns:
            if self._by_columns:
                column, row = divmod(n_values, self.n_rows)
            else:
                row, column = divmod(n_values, self.n_columns)
            raise ValueError(
                f"{self.path} is truncated: it ends at row {row}, column {column}, but its header "
                f"promises {self.n_rows} rows of {self.n_columns} columns."
            )


def _version(file: FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
