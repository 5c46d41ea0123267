"""Getting rows and arrays into and out of a backend's memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

# An array in a backend's memory. Algorithms pass it on or download it; they do no arithmetic on it.
type Array = Any

# Below this, a float64 sum of squares over any number of rows stays finite.
MAX_MAGNITUDE = 1e140


@dataclass(eq=False)
class Chunk:
    """Consecutive rows in a backend's memory and layout."""

    data: Array
    n_rows: int
    n_columns: int
    dtype: np.dtype  # the precision computed in: float32 or float64
    weights: Array | None = None  # (n_rows,) float64; None means ones
    start: int = 0  # index of the first row in the whole data
    cache_bytes: int = 0  # how much primitives may keep in `cache`; 0 for a chunk seen once
    cache: dict[str, Any] = field(default_factory=dict)  # losing it costs time, never an answer
    scratch_bytes: int = 1 << 30  # how much a primitive may hold while it runs, beyond its results


class BadValueError(ValueError):
    """`load` met a value that it cannot use. `column` is None for a row of zeros under cosine."""

    def __init__(self, row: int, column: int | None, value: float) -> None:
        super().__init__(row, column, value)
        self.row, self.column, self.value = row, column, value


class Memory(Protocol):
    name: str

    def free_bytes(self) -> int:
        """Memory that could be allocated now."""

    def load(
        self, block: Any, dtype: np.dtype, *, unit_rows: bool = False, check: bool = True
    ) -> Chunk:
        """Cast and lay out a 2-D block of any real type, strides and byte order, copying if needed.

        Values are not shifted or rescaled, except that `unit_rows` divides each row by its length.
        With `check`, the first value in row order that is NaN or beyond `MAX_MAGNITUDE`, or the
        first zero row under `unit_rows`, raises `BadValueError`. Another thread may be running
        a primitive meanwhile.
        """

    def take(self, chunk: Chunk, rows: Array) -> Chunk:
        """The given rows (int64, any order, repeats allowed) with their weights."""

    def download_rows(self, chunk: Chunk) -> np.ndarray:
        """A chunk's rows as a (n_rows, n_columns) host array of its dtype, possibly read-only."""

    def upload(self, array: np.ndarray | Array) -> Array:
        """The array in this backend's memory, unchanged if it is there already."""

    def download(self, array: np.ndarray | Array) -> np.ndarray:
        """The array on the host, unchanged if it is there already."""

    def add(self, left: Array, right: Array) -> Array:
        """The sum of two float64 arrays of one shape."""

    def export(self, parts: Sequence[Array], like: Any) -> Any:
        """Per-row outputs joined into the same kind of array as the input `like`."""
