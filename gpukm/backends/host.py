"""Memory of the two backends whose arrays are NumPy's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from gpukm.protocols import MAX_MAGNITUDE, BadValueError, Chunk

_BLOCK_ELEMENTS = 1 << 16

# The directory, limit file and usage file of a container's memory, under cgroup v2 and v1.
_CGROUP_FILES = [
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes"),
]


def _iter_container_free_bytes() -> Iterator[int]:
    """Yield what each container limit leaves. The page cache counts as free."""
    for directory, *names in _CGROUP_FILES:
        try:
            limit, usage = (int((directory / name).read_text()) for name in names)
        except (OSError, ValueError):  # no such cgroup, or the limit "max"
            continue
        with suppress(OSError):
            statistics = (directory / "memory.stat").read_text()
            usage -= sum(map(int, re.findall(r"^(?:in)?active_file (\d+)", statistics, re.M)))
        yield max(limit - max(usage, 0), 0)


def row_blocks(n_rows: int, width: int) -> list[slice]:
    """Slices short enough that a temporary of `width` values a row stays in cache."""
    step = max(1, _BLOCK_ELEMENTS // width)
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


class HostMemory:
    """A chunk's data is a read-only, aligned, C-ordered array, so numba sees one type per dtype."""

    def free_bytes(self) -> int:
        return min([psutil.virtual_memory().available, *_iter_container_free_bytes()])

    def load(
        self, block: Any, dtype: np.dtype, *, unit_rows: bool = False, check: bool = True
    ) -> Chunk:
        data = read_only(np.require(np.asarray(block), dtype, ["C", "A"]))
        if check and not self._all_usable(data):
            raise _first_bad_value(data)
        if unit_rows:
            data = read_only(self._unit_rows(data))
        return Chunk(data, len(data), data.shape[1], data.dtype)

    def _all_usable(self, data: np.ndarray) -> bool:
        return not data.size or (
            float(data.min()) >= -MAX_MAGNITUDE and float(data.max()) <= MAX_MAGNITUDE
        )

    def _unit_rows(self, data: np.ndarray) -> np.ndarray:
        return _unit_rows(data)

    def _take_rows(self, data: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return data.take(rows, axis=0)

    def take(self, chunk: Chunk, rows: np.ndarray) -> Chunk:
        data = read_only(self._take_rows(chunk.data, rows))
        weights = None if chunk.weights is None else chunk.weights.take(rows)
        return Chunk(data, len(data), chunk.n_columns, chunk.dtype, weights)

    def download_rows(self, chunk: Chunk) -> np.ndarray:
        return chunk.data

    def upload(self, array: np.ndarray) -> np.ndarray:
        """Also makes the array C-ordered and writable, so numba sees one type per dtype."""
        return array if array.flags.carray else np.array(array, order="C")

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def add(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left + right

    def export(self, parts: Sequence[np.ndarray], like: Any) -> np.ndarray:
        return np.concatenate(parts)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _first_bad_value(data: np.ndarray) -> BadValueError:
    for block in row_blocks(*data.shape):
        bad = np.argwhere(~(np.abs(data[block], dtype=np.float64) <= MAX_MAGNITUDE))
        if len(bad):
            row, column = block.start + int(bad[0, 0]), int(bad[0, 1])
            return BadValueError(row, column, float(data[row, column]))
    raise RuntimeError("X changed while it was being read.")


def _unit_rows(data: np.ndarray) -> np.ndarray:
    result = np.empty_like(data)
    for block in row_blocks(*data.shape):
        rows = data[block].astype(np.float64)
        if data.dtype == np.float64:  # squares of tiny values would vanish
            rows /= np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-300)
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        if not lengths.all():
            raise BadValueError(block.start + int(lengths.argmin()), None, 0.0)
        np.divide(rows, lengths[:, None], out=result[block], casting="same_kind")
    return result
