"""The rows to cluster: chosen columns of a table, and their scaled coordinates."""

import math
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import psutil

from gpukm.analysis.records import Column
from gpukm.data.sources import Source
from gpukm.inputs import parse_bytes

MISMATCH = math.sqrt(0.5)  # one-hot at this height puts different levels at distance 1
_CACHED_CELLS, _BLOCK_CELLS = 1 << 15, 1 << 19


@dataclass
class Cases(Source):
    """Values in original units, stored by column and encoded a block at a time."""

    variables: list[Column]
    values: np.ndarray  # (variables, kept rows), NaN where missing
    kept: np.ndarray  # (rows of the table,) bool
    weights: np.ndarray | None = None
    weight_unit: float = 1.0  # what a weight of 1 is in the table
    are_counts: bool = False  # a weight of 2 is then two rows in every respect
    n_observations: float = 0.0  # how much evidence the rows are: the n of the criteria
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.n_rows, self.dtype = self.values.shape[1], self.values.dtype
        self.n_columns = sum(column.width for column in self.variables)

    def blocks(self, start: int, max_rows: int) -> Iterator[np.ndarray]:
        for first in range(start, self.n_rows, max_rows):
            yield self.encode(slice(first, first + max_rows))

    def encode(self, rows: slice | np.ndarray) -> np.ndarray:
        values = self.values[:, rows]
        block = np.empty((values.shape[1], self.n_columns), self.dtype)
        step = max(2048, _CACHED_CELLS // self.n_columns)
        for first in range(0, len(block), step):
            part, place = block[first : first + step], 0
            for column, cells in zip(self.variables, values[:, first : first + step], strict=True):
                cells = cells.astype(np.float64)
                if column.fill is not None:
                    cells[np.isnan(cells)] = column.fill
                if column.kind == "nominal":
                    one_hot = cells[:, None] == np.arange(column.width)
                    part[:, place : place + column.width] = one_hot * MISMATCH
                else:
                    part[:, place] = (cells - column.center) / column.scale
                place += column.width
        return block

    def matrix(self, budget: int) -> np.ndarray:
        """All coordinates, encoded once: the fits make hundreds of passes over them."""
        blocks = self.blocks(0, max(1, _BLOCK_CELLS // self.n_columns))
        return stack(blocks, (self.n_rows, self.n_columns), self.dtype, budget)

    def select_rows(self, mask: np.ndarray, budget: int) -> "Cases":
        """Return the cases without the rows at which `mask` is False."""
        kept = self.kept.copy()
        kept[self.kept] = mask
        shape = (len(self.values), int(mask.sum()))
        values = stack((column[mask][None] for column in self.values), shape, self.dtype, budget)
        weights = None if self.weights is None else self.weights[mask]
        return replace(self, values=values, kept=kept, weights=weights)

    def count_distinct(self, most: int) -> int:
        """The number of different rows, or `most` if there are more."""
        seen: set[bytes] = set()
        for block in self.blocks(0, max(1, _CACHED_CELLS // self.n_columns)):
            seen.update((block + 0.0).view(f"V{block[0].nbytes}").ravel().tolist())  # -0.0 is 0.0
            if len(seen) >= most:
                return most
        return len(seen)

    @property
    def coordinate_names(self) -> list[str]:
        return [
            name
            for column in self.variables
            for name in [f"{column.name}={level}" for level in column.levels if column.width > 1]
            or [column.name]
        ]


def checksum(values: np.ndarray, earlier: int = 0) -> int:
    """Of a column's values in their order, whatever their precision and the bits of a NaN."""
    return zlib.crc32(np.fmax(values, -np.inf, dtype=np.float64).data, earlier)


def share_memory(memory_limit: int | str | None) -> tuple[int, int | None]:
    """Bytes for each copy of the data, beyond which it goes to disk, and for each open `Rows`."""
    limit = psutil.virtual_memory().available if memory_limit is None else parse_bytes(memory_limit)
    return max(limit // 6, 1), None if memory_limit is None else max(limit // 3, 1)


def stack(
    parts: Iterator[np.ndarray], shape: tuple[int, int], dtype: np.dtype, budget: int
) -> np.ndarray:
    """The parts one below another: in memory if they fit, or else in a temporary file."""
    if math.prod(shape) * dtype.itemsize <= budget:
        whole, start = np.empty(shape, dtype), 0
        for part in parts:
            whole[start : start + len(part)] = part
            start += len(part)
        return whole
    # Written, not assigned through the map: a full disk is then an error instead of a crash.
    with tempfile.TemporaryFile() as file:
        for part in parts:
            file.write(part.astype(dtype, copy=False).data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
